//! The shaders that any device would get, through compilers that need no device.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;
use std::sync::Mutex;

use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use pollster::block_on;
use rayon::prelude::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::fixture::{Fixture, exact, load};
use crate::engine::plans::Part;
use crate::gpu::{Caps, Cooperative, Target, Variant};
use crate::kernels::{Bucket, Heads, KvCache, MAX_HEAD_SIZE, Recorder, Workspace, library};
use crate::testing::{buckets, changed_config, entries, gpu, released_configs};
use crate::{Checkpoint, EngineOptions, Precision, Quant};

/// Where the check that runs a browser's compiler looks.
const BROWSER_FOLDER: &str = "target/tmp/shaders";

/// WebGPU's default limits.
const PORTABLE: Caps = Caps {
    subgroups: false,
    packed_dot: false,
    cooperative: None,
    software: false,
    binding_bytes: 128 << 20,
    workgroup_bytes: 16 << 10,
    workgroup_threads: 256,
};
const PORTABLE_BUFFERS: usize = 8;

static FILES_READ: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

fn watched_library(path: &str) -> Option<&'static str> {
    FILES_READ.lock().unwrap().insert(format!("{path}.wgsl"));
    library(path)
}

fn every_caps() -> Vec<Caps> {
    let mut all = Vec::new();
    for software in [false, true] {
        for (subgroups, packed_dot) in [(false, false), (true, false), (false, true), (true, true)] {
            all.push(Caps { software, subgroups, packed_dot, ..PORTABLE });
        }
        let roomy = Caps { subgroups: true, packed_dot: true, workgroup_bytes: 32 << 10, software, ..PORTABLE };
        all.extend([8, 16].map(|side| Caps {
            cooperative: Some(Cooperative { side, subgroup_threads: 32, quad_pointers: side == 16 }),
            ..roomy
        }));
    }
    all
}

#[derive(Default)]
struct Collection {
    /// The first variant of each kind.
    kinds: BTreeMap<String, Variant>,
    /// Every shape that a GPU with no optional feature gets.
    portable: HashSet<Variant>,
}

impl Collection {
    fn add<'a>(&mut self, caps: Caps, variants: impl IntoIterator<Item = &'a Variant>) {
        for variant in variants {
            self.kinds.entry(variant.kind()).or_insert_with(|| variant.clone());
            if caps == PORTABLE {
                self.portable.insert(variant.clone());
            }
        }
    }

    fn add_model(&mut self, checkpoint: &Checkpoint, quant: Quant) {
        let mut plans = load(checkpoint, &EngineOptions { quant, ..exact() }).runner.plans;
        let parts = buckets().into_iter().flat_map(|bucket| [Part::Body(bucket), Part::Head(bucket)]);
        for part in parts.chain([Part::Sample]) {
            for caps in every_caps() {
                for precision in [Precision::Fast, Precision::Exact] {
                    plans.assume(caps, precision);
                    self.add(caps, plans.record(part).unwrap().variants());
                }
            }
        }
    }

    /// One layer and a small vocabulary have the same kernels as the whole, and take a fraction of the memory.
    fn add_released_model(&mut self, config: &Path) {
        let (_folder, checkpoint) = random_checkpoint(config, &json!({"vocab_size": 2048}), Some(1));
        Quant::ALL.into_iter().for_each(|quant| self.add_model(&checkpoint, quant));
    }

    /// Fixtures are stored in bf16, so random weights stand in for the other float formats.
    fn add_fixture(&mut self, fixture: &Fixture) {
        Quant::ALL.into_iter().for_each(|quant| self.add_model(&fixture.checkpoint(), quant));
        for dtype in ["float16", "float32"] {
            let config = fixture.folder.join("config.json");
            let (_folder, checkpoint) = random_checkpoint(&config, &json!({"dtype": dtype}), None);
            self.add_model(&checkpoint, Quant::None);
        }
    }

    /// Attention's workgroup memory follows the head size, and a config may give any.
    fn add_head_sizes(&mut self) {
        let pool = gpu().buffer("a pool", 16).unwrap();
        for size in (4..=MAX_HEAD_SIZE).step_by(4) {
            let mut workspace = Workspace::new(gpu(), 1).unwrap();
            let mut recorder = Recorder::new(&mut workspace, PORTABLE, Precision::Exact, Bucket::Many);
            let queries = recorder.tensor("queries", size).unwrap();
            let heads = Heads { query: 1, kv: 1, size, window: None };
            recorder.attend(&queries, heads, KvCache { keys: &pool, values: &pool }).unwrap();
            self.add(PORTABLE, recorder.variants());
        }
    }
}

/// It lasts as long as the folder.
fn random_checkpoint(config: &Path, changes: &Value, layers: Option<u32>) -> (TempDir, Checkpoint) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("config.json");
    std::fs::write(&file, changed_config(config, changes)).unwrap();
    (folder, block_on(Checkpoint::random(&file, layers)).unwrap())
}

fn parse(variant: &Variant) -> (naga::Module, String) {
    let wgsl = variant.link(watched_library, Target::Gpu).unwrap().wgsl;
    let module = naga::front::wgsl::parse_str(&wgsl);
    (module.unwrap_or_else(|fault| panic!("{variant:?}: {}", fault.emit_to_string(&wgsl))), wgsl)
}

fn validate(variant: &Variant, module: &naga::Module, capabilities: Capabilities) -> ModuleInfo {
    let outcome = Validator::new(ValidationFlags::all(), capabilities).validate(module);
    outcome.unwrap_or_else(|fault| panic!("{variant:?}: {fault:?}"))
}

fn check_default_limits(variant: &Variant, module: &naga::Module) {
    let (mut buffers, mut workgroup_bytes) = (0, 0);
    for (_, global) in module.global_variables.iter() {
        match global.space {
            naga::AddressSpace::Storage { .. } => buffers += 1,
            naga::AddressSpace::WorkGroup => {
                workgroup_bytes += module.types[global.ty].inner.size(module.to_ctx()).next_multiple_of(16);
            }
            _ => {}
        }
    }
    let threads: u32 = module.entry_points[0].workgroup_size.iter().product();
    assert!(buffers <= PORTABLE_BUFFERS, "{buffers} storage buffers in {variant:?}");
    assert!(workgroup_bytes <= PORTABLE.workgroup_bytes, "{workgroup_bytes} bytes of workgroup memory in {variant:?}");
    assert!(threads <= PORTABLE.workgroup_threads, "{threads} threads in {variant:?}");
}

fn translate(kind: &str, variant: &Variant) {
    let (module, wgsl) = parse(variant);
    let info = validate(variant, &module, Capabilities::all());
    let options = msl::Options { lang_version: (2, 4), ..Default::default() };
    let (_, metal) = msl::write_string(&module, &info, &options, &Default::default())
        .unwrap_or_else(|fault| panic!("{kind} in MSL: {fault}"));
    assert!(metal.entry_point_names.iter().all(Result::is_ok), "{kind} in MSL: {:?}", metal.entry_point_names);
    if wgsl.contains("wgpu_cooperative_matrix") {
        return;
    }
    let options = hlsl::Options { shader_model: hlsl::ShaderModel::V6_4, ..Default::default() };
    let direct3d = hlsl::Writer::new(String::new(), &options, &Default::default())
        .write(&module, &info, None)
        .unwrap_or_else(|fault| panic!("{kind} in HLSL: {fault}"));
    assert!(direct3d.entry_point_names.iter().all(Result::is_ok), "{kind} in HLSL: {:?}", direct3d.entry_point_names);
    check_default_limits(variant, &module);
    let for_browsers = variant.link(library, Target::Browser).unwrap().wgsl;
    std::fs::write(format!("{BROWSER_FOLDER}/{kind}.wgsl"), for_browsers).unwrap();
}

fn files_under(folder: &Path) -> Vec<String> {
    let name = |path: &Path| path.strip_prefix("shaders").unwrap().to_string_lossy().replace('\\', "/");
    entries(folder).iter().flat_map(|path| if path.is_dir() { files_under(path) } else { vec![name(path)] }).collect()
}

#[test]
fn shader_variants() {
    let mut collection = Collection::default();
    released_configs().iter().for_each(|config| collection.add_released_model(config));
    Fixture::all().for_each(|fixture| collection.add_fixture(&fixture));
    collection.add_head_sizes();
    collection.add(PORTABLE, &["noise", "copy"].map(Variant::new));

    if Path::new(BROWSER_FOLDER).exists() {
        std::fs::remove_dir_all(BROWSER_FOLDER).unwrap();
    }
    std::fs::create_dir_all(BROWSER_FOLDER).unwrap();
    collection.kinds.par_iter().for_each(|(kind, variant)| translate(kind, variant));
    collection.portable.par_iter().for_each(|variant| {
        let (module, _) = parse(variant);
        validate(variant, &module, Capabilities::default());
        check_default_limits(variant, &module);
    });

    let read = FILES_READ.lock().unwrap();
    let unread: Vec<String> =
        files_under(Path::new("shaders")).into_iter().filter(|file| !read.contains(file)).collect();
    assert!(unread.is_empty(), "no variant reaches {unread:?}");
}
