//! Small models with known logits, and ways to run them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use pollster::block_on;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::engine::load::ModelSpec;
use crate::testing::{entries, gpu, read_config, relative_error, widened};
use crate::weights::EditedFiles;
use crate::{Checkpoint, Engine, EngineOptions, Event, FinishReason, Precision, Prompt, Quant, Request, RequestId};

/// The limit on any position's error in exact precision.
pub const EXACT: f64 = 2e-4;
/// f32 may fall on either side of a top-k cut that is closer than this.
const MARGIN: f32 = 2e-5;

pub struct Fixture {
    pub name: String,
    pub folder: PathBuf,
    pub ids: Vec<u32>,
    pub logits: Vec<Vec<f32>>,
    margins: Vec<f32>,
}

impl Fixture {
    pub fn all() -> impl Iterator<Item = Self> {
        entries("tests/fixtures").into_iter().filter(|path| path.is_dir()).map(Self::open)
    }

    /// Groups all fixtures by family. Mistral and the Qwens before 3.5 are Llama with a few switches.
    pub fn families() -> impl Iterator<Item = Vec<Self>> {
        let mut families: BTreeMap<&str, Vec<Self>> = BTreeMap::new();
        for fixture in Self::all() {
            let family = match fixture.spec().model.family {
                "Qwen2" | "Qwen3" | "Qwen3-MoE" | "Mistral" => "Llama",
                "Qwen3.5-MoE" => "Qwen3.5",
                family => family,
            };
            families.entry(family).or_default().push(fixture);
        }
        families.into_values()
    }

    /// Picks the same fixtures for every test, so that their variants are compiled once.
    pub fn one_of_each_family() -> impl Iterator<Item = Self> {
        Self::families().filter_map(|mut family| family.pop())
    }

    pub fn named(name: &str) -> Self {
        Self::open(Path::new("tests/fixtures").join(name))
    }

    /// Lists the quantised releases, which are no family's fixtures.
    pub fn releases() -> impl Iterator<Item = Self> {
        entries("tests/formats").into_iter().filter(|path| path.is_dir()).map(Self::open)
    }

    pub fn release(name: &str) -> Self {
        Self::open(Path::new("tests/formats").join(name))
    }

    fn open(folder: PathBuf) -> Self {
        let bytes = std::fs::read(folder.join("expected.safetensors")).unwrap();
        let tensors = SafeTensors::deserialize(&bytes).unwrap();
        let [ids, logits, margins] = ["input_ids", "logits", "margin"].map(|name| tensors.tensor(name).unwrap());
        let values: Vec<f32> = bytemuck::pod_collect_to_vec(logits.data());
        Self {
            name: folder.file_name().unwrap().to_string_lossy().into(),
            folder,
            ids: bytemuck::pod_collect_to_vec(ids.data()),
            logits: values.chunks(logits.shape()[1]).map(<[f32]>::to_vec).collect(),
            margins: bytemuck::pod_collect_to_vec(margins.data()),
        }
    }

    pub fn checkpoint(&self) -> Checkpoint {
        block_on(Checkpoint::open(&self.folder)).unwrap()
    }

    /// Returns how many keys a position attends to, in a model with sparse attention.
    pub fn selected_keys(&self) -> Option<usize> {
        read_config(self.folder.join("config.json"))["index_topk"].as_u64().map(|keys| keys as usize)
    }

    pub fn spec(&self) -> ModelSpec {
        block_on(ModelSpec::new(&self.checkpoint())).unwrap()
    }

    pub fn load(&self, options: &EngineOptions) -> Engine {
        load(&self.checkpoint(), options)
    }

    /// Loads in f32 the weights that `options.quant` rounds the fixture's to.
    pub fn load_dequantised(&self, options: &EngineOptions) -> Engine {
        let spec = self.spec();
        let layout = spec.layout(options.quant).unwrap();
        let (_folder, checkpoint) = EditedFiles::dequantised(&self.checkpoint(), &spec.builder.weights, &layout).save();
        load(&checkpoint, &EngineOptions { quant: Quant::None, ..options.clone() })
    }

    /// Compares the logits of the first positions with the reference's, wherever those are clear of ties.
    #[track_caller]
    pub fn assert_matches(&self, found: &[Vec<f32>], case: &str) {
        self.assert_matches_from(0, found, case);
    }

    #[track_caller]
    pub fn assert_matches_from(&self, first: usize, found: &[Vec<f32>], case: &str) {
        let positions = first..first + found.len();
        let (errors, margins) = (errors(found, &self.logits[positions.clone()]), &self.margins[positions.clone()]);
        assert!(margins.iter().any(|margin| *margin >= MARGIN), "no position is clear of ties");
        for (position, (error, margin)) in positions.zip(errors.into_iter().zip(margins)) {
            assert!(error <= EXACT || *margin < MARGIN, "{}, {case}: {error:.2e} at position {position}", self.name);
        }
    }
}

pub fn floats(tensor: &TensorView) -> Vec<f32> {
    match tensor.dtype() {
        Dtype::F32 => bytemuck::pod_collect_to_vec(tensor.data()),
        Dtype::F16 => bytemuck::pod_collect_to_vec(tensor.data()).into_iter().map(half::f16::to_f32).collect(),
        Dtype::BF16 => bytemuck::pod_collect_to_vec(tensor.data()).into_iter().map(half::bf16::to_f32).collect(),
        other => panic!("a tensor is in {other:?}"),
    }
}

pub fn exact() -> EngineOptions {
    let precompile = crate::Precompile::Nothing;
    EngineOptions { precision: Precision::Exact, context: Some(256), precompile, ..EngineOptions::default() }
}

pub fn load(checkpoint: &Checkpoint, options: &EngineOptions) -> Engine {
    block_on(Engine::load(gpu(), checkpoint, options, &mut |_| {})).unwrap()
}

/// Each position's `‖found − expected‖ / ‖expected − its mean‖`. No logit may be infinite or NaN.
#[track_caller]
pub fn errors(found: &[Vec<f32>], expected: &[Vec<f32>]) -> Vec<f64> {
    assert_eq!(found.len(), expected.len());
    assert!(found.iter().chain(expected).flatten().all(|logit| logit.is_finite()), "a logit is not finite");
    let error = |(found, expected): (&Vec<f32>, &Vec<f32>)| {
        let expected = widened(expected);
        relative_error(found, &expected, expected.iter().sum::<f64>() / expected.len() as f64)
    };
    found.iter().zip(expected).map(error).collect()
}

#[track_caller]
pub fn assert_same_logits(found: &[Vec<f32>], expected: &[Vec<f32>], case: &str) {
    for (position, error) in errors(found, expected).into_iter().enumerate() {
        assert!(error <= EXACT, "{case}: {error:.2e} at position {position}");
    }
}

/// All the events of one request.
#[derive(Debug)]
pub struct Outcome {
    pub logits: Vec<Vec<f32>>,
    pub tokens: Vec<u32>,
    pub reason: FinishReason,
    pub cached_tokens: usize,
}

impl Outcome {
    pub fn of(id: RequestId, events: &[(RequestId, Event)]) -> Self {
        let mut events = events.iter().filter(|(owner, _)| *owner == id).map(|(_, event)| event.clone());
        let Some(Event::Finished { reason, cached_tokens }) = events.next_back() else { panic!("{id:?} did not end") };
        let mut outcome = Self { logits: Vec::new(), tokens: Vec::new(), reason, cached_tokens };
        let mut first_position = None;
        for event in events {
            match event {
                Event::Logits { position, logits } => {
                    assert_eq!(position, *first_position.get_or_insert(position) + outcome.logits.len());
                    outcome.logits.push(logits);
                }
                Event::Token { id, .. } => outcome.tokens.push(id),
                other => panic!("{other:?} is out of order"),
            }
        }
        outcome
    }
}

pub fn remaining_events(engine: &mut Engine) -> Vec<(RequestId, Event)> {
    let mut events = Vec::new();
    while !engine.is_idle() {
        events.extend(block_on(engine.next_events()).unwrap());
    }
    events
}

pub fn complete(engine: &mut Engine, request: Request) -> Outcome {
    let id = engine.submit(request).unwrap();
    Outcome::of(id, &remaining_events(engine))
}

pub fn generate(ids: &[u32], max_tokens: usize) -> Request {
    Request::generate(Prompt::Ids(ids.to_vec()), max_tokens)
}

/// Returns the logits at each position, from steps of `chunk` rows.
pub fn logits(engine: &mut Engine, ids: &[u32], chunk: usize) -> Vec<Vec<f32>> {
    let usual_chunk = std::mem::replace(&mut engine.chunk, chunk);
    let logits = complete(engine, Request::logits(Prompt::Ids(ids.to_vec()))).logits;
    engine.chunk = usual_chunk;
    assert_eq!(logits.len(), ids.len());
    logits
}

/// Checks that `reply` is what greedy sampling makes of the logits of one pass over the whole text, and returns those
/// of the prompt. Of two tokens that rounding could swap, either will do.
#[track_caller]
pub fn assert_greedy(engine: &mut Engine, prompt: &[u32], reply: &[u32], case: &str) -> Vec<Vec<f32>> {
    let mut logits = logits(engine, &[prompt, reply].concat(), usize::MAX);
    for (index, (token, logits)) in reply.iter().zip(&logits[prompt.len() - 1..]).enumerate() {
        let best = logits.iter().copied().fold(f32::MIN, f32::max);
        assert!(best - logits[*token as usize] < 1e-3, "{case}: token {index} of {reply:?} is not the likeliest");
    }
    logits.truncate(prompt.len());
    logits
}
