//! `warpweft quantize`

use std::path::PathBuf;

use super::model::SourceArgs;
use super::output::note;
use super::{print_json, progress_bars, signals, size};
use crate::{EngineOptions, Error, HubFiles, Quant, Result};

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
    #[command(flatten)]
    source: SourceArgs,
}

pub async fn run(args: &QuantizeArgs, json: bool) -> Result<()> {
    if args.quant == Quant::None {
        return Err(Error::request("choose --quant q8 or --quant q4"));
    }
    signals::remove_drafts_when_interrupted();
    // An unsupported model is refused before its weights are fetched.
    crate::inspect(&args.source.checkpoint(HubFiles::Text).await?, &EngineOptions::default()).await?;
    let checkpoint = args.source.checkpoint(HubFiles::All).await?;
    crate::quantize(&checkpoint, args.quant, &args.out, args.shard_size, &mut progress_bars()).await?;
    if json {
        return print_json(&serde_json::json!({ "out": args.out.to_string_lossy(), "quant": args.quant.to_string() }));
    }
    note(format_args!("wrote {}; load it with --model", args.out.display()));
    Ok(())
}
