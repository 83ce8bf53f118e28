//! The names that a family's releases have for the tensors of a GGUF file.

use crate::weights::{Tensor, TensorIndex};
use crate::{Error, Result};

/// A header of a few lines could otherwise describe gigabytes of tensor names. GLM-5 has 59,000 experts' tensors.
const MAX_TENSORS: usize = 1 << 18;

/// Pairs of llama.cpp's name and the release's. An entry is for a whole name, or for a module with its `.weight` and
/// `.bias`. A `*` stands for an expert's number, where llama.cpp stacks the experts in one tensor.
pub type Table = &'static [(&'static str, &'static str)];

/// The tensors outside the layers, in most families.
pub const USUAL_ENDS: Table =
    &[("token_embd", "model.embed_tokens"), ("output_norm", "model.norm"), ("output", "lm_head")];

/// The two norms of a transformer block, and its MLP or its mixture of experts.
pub const USUAL_BLOCK: Table = &[
    ("attn_norm", "input_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_gate_inp", "mlp.gate"),
    ("exp_probs_b.bias", "mlp.gate.e_score_correction_bias"),
    ("ffn_gate_exps", "mlp.experts.*.gate_proj"),
    ("ffn_up_exps", "mlp.experts.*.up_proj"),
    ("ffn_gate_up_exps", "mlp.experts.*.gate_proj|up_proj"),
    ("ffn_down_exps", "mlp.experts.*.down_proj"),
    ("ffn_gate_shexp", "mlp.shared_experts.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_experts.up_proj"),
    ("ffn_down_shexp", "mlp.shared_experts.down_proj"),
];

pub struct Names {
    pub ends: Table,
    /// This takes the place of `blk`.
    pub layers: &'static str,
    /// These tables give what follows the layer's number. The first entry that matches counts.
    pub within_layers: &'static [Table],
    /// This gives the whole name of a tensor of the MTP head, if the release does not count the head among the layers.
    /// It gets what follows the layer's number in the file, and its translation if there is one.
    pub mtp: Option<MtpName>,
}

type MtpName = fn(&str, Option<String>) -> Option<String>;

impl Names {
    /// Translates one name, in a model that has `layers` layers before its MTP head.
    pub fn translate(&self, name: &str, layers: usize) -> Option<String> {
        let Some((layer, rest)) = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')) else {
            return look_up(self.ends, name);
        };
        let translated = self.within_layers.iter().find_map(|table| look_up(table, rest));
        match self.mtp {
            Some(mtp) if layer.parse() == Ok(layers) => mtp(rest, translated),
            _ => Some(format!("{}.{layer}.{}", self.layers, translated?)),
        }
    }

    /// Renames all `tensors`, and gives each expert its own. One that has no translation keeps its name, by which it is
    /// refused later.
    pub fn apply(&self, tensors: &TensorIndex, layers: usize) -> Result<TensorIndex> {
        let (mut renamed, mut count) = (TensorIndex::default(), 0);
        let mut add = |name: String, tensor: Tensor| {
            count += 1;
            match renamed.insert(Tensor { name, ..tensor }) {
                Some(other) => Err(Error::Checkpoint(format!("the GGUF file stores `{}` in two ways", other.name))),
                None if count > MAX_TENSORS => Err(Error::Checkpoint(format!(
                    "the GGUF file has more than {MAX_TENSORS} matrices, which is the limit"
                ))),
                None => Ok(()),
            }
        };
        for tensor in tensors.tensors() {
            let name = self.translate(&tensor.name, layers).unwrap_or_else(|| tensor.name.clone());
            let Some((experts, rest)) = name.split_once(".*.") else {
                add(name, tensor.clone())?;
                continue;
            };
            // A `|` separates the modules whose rows follow each other within each expert.
            let (modules, ending) = rest.rsplit_once('.').unwrap_or((rest, ""));
            let modules: Vec<&str> = modules.split('|').collect();
            for (index, matrix) in tensor.matrices(modules.len() as u64)?.enumerate() {
                add(
                    format!("{experts}.{}.{}.{ending}", index / modules.len(), modules[index % modules.len()]),
                    matrix,
                )?;
            }
        }
        Ok(renamed)
    }
}

pub fn look_up(table: Table, name: &str) -> Option<String> {
    table.iter().find_map(|(stored, released)| {
        let ending = name.strip_prefix(stored).filter(|ending| matches!(*ending, "" | ".weight" | ".bias"))?;
        Some(format!("{released}{ending}"))
    })
}
