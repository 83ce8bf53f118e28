//! `adapter_config.json`: which modules a LoRA adapter applies to, and with what scale.

use regex::bytes::{Regex, RegexBuilder};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::config::Config;
use crate::error::Result;

/// Each of these keys asks for maths that the engine lacks, unless it is null, false or an empty list.
const UNSUPPORTED_KEYS: [(&str, &str); 9] = [
    ("use_dora", "DoRA rescales the rows of the base weights"),
    ("lora_bias", "lora_B has a bias"),
    ("use_qalora", "QA-LoRA pools the input"),
    ("trainable_token_indices", "it replaces rows of the embedding"),
    ("layer_replication", "it repeats layers of the base model"),
    ("alora_invocation_tokens", "aLoRA applies only after those tokens"),
    ("arrow_config", "Arrow routes between several adapters"),
    ("use_bdlora", "BD-LoRA has block-diagonal factors"),
    ("kasa_config", "KaSA truncates the base weights"),
];

/// PEFT leaves the base weights alone when it loads an adapter that was initialised in one of these ways. With the
/// others (PiSSA, OLoRA, CorDA, Astra and LoftQ) it first decomposes or requantises them.
const PLAIN_INITS: [&str; 6] = ["gaussian", "eva", "orthogonal", "mica", "nora", "lora_ga"];

/// EVA writes a pattern for each module of a dense model, which makes several hundred.
const MAX_ALPHA_PATTERNS: usize = 4096;
const MAX_COMPILED_REGEX_BYTES: usize = 1 << 17;

/// The keys of PEFT's `LoraConfig` that bear on inference. `r` and `rank_pattern` are not among them, because each
/// rank is read from its tensors.
#[derive(Debug, Deserialize)]
struct LoraKeys {
    lora_alpha: f32,
    #[serde(default)]
    use_rslora: bool,
    #[serde(default)]
    alpha_pattern: Map<String, Value>,
    target_modules: Option<OneOrMany<String>>,
    exclude_modules: Option<OneOrMany<String>>,
    layers_to_transform: Option<OneOrMany<usize>>,
    layers_pattern: Option<OneOrMany<String>>,
    #[serde(default)]
    target_parameters: Vec<String>,
    #[serde(default)]
    modules_to_save: Vec<String>,
}

#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "expected a value or a list of values")]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    fn as_slice(&self) -> &[T] {
        match self {
            Self::One(item) => std::slice::from_ref(item),
            Self::Many(items) => items,
        }
    }
}

pub struct LoraConfig {
    pub file: Config,
    keys: LoraKeys,
    /// These are `target_modules` and `exclude_modules` where they are regular expressions.
    target_regex: Option<Regex>,
    exclude_regex: Option<Regex>,
}

impl LoraConfig {
    /// Reads the config, and refuses the variants of LoRA that the engine cannot run. Like PEFT, it ignores unknown keys.
    pub fn read(file: &Config) -> Result<Self> {
        let peft_type: String = file.require("peft_type")?;
        if peft_type != "LORA" {
            return Err(file.refuse("peft_type", format!("is {peft_type:?}; only \"LORA\" is supported")));
        }
        for (key, reason) in UNSUPPORTED_KEYS {
            let is_off = |value: &Value| *value == false || value.as_array().is_some_and(Vec::is_empty);
            if file.get::<Value>(key)?.is_some_and(|value| !is_off(&value)) {
                let problem = format!("is set, which is not supported: {reason}; merge the adapter into the model");
                return Err(file.refuse(key, problem));
            }
        }
        if let Some(Value::String(init)) = file.get("init_lora_weights")?
            && !PLAIN_INITS.contains(&init.to_lowercase().as_str())
        {
            let problem = format!(
                "is {init:?}, so the adapter expects changed base weights; merge it into the model, or save it with \
                 `path_initial_model_for_weight_conversion`"
            );
            return Err(file.refuse("init_lora_weights", problem));
        }
        let bias = file.or("bias", String::from("none"))?;
        if !["none", "all", "lora_only"].contains(&bias.as_str()) {
            return Err(file.refuse("bias", format!("is {bias:?}; it must be \"none\", \"all\" or \"lora_only\"")));
        }

        let keys: LoraKeys = file.with_defaults(json!({ "lora_alpha": 8 })).read()?;
        if !keys.lora_alpha.is_finite() {
            return Err(file.refuse("lora_alpha", "must be finite"));
        }
        if keys.alpha_pattern.len() > MAX_ALPHA_PATTERNS {
            let problem = format!("has {} entries; the limit is {MAX_ALPHA_PATTERNS}", keys.alpha_pattern.len());
            return Err(file.refuse("alpha_pattern", problem));
        }
        // PEFT saves tensors for just the modules that these select, so an expression that only Python understands,
        // such as one with a look-ahead, is left to the tensors.
        let whole_name = |names: &Option<OneOrMany<String>>| match names {
            Some(OneOrMany::One(pattern)) if !pattern.eq_ignore_ascii_case("all-linear") => {
                compile(&format!("^(?:{pattern})$"))
            }
            _ => None,
        };
        let (target_regex, exclude_regex) = (whole_name(&keys.target_modules), whole_name(&keys.exclude_modules));
        Ok(Self { file: file.clone(), keys, target_regex, exclude_regex })
    }

    /// Whether PEFT gives `module` a LoRA. It ignores the tensors of any other module.
    pub fn targets_module(&self, module: &str) -> bool {
        let matches = |regex: &Regex| regex.is_match(module.as_bytes());
        let is_excluded = match &self.keys.exclude_modules {
            Some(OneOrMany::Many(names)) => lists(names, module),
            _ => self.exclude_regex.as_ref().is_some_and(matches),
        };
        let is_targeted = match &self.keys.target_modules {
            Some(OneOrMany::Many(names)) => {
                names.iter().any(|name| name == module) || (lists(names, module) && self.transforms_layer_of(module))
            }
            _ => self.target_regex.as_ref().is_none_or(matches),
        };
        is_targeted && !is_excluded
    }

    /// Whether `target_parameters` lists the parameter of this full name.
    pub fn targets_parameter(&self, parameter: &str) -> bool {
        lists(&self.keys.target_parameters, parameter)
    }

    pub fn modules_to_save(&self) -> &[String] {
        &self.keys.modules_to_save
    }

    fn transforms_layer_of(&self, module: &str) -> bool {
        let layers = self.keys.layers_to_transform.as_ref().map_or(&[][..], OneOrMany::as_slice);
        let lists_of_layers = self.keys.layers_pattern.as_ref().map_or(&[][..], OneOrMany::as_slice);
        let mut components = module.split('.').zip(module.split('.').skip(1));
        let layer = components.find_map(|(list, index)| {
            let is_list = lists_of_layers.is_empty() || lists_of_layers.iter().any(|name| name == list);
            index.parse::<usize>().ok().filter(|_| is_list)
        });
        layers.is_empty() || layer.is_some_and(|layer| layers.contains(&layer))
    }

    /// Returns the alpha of each module or parameter in `names`. The first entry of `alpha_pattern` that matches a
    /// whole name, or a tail of it after a dot, takes the place of `lora_alpha`.
    pub fn alphas(&self, names: &[&str]) -> Result<Vec<f32>> {
        let mut alphas = vec![None; names.len()];
        // Only one expression is compiled at a time, since each takes tens of kilobytes.
        for (pattern, alpha) in &self.keys.alpha_pattern {
            let refuse = |problem: String| self.file.refuse("alpha_pattern", problem);
            let regex = compile(&format!(r"^(.*\.)?({pattern})$"))
                .ok_or_else(|| refuse(format!("has {pattern:?}, which is no supported regular expression")))?;
            let number = alpha.as_f64().map(|alpha| alpha as f32).filter(|alpha| alpha.is_finite());
            let number = number.ok_or_else(|| refuse(format!("has {alpha} where a number belongs")))?;
            for (name, alpha) in names.iter().zip(&mut alphas) {
                if alpha.is_none() && regex.is_match(name.as_bytes()) {
                    *alpha = Some(number);
                }
            }
        }
        Ok(alphas.into_iter().map(|alpha| alpha.unwrap_or(self.keys.lora_alpha)).collect())
    }

    /// Returns the number that multiplies `B · A`.
    pub fn scale(&self, alpha: f32, rank: u32) -> f32 {
        if self.keys.use_rslora { alpha / (rank as f32).sqrt() } else { alpha / rank as f32 }
    }
}

/// Whether `tail` is the whole of `name`, or what follows one of its dots.
pub fn is_tail(tail: &str, name: &str) -> bool {
    name.strip_suffix(tail).is_some_and(|head| head.is_empty() || head.ends_with('.'))
}

fn lists(tails: &[String], name: &str) -> bool {
    tails.iter().any(|tail| is_tail(tail, name))
}

fn compile(pattern: &str) -> Option<Regex> {
    RegexBuilder::new(pattern).unicode(false).size_limit(MAX_COMPILED_REGEX_BYTES).build().ok()
}
