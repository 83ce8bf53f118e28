//! Measures an all-reduce, which is the price of tensor parallelism.

use web_time::Instant;

use crate::Result;
use crate::gpu::{Collective, Dispatch, Gpu, Group, Plan, PlannedCollective, Variant, folded};
use crate::kernels::{BLOCK, sources};

/// Returns the mean seconds from one all-reduce of `[rows, width]` values to the next, with one dispatch between them that
/// only copies those values. The other ranks of `group` must be absent, or do the same.
pub async fn all_reduce_seconds(gpu: &Gpu, group: &Group, rows: u32, width: u32) -> Result<f64> {
    const ALL_REDUCES: usize = 64;
    const TIMINGS: usize = 5;
    let stride = width.next_multiple_of(BLOCK);
    let bytes = 4 * u64::from(rows * stride);
    let (source, tensor) = (gpu.buffer("a copy's source", bytes)?, gpu.buffer("a copy", bytes)?);
    let copy = || {
        Dispatch::new(Variant::new("util/bandwidth_copy"), move |_: &u32| folded((rows * stride / 4).div_ceil(256)))
            .bind("input", &source)
            .bind("output", &tensor)
    };
    let collective = Collective::AllReduce { tensor: tensor.clone(), stride: stride as usize, is_duplicate: false };
    let after = |position| PlannedCollective { position, collective: collective.clone(), rows: |rows: &u32| *rows };
    let (dispatches, collectives) = (1..=ALL_REDUCES).map(|count| (copy(), after(count))).unzip();
    let plan = Plan::with_collectives(gpu, sources::library, dispatches, collectives)?;
    let mut times = Vec::new();
    for _ in 0..TIMINGS {
        let (start, mut commands) = (Instant::now(), gpu.commands());
        commands.run_in_group(&plan, &rows, group)?;
        commands.submit().wait(gpu).await?;
        times.push(start.elapsed().as_secs_f64());
    }
    times.sort_by(f64::total_cmp);
    Ok(times[TIMINGS / 2] / ALL_REDUCES as f64)
}
