//! Learns which of a device's features are really fast, and how large the device is.
//!
//! The driver's word counts where it gives one, and else a [`timing`]. Outside a browser the timing is stored, so a
//! device gets the same kernels in every run until its driver changes.

#[cfg(not(target_arch = "wasm32"))]
use super::disk_cache;
use super::driver::{DriverReport, Int8};
use super::timing::{self, ArithmeticRates};
use super::{Caps, Gpu};
use crate::Result;

/// Real int8 runs at 2 to 4 times the rate of f32, and emulated int8 at two thirds of it or less.
const FAST_INT8: f64 = 0.8;
/// f16 runs at 1/2 to 2 times the rate of f32, or else at 1/64 of it. Even where it is no faster, it saves a GEMM half of
/// its registers and of its loads from workgroup memory.
const FAST_F16: f64 = 0.25;
/// Real matrices at least keep up with the vector units' best, and emulated ones reach half of it at most.
const FAST_MATRICES: f64 = 0.65;
/// A compute unit has 128 lanes. They are taken to run at only 1 GHz, since the GPU may have been idle.
const COMPUTE_UNIT_RATE: f64 = 128e9;

#[cfg(not(target_arch = "wasm32"))]
const CACHE_KIND: &str = "gpu-rates-1";

/// Returns the workgroups that fill so many compute units, in a few steps.
fn filling_workgroups(compute_units: u32) -> u32 {
    (4 * compute_units.clamp(16, 128)).next_power_of_two()
}

/// Returns `offered` without the features that are slow, and with the device's size.
fn judge(offered: Caps, driver: DriverReport, rates: Option<ArithmeticRates>) -> Caps {
    let timed_units = rates.map(|rates| (rates.f32 / COMPUTE_UNIT_RATE) as u32);
    let size = driver.compute_units.or(timed_units).map_or(offered.filling_workgroups, filling_workgroups);
    let says_int8 = driver.int8 == Int8::Fast;
    let Some(rates) = rates else {
        return Caps { packed_dot: offered.packed_dot && says_int8, filling_workgroups: size, ..offered };
    };
    // Giving up a real feature costs more than keeping an emulated one, so a noisy timing has to be clearer.
    let reaches = |rate: f64, bar: f64| rate >= if rates.is_noisy { bar / 2.0 } else { bar };
    let vector_rate = rates.f32.max(rates.int8);
    let has_fast_matrices = driver.is_apple_silicon || reaches(rates.matrices, FAST_MATRICES * vector_rate);
    Caps {
        packed_dot: offered.packed_dot && (says_int8 || reaches(rates.int8, FAST_INT8 * rates.f32)),
        packed_f16: offered.packed_f16 && reaches(rates.f16, FAST_F16 * rates.f32),
        cooperative: offered.cooperative.filter(|_| has_fast_matrices),
        filling_workgroups: size,
        ..offered
    }
}

/// A device whose features have yet to be judged.
pub(super) struct Unjudged {
    offered: Caps,
    driver: DriverReport,
    /// All that the rates depend on.
    #[cfg(not(target_arch = "wasm32"))]
    key: String,
}

impl Unjudged {
    pub fn new(physical: &wgpu::Adapter, features: wgpu::Features, limits: &wgpu::Limits) -> Self {
        let driver = DriverReport::of(physical);
        let offered = Caps::offered(physical, driver, features, limits);
        #[cfg(not(target_arch = "wasm32"))]
        let key = {
            let wgpu::AdapterInfo { name, device, backend, .. } = physical.get_info();
            format!("{name} {device} {backend} {} {:?}", super::driver::name(physical), timing::probe_variants(offered))
        };
        Self {
            offered,
            driver,
            #[cfg(not(target_arch = "wasm32"))]
            key,
        }
    }

    pub fn caps(&self, rates: Option<ArithmeticRates>) -> Caps {
        judge(self.offered, self.driver, rates)
    }

    /// Returns the rates that an earlier run has stored.
    pub fn stored_rates(&self) -> Option<ArithmeticRates> {
        #[cfg(not(target_arch = "wasm32"))]
        if let Some(stored) = disk_cache::read(CACHE_KIND, &self.key) {
            return serde_json::from_slice(&stored).ok();
        }
        None
    }

    /// Times the device, unless it is a CPU, and stores the result if nothing disturbed it.
    pub async fn time(&self, gpu: &Gpu) -> Result<Option<ArithmeticRates>> {
        if self.offered.software {
            return Ok(None);
        }
        let timing = timing::measure(gpu, self.offered).await.inspect_err(|fault| log::debug!("no timing: {fault}"));
        // Whether a device that cannot be timed works at all is for the self-check to say.
        let Ok(Some(rates)) = timing else { return gpu.check().map(|()| None) };
        log::debug!("{}: {rates:?}", gpu.summary().name);
        #[cfg(not(target_arch = "wasm32"))]
        if !rates.is_noisy
            && let Ok(contents) = serde_json::to_vec(&rates)
        {
            disk_cache::write(CACHE_KIND, &self.key, &contents);
        }
        Ok(Some(rates))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::Cooperative;

    /// Returns whether int8, f16 and matrices are kept, and the size, for rates in T multiply-adds a second.
    fn verdict(int8: Int8, compute_units: Option<u32>, rates: Option<[f64; 4]>) -> ([bool; 3], u32) {
        let offered = Caps {
            packed_dot: int8 != Int8::SlowOrAbsent,
            packed_f16: true,
            cooperative: Some(Cooperative { side: 16, subgroup_threads: 32, vec4_pointers: true }),
            filling_workgroups: 256,
            ..crate::testing::gpu().caps()
        };
        let rates = rates.map(|rates| {
            let [f32, f16, int8, matrices] = rates.map(|rate| rate * 1e12);
            ArithmeticRates { f32, f16, int8, matrices, is_noisy: false }
        });
        let caps = judge(offered, DriverReport { int8, compute_units, is_apple_silicon: false }, rates);
        ([caps.packed_dot, caps.packed_f16, caps.cooperative.is_some()], caps.filling_workgroups)
    }

    #[test]
    fn emulated_features_are_dropped_and_real_ones_kept() {
        // A data-centre card, at its full clock and at a third of it.
        assert_eq!(verdict(Int8::Fast, Some(132), Some([33.0, 66.0, 66.0, 300.0])), ([true; 3], 512));
        assert_eq!(verdict(Int8::Offered, None, Some([11.0, 22.0, 22.0, 100.0])), ([true; 3], 512));
        // Matrices that only keep up with int8, and ones that are emulated in f16.
        assert_eq!(verdict(Int8::Fast, Some(28), Some([6.4, 6.4, 12.8, 12.8])), ([true; 3], 128));
        assert_eq!(verdict(Int8::Fast, Some(60), Some([8.0, 16.0, 32.0, 16.0])), ([true, true, false], 256));
        // Emulated int8, and slow f16.
        assert_eq!(verdict(Int8::Offered, None, Some([1.3, 1.3, 0.3, 0.0])), ([false, true, false], 64));
        assert_eq!(verdict(Int8::Offered, None, Some([2.2, 0.03, 8.8, 0.0])), ([true, false, false], 128));
    }

    #[test]
    fn a_noisy_timing_gives_up_only_what_is_clearly_slow() {
        let offered = Caps { packed_dot: true, packed_f16: true, ..crate::testing::gpu().caps() };
        let driver = DriverReport { int8: Int8::Offered, compute_units: None, is_apple_silicon: false };
        let keeps_int8 = |int8, is_noisy| {
            judge(offered, driver, Some(ArithmeticRates { f32: 11.2, int8, is_noisy, ..Default::default() })).packed_dot
        };
        assert_eq!([keeps_int8(4.8, false), keeps_int8(4.8, true), keeps_int8(2.8, true)], [false, true, false]);
    }

    #[test]
    fn without_a_timing_only_the_drivers_word_counts() {
        assert_eq!(verdict(Int8::Fast, Some(8), None), ([true; 3], 64));
        assert_eq!(verdict(Int8::Offered, None, None), ([false, true, true], 256));
    }
}
