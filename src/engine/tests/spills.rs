//! The kernels of released models, through AMD's compiler. A kernel that spills registers runs several times slower.
//!
//! `scripts/test-radv` runs this on RADV over a stub device. RADV prints a shader's statistics to stderr, so the test
//! compiles in a child process, and reads that.

use std::collections::HashSet;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use pollster::block_on;

use super::random_models::variants_of;
use crate::kernels::library;
use crate::testing::released_configs;
use crate::{Gpu, Quant};

/// Between them, these have every kind of layer, and short rows. With `WARPWEFT_ALL_SHAPES`, every released model is compiled.
const SAMPLE: [&str; 6] =
    ["smollm2-135m", "llama-3.1-8b", "qwen3.5-9b", "nemotron-3-nano-30b-a3b", "glm-5", "zaya1-8b"];
const MARKER: &str = "compiling ";

/// The stub finishes no work, so it cannot be timed as [`Gpu::open`] would.
fn gpu() -> &'static Gpu {
    static GPU: LazyLock<Gpu> = LazyLock::new(|| {
        let physical = block_on(wgpu::Instance::default().request_adapter(&Default::default())).unwrap();
        let (device, queue) = block_on(physical.request_device(&Gpu::device_descriptor(&physical))).unwrap();
        Gpu::from_device(&physical, device, queue)
    });
    &GPU
}

fn compile_each() {
    let is_sweep = std::env::var_os("WARPWEFT_ALL_SHAPES").is_some();
    let sample = SAMPLE.map(|name| PathBuf::from(format!("models/{name}.json"))).to_vec();
    let (configs, quants) =
        if is_sweep { (released_configs(), &Quant::ALL[..]) } else { (sample, &[Quant::None, Quant::Q4][..]) };
    let mut seen = HashSet::new();
    for variant in
        configs.iter().flat_map(|config| quants.iter().flat_map(|quant| variants_of(config, *quant, gpu().caps())))
    {
        // A matmul's registers follow its tile, and hardly its matrix's shape or its epilogue.
        let is_new = seen.insert(if is_sweep { format!("{variant:?}") } else { variant.tiling() });
        if is_new {
            eprintln!("{MARKER}{} {variant:?}", if variant.is_hot() { "hot" } else { "minor" });
            block_on(gpu().compile_ahead(library, [&variant]).finish());
            assert!(!gpu().has_rejected(&variant), "{variant:?} does not compile");
        }
    }
}

#[test]
#[ignore = "scripts/test-radv runs it on AMD's driver"]
fn no_hot_kernel_spills_on_radv() {
    assert!(gpu().summary().driver.contains("radv"), "{:?} is not on RADV", gpu().summary());
    if std::env::var_os("RADV_DEBUG").is_some() {
        return compile_each();
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["no_hot_kernel_spills_on_radv", "--ignored", "--nocapture"]).env("RADV_DEBUG", "shaderstats,nocache");
    let output = child.output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{}", &log[log.rfind(MARKER).unwrap_or(0)..]);

    let (mut hot, mut spills) = (0, String::new());
    for report in log.split(MARKER).filter(|report| report.starts_with("hot")) {
        let number = |name: &str| -> u32 {
            let value = report.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
            value.unwrap_or_else(|| panic!("RADV gave no {name:?} for {report}"))
        };
        hot += 1;
        // Scratch also holds arrays that could not be kept in registers.
        let [registers, spilled, scratch] = ["VGPRs:", "Spilled VGPRs:", "Scratch size:"].map(number);
        if spilled > 0 || scratch > 0 {
            let kernel = report.lines().next().unwrap_or_default();
            spills += &format!("\n{registers} registers, {spilled} spilled, {scratch} bytes of scratch: {kernel}");
        }
    }
    println!("{}: {hot} hot kernels, with {:?}", gpu().summary().name, gpu().summary().features);
    assert!(hot > 20 && spills.is_empty(), "of {hot} hot kernels, these spill:{spills}");
}
