//! LoRA adapters against the same model with the adapter merged into its weights.

use std::collections::BTreeMap;
use std::path::Path;

use pollster::block_on;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::fixture::*;
use crate::testing::{Random, changed_config};
use crate::weights::EditedFiles;
use crate::{Checkpoint, Engine, EngineOptions, Precision, Prompt, Quant, Request};

const ALPHA: f32 = 3.0;
const LENGTH: usize = 24;

/// Shapes and values by name.
type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

pub struct RandomAdapter {
    pub files: Checkpoint,
    /// For each adapted module: its name, the tensor of its weights, and what is added to those.
    updates: Vec<(String, String, Vec<f32>)>,
    folder: TempDir,
}

impl RandomAdapter {
    /// Makes an adapter on the fraction `share` of the projections that can have one, with ranks from 1 to 5.
    pub fn new(fixture: &Fixture, seed: u64, share: f32) -> Self {
        let (mut random, mut tensors, mut updates) = (Random::new(seed), Tensors::new(), Vec::new());
        for (module, weight, [rows, columns]) in fixture.spec().builder.weights.lora_modules() {
            if !random.chance(share) {
                continue;
            }
            let rank = random.within(1..6);
            let (down, up) =
                (random.values(rank * columns, (columns as f32).sqrt().recip()), random.values(rows * rank, 0.2));
            let product = |at: usize| {
                (0..rank).map(|r| up[at / columns * rank + r] * down[r * columns + at % columns]).sum::<f32>()
            };
            updates.push((
                module.into(),
                weight.into(),
                (0..rows * columns).map(|at| ALPHA / rank as f32 * product(at)).collect(),
            ));
            tensors.insert(format!("base_model.model.{module}.lora_A.weight"), (vec![rank, columns], down));
            tensors.insert(format!("base_model.model.{module}.lora_B.weight"), (vec![rows, rank], up));
        }
        let folder = tempfile::tempdir().unwrap();
        write(&folder.path().join("adapter_model.safetensors"), &tensors);
        let adapter = Self { files: block_on(Checkpoint::open(folder.path())).unwrap(), updates, folder };
        adapter.configure(&json!({}));
        adapter
    }

    fn configure(&self, changes: &Value) {
        let mut config = json!({"peft_type": "LORA", "lora_alpha": ALPHA, "r": 4});
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        std::fs::write(self.folder.path().join("adapter_config.json"), config.to_string()).unwrap();
    }

    fn merged_logits(&self, fixture: &Fixture) -> Vec<Vec<f32>> {
        let (spec, mut changes) = (fixture.spec(), json!({}));
        let manifest = &spec.builder.weights;
        let base = EditedFiles::dequantised(&fixture.checkpoint(), manifest, &spec.layout(Quant::None).unwrap());
        let mut tensors: Tensors = base
            .tensors
            .into_iter()
            .map(|(name, it)| (manifest.canonical_name(&name), (it.shape, it.values)))
            .collect();
        for (module, weight, update) in &self.updates {
            let (shape, values) = tensors[weight].clone();
            // A tied head gets a tensor of its own.
            let own_weight = format!("{module}.weight");
            if own_weight != *weight {
                changes["tie_word_embeddings"] = false.into();
            }
            tensors.insert(own_weight, (shape, values.iter().zip(update).map(|(old, more)| old + more).collect()));
        }
        let folder = tempfile::tempdir().unwrap();
        write(&folder.path().join("model.safetensors"), &tensors);
        std::fs::write(folder.path().join("config.json"), changed_config(fixture.folder.join("config.json"), &changes))
            .unwrap();
        logits(&mut load(&block_on(Checkpoint::open(folder.path())).unwrap(), &exact()), &fixture.ids[..LENGTH], LENGTH)
    }
}

fn write(file: &Path, tensors: &Tensors) {
    let views = tensors.iter().map(|(name, (shape, values))| {
        (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
    });
    safetensors::serialize_to_file(views, None, file).unwrap();
}

/// The logits of the same prompt under each choice of adapter, all in one batch.
fn side_by_side(engine: &mut Engine, fixture: &Fixture, choices: &[Option<usize>]) -> Vec<Vec<Vec<f32>>> {
    let request = |adapter| Request { adapter, ..Request::logits(Prompt::Ids(fixture.ids[..LENGTH].into())) };
    let ids: Vec<_> = choices.iter().map(|adapter| engine.submit(request(*adapter)).unwrap()).collect();
    let events = remaining_events(engine);
    ids.into_iter().map(|id| Outcome::of(id, &events).logits).collect()
}

#[test]
fn adapters_on_every_projection_and_in_one_batch_equal_merged_weights() {
    let mut modules = String::new();
    for name in
        ["qwen2", "nemotron-h-latent-mtp", "glm5-base", "sarvam-moe", "ricursive-ripple", "zaya-legacy", "qwen35-dense"]
    {
        let fixture = &Fixture::named(name);
        let adapters = [RandomAdapter::new(fixture, 1, 1.0), RandomAdapter::new(fixture, 2, 0.5)];
        modules.extend(adapters[0].updates.iter().map(|(module, ..)| module.as_str()));
        let [full, partial] = adapters.each_ref().map(|adapter| adapter.merged_logits(fixture));
        assert!(errors(&full, &fixture.logits[..LENGTH]).iter().all(|error| *error > 0.05), "{name}: too weak a test");

        let files = adapters.iter().map(|adapter| adapter.files.clone()).collect();
        let mut engine = fixture.load(&EngineOptions { adapters: files, ..exact() });
        for chunk in [512, 6] {
            engine.chunk = chunk;
            let (found, case) =
                (side_by_side(&mut engine, fixture, &[Some(1), None, Some(0)]), format!("{name}, {chunk}"));
            assert_same_logits(&found[0], &partial, &case);
            fixture.assert_matches(&found[1], &case);
            assert_same_logits(&found[2], &full, &case);
        }
    }
    for kind in ["lm_head", "experts.1.", "shared_experts", "fc1_latent_proj", "kv_b_proj", "indexer.wk", "out_proj"] {
        assert!(modules.contains(kind), "no adapter had a {kind}");
    }
}

#[test]
fn an_adapter_adds_the_same_to_quantised_weights() {
    let fixture = &Fixture::named("sarvam-moe");
    let adapter = RandomAdapter::new(fixture, 1, 1.0);
    let run = |precision, chunk, dequantising| {
        let adapters = vec![adapter.files.clone()];
        let options = &EngineOptions { quant: Quant::Q4, precision, chunk, adapters, ..exact() };
        let mut engine = if dequantising { fixture.load_dequantised(options) } else { fixture.load(options) };
        side_by_side(&mut engine, fixture, &[Some(0)]).remove(0)
    };
    let expected = run(Precision::Exact, LENGTH, true);
    assert_same_logits(&run(Precision::Exact, LENGTH, false), &expected, "exact");
    for chunk in [1, LENGTH] {
        let mut errors = errors(&run(Precision::Fast, chunk, false), &expected);
        errors.sort_by(f64::total_cmp);
        assert!(errors[LENGTH / 2] <= super::quantised::INT8_LIMITS[0], "chunks of {chunk}: {errors:?}");
    }
}

#[test]
fn what_would_change_the_maths_is_refused_by_name() {
    let (fixture, other) = (&Fixture::named("llama"), &Fixture::named("nemotron-h-dense"));
    let adapter = RandomAdapter::new(fixture, 0, 1.0);
    let refusal = |fixture: &Fixture| {
        let options = EngineOptions { adapters: vec![adapter.files.clone()], ..exact() };
        block_on(crate::inspect(&fixture.checkpoint(), &options)).unwrap_err().to_string()
    };
    assert!(refusal(other).contains("no such projection"), "{}", refusal(other));
    for (key, value) in [
        ("peft_type", json!("IA3")),
        ("use_dora", json!(true)),
        ("bias", json!("some")),
        ("modules_to_save", json!(["lm_head"])),
        ("lora_alpha", json!(null)),
        ("alpha_pattern", json!({"(": 1})),
    ] {
        adapter.configure(&json!({ key: value }));
        assert!(
            refusal(fixture).starts_with("adapter_config.json") && refusal(fixture).contains(key),
            "{}",
            refusal(fixture)
        );
    }
}

fn check_merged(name: &str) {
    let fixture = &Fixture::named(name);
    let adapter = RandomAdapter::new(fixture, 1, 1.0);
    let expected = adapter.merged_logits(fixture);
    assert!(errors(&expected, &fixture.logits[..LENGTH]).iter().all(|error| *error > 0.05), "{name}: too weak a test");
    let mut engine = fixture.load(&EngineOptions { adapters: vec![adapter.files.clone()], ..exact() });
    let found = side_by_side(&mut engine, fixture, &[None, Some(0)]);
    fixture.assert_matches(&found[0], name);
    assert_same_logits(&found[1], &expected, name);
}

#[test]
fn an_adapter_reaches_shared_keys_per_layer_inputs_and_a_capped_head() {
    check_merged("gemma4-e");
}

#[test]
#[ignore = "slow: scripts/test --all runs it"]
fn an_adapter_equals_merged_weights_in_more_families() {
    ["gemma4-moe", "gpt-oss-mxfp4", "mistral3", "qwen3-moe"].into_iter().for_each(check_merged);
}
