//! A LoRA adapter as PEFT saves it: its config, and which of a model's modules its tensors belong to.

use std::collections::HashMap;

use regex::Regex;
use serde_json::{Map, Value};

use crate::config::Config;
use crate::error::{Error, Result};
use crate::printable::printable;
use crate::weights::checkpoint::Checkpoint;
use crate::weights::container::index::{Tensor, TensorIndex};
use crate::weights::load::stored::FloatTensor;
use crate::weights::schemes::float::Float;
use crate::weights::spec::manifest::Manifest;

pub(in crate::weights) const CONFIG_FILE: &str = "adapter_config.json";
pub(in crate::weights) const WEIGHTS_FILE: &str = "adapter_model.safetensors";
const MAX_RANK: u64 = 1024;

/// Each changes the maths, unless it is null, false or empty.
const UNSUPPORTED_KEYS: [&str; 11] = [
    "use_dora",
    "lora_bias",
    "use_qalora",
    "fan_in_fan_out",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "use_bdlora",
];

/// `scale · up · down` is added to one module's weights.
#[derive(Debug)]
pub struct Pair {
    /// `[rank, columns]`
    pub down: FloatTensor,
    /// `[rows, rank]`
    pub up: FloatTensor,
    pub rank: u32,
    pub scale: f32,
}

#[derive(Debug)]
pub struct Adapter {
    pub files: Checkpoint,
    /// By the index of a matrix in the manifest, and of a module in that.
    pub pairs: HashMap<[usize; 2], Pair>,
}

impl Adapter {
    /// Reads the config and the tensors' header. Every tensor must have its place in the model.
    pub async fn find(files: &Checkpoint, manifest: &Manifest) -> Result<Self> {
        let missing = |file| Error::Checkpoint(format!("{} has no {file}, so it is no PEFT adapter", files.name()));
        let config = files.file(CONFIG_FILE).await?.ok_or_else(|| missing(CONFIG_FILE))?;
        let scaling = Scaling::read(&Config::parse(CONFIG_FILE, config)?)?;
        let index = files.tensors_in(WEIGHTS_FILE).await?.ok_or_else(|| missing(WEIGHTS_FILE))?;
        let pairs = pairs(&index, manifest, &scaling)
            .map_err(|problem| Error::Checkpoint(format!("the adapter {} {}", files.name(), printable(problem))))?;
        Ok(Self { files: files.clone(), pairs })
    }
}

fn pairs(index: &TensorIndex, manifest: &Manifest, scaling: &Scaling) -> Result<HashMap<[usize; 2], Pair>, String> {
    let mut places = HashMap::new();
    for (matrix, spec) in manifest.matrices.iter().enumerate() {
        let names = spec.modules.iter().enumerate();
        places.extend(names.filter_map(|(module, it)| Some((it.adapted_as.as_deref()?, [matrix, module]))));
    }
    let mut pairs = HashMap::new();
    for Tensor { name, .. } in index.tensors() {
        let module = name.strip_suffix(".lora_A.weight").or(name.strip_suffix(".lora_B.weight"));
        let module = module.ok_or_else(|| format!("has `{name}`, which is no lora_A or lora_B weight"))?;
        let trained_name = module.strip_prefix("base_model.model.").unwrap_or(module);
        let Some(&place) = places.get(manifest.respelled(trained_name).as_str()) else {
            return Err(format!("has `{name}`, but the model has no such projection that takes an adapter"));
        };
        let half = |letter: char| {
            let name = format!("{module}.lora_{letter}.weight");
            let tensor = index.get(&name).ok_or_else(|| format!("lacks `{name}`"))?.clone();
            let float = Float::of(tensor.dtype).ok_or_else(|| format!("has `{name}` in {}", tensor.dtype))?;
            Ok::<_, String>(FloatTensor { tensor, float })
        };
        let (down, up, spec) = (half('A')?, half('B')?, &manifest.matrices[place[0]]);
        let (rows, columns) = (spec.modules[place[1]].rows(), u64::from(spec.columns));
        let rank = down.tensor.shape.first().copied().unwrap_or(0);
        if down.tensor.shape != [rank, columns] || up.tensor.shape != [rows, rank] {
            let [down, up] = [&down.tensor.shape, &up.tensor.shape];
            return Err(format!("has {down:?} and {up:?} for `{trained_name}`, whose weights are [{rows}, {columns}]"));
        }
        if !(1..=MAX_RANK).contains(&rank) {
            return Err(format!("has the rank {rank} for `{trained_name}`; it must be from 1 to {MAX_RANK}"));
        }
        let pair = Pair { down, up, rank: rank as u32, scale: scaling.of(trained_name, rank as f32) };
        if let Some(other) = pairs.insert(place, pair).filter(|other| !other.up.tensor.name.starts_with(module)) {
            return Err(format!("is ambiguous: `{name}` and `{}` are for one module", other.up.tensor.name));
        }
    }
    if pairs.is_empty() { Err("has no tensors".into()) } else { Ok(pairs) }
}

struct Scaling {
    alpha: f32,
    /// The first that matches a module's name takes the place of `alpha`.
    patterns: Vec<(Regex, f32)>,
    by_root_of_rank: bool,
}

impl Scaling {
    fn read(config: &Config) -> Result<Self> {
        for (key, default, supported) in [("peft_type", None, "LORA"), ("bias", Some("none".into()), "none")] {
            let value: String = default.map_or_else(|| config.require(key), |default| config.or(key, default))?;
            if value != supported {
                return Err(config.refuse(key, format!("is {value:?}; only {supported:?} is supported")));
            }
        }
        for key in UNSUPPORTED_KEYS {
            let is_off = |value: &Value| *value == false || value.as_array().is_some_and(Vec::is_empty);
            if let Some(value) = config.get::<Value>(key)?.filter(|value| !is_off(value)) {
                return Err(config.refuse(key, format!("is {value}, which is not supported")));
            }
        }
        let number = |key: &str, value: &Value| {
            let alpha = value.as_f64().map(|alpha| alpha as f32).filter(|alpha| alpha.is_finite());
            alpha.ok_or_else(|| config.refuse(key, format!("has {value} where a number belongs")))
        };
        let pattern = |(pattern, alpha): (&String, &Value)| match Regex::new(&format!(r"^(.*\.)?({pattern})$")) {
            Ok(pattern) => Ok((pattern, number("alpha_pattern", alpha)?)),
            Err(_) => Err(config.refuse("alpha_pattern", format!("has {pattern:?}, which is no regular expression"))),
        };
        Ok(Self {
            alpha: number("lora_alpha", &config.require("lora_alpha")?)?,
            patterns: config.or("alpha_pattern", Map::new())?.iter().map(pattern).collect::<Result<_>>()?,
            by_root_of_rank: config.or("use_rslora", false)?,
        })
    }

    fn of(&self, module: &str, rank: f32) -> f32 {
        let alpha = self.patterns.iter().find(|(pattern, _)| pattern.is_match(module)).map_or(self.alpha, |it| it.1);
        alpha / if self.by_root_of_rank { rank.sqrt() } else { rank }
    }
}
