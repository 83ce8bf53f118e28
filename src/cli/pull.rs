//! `warpweft pull`

use serde_json::json;

use super::advice::with_advice;
use super::model::{explain_several, offer_format};
use super::output::note;
use super::source::{download_progress, resolve};
use super::{print_json, progress_bars, size};
use crate::embedding::Task;
use crate::engine::{DeviceMemory, place};
use crate::runtime::source::ModelSource;
use crate::runtime::store::Store;
use crate::{Checkpoint, EngineOptions, HubFiles, Quant, Result};

#[derive(Debug, clap::Args)]
pub struct PullArgs {
    /// A Hugging Face id (owner/name[@revision][:Q4_K_M]) or address, or a short name from `list --catalogue`
    model: String,
    /// Also keep a quantised copy, which loads quickly and does not need the download
    #[arg(long, value_name = "none|q8|q4", default_value = "none")]
    quant: Quant,
    /// The memory that the model should fit, such as 11GB [default: that of the best GPU]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    gpu_memory: Option<u64>,
}

pub async fn run(args: &PullArgs, json: bool) -> Result<()> {
    let store = Store::from_environment()?;
    let source = resolve(&store, "pull", &args.model)?;
    let budget = match args.gpu_memory {
        None => crate::devices().await.first().and_then(|gpu| gpu.memory),
        given => given,
    };
    let progress = &mut download_progress(&source);
    let preview = store.open(&source, HubFiles::Text, progress, &|_| {}).await;
    let quant =
        fitting_format(&preview.map_err(|error| explain_several(error, budget, ""))?, args.quant, budget).await?;
    if let ModelSource::Hub(id) = &source {
        store.hub().update(id, progress)?;
    }
    let checkpoint = store.fetch(&source, quant, true, &mut progress_bars(), &|_| {}).await?;
    if json {
        return print_json(&json!({"name": checkpoint.name()}));
    }
    let command = if Task::of(&checkpoint).await? == Task::Generate { "run" } else { "serve --model" };
    note(format_args!("done; use it with `warpweft {command} {}`", checkpoint.name()));
    Ok(())
}

/// Refuses a model that cannot be run anywhere. For one that is too large for this GPU, it offers a format that is not.
async fn fitting_format(preview: &Checkpoint, quant: Quant, budget: Option<u64>) -> Result<Quant> {
    if Task::of(preview).await? != Task::Generate {
        return Ok(quant);
    }
    let options = EngineOptions { quant, max_sequences: 1, ..EngineOptions::default() };
    match place(preview, &options, &[DeviceMemory::of_size(budget.unwrap_or(u64::MAX))]).await {
        Ok(_) => Ok(quant),
        Err(refusal @ crate::Error::DoesNotFit(_)) => Ok(offer_format(&refusal, "Keep a copy").unwrap_or_else(|| {
            log::warn!("{}", with_advice(&refusal));
            quant
        })),
        Err(error) => Err(error),
    }
}
