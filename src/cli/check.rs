//! `warpweft check`

use std::time::Duration;

use super::{print, print_json};
use crate::{Error, Gpu, GpuFeature, GpuOptions, Result};

#[derive(Debug, clap::Args)]
pub struct CheckArgs {
    /// A GPU's index or part of its name [default: the best real GPU]
    #[arg(long)]
    device: Option<String>,
    /// Use only what every WebGPU device has
    #[arg(long)]
    portable: bool,
    /// Act as a GPU that lacks these: matrices, int8, f16, subgroups
    #[arg(long, value_name = "FEATURES", value_delimiter = ',')]
    without: Vec<GpuFeature>,
}

pub async fn run(CheckArgs { device, portable, without }: CheckArgs, json: bool) -> Result<()> {
    let gpu = Gpu::open(&GpuOptions { device, portable, without, time_again: true, ..GpuOptions::default() }).await?;
    let spinner = indicatif::ProgressBar::new_spinner().with_message(format!("checking {}", gpu.summary().name));
    spinner.enable_steady_tick(Duration::from_millis(100));
    let report = crate::check(&gpu, &mut |result| spinner.set_message(result.to_string())).await;
    spinner.finish_and_clear();
    if json {
        print_json(&serde_json::json!(report))?;
    } else {
        print(&report)?;
    }
    if report.passed {
        return Ok(());
    }
    Err(Error::Device(format!(
        "{} failed the check; update its driver, or find the feature at fault with --without matrices,int8,f16,subgroups",
        report.adapter
    )))
}
