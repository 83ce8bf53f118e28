//! Measures the device's memory bandwidth, which is the ceiling for decoding.

use web_time::Instant;

use crate::Result;
use crate::gpu::{Dispatch, Gpu, Plan, Variant, folded};
use crate::kernels::sources;

/// Returns the most bytes that a kernel which only copies reads and writes in a second.
pub async fn copy_bytes_per_second(gpu: &Gpu) -> Result<f64> {
    // The copy is far larger than any cache, if there is room for that.
    let room = gpu.free_bytes().map_or(u64::MAX, |free| (free / 4).max(1 << 20));
    let bytes = gpu.caps().binding_bytes.min(room).min(1 << 29) & !15;
    let copies = if gpu.caps().software { 1 } else { 16 };
    let copy =
        Dispatch::new(Variant::new("util/bandwidth_copy"), move |_: &()| folded((bytes / 16).div_ceil(256) as u32))
            .bind("input", &gpu.buffer("a copy's source", bytes)?)
            .bind("output", &gpu.buffer("a copy", bytes)?);
    let plan = Plan::compile(gpu, sources::library, vec![copy])?;
    let mut quickest = f64::MAX;
    for _ in 0..4 {
        let start = Instant::now();
        let mut commands = gpu.commands();
        for _ in 0..copies {
            commands.run(&plan, &());
        }
        commands.submit().wait(gpu).await?;
        quickest = quickest.min(start.elapsed().as_secs_f64());
    }
    Ok((2 * copies * bytes) as f64 / quickest)
}
