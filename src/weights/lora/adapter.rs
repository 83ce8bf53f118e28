//! One LoRA adapter: its pairs of tensors, and where in the model each belongs.

use std::collections::{BTreeMap, HashMap};

use super::config::LoraConfig;
use super::targets::{Target, Targets};
use super::{BaseModel, CONFIG_FILE, WEIGHTS_FILE, saved_weights};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::printable::printable;
use crate::weights::container::index::Tensor;
use crate::weights::schemes::float::Float;
use crate::weights::schemes::scheme::FloatTensor;
use crate::weights::{Checkpoint, Manifest};

const MAX_RANK: u64 = 1024;

/// VeLoRA and MonteCLoRA save state under these names that only training uses.
const TRAINING_STATE: [&str; 2] = [".lora_velora_", ".lora_monteclora_sampler"];

/// `scale · B · A` is added to the target's weights.
#[derive(Debug)]
pub struct LoraPair {
    pub target: Target,
    /// The shape is `[experts · rank, columns]`, one expert after the other.
    pub lora_a: FloatTensor,
    /// The shape is `[rows, rank · experts]`, with the experts side by side within each rank.
    pub lora_b: FloatTensor,
    pub rank: u32,
    pub scale: f32,
}

#[derive(Debug)]
pub struct LoraAdapter {
    pub files: Checkpoint,
    /// The pairs are listed by the index of their matrix in the manifest.
    pairs: HashMap<usize, Vec<LoraPair>>,
}

/// The two tensors that a file has, or should have, for one module.
#[derive(Default)]
struct Factors<'a> {
    lora_a: Option<&'a Tensor>,
    lora_b: Option<&'a Tensor>,
}

impl LoraAdapter {
    /// Reads the config and the tensors' header, and checks every tensor against the model.
    pub async fn open(files: &Checkpoint, base: BaseModel<'_>) -> Result<Self> {
        if files.is_gguf() {
            return Err(refuse(files, "is a GGUF file; only PEFT's folders are read as adapters"));
        }
        let Some(config) = files.file(CONFIG_FILE).await? else {
            return Err(Error::Checkpoint(format!("{} has no {CONFIG_FILE}, so it is no PEFT adapter", files.name())));
        };
        let config = LoraConfig::read(&Config::parse(CONFIG_FILE, config)?)?;
        let Some(index) = files.tensors_in(WEIGHTS_FILE).await? else {
            return Err(refuse(files, format!("has no {WEIGHTS_FILE}; PyTorch's pickled files are not read")));
        };

        let mut factors: BTreeMap<&str, Factors> = BTreeMap::new();
        let mut saved = Vec::new();
        for tensor in index.tensors() {
            let name = tensor.name.strip_prefix("base_model.model.").unwrap_or(&tensor.name);
            if let Some(module) = name.strip_suffix(".lora_A.weight") {
                factors.entry(module).or_default().lora_a = Some(tensor);
            } else if let Some(module) = name.strip_suffix(".lora_B.weight") {
                factors.entry(module).or_default().lora_b = Some(tensor);
            } else if name.contains(".lora_embedding_") {
                let problem = format!("has `{}`, but LoRA on an embedding is not supported", tensor.name);
                return Err(refuse(files, format!("{problem}; merge the adapter into the model")));
            } else if !TRAINING_STATE.iter().any(|state| name.contains(state)) {
                saved.push((name, tensor));
            }
        }
        let pairs = place_pairs(files, &config, base.manifest, &factors)?;
        saved_weights::check(files, &config, &saved, base).await?;
        if pairs.is_empty() {
            return Err(refuse(files, "has no tensors for the modules that its config targets"));
        }
        Ok(Self { files: files.clone(), pairs })
    }

    /// Returns the pairs that add to the manifest's matrix of this index.
    pub fn pairs(&self, matrix: usize) -> &[LoraPair] {
        self.pairs.get(&matrix).map_or(&[], Vec::as_slice)
    }
}

fn place_pairs(
    files: &Checkpoint,
    config: &LoraConfig,
    manifest: &Manifest,
    factors: &BTreeMap<&str, Factors>,
) -> Result<HashMap<usize, Vec<LoraPair>>> {
    let targets = Targets::new(manifest);
    let mut names: HashMap<Target, String> = HashMap::new();
    let mut pairs = Vec::new();
    for (module, factors) in factors {
        let floats = |tensor: Option<&Tensor>, letter: char| {
            let tensor = tensor.ok_or_else(|| refuse(files, format!("lacks `{module}.lora_{letter}.weight`")))?;
            match Float::of(tensor.dtype) {
                Some(float) => Ok(FloatTensor { tensor: tensor.clone(), float }),
                None => Err(refuse(files, format!("has `{}` in {}", tensor.name, tensor.dtype))),
            }
        };
        let (lora_a, lora_b) = (floats(factors.lora_a, 'A')?, floats(factors.lora_b, 'B')?);
        let (shape_a, shape_b) = (&lora_a.tensor.shape, &lora_b.tensor.shape);
        let height = shape_b.first().and_then(|rows| u32::try_from(*rows).ok()).unwrap_or(0);
        let (name, target) = match targeted_parameter(config, &targets, module) {
            Some(parameter) => parameter,
            None if !config.targets_module(module) => continue,
            None => match targets.module(module, height) {
                Some(target) => (module.to_string(), target),
                // PEFT targets modules by the ends of their names, which those of a vision tower have too.
                None if manifest.skips(&manifest.canonical_name(&format!("{module}.weight"))) => continue,
                None => {
                    let problem = "but the model has no such projection that takes an adapter";
                    return Err(refuse(files, format!("has `{}`, {problem}", lora_a.tensor.name)));
                }
            },
        };

        let (experts, rows) = (target.experts.len() as u64, target.rows.len() as u64);
        let columns = u64::from(manifest.matrices[target.matrix].columns);
        let rank = shape_a.first().map_or(0, |all| all / experts);
        if *shape_a != [rank * experts, columns] || *shape_b != [rows, rank * experts] {
            let problem =
                format!("has {shape_a:?} and {shape_b:?} for `{name}`, whose weights are [{rows}, {columns}]");
            return Err(refuse(files, problem));
        }
        if !(1..=MAX_RANK).contains(&rank) {
            return Err(refuse(files, format!("has the rank {rank} for `{name}`; it must be from 1 to {MAX_RANK}")));
        }
        if let Some(other) = names.insert(target.clone(), name.clone()) {
            return Err(refuse(files, format!("is ambiguous: `{name}` and `{other}` are one module")));
        }
        pairs.push(LoraPair { target, lora_a, lora_b, rank: rank as u32, scale: 1.0 });
    }

    let alphas = config.alphas(&pairs.iter().map(|pair| names[&pair.target].as_str()).collect::<Vec<_>>())?;
    let mut by_matrix: HashMap<usize, Vec<LoraPair>> = HashMap::new();
    for (mut pair, alpha) in pairs.into_iter().zip(alphas) {
        pair.scale = config.scale(alpha, pair.rank);
        by_matrix.entry(pair.target.matrix).or_default().push(pair);
    }
    Ok(by_matrix)
}

/// Returns the name and the place of the entry of `target_parameters` that the tensors under `module` belong to, if any.
///
/// PEFT wraps a module once for each targeted parameter, in the order of the parameters. Each wrapper holds the one
/// before it as `base_layer`, so the last parameter has the shortest name.
fn targeted_parameter(config: &LoraConfig, targets: &Targets, module: &str) -> Option<(String, Target)> {
    let owner = module.trim_end_matches(".base_layer");
    let depth = (module.len() - owner.len()) / ".base_layer".len();
    let mut parameters = ["down_proj", "up_proj", "gate_up_proj", "weight"].into_iter().filter_map(|parameter| {
        let name = format!("{owner}.{parameter}");
        if !config.targets_parameter(&name) {
            return None;
        }
        let target = if parameter == "weight" { targets.whole_module(owner) } else { targets.stacked_experts(&name) };
        Some((name, target?))
    });
    parameters.nth(depth)
}

/// Makes an error about the adapter in `files`. `problem` continues a sentence about it.
pub fn refuse(files: &Checkpoint, problem: impl std::fmt::Display) -> Error {
    Error::Checkpoint(format!("the adapter {} {}", files.name(), printable(problem)))
}
