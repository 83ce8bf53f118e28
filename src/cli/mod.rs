//! The command-line programs. Public only so that the binaries can reach it: not part of the library's API.

mod advice;
pub mod bench;
mod check;
mod devices;
mod input;
mod inspect;
mod job;
mod list;
mod logits;
mod model;
mod output;
mod perplexity;
mod progress;
mod prompt;
#[cfg(feature = "server")]
mod ps;
mod pull;
mod quantize;
mod remove;
mod run;
#[cfg(feature = "server")]
mod serve;
mod signals;
mod source;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
pub use model::ModelArgs;
pub use output::{exit_with, print, print_json};
pub use progress::progress_bars;

use crate::runtime::size;
pub use crate::runtime::terminal::init_logger;

const EXAMPLES: &str = "\
Examples:
  warpweft run qwen3-0.6b                  chat in the terminal
  warpweft pull Qwen/Qwen3-8B-GGUF:Q4_K_M  fetch a model
  warpweft serve --all                     serve every stored model at http://127.0.0.1:8080";

const RUN_EXAMPLES: &str = "\
Examples:
  warpweft run qwen3-0.6b
  warpweft run Qwen/Qwen3-8B-GGUF:Q4_K_M \"Why is the sky blue?\"
  git diff | warpweft run --model ./my-model --quant q8 \"Summarise this change.\"";

const PULL_EXAMPLES: &str = "\
Examples:
  warpweft pull qwen3-0.6b
  warpweft pull Qwen/Qwen3-8B --quant q4
  warpweft pull https://huggingface.co/sentence-transformers/all-MiniLM-L6-v2";

#[cfg(feature = "server")]
const SERVE_EXAMPLES: &str = "\
Each option can also be an environment variable, such as WARPWEFT_MAX_QUEUE, or a key of the --config file.

Examples:
  warpweft serve --model qwen3-0.6b
  warpweft serve --model chat=Qwen/Qwen3-8B-GGUF:Q4_K_M --model embed=intfloat/e5-small-v2
  warpweft serve --all --port 11434       in the place of Ollama";

/// Runs language models on any GPU.
#[derive(Debug, Parser)]
#[command(name = "warpweft", version, after_help = EXAMPLES)]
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
    #[command(after_help = RUN_EXAMPLES)]
    Run(run::RunArgs),
    /// Serve the OpenAI, Anthropic and Ollama APIs over HTTP
    #[cfg(feature = "server")]
    #[command(after_help = SERVE_EXAMPLES)]
    Serve(serve::CommandLine),
    /// Download a model, or move it to its newest revision
    #[command(after_help = PULL_EXAMPLES)]
    Pull(pull::PullArgs),
    /// List the models on this computer
    #[command(alias = "ls")]
    List(list::ListArgs),
    /// Delete downloads and quantised copies
    Rm(remove::RemoveArgs),
    /// List the models that a server has loaded
    #[cfg(feature = "server")]
    Ps(ps::PsArgs),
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
    /// Print the completion script for a shell
    #[command(after_help = "Example:\n  source <(warpweft completions bash)")]
    Completions { shell: clap_complete::Shell },
}

/// Runs the `warpweft` program.
pub fn main() -> ExitCode {
    let Cli { command, json } = output::parse_arguments();
    init_logger();
    exit_with(pollster::block_on(async {
        match command {
            Command::Run(args) => run::run_in_job(args, json).await,
            #[cfg(feature = "server")]
            Command::Serve(args) => serve::run_in_job(args).await,
            Command::Pull(args) => pull::run(&args, json).await,
            Command::List(args) => list::run(&args, json),
            Command::Rm(args) => remove::run(&args, json),
            #[cfg(feature = "server")]
            Command::Ps(args) => ps::run(&args, json),
            Command::Logits(args) => args.model.in_job(logits::run(&args, json)).await,
            Command::Perplexity(args) => args.model.in_job(perplexity::run(&args, json)).await,
            Command::Prompt(args) => prompt::run(&args, json).await,
            Command::Inspect(args) => inspect::run(&args, json).await,
            Command::Devices => devices::run(json).await,
            Command::Check(args) => check::run(args, json).await,
            Command::Quantize(args) => quantize::run(&args, json).await,
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "warpweft", &mut script);
                print(String::from_utf8_lossy(&script))
            }
        }
    }))
}
