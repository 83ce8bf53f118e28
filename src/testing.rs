//! What the tests share: the device, its kernel paths, seeded values and the measure of error.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use crate::config::{Config, TEXT_SECTION};
use crate::gpu::{Caps, Cooperative};
use crate::kernels::Bucket;
use crate::weights::uniform;
use crate::{Gpu, GpuOptions};

/// All tests share one device, so that each shader variant is compiled once.
pub fn gpu() -> &'static Gpu {
    static GPU: LazyLock<Gpu> = LazyLock::new(|| pollster::block_on(Gpu::open(&GpuOptions::default())).unwrap());
    &GPU
}

/// Returns each choice of kernels that the device can run, with its name.
///
/// The last two have a GPU's shapes on a CPU, and a CPU's on a GPU. The last also has the least
/// workgroup size of Metal. They leave out cooperative matrices, over whose
/// large tiles a software compiler hangs.
pub fn paths() -> Vec<(&'static str, Caps)> {
    let offered = gpu().caps();
    let (plain, software) = (offered.plain(), !offered.software);
    // A driver may make its subgroups smaller than the largest size that it reports, as AMD's can.
    let wide = offered.cooperative.map(|it| Cooperative { subgroup_threads: (2 * it.subgroup_threads).min(64), ..it });
    distinct([
        ("plain", plain),
        ("subgroups", Caps { subgroups: offered.subgroups, ..plain }),
        ("int8 dot", Caps { packed_dot: offered.packed_dot, ..plain }),
        ("f16", Caps { packed_f16: offered.packed_f16, ..plain }),
        ("cooperative", Caps { packed_dot: false, ..offered }),
        ("cooperative, wide subgroups", Caps { packed_dot: false, cooperative: wide, ..offered }),
        ("other shapes, plain", Caps { software, ..plain }),
        ("other shapes, subgroups", Caps { software, cooperative: None, min_barrier_threads: 64, ..offered }),
    ])
}

/// Returns the paths that differ for a kernel with no matmul in it.
pub fn paths_without_products() -> Vec<(&'static str, Caps)> {
    distinct(
        paths()
            .into_iter()
            .map(|(name, caps)| (name, Caps { packed_dot: false, packed_f16: false, cooperative: None, ..caps })),
    )
}

fn distinct(paths: impl IntoIterator<Item = (&'static str, Caps)>) -> Vec<(&'static str, Caps)> {
    let mut kept: Vec<(&str, Caps)> = Vec::new();
    for (name, caps) in paths {
        if kept.iter().all(|(_, earlier)| *earlier != caps) {
            kept.push((name, caps));
        }
    }
    kept
}

pub fn buckets() -> Vec<Bucket> {
    Bucket::all().collect()
}

/// Lists a folder in order. A relative path starts at the working directory, so a test binary can be moved.
pub fn entries(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let folder = folder.as_ref();
    let listing = folder.read_dir().unwrap_or_else(|cause| panic!("{}: {cause}", folder.display()));
    let mut entries: Vec<PathBuf> = listing.map(|entry| entry.unwrap().path()).collect();
    assert!(!entries.is_empty(), "{} is empty", folder.display());
    entries.sort();
    entries
}

/// Lists the configs of released models.
pub fn released_configs() -> Vec<PathBuf> {
    let is_config = |path: &PathBuf| path.extension() == Some("json".as_ref()) && !path.ends_with("catalogue.json");
    entries("models").into_iter().filter(is_config).collect()
}

/// Reads a config as Python writes it, which may not be valid JSON.
pub fn read_config(file: impl AsRef<Path>) -> serde_json::Value {
    Config::parse("config.json", std::fs::read(file).unwrap()).unwrap().into()
}

/// Reads the part of a config that describes the language model.
pub fn read_text_config(file: impl AsRef<Path>) -> serde_json::Value {
    let config = read_config(file);
    config.get(TEXT_SECTION).unwrap_or(&config).clone()
}

/// Returns the config in `file`, with the keys of `changes` replaced. Where it has a `text_config` they are replaced
/// there, but for those that only the top level has.
pub fn changed_config(file: impl AsRef<Path>, changes: &serde_json::Value) -> String {
    let mut config = read_config(file);
    for (key, value) in changes.as_object().unwrap() {
        let is_inner =
            config.get(TEXT_SECTION).is_some_and(|text| text.get(key).is_some() || config.get(key).is_none());
        let section = if is_inner { &mut config[TEXT_SECTION] } else { &mut config };
        section[key] = value.clone();
    }
    config.to_string()
}

/// Values that depend only on a seed.
pub struct Random(Box<dyn Iterator<Item = f32>>);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(Box::new(uniform(seed, [0.0, 1.0])))
    }

    pub fn within(&mut self, range: Range<usize>) -> usize {
        range.start + (f64::from(self.fraction()) * range.len() as f64) as usize
    }

    pub fn chance(&mut self, probability: f32) -> bool {
        self.fraction() < probability
    }

    pub fn pick<T: Clone>(&mut self, assignments: &[T]) -> T {
        assignments[self.within(0..assignments.len())].clone()
    }

    /// Returns values that are uniform between `-size` and `size`.
    pub fn values(&mut self, count: usize, size: f32) -> Vec<f32> {
        (0..count).map(|_| (2.0 * self.fraction() - 1.0) * size).collect()
    }

    pub fn rows(&mut self, rows: usize, width: u32, size: f32) -> Vec<Vec<f32>> {
        (0..rows).map(|_| self.values(width as usize, size)).collect()
    }

    pub fn tokens(&mut self, count: usize, vocab_size: usize) -> Vec<u32> {
        (0..count).map(|_| self.within(0..vocab_size) as u32).collect()
    }

    /// Returns the numbers under `count`, in any order.
    pub fn shuffled(&mut self, count: usize) -> Vec<u32> {
        let mut numbers: Vec<u32> = (0..count as u32).collect();
        (0..count).for_each(|index| numbers.swap(index, self.within(index..count)));
        numbers
    }

    fn fraction(&mut self) -> f32 {
        self.0.next().unwrap()
    }
}

pub fn widened(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

/// Returns `‖found − expected‖ / ‖expected − centre‖`, which is infinite if `found` has a NaN.
pub fn relative_error(found: &[f32], expected: &[f64], centre: f64) -> f64 {
    assert_eq!(found.len(), expected.len());
    let distance: f64 =
        found.iter().zip(expected).map(|(found, expected)| (f64::from(*found) - expected).powi(2)).sum();
    let size: f64 = expected.iter().map(|expected| (expected - centre).powi(2)).sum();
    if distance.is_nan() { f64::INFINITY } else { (distance / size.max(f64::MIN_POSITIVE)).sqrt() }
}
