//! The pre-norm decoder: an embedding, a stack of layers, a final RMS norm and the LM head.

use serde::Deserialize;

use super::{MoeSpec, SILU, expect_one_of};
use crate::config::{Config, Epsilon, Size};
use crate::layers::{
    Block, EmbeddingAndHead, EmbeddingAndHeadSpec, FeedForwardSpec, HeadInput, Layer, Mlp, Model, ModelBuilder, Moe,
    Norm,
};
use crate::{Error, Result};

pub const MAX_LAYERS: u32 = 1024;

/// A config of a few lines could otherwise declare gigabytes of tensor names. GLM-5 has 59,000 modules.
const MAX_MODULES: usize = 1 << 18;

/// The keys that every Llama-style decoder has.
#[derive(Debug, Deserialize)]
pub struct DecoderConfig {
    pub vocab_size: Size,
    pub hidden_size: Size,
    pub num_hidden_layers: Size<MAX_LAYERS>,
    pub rms_norm_eps: Epsilon,
    pub max_position_embeddings: Size,
    #[serde(default)]
    pub tie_word_embeddings: bool,
}

/// Declares all of a model but its layers, which the family supplies.
pub struct Decoder {
    pub family: &'static str,
    /// The name of the embedding's module.
    pub embedding: &'static str,
    /// The name of the final norm's module.
    pub final_norm: &'static str,
    pub vocab_size: u32,
    pub hidden_size: u32,
    pub num_hidden_layers: usize,
    pub rms_norm_eps: f32,
    pub max_context: u32,
    pub tie_word_embeddings: bool,
}

/// The second half of a transformer block.
#[derive(Clone, Copy)]
pub enum MlpSpec<'a> {
    Dense { intermediate_size: u32, bias: bool },
    Moe(&'a MoeSpec),
}

impl Decoder {
    /// Reads a decoder with Llama's keys, tensor names and activation.
    pub fn read(config: &Config, family: &'static str) -> Result<Self> {
        expect_one_of(config, "hidden_act", SILU)?;
        let keys: DecoderConfig = config.read()?;
        Ok(Self {
            family,
            embedding: "model.embed_tokens",
            final_norm: "model.norm",
            vocab_size: keys.vocab_size.get(),
            hidden_size: keys.hidden_size.get(),
            num_hidden_layers: keys.num_hidden_layers.get() as usize,
            rms_norm_eps: keys.rms_norm_eps.get(),
            max_context: keys.max_position_embeddings.get(),
            tie_word_embeddings: keys.tie_word_embeddings,
        })
    }

    /// Declares the model with at most `layer_limit` layers. `layer` declares the layer of the given index.
    pub fn declare(
        &self,
        builder: &mut ModelBuilder,
        layer_limit: usize,
        mut layer: impl FnMut(&mut ModelBuilder, usize) -> Result<Block>,
    ) -> Result<Model> {
        let mut layers = Vec::new();
        for index in 0..self.num_hidden_layers.min(layer_limit) {
            builder.enter_layer(index);
            layers.push(layer(builder, index)?);
            Self::check_size(builder)?;
        }
        let embedding_and_head = EmbeddingAndHeadSpec {
            embedding: self.embedding,
            vocab_size: self.vocab_size,
            input: HeadInput::FinalNorm(self.norm(builder, self.final_norm)),
            tied: self.tie_word_embeddings,
            bias: false,
        };
        let embedding_and_head = EmbeddingAndHead::declare(builder, self.hidden_size, embedding_and_head);
        Ok(Model { family: self.family, max_context: self.max_context, embedding_and_head, layers })
    }

    /// Refuses a model that has grown past the limit. It is called after each layer.
    pub fn check_size(builder: &ModelBuilder) -> Result<()> {
        if builder.weights.module_count() > MAX_MODULES {
            let problem = format!("describes more than {MAX_MODULES} weight matrices, which is the limit");
            return Err(Error::Checkpoint(format!("config.json {problem}")));
        }
        Ok(())
    }

    /// Declares the transformer block `model.layers.{index}`. `attention` is given that name and the input norm.
    pub fn block(
        &self,
        builder: &mut ModelBuilder,
        index: usize,
        mlp: MlpSpec,
        attention: impl FnOnce(&mut ModelBuilder, &str, Norm) -> Box<dyn Layer>,
    ) -> Block {
        self.block_at(builder, &format!("model.layers.{index}"), mlp, attention)
    }

    /// Declares a transformer block under any name.
    pub fn block_at(
        &self,
        builder: &mut ModelBuilder,
        layer: &str,
        mlp: MlpSpec,
        attention: impl FnOnce(&mut ModelBuilder, &str, Norm) -> Box<dyn Layer>,
    ) -> Block {
        let input_norm = self.norm(builder, &format!("{layer}.input_layernorm"));
        let mlp_norm = self.norm(builder, &format!("{layer}.post_attention_layernorm"));
        let attention = attention(builder, layer, input_norm);
        let module = format!("{layer}.mlp");
        let feed_forward: Box<dyn Layer> = match mlp {
            MlpSpec::Dense { intermediate_size, bias } => {
                let spec = FeedForwardSpec::gated(&module, self.hidden_size, intermediate_size).with_bias(bias);
                Box::new(Mlp::declare(builder, mlp_norm, spec))
            }
            MlpSpec::Moe(moe) => Box::new(Moe::declare(builder, mlp_norm, moe.experts(&module, self.hidden_size))),
        };
        Block::new(attention, feed_forward)
    }

    /// Declares an RMS norm of the residual stream.
    pub fn norm(&self, builder: &mut ModelBuilder, module: &str) -> Norm {
        Norm::declare(builder, module, self.hidden_size, self.rms_norm_eps)
    }
}
