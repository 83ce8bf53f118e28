//! Transformer blocks with sandwich norms: attention and the MLP each have an RMS norm before them and one after them.
//!
//! One dispatch normalises a sublayer's output, adds it to the residual, and applies the next sublayer's input norm. So
//! a block's last dispatch uses the next block's first norm, and the last block's uses the model's final norm. The
//! [`SandwichStack`] does that regrouping, so a family describes its blocks as its checkpoint does.

mod block;
mod connection;
mod experts;

use block::{BlockInput, Body, SandwichBlock};
use connection::{Blend, Connection, NextInput, Update};
pub use experts::ParallelExpertsSpec;

use super::attention::SharedKv;
use super::per_layer_embedding::PerLayerInput;
use super::{
    AttentionSpec, Block, FeedForwardSpec, GroupedAttention, HeadInput, ModelBuilder, Norm, NormedHidden,
    PerLayerInputSpec, UniformInit,
};

/// Describes `x += post_attention_norm(attention(input_norm(x)))` and then `x += post_mlp_norm(mlp(pre_mlp_norm(x)))`.
/// The strings are the names of modules.
pub struct SandwichBlockSpec {
    pub input_norm: String,
    pub attention_module: String,
    pub attention: AttentionSpec,
    /// If the values have an input of their own, it blends the layer's input with the token's embedding. This tensor is
    /// the logit of the input's share.
    pub value_blend_logit: Option<String>,
    pub post_attention_norm: String,
    pub pre_mlp_norm: String,
    pub mlp: FeedForwardSpec,
    pub experts: Option<ParallelExpertsSpec>,
    pub post_mlp_norm: String,
    /// This is a third sublayer, which has no norm before it.
    pub per_layer_input: Option<PerLayerInputSpec>,
    /// The name of the tensor of one value by which the block ends with multiplying the whole residual stream.
    pub residual_scale: Option<String>,
}

impl SandwichBlockSpec {
    /// Describes the block `layer`, with the usual names of modules and nothing optional.
    pub fn plain(layer: &str, attention: AttentionSpec, mlp: FeedForwardSpec) -> Self {
        let name = |module: &str| format!("{layer}.{module}");
        Self {
            input_norm: name("input_layernorm"),
            attention_module: name("self_attn"),
            attention,
            value_blend_logit: None,
            post_attention_norm: name("post_attention_layernorm"),
            pre_mlp_norm: name("pre_feedforward_layernorm"),
            mlp,
            experts: None,
            post_mlp_norm: name("post_feedforward_layernorm"),
            per_layer_input: None,
            residual_scale: None,
        }
    }
}

/// Declares a model's blocks, one after the other.
pub struct SandwichStack {
    hidden_size: u32,
    epsilon: f32,
    embedding_scale: f32,
    /// For each block, this has the earlier block whose keys and values it attends to, if it has none of its own.
    kv_sources: Vec<Option<usize>>,
    /// The keys and values of the blocks so far that later blocks still need.
    shared: Vec<SharedKv>,
    layers: Vec<Block>,
    /// The latest block waits here, with its last update, until the norm that follows it is known.
    unfinished: Option<(Body, Update)>,
}

impl SandwichStack {
    /// The embeddings are multiplied by `embedding_scale` before the first block.
    pub fn new(hidden_size: u32, epsilon: f32, embedding_scale: f32) -> Self {
        let (kv_sources, shared, layers) = Default::default();
        Self { hidden_size, epsilon, embedding_scale, kv_sources, shared, layers, unfinished: None }
    }

    /// Names for each block the earlier one whose keys and values it attends to, if it has none of its own. The two must
    /// have the same [`AttentionSpec`].
    pub fn with_kv_sources(self, kv_sources: Vec<Option<usize>>) -> Self {
        Self { kv_sources, ..self }
    }

    /// Declares the next block.
    pub fn push(&mut self, builder: &mut ModelBuilder, spec: SandwichBlockSpec) {
        let (index, hidden_size) = (self.layers.len() + usize::from(self.unfinished.is_some()), self.hidden_size);
        builder.enter_layer(index);
        let [input_norm, post_attention_norm, pre_mlp_norm, post_mlp_norm] =
            [&spec.input_norm, &spec.post_attention_norm, &spec.pre_mlp_norm, &spec.post_mlp_norm]
                .map(|module| Norm::declare_weight(builder, module, hidden_size));
        let earlier_kv = self.shared.clone();
        let source = self.kv_sources.get(index).copied().flatten();
        let borrowed = self.shared.iter_mut().find(|shared| Some(shared.owner) == source);
        assert_eq!(borrowed.is_some(), source.is_some(), "keys and values come from an earlier block");
        let module = &spec.attention_module;
        let mut attention = GroupedAttention::declare_borrowing(
            builder,
            module,
            hidden_size,
            Some(input_norm),
            spec.attention,
            borrowed,
        );
        let later_sources = self.kv_sources.get(index + 1..).unwrap_or_default();
        if later_sources.contains(&Some(index)) {
            self.shared.push(attention.lend(index));
        }
        self.shared.retain(|shared| later_sources.contains(&Some(shared.owner)));
        let blend = attention.v_proj.zip(spec.value_blend_logit).map(|(reader, logit)| Blend {
            reader,
            logit: builder.weights.tensor(logit, &[1], UniformInit::around_zero(1.0)),
        });

        let next = NextInput { norm: Some(input_norm), reader: Some(attention.qkv_proj), blend };
        let input = if index == 0 {
            BlockInput::Embedding { scale: self.embedding_scale, connection: self.connection(builder, None, next) }
        } else {
            // The previous block applies this block's input norm, so that weight goes to the previous block's device.
            builder.enter_layer(index - 1);
            self.finish_block(builder, next);
            builder.enter_layer(index);
            BlockInput::PreviousBlock { is_blended: blend.is_some() }
        };

        let mlp = spec.mlp.with_input_norm(pre_mlp_norm).declare(builder);
        let next = NextInput { norm: Some(pre_mlp_norm), reader: Some(mlp.up), blend: None };
        let after_attention = self.connection(builder, Some(Update::unscaled(post_attention_norm)), next);
        let experts = spec.experts.map(|experts| experts.declare(builder, hidden_size, self.epsilon));

        let mut last_update = Update::unscaled(post_mlp_norm);
        let per_layer_input = spec.per_layer_input.map(|spec| {
            let post_norm = Norm::declare_weight(builder, &spec.post_norm, hidden_size);
            let sublayer = PerLayerInput::declare(builder, hidden_size, index, spec);
            let next = NextInput { norm: None, reader: Some(sublayer.gate), blend: None };
            let mlp_update = std::mem::replace(&mut last_update, Update::unscaled(post_norm));
            (self.connection(builder, Some(mlp_update), next), sublayer)
        });
        last_update.scale =
            spec.residual_scale.map(|name| builder.weights.tensor(name, &[1], UniformInit::NORM_WEIGHT));
        let body = Body { hidden_size, input, earlier_kv, attention, after_attention, mlp, experts, per_layer_input };
        self.unfinished = Some((body, last_update));
    }

    /// Declares the model's final norm, and returns the layers and what the LM head reads.
    pub fn finish(mut self, builder: &mut ModelBuilder, final_norm: &str) -> (Vec<Block>, HeadInput) {
        let norm = Norm::declare_weight(builder, final_norm, self.hidden_size);
        self.finish_block(builder, NextInput { norm: Some(norm), reader: None, blend: None });
        (self.layers, HeadInput::Normed { tensor: NormedHidden { width: self.hidden_size }, norm_weight: norm })
    }

    fn finish_block(&mut self, builder: &mut ModelBuilder, next: NextInput) {
        if let Some((body, update)) = self.unfinished.take() {
            let last_connection = self.connection(builder, Some(update), next);
            self.layers.push(Block::single(SandwichBlock { body, last_connection }));
        }
    }

    fn connection(&self, builder: &mut ModelBuilder, update: Option<Update>, next: NextInput) -> Connection {
        Connection::declare(builder, self.hidden_size, self.epsilon, update, next)
    }
}
