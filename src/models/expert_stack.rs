//! The stack of DeepSeek-V3 and its kin: attention, then a gated MLP or experts, each after an RMS norm. The family
//! supplies the attention.

use super::layer_count;
use crate::Result;
use crate::kernels::LinearRule;
use crate::layers::{
    Block, Blueprint, Ends, EndsSpec, Experts, ExpertsSpec, FeedForwardSpec, HeadInput, Layer, Mlp, Model, Norm,
};
use crate::weights::Config;

/// Wider than any model's, and narrow enough that a gate's and an up projection's rows can be counted in a u32.
const MAX_SHARED_INNER: u32 = 1 << 24;

/// The keys that all these families spell alike.
#[derive(Clone, Copy, Debug)]
pub struct Dimensions {
    pub layers: usize,
    pub width: u32,
    pub epsilon: f32,
}

impl Dimensions {
    pub fn read(config: &Config) -> Result<Self> {
        Ok(Self {
            layers: layer_count(config, "num_hidden_layers", config.size("num_hidden_layers")? as usize)?,
            width: config.size("hidden_size")?,
            epsilon: Norm::read_epsilon(config, "rms_norm_eps", config.require("rms_norm_eps")?)?,
        })
    }
}

pub struct ExpertStack {
    pub family: &'static str,
    pub dimensions: Dimensions,
    /// The module with the table of tokens.
    pub embedding: &'static str,
    /// Layers from this one on may have experts.
    pub first_expert_layer: usize,
    /// Of those, the ones that do are `expert_phase` after a multiple of `expert_period`.
    pub expert_period: usize,
    pub expert_phase: usize,
    pub dense_inner: u32,
    pub expert_inner: u32,
    /// 0 if there is no shared expert.
    pub shared_inner: u32,
    pub rule: LinearRule,
    /// The name of the router's bias within `mlp.gate`, if it has one.
    pub router_bias: Option<&'static str>,
}

impl ExpertStack {
    /// `attention` declares that half of the layer of the given index, behind the given norm.
    pub fn declare(
        &self,
        config: &Config,
        blueprint: &mut Blueprint,
        layer_limit: usize,
        mut attention: impl FnMut(&mut Blueprint, usize, Norm) -> Result<Box<dyn Layer>>,
    ) -> Result<Model> {
        let Dimensions { layers: count, width, epsilon } = self.dimensions;
        let mut layers: Vec<Box<dyn Layer>> = Vec::new();
        for index in 0..count.min(layer_limit) {
            blueprint.enter_layer(index);
            layers.push(self.block(blueprint, index, self.has_experts(index), &mut attention)?);
        }
        // Older checkpoints store the frequencies, which follow from the config.
        blueprint.weights.skip(|name| name.ends_with("rotary_emb.inv_freq"));

        let ends = EndsSpec {
            embedding: self.embedding,
            vocabulary: config.size("vocab_size")?,
            input: HeadInput::Stream(Norm::declare(blueprint, "model.norm", width, epsilon)),
            tied: config.or("tie_word_embeddings", false)?,
            bias: false,
        };
        let max_context = config.size("max_position_embeddings")?;
        Ok(Model { family: self.family, max_context, ends: Ends::declare(blueprint, width, ends), layers })
    }

    pub fn block(
        &self,
        blueprint: &mut Blueprint,
        index: usize,
        has_experts: bool,
        attention: impl FnOnce(&mut Blueprint, usize, Norm) -> Result<Box<dyn Layer>>,
    ) -> Result<Box<dyn Layer>> {
        let Dimensions { width, epsilon, .. } = self.dimensions;
        let name = |module| format!("model.layers.{index}.{module}");
        let [first_norm, second_norm] = ["input_layernorm", "post_attention_layernorm"]
            .map(|module| Norm::declare(blueprint, &name(module), width, epsilon));
        let attention = attention(blueprint, index, first_norm)?;
        let feed_forward: Box<dyn Layer> = if has_experts {
            Box::new(Experts::declare(blueprint, second_norm, self.experts(&name("mlp"))))
        } else {
            let spec = FeedForwardSpec::gated(&name("mlp"), width, self.dense_inner);
            Box::new(Mlp::declare(blueprint, second_norm, spec))
        };
        Ok(Box::new(Block { attention, feed_forward }))
    }

    fn has_experts(&self, layer: usize) -> bool {
        layer >= self.first_expert_layer && layer % self.expert_period == self.expert_phase
    }

    fn experts(&self, module: &str) -> ExpertsSpec {
        let network =
            |name: &str, inner| FeedForwardSpec::gated(&format!("{module}.{name}"), self.dimensions.width, inner);
        let expert = |index| network(&format!("experts.{index}"), self.expert_inner);
        ExpertsSpec {
            router: format!("{module}.gate"),
            router_bias: self.router_bias.map(|name| format!("{module}.gate.{name}")),
            rule: self.rule,
            routed: FeedForwardSpec::experts(self.rule.experts, expert),
            shared: (self.shared_inner > 0).then(|| network("shared_experts", self.shared_inner)),
            latent: None,
        }
    }
}

/// The width of the one network that stands for `count` shared experts, a number that came from `key`.
pub fn shared_inner(config: &Config, (key, count): (&str, u32), inner: u32) -> Result<u32> {
    let total = count.checked_mul(inner).filter(|total| *total <= MAX_SHARED_INNER);
    total
        .ok_or_else(|| config.refuse(key, format!("is {count}, which makes them wider than {MAX_SHARED_INNER} in all")))
}
