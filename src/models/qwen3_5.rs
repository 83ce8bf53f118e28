//! Qwen3.5, and with it Qwen3.6 and Qwen3.8: most layers are Gated DeltaNet, and the others are gated attention with
//! RoPE on a part of each head. The MLPs are all dense, or all a mixture of experts with a gated shared one.

use serde::Deserialize;
use serde_json::json;

use super::common::{
    Decoder, HeadsConfig, MlpSpec, MoeSpec, RopeConfig, SILU, expect_flag, expect_one_of, expect_one_per_layer,
    skip_towers, text_config,
};
use super::{Family, MtpParts, gguf};
use crate::Result;
use crate::config::{Config, Size};
use crate::kernels::{DeltaNetShape, HeadOrder, MAX_CONV_KERNEL, MAX_DELTA_HEAD_SIZE};
use crate::layers::{Attention, AttentionSpec, Block, DeltaNet, Model, ModelBuilder, OutputGate};
use crate::weights::is_mlx_release;

pub const QWEN3_5: Family = Family {
    model_type: "qwen3_5",
    other_model_types: &["qwen3_5_text"],
    architectures: &["Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM", "Qwen3_5Model", "Qwen3_5TextModel"],
    with_defaults: dense_defaults,
    declare: |config, builder, layer_limit| Qwen35::dense(config)?.declare(builder, layer_limit),
    declare_mtp: Some(|config, builder| Qwen35::dense(config)?.declare_mtp(config, builder)),
    gguf: Some(&gguf::qwen3_5::QWEN3_5),
};

pub const QWEN3_5_MOE: Family = Family {
    model_type: "qwen3_5_moe",
    other_model_types: &["qwen3_5_moe_text"],
    architectures: &[
        "Qwen3_5MoeForConditionalGeneration",
        "Qwen3_5MoeForCausalLM",
        "Qwen3_5MoeModel",
        "Qwen3_5MoeTextModel",
    ],
    with_defaults: moe_defaults,
    declare: |config, builder, layer_limit| Qwen35::moe(config)?.declare(builder, layer_limit),
    declare_mtp: Some(|config, builder| Qwen35::moe(config)?.declare_mtp(config, builder)),
    gguf: Some(&gguf::qwen3_5::QWEN3_5_MOE),
};

const MAX_LINEAR_HEADS: u32 = 1024;

/// The keys besides those of [`Decoder`], [`HeadsConfig`], [`RopeConfig`] and the MLPs.
#[derive(Deserialize)]
struct Qwen35Config {
    layer_types: Option<Vec<LayerType>>,
    /// Without `layer_types`, the last of each so many layers has full attention.
    full_attention_interval: Option<Size>,
    #[serde(default)]
    attention_bias: bool,
    linear_num_key_heads: Size<MAX_LINEAR_HEADS>,
    linear_num_value_heads: Size<MAX_LINEAR_HEADS>,
    linear_key_head_dim: Size<MAX_DELTA_HEAD_SIZE, 4>,
    linear_value_head_dim: Size<MAX_DELTA_HEAD_SIZE, 4>,
    linear_conv_kernel_dim: Size<MAX_CONV_KERNEL>,
    /// No release has the last two keys. They describe weights that were converted for llama.cpp or MLX.
    #[serde(default)]
    linear_value_head_order: HeadOrder,
    norm_weights_include_one: bool,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    LinearAttention,
    FullAttention,
}

enum FeedForward {
    Dense { intermediate_size: u32 },
    Moe(MoeSpec),
}

/// All that the config says of a model.
struct Qwen35 {
    decoder: Decoder,
    layer_types: Vec<LayerType>,
    attention: AttentionSpec,
    delta_net: DeltaNetShape,
    feed_forward: FeedForward,
    norm_weights_include_one: bool,
}

fn with_defaults(config: &Config, text_type: &'static str) -> Result<Config> {
    let text = text_config(config, &[text_type])?.with_alias("num_nextn_predict_layers", "mtp_num_hidden_layers");
    Ok(text.with_defaults(json!({
        "vocab_size": 248_320,
        "num_attention_heads": 16,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "max_position_embeddings": 32_768,
        "rms_norm_eps": 1e-6,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "norm_weights_include_one": is_mlx_release(config)?,
    })))
}

fn dense_defaults(config: &Config) -> Result<Config> {
    Ok(with_defaults(config, "qwen3_5_text")?.with_defaults(json!({
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 32,
        "num_key_value_heads": 4,
    })))
}

fn moe_defaults(config: &Config) -> Result<Config> {
    Ok(with_defaults(config, "qwen3_5_moe_text")?.with_defaults(json!({
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    })))
}

impl Qwen35 {
    fn dense(config: &Config) -> Result<Self> {
        Self::read(config, "Qwen3.5", FeedForward::Dense { intermediate_size: config.size("intermediate_size")? })
    }

    fn moe(config: &Config) -> Result<Self> {
        let moe = MoeSpec::softmax(config, true, config.size("shared_expert_intermediate_size")?)?;
        Self::read(config, "Qwen3.5-MoE", FeedForward::Moe(moe))
    }

    fn read(config: &Config, family: &'static str, feed_forward: FeedForward) -> Result<Self> {
        expect_flag(config, "attn_output_gate", true)?;
        expect_flag(config, "mtp_use_dedicated_embeddings", false)?;
        expect_one_of(config, "output_gate_type", SILU)?;
        let keys: Qwen35Config = config.read()?;
        let mut decoder = Decoder::read(config, family)?;
        let heads = HeadsConfig::read(config)?;
        // Text has one position for all three axes of multimodal RoPE, which makes that plain RoPE.
        let rope_config = RopeConfig::read(config)?;
        let rope = rope_config.partial_head(heads.size)?;
        decoder.max_context = rope_config.max_context();
        Ok(Self {
            layer_types: keys.layer_types(config, decoder.num_hidden_layers)?,
            attention: AttentionSpec {
                gate: Some(OutputGate::InQueries),
                frequencies: rope.frequencies,
                attention_factor: rope.attention_factor,
                qk_norm_eps: Some(decoder.rms_norm_eps),
                qkv_bias: keys.attention_bias,
                output_bias: keys.attention_bias,
                ..AttentionSpec::plain(heads)
            },
            delta_net: keys.delta_net(config)?,
            feed_forward,
            norm_weights_include_one: keys.norm_weights_include_one,
            decoder,
        })
    }

    fn declare(&self, builder: &mut ModelBuilder, layer_limit: usize) -> Result<Model> {
        // A conversion by MLX has its own name for the vision tower.
        skip_towers(builder, if self.norm_weights_include_one { &["visual", "vision_tower"] } else { &["visual"] });
        builder.weights.remap_names(|name| Some(format!("mtp.{}", name.strip_prefix("model.mtp.")?)));
        // The MTP head has no part in ordinary decoding.
        builder.weights.skip(|name| name.starts_with("mtp."));
        builder.norm_offset = if self.norm_weights_include_one { 0.0 } else { 1.0 };
        self.decoder.declare(builder, layer_limit, |builder, index| {
            Ok(self.block(builder, &format!("model.layers.{index}"), self.layer_types[index]))
        })
    }

    fn declare_mtp(&self, config: &Config, builder: &mut ModelBuilder) -> Result<MtpParts> {
        if config.size("mtp_num_hidden_layers")? > 1 {
            return Err(config.refuse("mtp_num_hidden_layers", "must be at most 1"));
        }
        Ok(MtpParts {
            input_modules: ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc"].map(String::from),
            layers: vec![self.block(builder, "mtp.layers.0", LayerType::FullAttention)],
            caching_layers: 1,
            final_norm: self.decoder.norm(builder, "mtp.norm"),
            zero_at_start: false,
            shares_selection: false,
        })
    }

    fn block(&self, builder: &mut ModelBuilder, layer: &str, layer_type: LayerType) -> Block {
        let mlp = match &self.feed_forward {
            &FeedForward::Dense { intermediate_size } => MlpSpec::Dense { intermediate_size, bias: false },
            FeedForward::Moe(moe) => MlpSpec::Moe(moe),
        };
        self.decoder.block_at(builder, layer, mlp, |builder, layer, norm| match layer_type {
            LayerType::LinearAttention => {
                Box::new(DeltaNet::declare(builder, &format!("{layer}.linear_attn"), norm, self.delta_net))
            }
            LayerType::FullAttention => {
                Box::new(Attention::declare(builder, &format!("{layer}.self_attn"), norm, self.attention.clone()))
            }
        })
    }
}

impl Qwen35Config {
    fn layer_types(&self, config: &Config, layers: usize) -> Result<Vec<LayerType>> {
        if let Some(layer_types) = &self.layer_types {
            expect_one_per_layer(config, "layer_types", layer_types.len(), layers)?;
            return Ok(layer_types.clone());
        }
        let interval = self.full_attention_interval.map_or(4, Size::get) as usize;
        let of_number = |number: usize| match number % interval {
            0 => LayerType::FullAttention,
            _ => LayerType::LinearAttention,
        };
        Ok((1..=layers).map(of_number).collect())
    }

    fn delta_net(&self, config: &Config) -> Result<DeltaNetShape> {
        let (key_heads, value_heads) = (self.linear_num_key_heads.get(), self.linear_num_value_heads.get());
        if !value_heads.is_multiple_of(key_heads) {
            let problem = format!("is {key_heads}, which does not divide the {value_heads} value heads");
            return Err(config.refuse("linear_num_key_heads", problem));
        }
        Ok(DeltaNetShape {
            key_heads,
            value_heads,
            key_size: self.linear_key_head_dim.get(),
            value_size: self.linear_value_head_dim.get(),
            conv_kernel: self.linear_conv_kernel_dim.get(),
            head_order: self.linear_value_head_order,
        })
    }
}
