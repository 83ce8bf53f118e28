//! Opens the tab's GPU.

use wasm_bindgen::prelude::*;

use super::from_js;
use crate::{ArithmeticRates, Gpu, GpuOptions, Result};

/// The options of `loadModel` and `checkGpu` that concern the device.
#[derive(serde::Deserialize)]
#[serde(rename_all = "camelCase")]
struct DeviceOptions {
    portable: Option<bool>,
    without: Option<Vec<String>>,
    rates: Option<ArithmeticRates>,
    gpu_memory: Option<u64>,
}

pub async fn open_gpu(options: JsValue) -> Result<Gpu> {
    let DeviceOptions { portable, without, rates, gpu_memory: memory } = from_js(options)?;
    let without = without.iter().flatten().map(|name| name.parse()).collect::<Result<_>>()?;
    Gpu::open(&GpuOptions { portable: portable.unwrap_or(false), without, rates, memory, ..GpuOptions::default() })
        .await
}
