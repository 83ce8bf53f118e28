//! `warpweft serve`

mod args;
mod loader;
mod served;
mod settings;

use std::net::TcpListener;

pub use args::{DEFAULT_HOST, DEFAULT_PORT};
use loader::Models;
use served::{Served, adapter_folders};
pub use settings::CommandLine;
use settings::Settings;

use super::job;
use super::output::note;
use crate::runtime::pool::{Loader, Pool};
use crate::runtime::store::Store;
use crate::server::{self, Access};
use crate::{Error, HubFiles, Result};

pub async fn run_in_job(command_line: CommandLine) -> Result<()> {
    let settings = command_line.settle(|name| std::env::var_os(name))?;
    match &settings.models[..] {
        [only] if !settings.server.all => {
            let (model, folders) = (only.args.model.clone(), adapter_folders(&only.args));
            job::run(&model, model.checkpoint(HubFiles::All), &folders, run(settings)).await
        }
        _ if job::is_split_over_ranks() => Err(Error::request("an MPI job serves one model")),
        _ => run(settings).await,
    }
}

async fn run(Settings { server: args, shared, models }: Settings) -> Result<()> {
    let address = format!("{}:{}", args.host, args.port);
    let listener = TcpListener::bind((args.host.as_str(), args.port)).map_err(Error::io(&address))?;
    let address = listener.local_addr().map_err(Error::io(&address))?;

    shared.defaults.read()?;
    let mut named = Vec::new();
    for model in models {
        named.push(Served::fetch(model).await?);
    }
    let models = Models::new(named, shared, args.all.then(Store::from_environment).transpose()?)?;
    match &models.offers(false)[..] {
        [] => note("there is no model to offer yet; fetch one with `warpweft pull`"),
        _ if models.is_one() => {}
        offers => note(format_args!("offering {}", Vec::from_iter(offers.iter().map(|it| &*it.name)).join(", "))),
    }
    if !address.ip().is_loopback() && args.api_key.is_empty() {
        log::warn!("anyone who can reach {address} can use the models; set --api-key");
    }
    let hosts = args.allow_host.into_iter().chain([args.host]).collect();
    let options = server::Options {
        access: Access { hosts, origins: args.allow_origin, api_keys: args.api_key },
        has_one_model: models.is_one(),
        max_queue: args.max_queue.into(),
        max_body_bytes: args.max_body.try_into().unwrap_or(usize::MAX),
        log: |line| note(line),
    };
    note(format_args!("listening on http://{address}"));
    server::serve(listener, options, Pool::new(models, args.max_loaded.get())?, shutdown())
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
