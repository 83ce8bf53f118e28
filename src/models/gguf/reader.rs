//! A GGUF model while it is being translated, and the groups of keys that several families share.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::config::LARGEST_SIZE;
use crate::models::common::layer_count;
use crate::weights::{GgufHeader, GgufMetadata, Tensor, TensorIndex};
use crate::{Checkpoint, Error, Result};

/// This tensor has a divisor for each of RoPE's frequencies. It is how Llama 3's scaling is stored.
const ROPE_DIVISORS: &str = "rope_freqs.weight";
const MAX_ROPE_DIVISORS: u64 = 1024;

/// Keys that change what llama.cpp computes. A family that has one [accepts](GgufModel::accept) it.
const UNSUPPORTED_KEYS: [&str; 4] =
    ["attention.temperature_scale", "attention.scale", "rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"];

/// Keys are given without the architecture's name, with which they start in the file.
pub struct GgufModel<'a> {
    metadata: &'a GgufMetadata,
    architecture: String,
    /// The tensors have llama.cpp's names.
    pub tensors: TensorIndex,
    /// The number of layers, without those of an MTP head.
    pub layers: usize,
    pub mtp_layers: usize,
    pub rope_divisors: Option<Vec<f32>>,
    accepted_keys: Vec<&'static str>,
}

impl<'a> GgufModel<'a> {
    pub async fn new(checkpoint: &Checkpoint, header: &'a GgufHeader, architecture: String) -> Result<Self> {
        let (metadata, tensors) = (&header.metadata, header.tensors.clone());
        let mut model = Self {
            metadata,
            architecture,
            tensors,
            layers: 0,
            mtp_layers: 0,
            rope_divisors: None,
            accepted_keys: Vec::new(),
        };
        model.mtp_layers = model.or::<u8>("nextn_predict_layers", 0)?.into();
        let layers = (model.size("block_count")? as usize).saturating_sub(model.mtp_layers);
        model.layers = layer_count(metadata, &model.key("block_count"), layers)?;
        if let Some(divisors) = model.tensors.remove(ROPE_DIVISORS) {
            model.rope_divisors = Some(checkpoint.floats(&divisors, MAX_ROPE_DIVISORS).await?);
        }
        Ok(model)
    }

    fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub fn refuse(&self, key: &str, problem: impl Into<String>) -> Error {
        self.metadata.refuse(&self.key(key), problem)
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        if self.metadata.is_list(&self.key(key)) {
            return Err(self.refuse(key, "is a list, but this family has one value for all layers"));
        }
        self.metadata.get(&self.key(key))
    }

    /// Reads a key that is refused in the families that do not.
    pub fn accept<T: DeserializeOwned>(&mut self, key: &'static str) -> Result<Option<T>> {
        self.accepted_keys.push(key);
        self.get(key)
    }

    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.refuse(key, "is missing"))
    }

    pub fn size(&self, key: &str) -> Result<u32> {
        self.require::<Value>(key)?;
        self.metadata.size(&self.key(key))
    }

    /// Reads a size, where the converter may write 0 for none.
    pub fn optional_size(&self, key: &str) -> Result<Option<u32>> {
        if self.or::<u64>(key, 0)? == 0 { Ok(None) } else { self.size(key).map(Some) }
    }

    /// Reads a key that has one whole number for all layers or one for each, with or without those of an MTP head.
    pub fn for_each_layer(&self, key: &str) -> Result<Option<Vec<u32>>> {
        let Some(numbers) = self.metadata.numbers(&self.key(key))? else { return Ok(None) };
        if numbers.iter().any(|number| number.fract() != 0.0 || !(0.0..=LARGEST_SIZE.into()).contains(number)) {
            return Err(self.refuse(key, format!("must have whole numbers from 0 to {LARGEST_SIZE}")));
        }
        match numbers.len() {
            1 => Ok(Some(vec![numbers[0] as u32; self.layers + self.mtp_layers])),
            count if count >= self.layers => Ok(Some(numbers.into_iter().map(|number| number as u32).collect())),
            count => Err(self.refuse(key, format!("has {count} entries for {} layers", self.layers))),
        }
    }

    /// Returns a layer's tensor. `name` is what follows the layer's number.
    pub fn tensor(&self, layer: usize, name: &str) -> Option<&Tensor> {
        self.tensors.get(&format!("blk.{layer}.{name}"))
    }

    pub fn take(&mut self, layer: usize, name: &str) -> Option<Tensor> {
        self.tensors.remove(&format!("blk.{layer}.{name}"))
    }

    pub fn put(&mut self, layer: usize, name: &str, tensor: Tensor) {
        self.tensors.insert(Tensor { name: format!("blk.{layer}.{name}"), ..tensor });
    }

    /// Whether any layer has the tensor.
    pub fn has(&self, name: &str) -> bool {
        (0..self.layers).any(|layer| self.tensor(layer, name).is_some())
    }

    /// Returns the length of the rows of a layer's tensor.
    pub fn columns(&self, layer: usize, name: &str) -> Option<u64> {
        self.tensor(layer, name)?.shape.last().copied()
    }

    /// Does what [`columns`](Self::columns) does in the first layer that has the tensor.
    pub fn first_columns(&self, name: &str) -> Option<u64> {
        (0..self.layers).find_map(|layer| self.columns(layer, name))
    }

    /// Replaces the tensor `name` in each layer that has it.
    pub fn rewrite(&mut self, name: &str, change: impl Fn(Tensor) -> Result<Tensor>) -> Result<()> {
        for layer in 0..self.layers + self.mtp_layers {
            if let Some(tensor) = self.take(layer, name) {
                self.put(layer, name, change(tensor)?);
            }
        }
        Ok(())
    }

    /// Refuses the keys that would change the model, unless the family has accepted them.
    pub fn refuse_unaccepted(&self) -> Result<()> {
        let is_left = |key: &&str| !self.accepted_keys.contains(key);
        for key in UNSUPPORTED_KEYS.into_iter().filter(is_left) {
            if self.get::<f64>(key)?.is_some_and(|value| value != 0.0 && value != 1.0) {
                return Err(self.refuse(key, "is not supported"));
            }
        }
        if is_left(&"attention.sliding_window") && self.optional_size("attention.sliding_window")?.is_some() {
            return Err(self.refuse("attention.sliding_window", "is not supported in this family"));
        }
        Ok(())
    }

    /// Returns the keys that every family has.
    pub fn decoder_keys(&self) -> Result<Value> {
        if !self.or("attention.causal", true)? {
            return Err(self.refuse("attention.causal", "is false, which is not supported"));
        }
        let Some(embedding) = self.tensors.get("token_embd.weight") else {
            return Err(Error::Checkpoint(
                "the GGUF file has no `token_embd.weight`, so it is not a whole model".into(),
            ));
        };
        Ok(json!({
            "vocab_size": embedding.shape.first(),
            "hidden_size": self.size("embedding_length")?,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.size("attention.head_count")?,
            "max_position_embeddings": self.size("context_length")?,
            "tie_word_embeddings": self.tensors.get("output.weight").is_none(),
        }))
    }

    /// Returns the size of a head of grouped-query attention.
    pub fn head_dim(&self) -> Result<u32> {
        let shared = self.size("embedding_length")? / self.size("attention.head_count")?;
        Ok(self.optional_size("attention.key_length")?.unwrap_or(shared))
    }

    pub fn kv_heads(&self) -> Result<u32> {
        self.optional_size("attention.head_count_kv")?.map_or_else(|| self.size("attention.head_count"), Ok)
    }

    /// Takes apart the `attn_qkv` that the converter writes on request, for a family whose releases have three modules.
    pub fn separate_qkv(&mut self, kv_heads: u32) -> Result<()> {
        let [query_rows, kv_rows] = [self.size("attention.head_count")?, kv_heads].map(u64::from);
        let head_dim = u64::from(self.head_dim()?);
        let rows = [query_rows, kv_rows, kv_rows].map(|heads| heads * head_dim);
        (0..self.layers + self.mtp_layers).try_for_each(|layer| self.separate_qkv_of(layer, rows))
    }

    /// Does what [`separate_qkv`](Self::separate_qkv) does in one layer, whose three modules have so many `rows`.
    pub fn separate_qkv_of(&mut self, layer: usize, rows: [u64; 3]) -> Result<()> {
        for ending in ["weight", "bias"] {
            let Some(fused) = self.take(layer, &format!("attn_qkv.{ending}")) else { continue };
            for (letter, part) in "qkv".chars().zip(fused.cut(rows)?) {
                self.put(layer, &format!("attn_{letter}.{ending}"), part);
            }
        }
        Ok(())
    }

    /// Gives the weights of each depthwise convolution back their axis of one input channel.
    pub fn restore_conv1d_axes(&mut self) -> Result<()> {
        self.rewrite("ssm_conv1d.weight", |tensor| {
            Ok(if let [channels, taps] = tensor.shape[..] { tensor.reshaped(vec![channels, 1, taps]) } else { tensor })
        })
    }

    /// Puts the rows of the queries and the keys back in the order of the release, in which LoRA adapters have them.
    pub fn deinterleave_qk(&mut self, kv_heads: u32) -> Result<()> {
        for (module, heads) in [("attn_q", self.size("attention.head_count")?), ("attn_k", kv_heads)] {
            for ending in ["weight", "bias"] {
                self.rewrite(&format!("{module}.{ending}"), |tensor| tensor.deinterleaved(heads))?;
            }
        }
        Ok(())
    }

    /// Returns the config's `rope_parameters`.
    pub fn rope(&self) -> Result<Value> {
        const TYPE: &str = "rope.scaling.type";
        let scaling = |key: &str| self.get::<f64>(&format!("rope.scaling.{key}"));
        // The oldest files have only a linear factor, under a name of its own.
        let factor =
            scaling("factor")?.or(self.get("rope.scale_linear")?).filter(|factor| ![0.0, 1.0].contains(factor));
        let mut rope = match (self.or(TYPE, String::from("linear"))?.as_str(), factor, &self.rope_divisors) {
            ("none", _, None) | ("linear" | "yarn", None, None) => json!({"rope_type": "default"}),
            // These factors are LongRoPE's for short sequences, if all sequences count as short.
            ("none", _, Some(divisors)) | ("linear", None, Some(divisors)) => {
                json!({"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors, "attention_factor": 1})
            }
            ("linear", Some(factor), None) => json!({"rope_type": "linear", "factor": factor}),
            ("yarn", Some(factor), None) => json!({
                "rope_type": "yarn",
                "factor": factor,
                "original_max_position_embeddings": self.optional_size("rope.scaling.original_context_length")?,
                "attention_factor": scaling("yarn_attn_factor")?,
                "beta_fast": scaling("yarn_beta_fast")?,
                "beta_slow": scaling("yarn_beta_slow")?,
                "truncate": self.get::<bool>("rope.scaling.yarn_truncate")?,
            }),
            (other, _, None) => {
                return Err(self.refuse(TYPE, format!("is {other:?}; only linear and yarn are supported")));
            }
            (_, _, Some(_)) => return Err(self.refuse(TYPE, format!("scales RoPE again after `{ROPE_DIVISORS}`"))),
        };
        rope["rope_theta"] = self.or("rope.freq_base", 10_000.0)?.into();
        if let Value::Object(keys) = &mut rope {
            keys.retain(|_, value| !value.is_null());
        }
        Ok(rope)
    }

    /// Returns the keys of the router in a mixture of experts, but for the number of experts and the function that scores
    /// them.
    pub fn router_keys(&self) -> Result<Value> {
        Ok(json!({
            "n_group": self.optional_size("expert_group_count")?.unwrap_or(1),
            "topk_group": self.optional_size("expert_group_used_count")?.unwrap_or(1),
            "norm_topk_prob": self.or("expert_weights_norm", false)?,
            // To llama.cpp, a scale of 0 is none.
            "routed_scaling_factor": self.get::<f64>("expert_weights_scale")?.filter(|it| *it != 0.0).unwrap_or(1.0),
        }))
    }

    /// Returns the name of the function that scores the experts, if the file has one.
    pub fn scoring_func(&self) -> Result<Option<&'static str>> {
        match self.or("expert_gating_func", 0)? {
            0 => Ok(None),
            1 => Ok(Some("softmax")),
            2 => Ok(Some("sigmoid")),
            other => {
                Err(self.refuse("expert_gating_func", format!("is {other}; only softmax and sigmoid are supported")))
            }
        }
    }
}

/// Joins the keys of two JSON objects.
pub fn joined(mut keys: Value, more: Value) -> Value {
    if let (Value::Object(keys), Value::Object(more)) = (&mut keys, more) {
        keys.extend(more);
    }
    keys
}
