//! Times a device's arithmetic, since an API offers int8, f16 and cooperative matrices even where it emulates them.
//!
//! A probe is a kernel that does one kind of multiply-add and nothing else. Its grid grows until it runs for a few
//! milliseconds. The probes then take turns, so that all meet the same clock, until a round is no faster than the ones
//! before it: a GPU that was idle takes a while to reach its full clock.

use serde::{Deserialize, Serialize};
use web_time::Instant;

use super::{Caps, Dispatch, Gpu, Plan, Profile, Variant, folded};
use crate::Result;

const THREADS: u32 = 128;
const ROUNDS: u32 = 128;
const UNROLLED: u32 = 8;
/// A probe runs for at least this long, and for at least [`LATENCIES`] times as long as a wait for no work.
const PROBE_SECONDS: f64 = 0.003;
const LATENCIES: f64 = 4.0;
/// The same in a browser that has no timestamps. It may report a fence some milliseconds late, unless the work is tiny.
const BROWSER_PROBE_SECONDS: f64 = 0.025;
/// Where a wait for no work takes longer, fences follow a timer, and say nothing of the work.
const MAX_LATENCY_SECONDS: f64 = 0.02;
/// A device that finishes so many workgroups within a probe's time does not run them.
const MAX_WORKGROUPS: u32 = 1 << 23;
/// No round starts after this long.
const MAX_SECONDS: f64 = 0.4;
const MIN_ROUNDS: usize = 3;
/// Two rates are the same if they differ by less than this share.
const STEADY_WITHIN: f64 = 0.1;

/// The multiply-adds that a device does in a second. A kind that it lacks, or whose probe failed, has 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ArithmeticRates {
    /// In f32.
    pub f32: f64,
    /// In f16.
    pub f16: f64,
    /// In dot products of packed int8, each of which counts as four.
    pub int8: f64,
    /// On cooperative matrices.
    pub matrices: f64,
    /// Whether the timings disagreed with one another, as when something else was using the GPU.
    #[serde(default)]
    pub is_noisy: bool,
}

fn library(path: &str) -> Option<&'static str> {
    match path {
        "device/vector_rate" => Some(include_str!("../../shaders/device/vector_rate.wgsl")),
        "device/matrix_rate" => Some(include_str!("../../shaders/device/matrix_rate.wgsl")),
        "lib/coopmat" => Some(include_str!("../../shaders/lib/coopmat.wgsl")),
        _ => None,
    }
}

/// Returns the probes for f32, f16, int8 and matrices, if `caps` has them, each with a workgroup's multiply-adds.
pub fn probe_variants(caps: Caps) -> [Option<(Variant, u32)>; 4] {
    let variant = |file| Variant::new(file).int("THREADS", THREADS).int("ROUNDS", ROUNDS);
    let vector = variant("device/vector_rate").int("UNROLLED", UNROLLED);
    let instructions = THREADS * 16 * ROUNDS * UNROLLED;
    [
        Some((vector.clone(), instructions)),
        caps.packed_f16.then(|| (vector.clone().switch("F16", true), instructions)),
        caps.packed_dot.then(|| (vector.switch("INT8", true), 4 * instructions)),
        caps.cooperative.map(|it| {
            let subgroups = THREADS.div_ceil(it.subgroup_threads);
            let variant = variant("device/matrix_rate").switch("FRAGMENT_16", it.side == 16);
            (variant, subgroups * 4 * ROUNDS * it.side.pow(3))
        }),
    ]
}

struct Probe {
    plan: Plan<u32>,
    workgroup_work: u32,
    workgroups: u32,
}

impl Probe {
    /// Compiles a probe, and runs it once, since a first launch is slow.
    async fn new(gpu: &Gpu, variant: Variant, workgroup_work: u32) -> Result<Self> {
        gpu.compile_ahead(library, [&variant]).finish().await;
        let dispatch = Dispatch::new(variant, |workgroups: &u32| folded(*workgroups));
        let plan = Plan::compile(gpu, library, vec![dispatch.bind("words", &gpu.buffer("a probe's words", 16)?)])?;
        let probe = Self { plan, workgroup_work, workgroups: 8 };
        probe.seconds(&mut Stopwatch { gpu, timestamps: None }).await?;
        Ok(probe)
    }

    async fn seconds(&self, stopwatch: &mut Stopwatch<'_>) -> Result<f64> {
        stopwatch.time(&self.plan, self.workgroups).await
    }

    /// Grows the grid until it takes `seconds`. Returns false if no grid does.
    async fn grow_to(&mut self, stopwatch: &mut Stopwatch<'_>, seconds: f64) -> Result<bool> {
        while self.workgroups <= MAX_WORKGROUPS {
            let mut taken = self.seconds(stopwatch).await?;
            if taken >= seconds {
                // The host may have been held up.
                taken = taken.min(self.seconds(stopwatch).await?);
            }
            if taken >= seconds {
                return Ok(true);
            }
            self.workgroups = (f64::from(self.workgroups) * (1.2 * seconds / taken).min(16.0)).ceil() as u32;
        }
        Ok(false)
    }
}

/// Times work by its fence or, in a browser, by the GPU's own timestamps if there are any.
struct Stopwatch<'a> {
    gpu: &'a Gpu,
    timestamps: Option<Profile>,
}

impl<'a> Stopwatch<'a> {
    fn new(gpu: &'a Gpu) -> Self {
        Self { gpu, timestamps: if cfg!(target_arch = "wasm32") { Profile::new(gpu).ok() } else { None } }
    }

    fn shortest_probe_seconds(&self) -> f64 {
        if cfg!(target_arch = "wasm32") && self.timestamps.is_none() { BROWSER_PROBE_SECONDS } else { PROBE_SECONDS }
    }

    async fn time(&mut self, plan: &Plan<u32>, workgroups: u32) -> Result<f64> {
        let start = Instant::now();
        let mut commands = self.gpu.commands().profiled(self.timestamps.as_mut());
        commands.run(plan, &workgroups);
        commands.submit().wait(self.gpu).await?;
        let by_fence = start.elapsed().as_secs_f64();
        let Some(timestamps) = &mut self.timestamps else { return Ok(by_fence) };
        let by_timestamps: f64 = timestamps.take(self.gpu).await?.iter().map(|kernel| kernel.seconds).sum();
        // The fence still bounds the time, so that timestamps which stand still cannot make a probe grow without end.
        Ok(by_timestamps.max(by_fence - MAX_LATENCY_SECONDS).max(1e-6))
    }
}

/// Times what `caps` offers. Returns `None` if the time of this device's work cannot be told.
pub(super) async fn measure(gpu: &Gpu, caps: Caps) -> Result<Option<ArithmeticRates>> {
    let mut probes: [Option<Probe>; 4] = Default::default();
    for (probe, wanted) in probes.iter_mut().zip(probe_variants(caps)) {
        let Some((variant, workgroup_work)) = wanted else { continue };
        match Probe::new(gpu, variant, workgroup_work).await {
            Ok(compiled) => *probe = Some(compiled),
            Err(fault) => {
                log::debug!("a probe failed: {fault}");
                gpu.clear_fault();
                gpu.check()?;
            }
        }
    }
    let Some(plain) = &probes[0] else { return Ok(None) };
    let stopwatch = &mut Stopwatch::new(gpu);
    let mut latency = f64::MAX;
    for _ in 0..3 {
        latency = latency.min(stopwatch.time(&plain.plan, 1).await?);
    }
    if latency > MAX_LATENCY_SECONDS {
        return Ok(None);
    }
    let probe_seconds = stopwatch.shortest_probe_seconds().max(LATENCIES * latency);
    for probe in probes.iter_mut().flatten() {
        if !probe.grow_to(stopwatch, probe_seconds).await? {
            return Ok(None);
        }
    }

    let (start, mut rounds) = (Instant::now(), Rounds::default());
    while !rounds.is_steady && (rounds.count < 2 || start.elapsed().as_secs_f64() < MAX_SECONDS) {
        let mut rates = [0.0; 4];
        for (rate, probe) in rates.iter_mut().zip(&probes) {
            let Some(probe) = probe else { continue };
            let seconds = probe.seconds(stopwatch).await?;
            let work = f64::from(probe.workgroups) * f64::from(probe.workgroup_work);
            *rate = work / (seconds - latency).max(seconds / 2.0);
        }
        rounds.add(rates);
    }
    let [f32, f16, int8, matrices] = rounds.best;
    Ok(Some(ArithmeticRates { f32, f16, int8, matrices, is_noisy: !rounds.is_steady }))
}

/// The best rate of each probe so far. Whatever disturbs a probe only slows it.
#[derive(Default)]
struct Rounds {
    count: usize,
    best: [f64; 4],
    is_steady: bool,
}

impl Rounds {
    fn add(&mut self, rates: [f64; 4]) {
        self.count += 1;
        let agrees = rates.iter().zip(self.best).all(|(rate, best)| (rate - best).abs() <= STEADY_WITHIN * best);
        self.is_steady = agrees && self.count >= MIN_ROUNDS;
        self.best = std::array::from_fn(|probe| self.best[probe].max(rates[probe]));
    }
}

#[cfg(test)]
mod tests {
    use pollster::block_on;

    use super::*;
    use crate::testing::gpu;

    #[test]
    fn every_probe_that_the_device_offers_compiles_and_runs() {
        for (variant, work) in probe_variants(gpu().caps()).into_iter().flatten() {
            block_on(Probe::new(gpu(), variant, work)).unwrap();
        }
    }

    #[test]
    fn timestamps_time_one_run_after_another() {
        let [plain, ..] = probe_variants(gpu().caps());
        let (variant, work) = plain.unwrap();
        let probe = block_on(Probe::new(gpu(), variant, work)).unwrap();
        let stopwatch = &mut Stopwatch { gpu: gpu(), timestamps: Profile::new(gpu()).ok() };
        for _ in 0..2 {
            let start = Instant::now();
            let seconds = block_on(probe.seconds(stopwatch)).unwrap();
            assert!(seconds > 1e-6 && seconds <= start.elapsed().as_secs_f64(), "{seconds} s");
        }
    }

    #[test]
    fn rounds_go_on_while_the_clock_rises_or_a_probe_is_disturbed() {
        let mut rounds = Rounds::default();
        let speeds = [[1.0, 1.0], [2.0, 2.0], [3.0, 3.0], [3.0, 1.0], [3.1, 2.9]];
        let steady = speeds.map(|[f32, int8]| {
            rounds.add([f32, 0.0, int8, 0.0]);
            rounds.is_steady
        });
        assert_eq!(steady, [false, false, false, false, true]);
        assert_eq!(rounds.best, [3.1, 0.0, 3.0, 0.0]);
    }
}
