//! The shaders that any device would get, through compilers that need no device.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;
use std::sync::Mutex;

use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use rayon::prelude::*;
use serde_json::json;

use super::adapters::RandomAdapter;
use super::devices::{PORTABLE, every_caps};
use super::drafts::{QWEN3_5, WITH_DRAFTS, own_draft};
use super::fixture::{Fixture, exact, load};
use super::random_models::{abridged_checkpoint, random_checkpoint, variants_of};
use crate::engine::PoolingEngine;
use crate::engine::runner::{ForwardMode, PlanKey};
use crate::gpu::{Caps, Cooperative, Target, Variant, probe_variants};
use crate::kernels::{
    Bucket, Causality, Epilogue, Format, Heads, KvCache, MAX_CONV_KERNEL, MAX_DELTA_HEAD_SIZE, MAX_EXPERTS,
    MAX_EXPERTS_PER_TOKEN, MAX_HEAD_SIZE, MAX_INDEX_HEAD_SIZE, MAX_INDEX_TOP_K, MAX_KV_LORA_RANK,
    MAX_MLP_ROUTER_CLASSES, MAX_MLP_ROUTER_WIDTH, MAX_ROPE_HEAD_DIM, MAX_STATE_SIZE, MatmulInput, Matrix, PlanConfig,
    QUERIES, Recorder, Workspace, flash_attention, library, matmul,
};
use crate::testing::{buckets, entries, gpu, released_configs};
use crate::weights::grouped_formats;
use crate::{Checkpoint, EngineOptions, KvFormat, Precision, Quant};

/// Where the check that runs a browser's compiler looks.
const BROWSER_FOLDER: &str = "target/tmp/shaders";

const ROUNDINGS: [(Precision, KvFormat); 3] =
    [(Precision::Fast, KvFormat::F16), (Precision::Fast, KvFormat::Q8), (Precision::Exact, KvFormat::F32)];

const PORTABLE_BUFFERS: usize = 8;

static FILES_READ: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

fn watched_library(path: &str) -> Option<&'static str> {
    FILES_READ.lock().unwrap().insert(format!("{path}.wgsl"));
    library(path)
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
        self.add_loaded(checkpoint, &EngineOptions { quant, ..exact() });
    }

    fn add_loaded(&mut self, checkpoint: &Checkpoint, options: &EngineOptions) {
        let model = &mut load(checkpoint, options).runner.model;
        let mode = if options.adapters.is_empty() { ForwardMode::Base } else { ForwardMode::Lora };
        let keys =
            buckets().into_iter().flat_map(|bucket| [PlanKey::Layers(bucket, mode), PlanKey::Head(bucket, mode)]);
        let keys = keys.chain([PlanKey::Head(Bucket::of(1), ForwardMode::LastRowsOnly)]);
        let for_speculation =
            buckets().into_iter().flat_map(|bucket| model.speculation_keys(bucket)).collect::<Vec<_>>();
        let keys = keys.chain(for_speculation.into_iter().filter(|_| options.draft.is_some()));
        for key in keys.chain([PlanKey::Sample, PlanKey::Logprobs, PlanKey::CopyPages, PlanKey::CopyRings]) {
            for caps in every_caps() {
                for (precision, kv_format) in ROUNDINGS {
                    model.assume(caps, precision);
                    model.assume_kv_format(kv_format);
                    self.add(caps, model.record(key).unwrap().variants());
                }
            }
        }
    }

    fn add_every_quant(&mut self, checkpoint: &Checkpoint) {
        Quant::ALL.into_iter().for_each(|quant| self.add_model(checkpoint, quant));
    }

    /// Fixtures are stored in bf16, so random weights stand in for the other float formats.
    fn add_other_floats(&mut self, fixture: &Fixture) {
        for dtype in ["float16", "float32"] {
            let config = fixture.folder.join("config.json");
            let (_folder, checkpoint) = random_checkpoint(&config, &json!({"dtype": dtype}), None);
            self.add_model(&checkpoint, Quant::None);
        }
    }

    /// The workgroup memory of routers, of recurrent layers, of latent attention and of indexers follows these sizes.
    fn add_largest_sizes(&mut self) {
        let nemotron = json!({"n_routed_experts": MAX_EXPERTS, "num_experts_per_tok": MAX_EXPERTS_PER_TOKEN, "ssm_state_size": MAX_STATE_SIZE});
        let zaya = json!({
            "num_experts": MAX_MLP_ROUTER_CLASSES - 1,
            "router_hidden_size": MAX_MLP_ROUTER_WIDTH,
            "head_dim": 128,
            "cca_time1": MAX_CONV_KERNEL,
        });
        let glm5 = json!({
            "num_attention_heads": 16,
            "kv_lora_rank": MAX_KV_LORA_RANK,
            "qk_rope_head_dim": MAX_ROPE_HEAD_DIM,
            "index_head_dim": MAX_INDEX_HEAD_SIZE,
            "index_topk": MAX_INDEX_TOP_K,
        });
        let sarvam = json!({"num_experts": MAX_EXPERTS, "num_experts_per_tok": MAX_EXPERTS_PER_TOKEN, "n_group": MAX_EXPERTS / 2,
            "topk_group": MAX_EXPERTS_PER_TOKEN, "score_function": "softmax"});
        for (name, changes) in
            [("nemotron-h-moe", nemotron), ("zaya-native", zaya), ("glm5-base", glm5), ("sarvam-moe", sarvam)]
        {
            let config = Fixture::named(name).folder.join("config.json");
            let (_folder, checkpoint) = random_checkpoint(&config, &changes, Some(2));
            self.add_model(&checkpoint, Quant::None);
        }
    }

    /// DeltaNet's workgroups follow both sizes of its heads, and its step has the most threads with values of 128.
    fn add_delta_net_sizes(&mut self) {
        let config = Fixture::named(QWEN3_5[0]).folder.join("config.json");
        for size in [4, 128, MAX_DELTA_HEAD_SIZE] {
            let changes =
                json!({"linear_key_head_dim": size, "linear_value_head_dim": size, "linear_value_head_order": "tiled"});
            let (_folder, checkpoint) = random_checkpoint(&config, &changes, Some(1));
            self.add_model(&checkpoint, Quant::None);
        }
    }

    /// Each grouped format meets every kind of device, and the buckets take turns.
    fn add_grouped_formats(&mut self) {
        for (first_turn, format) in grouped_formats().into_iter().enumerate() {
            let matrix = Matrix::allocate(gpu(), "a matrix", Format::Grouped(format), 64, 4096).unwrap();
            for (caps, bucket) in every_caps().into_iter().zip(buckets().into_iter().cycle().skip(first_turn)) {
                let mut workspace = Workspace::new(gpu(), 1).unwrap();
                let mut recorder = Recorder::new(&mut workspace, PlanConfig::new(caps, Precision::Fast, bucket));
                let [input, output] = [4096, 64].map(|width| recorder.tensor(&QUERIES, width).unwrap());
                let input = &mut MatmulInput::plain(&input).at_outputs();
                matmul(&mut recorder, &matrix, input, Epilogue::Store, &output).unwrap();
                self.add(caps, recorder.variants());
            }
        }
    }

    fn add_pooling_models(&mut self) {
        for (name, caps) in ["bert", "qwen3", "bert-reranker"].into_iter().cycle().zip(every_caps()) {
            let checkpoint = pollster::block_on(Checkpoint::open(format!("tests/embedding/{name}"))).unwrap();
            self.add(caps, &pollster::block_on(PoolingEngine::variants(&checkpoint, &EngineOptions::default(), caps)));
        }
    }

    /// Attention's workgroup memory follows the head size, and a config may give any.
    fn add_head_sizes(&mut self) {
        let pool = gpu().buffer("a pool", 16).unwrap();
        for size in (4..=MAX_HEAD_SIZE).step_by(4) {
            let mut workspace = Workspace::new(gpu(), 1).unwrap();
            let mut recorder =
                Recorder::new(&mut workspace, PlanConfig::new(PORTABLE, Precision::Exact, Bucket::Large));
            let queries = recorder.tensor(&QUERIES, size).unwrap();
            let heads = Heads { query: 1, kv: 1, size, window: None };
            flash_attention(
                &mut recorder,
                &queries,
                heads,
                KvCache { keys: &pool, values: &pool },
                Causality::Causal,
                None,
            )
            .unwrap();
            self.add(PORTABLE, recorder.variants());
        }
    }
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

/// Returns a shader's storage buffers, and its bytes of workgroup memory.
fn resources(module: &naga::Module) -> (usize, u32) {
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
    (buffers, workgroup_bytes)
}

fn check_default_limits(variant: &Variant, module: &naga::Module) {
    let (buffers, workgroup_bytes) = resources(module);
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
    Fixture::all().for_each(|fixture| collection.add_every_quant(&fixture.checkpoint()));
    Fixture::one_of_each_family().for_each(|fixture| collection.add_other_floats(&fixture));
    for fixture in Fixture::one_of_each_family() {
        let adapter = RandomAdapter::new(&fixture, 0, 1.0);
        collection.add_loaded(&fixture.checkpoint(), &EngineOptions { adapters: vec![adapter.files], ..exact() });
    }
    for fixture in WITH_DRAFTS.into_iter().chain([QWEN3_5[0]]).map(Fixture::named) {
        collection.add_loaded(&fixture.checkpoint(), &EngineOptions { draft: Some(own_draft(&fixture)), ..exact() });
    }
    for name in ["gptq-act-order", "mlx-experts"] {
        collection.add_model(&Fixture::release(name).checkpoint(), Quant::None);
    }
    // The fixtures' shapes are many, and too small to come near a limit.
    collection.portable.clear();
    for config in released_configs() {
        let (_folder, checkpoint) = abridged_checkpoint(&config);
        collection.add_every_quant(&checkpoint);
    }
    collection.add_largest_sizes();
    collection.add_delta_net_sizes();
    collection.add_grouped_formats();
    collection.add_head_sizes();
    collection.add_pooling_models();
    collection.add(
        PORTABLE,
        &["util/random_init", "util/bandwidth_copy", "device/count_pass", "device/copy"].map(Variant::new),
    );
    for caps in every_caps() {
        collection.add(caps, probe_variants(caps).iter().flatten().map(|(variant, _)| variant));
    }
    let fixture = Fixture::named("deepseek-v3");
    let prompts = [fixture.ids[..2].to_vec()];
    pollster::block_on(crate::calibrate(gpu(), &fixture.checkpoint(), &prompts, &mut |_| (), &mut || ())).unwrap();
    collection.add(PORTABLE, gpu().compiled_variants().iter().filter(|variant| variant.file == "matmul/input_squares"));
    // It runs while a plan is recorded, and is no part of one.
    collection.add(PORTABLE, gpu().compiled_variants().iter().filter(|variant| variant.file == "mla/absorb_kv_b_proj"));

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

#[test]
fn on_metal_a_kernel_with_a_barrier_has_two_subgroups() {
    let apple = Caps {
        subgroups: true,
        packed_f16: true,
        cooperative: Some(Cooperative { side: 8, subgroup_threads: 32, vec4_pointers: false }),
        filling_workgroups: 64,
        min_barrier_threads: 64,
        binding_bytes: 1 << 31,
        workgroup_bytes: 32 << 10,
        workgroup_threads: 1024,
        ..PORTABLE
    };
    let mut narrow = BTreeMap::new();
    for config in released_configs() {
        let variants = variants_of(&config, Quant::Q4, apple).into_iter();
        narrow.extend(variants.filter(|it| it.threads().is_some_and(|threads| threads < 64)).map(|it| (it.file, it)));
    }
    narrow.retain(|_, variant| variant.link(library, Target::Cpu).unwrap().wgsl.contains("Barrier"));
    assert!(narrow.is_empty(), "{narrow:?}");
}

#[test]
fn the_widest_heads_get_cooperative_matrices_within_workgroup_memory() {
    for (side, subgroup_threads, workgroup_bytes) in [(16, 32, 48 << 10), (16, 64, 64 << 10), (8, 32, 32 << 10)] {
        let cooperative = Some(Cooperative { side, subgroup_threads, vec4_pointers: side == 16 });
        let roomy = Caps { subgroups: true, binding_bytes: 1 << 31, workgroup_threads: 1024, ..PORTABLE };
        let caps = Caps { cooperative, workgroup_bytes, ..roomy };
        let variants = variants_of(Path::new("models/gemma-4-12b.json"), Quant::Q4, caps);
        assert!(variants.iter().all(|variant| !variant.file.ends_with("_tiled")), "{caps:?}");
        for variant in variants.iter().filter(|variant| variant.file == "attention/flash_attention_coopmat") {
            assert!(resources(&parse(variant).0).1 <= workgroup_bytes, "{variant:?}");
        }
    }
}
