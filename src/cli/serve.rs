//! `warpweft serve`

use std::net::TcpListener;
use std::num::NonZeroUsize;
use std::path::Path;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use clap::value_parser;
use pollster::block_on;

use super::output::note;
use super::{ModelArgs, job, size};
use crate::engine::{MAX_SEQUENCES, MemoryPlan};
use crate::server::{self, Access, Model};
use crate::{Checkpoint, Engine, EngineOptions, Error, HubFiles, Result, inspect};

/// The default batch of a CPU, and of a GPU whose memory is not known.
const MODEST_SEQUENCES: usize = 16;
/// A CPU takes seconds over a full chunk, and every stream would wait for it.
const SOFTWARE_CHUNK: usize = 64;

#[derive(Debug, clap::Args)]
pub struct ServeArgs {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// What clients call the model [default: --model]
    #[arg(long)]
    name: Option<String>,
    /// Require this key of every request but /health; may be repeated, and keys share no cache
    #[arg(long, value_name = "KEY", env = "WARPWEFT_API_KEY", hide_env_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    api_key: Vec<String>,
    /// Answer to this name too, besides localhost and addresses; may be repeated, * for any
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// Let pages from this origin call the server; may be repeated, * for any
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// The most replies in one batch [default: 256, or what fits]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_SEQUENCES as i64))]
    max_sequences: Option<u32>,
    /// Replies that may wait besides; more get 429
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_queue: u16,
    /// The largest request; larger ones get 413
    #[arg(long, value_name = "SIZE", default_value = "8MiB", value_parser = size::parse)]
    max_body: u64,
    /// The most tokens that the cache grows to, over all replies [default: a context for each, or what fits]
    #[arg(long, value_name = "N")]
    cache_tokens: Option<NonZeroUsize>,
    /// After so long without a request, give the cache's memory back, and with it the cached prefixes
    #[arg(long, value_name = "SECONDS", default_value_t = EngineOptions::default().cache_idle.as_secs())]
    cache_idle: u64,
    /// The most memory for a recurrent model's snapshots, beyond the room that running replies leave
    #[arg(long, value_name = "SIZE", default_value = "2GB", value_parser = size::parse)]
    snapshot_memory: u64,
    #[command(flatten)]
    model: ModelArgs,
}

pub async fn run_in_job(args: ServeArgs) -> Result<()> {
    let model = args.model.clone();
    let folders: Vec<String> = model.lora.iter().map(|adapter| named(adapter).1).collect();
    job::run(&model, model.checkpoint(HubFiles::All), &folders, run(args)).await
}

async fn run(args: ServeArgs) -> Result<()> {
    let address = format!("{}:{}", args.host, args.port);
    let listener = TcpListener::bind((args.host.as_str(), args.port)).map_err(Error::io(&address))?;
    let address = listener.local_addr().map_err(Error::io(&address))?;

    let (adapter_names, folders): (_, Vec<String>) = args.model.lora.iter().map(|adapter| named(adapter)).unzip();
    let options = EngineOptions {
        max_sequences: args.max_sequences.map_or(MODEST_SEQUENCES, |count| count as usize),
        cache_tokens: args.cache_tokens.map(NonZeroUsize::get),
        cache_idle: Duration::from_secs(args.cache_idle),
        snapshot_bytes: args.snapshot_memory,
        ..args.model.options_with(&folders, HubFiles::Text).await?
    };
    // Refuses an unsupported model before its weights are fetched.
    inspect(&args.model.checkpoint(HubFiles::Text).await?, &options).await?;
    let checkpoint = args.model.checkpoint(HubFiles::All).await?;
    let options = EngineOptions { draft: args.model.draft(HubFiles::All).await?, ..options };
    let name = args.name.clone().unwrap_or_else(|| checkpoint.name().into());
    let hosts = args.allow_host.iter().chain([&args.host]).cloned().collect();
    let server_options = server::Options {
        model: Model::load(&checkpoint, name, adapter_names).await?,
        access: Access { hosts, origins: args.allow_origin.clone(), api_keys: args.api_key.clone() },
        max_queue: args.max_queue.into(),
        max_body_bytes: args.max_body.try_into().unwrap_or(usize::MAX),
        log: |line| note(line),
    };
    if !address.ip().is_loopback() && args.api_key.is_empty() {
        log::warn!("anyone who can reach {address} can use the model; set --api-key");
    }
    note(format_args!("listening on http://{address}"));
    server::serve(listener, server_options, move || block_on(args.load(&checkpoint, options.clone())), shutdown())
}

impl ServeArgs {
    async fn load(&self, checkpoint: &Checkpoint, mut options: EngineOptions) -> Result<Engine> {
        let gpus = self.model.gpus().await?;
        let is_software = gpus.iter().any(|gpu| gpu.summary().software);
        if is_software {
            options.chunk = SOFTWARE_CHUNK;
        }
        if self.max_sequences.is_none()
            && let Some(smallest) = gpus.iter().min_by_key(|gpu| gpu.summary().memory)
            && let Some(budget) = smallest.summary().memory
        {
            if !is_software {
                options.max_sequences = MAX_SEQUENCES;
            }
            let plan = MemoryPlan::for_model(checkpoint, &options, smallest.caps()).await?;
            options.max_sequences = plan.affordable_sequences(budget);
        }
        let engine = job::load(&gpus, checkpoint, &options).await?;
        let (sequences, context) = (engine.limits().max_sequences, engine.context());
        note(format_args!("ready, with batches of up to {sequences}, and a context of {context} tokens"));
        Ok(engine)
    }
}

/// The name and the folder in `NAME=DIR`. A plain folder goes by its own name.
fn named(adapter: &str) -> (String, String) {
    let path = Path::new(adapter);
    let own_name = path.file_name().and_then(|name| name.to_str()).unwrap_or(adapter);
    let (name, folder) = adapter.split_once('=').filter(|_| !path.exists()).unwrap_or((own_name, adapter));
    (name.into(), folder.into())
}

/// Ends at the first signal. A second one ends the program.
async fn shutdown() {
    signal().await;
    note("finishing the open requests; a second signal ends them");
    tokio::spawn(async {
        signal().await;
        std::process::exit(1);
    });
}

/// SIGTERM or Ctrl-C.
async fn signal() {
    #[cfg(unix)]
    if let Ok(mut terminate) = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate()) {
        return tokio::select! { _ = terminate.recv() => {}, Ok(()) = tokio::signal::ctrl_c() => {} };
    }
    if tokio::signal::ctrl_c().await.is_err() {
        std::future::pending().await
    }
}
