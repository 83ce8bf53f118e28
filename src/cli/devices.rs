//! `warpweft devices`

use super::{print, print_json, size};
use crate::{DeviceSummary, Gpu, GpuOptions, Result};

pub async fn run(json: bool) -> Result<()> {
    let devices = crate::devices().await;
    if devices.is_empty() {
        // Opening one fails with the advice that every other command gives.
        Gpu::open(&GpuOptions::default()).await?;
    }
    if json {
        return print_json(&serde_json::json!({ "devices": devices }));
    }
    print(devices.iter().map(describe).collect::<Vec<_>>().join("\n"))
}

fn describe(device: &DeviceSummary) -> String {
    let list = |names: &[&str]| if names.is_empty() { "none".into() } else { names.join(", ") };
    let lines = [
        format!("{}: {}", device.index, device.name),
        format!("   kind      {}{}", device.kind, if device.software { " (runs on the CPU; slow)" } else { "" }),
        format!("   driver    {} on {}", device.driver, device.backend),
        format!("   memory    {}", device.memory.map_or("unknown".into(), size::show)),
        format!("   features  {}", list(&device.features)),
        format!("   kernels   {}", list(&device.kernels)),
    ];
    lines.join("\n") + "\n"
}
