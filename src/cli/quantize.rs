//! `warpweft quantize`

use std::path::{Path, PathBuf};

use serde_json::json;

use super::model::open_gpu;
use super::output::note;
use super::progress::token_bar;
use super::source::SourceArgs;
use super::{print_json, progress_bars, signals, size};
use crate::atomic::AtomicFolder;
use crate::chat::Tokenizer;
use crate::runtime::text_file;
use crate::weights::is_imatrix;
use crate::{Calibration, Checkpoint, EngineOptions, Error, GpuOptions, HubFiles, Quant, Result};

/// A calibration text runs as separate prompts of so many tokens.
const WINDOW: usize = 512;

#[derive(Debug, clap::Args)]
pub struct QuantizeArgs {
    /// The format to write
    #[arg(long, value_name = "q8|q4")]
    quant: Quant,
    /// The folder to write
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The size at which a new weight file is started
    #[arg(long, value_name = "SIZE", default_value = "2GB", value_parser = size::parse)]
    shard_size: u64,
    /// Weigh q4's errors by a UTF-8 text, which runs on the GPU, or by a llama.cpp imatrix
    #[arg(long, value_name = "FILE")]
    calibrate: Option<PathBuf>,
    /// The GPU that runs the text, by its index or part of its name [default: the best real GPU]
    #[arg(long, requires = "calibrate")]
    device: Option<String>,
    /// That GPU's memory budget, such as 11GB [default: the driver's figure]
    #[arg(long, value_name = "SIZE", value_parser = size::parse, requires = "calibrate")]
    gpu_memory: Option<u64>,
    #[command(flatten)]
    source: SourceArgs,
}

pub async fn run(args: &QuantizeArgs, json: bool) -> Result<()> {
    if args.quant == Quant::None {
        return Err(Error::request("choose --quant q8 or --quant q4"));
    }
    if args.quant == Quant::Q8 && args.calibrate.is_some() {
        return Err(Error::request("--calibrate is for --quant q4; q8 has no use for it"));
    }
    signals::remove_drafts_when_interrupted();
    // An unsupported model is refused before its weights are fetched.
    let preview = args.source.checkpoint(HubFiles::Text).await?;
    let model = crate::inspect(&preview, &EngineOptions::default()).await?;

    let mut report = json!({ "out": args.out.to_string_lossy(), "quant": args.quant.to_string() });
    let (out, progress) = (&args.out, &mut progress_bars());
    if let Some(file) = &args.calibrate {
        // Calibration may take minutes, so a folder that cannot be written is reported first.
        drop(AtomicFolder::create(out)?);
        let calibration = if is_imatrix(file) {
            crate::read_imatrix(file, &preview).await?
        } else {
            measure(args, &prompts(file, &preview, WINDOW.min(model.max_context)).await?).await?
        };
        note(format_args!("the calibration covers {} matrices", calibration.matrices()));
        report["calibrated_matrices"] = calibration.matrices().into();
        let checkpoint = args.source.checkpoint(HubFiles::All).await?;
        crate::quantize_calibrated(&checkpoint, &calibration, out, args.shard_size, progress).await?;
    } else {
        let checkpoint = args.source.checkpoint(HubFiles::All).await?;
        crate::quantize(&checkpoint, args.quant, out, args.shard_size, progress).await?;
    }
    if json {
        return print_json(&report);
    }
    note(format_args!("wrote {}; load it with --model", out.display()));
    Ok(())
}

/// Cuts the text in `file` into prompts of at most `window` tokens. Each starts as a document does, because a model's
/// largest activations are at its first token.
async fn prompts(file: &Path, checkpoint: &Checkpoint, window: usize) -> Result<Vec<Vec<u32>>> {
    let text = text_file::read(file).map_err(|error| match error {
        Error::Request(_) => Error::request(format!("--calibrate takes a text or a llama.cpp imatrix: {error}")),
        other => other,
    })?;
    if text.trim().is_empty() {
        return Err(Error::request(format!("{} has no text to calibrate with", file.display())));
    }
    let tokenizer = Tokenizer::load(checkpoint).await?;
    let (ids, prefix) = (tokenizer.encode(&text)?, &tokenizer.frame().prefix[..]);
    if ids.len() < window {
        log::warn!("{} has only {} tokens; a few thousand calibrate better", file.display(), ids.len());
    }
    Ok(ids.chunks(window.saturating_sub(prefix.len()).max(1)).map(|ids| [prefix, ids].concat()).collect())
}

async fn measure(args: &QuantizeArgs, prompts: &[Vec<u32>]) -> Result<Calibration> {
    let options = GpuOptions { device: args.device.clone(), memory: args.gpu_memory, ..GpuOptions::default() };
    let gpu = open_gpu(&options).await?;
    let checkpoint = args.source.checkpoint(HubFiles::All).await?;
    // The bar appears with the first token, once the one for loading has gone.
    let mut bar = None;
    let on_token =
        &mut || bar.get_or_insert_with(|| token_bar("calibrating", prompts.iter().map(Vec::len).sum())).inc(1);
    crate::calibrate(&gpu, &checkpoint, prompts, &mut progress_bars(), on_token).await
}
