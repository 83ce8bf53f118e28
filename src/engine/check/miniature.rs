//! A miniature is a model of one family with a layer of each kind, seeded weights and known logits.
//!
//! `families.json` has the configs, by the name that the family's models have. `logits.json` has what exact precision
//! gives, in thousandths. A test checks that, and prints the line of a new family.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::config::{CONFIG_FILE, Config};
use crate::gpu::Caps;
use crate::{
    Checkpoint, Engine, EngineOptions, Error, Event, Gpu, KvFormat, Precision, Precompile, Prompt, Quant, Request,
    Result, models,
};

const VOCABULARY: u32 = 256;
/// The logits of so many tokens are known at each position of a [`Part`].
const KNOWN_LOGITS: usize = 8;
const POSITIONS: usize = 5;
/// Decoding takes other attention kernels from about this depth on.
const LONG_PROMPT: usize = 704;

/// The limits on an [`error`](Miniature::error): with exact precision and float weights, and otherwise.
const EXACT_TOLERANCE: f32 = 0.005;
pub const TOLERANCE: f32 = 0.15;

/// A request, and the positions at which its logits are compared.
pub struct Part {
    name: &'static str,
    /// The request computes these positions of the one text. It finds any earlier ones in the prefix cache.
    rows: std::ops::Range<usize>,
    chunk: usize,
    positions: [usize; POSITIONS],
}

pub const PARTS: [Part; 4] = [
    Part { name: "decoding", rows: 0..6, chunk: 1, positions: [1, 2, 3, 4, 5] },
    Part { name: "a short prefill", rows: 0..48, chunk: 48, positions: [9, 17, 31, 32, 47] },
    Part { name: "prefill", rows: 0..LONG_PROMPT, chunk: LONG_PROMPT / 2, positions: [40, 200, 352, 600, 703] },
    Part {
        name: "decoding after a long prompt",
        rows: LONG_PROMPT..LONG_PROMPT + POSITIONS,
        chunk: 1,
        positions: [704, 705, 706, 707, 708],
    },
];

/// How a miniature keeps its weights and its KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Storage {
    pub quant: Quant,
    pub kv: KvFormat,
}

impl Storage {
    pub const EXACT: Self = Self { quant: Quant::None, kv: KvFormat::F32 };
    pub const Q8_WEIGHTS: Self = Self { quant: Quant::Q8, kv: KvFormat::F16 };
}

pub struct Miniature {
    pub name: String,
    pub config: Map<String, Value>,
    /// `[parts, POSITIONS, KNOWN_LOGITS]`, in thousandths.
    pub logits: Vec<i32>,
}

impl Miniature {
    pub fn all() -> Vec<Self> {
        type Configs = Map<String, Value>;
        let files = || {
            let configs: Configs = serde_json::from_str(include_str!("families.json"))?;
            let mut logits: BTreeMap<String, Vec<i32>> = serde_json::from_str(include_str!("logits.json"))?;
            let mut shared = Configs::new();
            let mut all = Vec::new();
            for (name, own) in configs {
                let mut config = shared.clone();
                config.extend(serde_json::from_value::<Configs>(own)?);
                // The first entry has the keys that the others share.
                if shared.is_empty() {
                    shared = config;
                } else {
                    all.push(Self { logits: logits.remove(&name).unwrap_or_default(), name, config });
                }
            }
            serde_json::Result::Ok(all)
        };
        files().expect("the built-in files are valid")
    }

    pub fn checkpoint(&self) -> Result<Checkpoint> {
        let text = Value::from(self.config.clone()).to_string();
        let (_, builder) = models::declare(&Config::parse(CONFIG_FILE, text.clone())?, None)?;
        Checkpoint::seeded(&self.name, text, &builder.weights)
    }

    pub async fn load(&self, gpu: &Gpu, caps: Caps, precision: Precision, storage: Storage) -> Result<Engine> {
        let (quant, kv) = (storage.quant, Some(storage.kv));
        let context = Some(2 * LONG_PROMPT);
        // A browser compiles in parallel, and reports a kernel that it rejects, only ahead of a step.
        let precompile = if caps.software { Precompile::Nothing } else { Precompile::OnePrompt(LONG_PROMPT / 2) };
        let options =
            EngineOptions { quant, kv, precision, context, max_sequences: 1, precompile, ..Default::default() };
        Engine::load_unchecked(gpu, caps, &self.checkpoint()?, &options).await
    }

    pub async fn check(&self, gpu: &Gpu, caps: Caps, precision: Precision, storage: Storage) -> Result<()> {
        let mut engine = self.load(gpu, caps, precision, storage).await?;
        let tolerance =
            if (precision, storage) == (Precision::Exact, Storage::EXACT) { EXACT_TOLERANCE } else { TOLERANCE };
        // A CPU has no time for the long prompt, and a GPU need not compile for the short one.
        let wanted: &[usize] = if caps.software { &[0, 1] } else { &[0, 2, 3] };
        for &index in wanted {
            let error = self.error(index, &PARTS[index].run(&mut engine).await?);
            if error > tolerance {
                let (part, percent) = (PARTS[index].name, 100.0 * error);
                return Err(Error::Device(format!("the logits of {part} are off by {percent:.1}%")));
            }
        }
        if engine.runner.model.caps() != caps {
            return Err(Error::Device("the driver rejected a kernel".into()));
        }
        Ok(())
    }

    /// Returns the median error of a part's positions, relative to a typical logit. Rounding may flip a choice of
    /// experts at one or two of them.
    pub fn error(&self, part: usize, found: &[f32]) -> f32 {
        let root_mean_square =
            |values: Vec<f32>| (values.iter().map(|it| it * it).sum::<f32>() / values.len() as f32).sqrt();
        let known: Vec<f32> = self.logits.iter().map(|logit| *logit as f32 / 1000.0).collect();
        let expected = known.chunks(KNOWN_LOGITS).skip(part * POSITIONS);
        let mut errors = [f32::INFINITY; POSITIONS];
        for (error, (found, expected)) in errors.iter_mut().zip(found.chunks(KNOWN_LOGITS).zip(expected)) {
            *error = root_mean_square(found.iter().zip(expected).map(|(found, expected)| found - expected).collect());
        }
        if errors.iter().any(|error| !error.is_finite()) {
            return f32::INFINITY;
        }
        errors.sort_by(f32::total_cmp);
        errors[POSITIONS / 2] / root_mean_square(known)
    }
}

impl Part {
    /// Returns `[POSITIONS, KNOWN_LOGITS]` logits.
    pub async fn run(&self, engine: &mut Engine) -> Result<Vec<f32>> {
        let ids = (0..self.rows.end as u32).map(|index| (index * index * 7 + index * 31 + index / 5 + 11) % VOCABULARY);
        engine.chunk = self.chunk;
        engine.submit(Request { first_logits: self.rows.start, ..Request::logits(Prompt::Ids(ids.collect())) })?;
        let mut found = Vec::new();
        while !engine.is_idle() {
            for (_, event) in engine.next_events().await? {
                if let Event::Logits { position, logits } = event
                    && self.positions.contains(&position)
                {
                    found.extend(logits.into_iter().step_by(VOCABULARY as usize / KNOWN_LOGITS));
                }
            }
        }
        Ok(found)
    }
}
