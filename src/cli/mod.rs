//! The command-line programs. Public only so that the binaries can reach it: not part of the library's API.

mod advice;
pub mod bench;
mod check;
mod devices;
mod input;
mod inspect;
mod job;
mod logits;
mod model;
mod output;
mod perplexity;
mod progress;
mod prompt;
mod quantize;
mod run;
#[cfg(feature = "server")]
mod serve;
mod signals;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
pub use model::ModelArgs;
pub use output::{exit_with, print, print_json};
pub use progress::progress_bars;

use crate::runtime::size;
pub use crate::runtime::terminal::init_logger;

/// Runs language models on any GPU.
#[derive(Debug, Parser)]
#[command(name = "warpweft", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the result as one JSON object
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Stream one reply, or chat in the terminal
    Run(run::RunArgs),
    /// Serve the OpenAI and Anthropic APIs over HTTP
    #[cfg(feature = "server")]
    Serve(serve::ServeArgs),
    /// Write the logits at every position of a prompt
    Logits(logits::LogitsArgs),
    /// Measure how well a model predicts a text
    Perplexity(perplexity::PerplexityArgs),
    /// Print the prompt that an OpenAI chat request renders to
    Prompt(prompt::PromptArgs),
    /// Show a model's size and whether it fits, without loading its weights
    Inspect(model::ModelArgs),
    /// List the GPUs, their features and the kernels each would get
    Devices,
    /// Try every model family and weight format on a GPU, and print a report
    Check(check::CheckArgs),
    /// Write a quantised copy of a model
    Quantize(quantize::QuantizeArgs),
}

/// Runs the `warpweft` program.
pub fn main() -> ExitCode {
    let Cli { command, json } = output::parse_arguments();
    init_logger();
    exit_with(pollster::block_on(async {
        match command {
            Command::Run(args) => args.model.in_job(run::run(&args, json)).await,
            #[cfg(feature = "server")]
            Command::Serve(args) => serve::run_in_job(args).await,
            Command::Logits(args) => args.model.in_job(logits::run(&args, json)).await,
            Command::Perplexity(args) => args.model.in_job(perplexity::run(&args, json)).await,
            Command::Prompt(args) => prompt::run(&args, json).await,
            Command::Inspect(args) => inspect::run(&args, json).await,
            Command::Devices => devices::run(json).await,
            Command::Check(args) => check::run(args, json).await,
            Command::Quantize(args) => quantize::run(&args, json).await,
        }
    }))
}
