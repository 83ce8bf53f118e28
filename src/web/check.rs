//! The check of the tab's GPU.

use js_sys::Function;
use serde_json::json;
use wasm_bindgen::prelude::*;

use super::device::open_gpu;
use super::to_js;
use crate::{CheckResult, Result};

/// Returns the `GpuReport` of `types.d.ts`. `progress` gets each case's result, with its line of the report.
#[wasm_bindgen(js_name = checkGpu)]
pub async fn check_gpu(options: JsValue, browser: String, progress: Function) -> Result<JsValue> {
    let describe = |result: &CheckResult| {
        let CheckResult { name, passed, seconds, problem, .. } = result;
        json!({"name": name, "passed": passed, "seconds": seconds, "problem": problem, "text": result.to_string()})
    };
    let gpu = open_gpu(options).await?;
    let mut report =
        crate::check(&gpu, &mut |result| _ = progress.call1(&JsValue::NULL, &to_js(describe(result)))).await;
    report.system = browser;
    Ok(to_js(json!({
        "adapter": report.adapter,
        "passed": report.passed,
        "checks": report.checks.iter().map(describe).collect::<Vec<_>>(),
        "text": report.to_string(),
    })))
}
