//! The options of `warpweft serve`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser;
use clap::value_parser;

use crate::cli::{ModelArgs, size};
use crate::engine::MAX_SEQUENCES;
use crate::protocol::ollama::KeepAlive;
use crate::runtime::pool::Overrides;
use crate::runtime::text_file;
use crate::{EngineOptions, Result};

pub const DEFAULT_HOST: &str = "127.0.0.1";
pub const DEFAULT_PORT: u16 = 8080;

// The options that hold for the whole server.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Server")]
pub struct ServerArgs {
    /// A TOML file with any of these options, and a table [models.NAME] for each model
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Offer every model that `list` shows, and those that come later
    #[arg(long)]
    pub all: bool,
    /// The address to listen on
    #[arg(long, default_value = DEFAULT_HOST)]
    pub host: String,
    /// 0 takes any free port
    #[arg(long, default_value_t = DEFAULT_PORT)]
    pub port: u16,
    /// Require this key of every request but /health; may be repeated, and keys share no cache
    #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
    pub api_key: Vec<String>,
    /// Answer to this name too, besides localhost and addresses; may be repeated, * for any
    #[arg(long, value_name = "NAME")]
    pub allow_host: Vec<String>,
    /// Let pages from this origin call the server; may be repeated, * for any
    #[arg(long, value_name = "ORIGIN")]
    pub allow_origin: Vec<String>,
    /// The most models that are loaded at once, if memory allows
    #[arg(long, value_name = "N", default_value = "8")]
    pub max_loaded: NonZeroUsize,
    /// Replies that may wait for each model, besides its batch; more get 429
    #[arg(long, value_name = "N", default_value_t = 256)]
    pub max_queue: u16,
    /// The largest request; larger ones get 413
    #[arg(long, value_name = "SIZE", default_value = "8MiB", value_parser = size::parse)]
    pub max_body: u64,
}

// The options that each model may have its own values of.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Models")]
pub struct ServedArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// What clients call the model [default: --model]
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pub name: Option<String>,
    /// Unload an idle model after so long, such as 30m, or -1 for never [default: 5m; never if there is one model]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub keep_alive: Option<KeepAlive>,
    /// The most replies in one batch [default: 256, or 16 among several models, or what fits]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_SEQUENCES as i64))]
    pub max_sequences: Option<u32>,
    /// The most tokens that the cache grows to, over all replies [default: a context for each, or what fits; one context
    /// among several models]
    #[arg(long, value_name = "N")]
    pub cache_tokens: Option<NonZeroUsize>,
    /// After so long without a request, give the cache's memory back, and with it the cached prefixes
    #[arg(long, value_name = "SECONDS", default_value_t = EngineOptions::default().cache_idle.as_secs())]
    pub cache_idle: u64,
    /// The most memory for a recurrent model's snapshots, beyond the room that running replies leave
    #[arg(long, value_name = "SIZE", default_value = "2GB", value_parser = size::parse)]
    pub snapshot_memory: u64,
    #[command(flatten)]
    pub defaults: DefaultsArgs,
}

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Defaults, in place of the checkpoint's")]
pub struct DefaultsArgs {
    /// A Jinja chat template
    #[arg(long, value_name = "FILE")]
    template: Option<PathBuf>,
    /// 0 takes the likeliest token
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// Draw from the K likeliest tokens; 0 for all
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,
    /// Draw from the likeliest tokens whose probabilities add up to P
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Drop tokens less likely than P times the likeliest
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Discourage tokens that have occurred; 1 for not at all
    #[arg(long, value_name = "R")]
    repetition_penalty: Option<f32>,
    /// Lower the logit of each token that the reply has by this
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Lower it by this for each time that the reply has it
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// End every reply before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new())]
    stop: Vec<String>,
}

impl DefaultsArgs {
    pub fn read(&self) -> Result<Overrides> {
        let Self { temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty, .. } =
            *self;
        let (template, stop) = (self.template.as_deref().map(text_file::read).transpose()?, self.stop.clone());
        Ok(Overrides {
            template,
            temperature,
            top_k,
            top_p,
            min_p,
            repetition_penalty,
            presence_penalty,
            frequency_penalty,
            stop,
        })
    }
}
