//! DeepSeek-V3: multi-head latent attention (MLA), then a SwiGLU MLP or a mixture of experts, each after an RMS norm.
//! One more layer, stored after the model's own, is a multi-token prediction (MTP) head.
//!
//! GLM-5 and Sarvam are built from the parts of this file.

use serde::Deserialize;
use serde_json::json;

use super::common::{Decoder, MlpSpec, MoeSpec, RopeConfig, RouterConfig, expect_flag, expect_one_of};
use super::{Family, MtpParts, gguf};
use crate::Result;
use crate::config::{Config, Size};
use crate::kernels::{MAX_KV_LORA_RANK, MAX_ROPE_HEAD_DIM, MlaShape, ScoringFunc};
use crate::layers::{Block, Mla, MlaSpec, Model, ModelBuilder, Sparsity};

pub const DEEPSEEK_V3: Family = Family {
    model_type: "deepseek_v3",
    other_model_types: &[],
    architectures: &["DeepseekV3ForCausalLM", "DeepseekV3Model"],
    with_defaults,
    declare,
    declare_mtp: Some(declare_mtp),
    gguf: Some(&gguf::deepseek_v3::DEEPSEEK_V3),
};

/// The norms of the two latents have this epsilon, whatever `rms_norm_eps` says.
const LATENT_NORM_EPS: f32 = 1e-6;

/// The keys besides those of [`Decoder`], [`MlaConfig`], [`RopeConfig`] and [`RouterConfig`].
#[derive(Deserialize)]
struct DeepseekV3Config {
    intermediate_size: Size,
    /// Some GLM configs have this key, which then replaces `intermediate_size`.
    ffn_hidden_size: Option<Size>,
    moe_intermediate_size: Size,
    #[serde(default)]
    n_shared_experts: u32,
    first_k_dense_replace: usize,
    moe_layer_freq: Option<Size>,
    #[serde(default)]
    num_nextn_predict_layers: u8,
}

/// The keys of multi-head latent attention.
#[derive(Deserialize)]
struct MlaConfig {
    num_attention_heads: Size<256>,
    /// Without this, the queries are projected from the input directly.
    q_lora_rank: Option<Size<65_536, 4>>,
    kv_lora_rank: Size<MAX_KV_LORA_RANK, 4>,
    qk_nope_head_dim: Size<1024, 4>,
    qk_rope_head_dim: Size<MAX_ROPE_HEAD_DIM, 4>,
    v_head_dim: Size<1024, 4>,
}

pub fn with_defaults(config: &Config) -> Result<Config> {
    let config = config.with_aliases(&[
        &["n_routed_experts", "num_local_experts", "num_experts"],
        &["n_shared_experts", "num_shared_experts"],
        &["num_nextn_predict_layers", "num_mtp_layers"],
    ])?;
    Ok(config.with_defaults(json!({
        "vocab_size": 129_280,
        "hidden_size": 7168,
        "intermediate_size": 18_432,
        "moe_intermediate_size": 2048,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": true,
        "routed_scaling_factor": 2.5,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
    })))
}

fn declare(config: &Config, builder: &mut ModelBuilder, layer_limit: usize) -> Result<Model> {
    let model = DeepseekV3::read(config, "DeepSeek-V3")?;
    model.declare(builder, layer_limit, |_| Sparsity::Dense)
}

fn declare_mtp(config: &Config, builder: &mut ModelBuilder) -> Result<MtpParts> {
    Ok(DeepseekV3::read(config, "DeepSeek-V3")?.declare_mtp(builder, Sparsity::Dense))
}

/// A model of DeepSeek-V3's architecture, as its config describes it.
pub struct DeepseekV3 {
    pub decoder: Decoder,
    pub attention: MlaSpec,
    pub intermediate_size: u32,
    pub moe: MoeSpec,
    /// For each layer, this says whether it has experts in place of the dense MLP.
    pub is_moe_layer: Vec<bool>,
    pub num_nextn_predict_layers: usize,
}

impl DeepseekV3 {
    pub fn read(config: &Config, family: &'static str) -> Result<Self> {
        expect_one_of(config, "scoring_func", &["sigmoid"])?;
        expect_one_of(config, "topk_method", &["noaux_tc"])?;
        let keys: DeepseekV3Config = config.read()?;
        let mut decoder = Decoder::read(config, family)?;
        let attention = read_attention(config, &mut decoder, LATENT_NORM_EPS)?;
        let moe_intermediate_size = keys.moe_intermediate_size.get();
        let period = keys.moe_layer_freq.map_or(1, Size::get) as usize;
        let is_moe = |layer: usize| layer >= keys.first_k_dense_replace && layer.is_multiple_of(period);
        Ok(Self {
            attention,
            intermediate_size: keys.ffn_hidden_size.unwrap_or(keys.intermediate_size).get(),
            moe: MoeSpec {
                router: RouterConfig::read(config, ScoringFunc::Sigmoid)?,
                router_bias: Some("e_score_correction_bias"),
                moe_intermediate_size,
                shared_intermediate_size: MoeSpec::shared_width(config, keys.n_shared_experts, moe_intermediate_size)?,
                has_shared_gate: false,
            },
            is_moe_layer: (0..decoder.num_hidden_layers).map(is_moe).collect(),
            num_nextn_predict_layers: keys.num_nextn_predict_layers.into(),
            decoder,
        })
    }

    /// Declares the model. `sparsity` says which positions the layer of a given index attends to.
    pub fn declare(
        &self,
        builder: &mut ModelBuilder,
        layer_limit: usize,
        sparsity: impl Fn(usize) -> Sparsity,
    ) -> Result<Model> {
        // The MTP layers have no part in ordinary decoding. transformers skips one even if the config counts none.
        let layers = self.decoder.num_hidden_layers;
        let mtp_layers = layers..layers + self.num_nextn_predict_layers.max(1);
        builder.weights.skip(move |name| split_layer(name).is_some_and(|(layer, _)| mtp_layers.contains(&layer)));
        self.decoder.declare(builder, layer_limit, |builder, index| {
            Ok(self.block(builder, index, self.is_moe_layer[index], sparsity(index)))
        })
    }

    /// Declares the MTP head, which is the layer after the model's last.
    pub fn declare_mtp(&self, builder: &mut ModelBuilder, sparsity: Sparsity) -> MtpParts {
        let index = self.decoder.num_hidden_layers;
        let module = format!("model.layers.{index}");
        MtpParts {
            layers: vec![self.block(builder, index, true, sparsity)],
            caching_layers: 1,
            final_norm: self.decoder.norm(builder, &format!("{module}.shared_head.norm")),
            zero_at_start: true,
            shares_selection: false,
            input_modules: MtpParts::usual_input_modules(&module),
        }
    }

    fn block(&self, builder: &mut ModelBuilder, index: usize, is_moe: bool, sparsity: Sparsity) -> Block {
        let dense = MlpSpec::Dense { intermediate_size: self.intermediate_size, bias: false };
        let mlp = if is_moe { MlpSpec::Moe(&self.moe) } else { dense };
        let spec = MlaSpec { sparsity, ..self.attention.clone() };
        self.decoder.block(builder, index, mlp, |builder, layer, norm| {
            Box::new(Mla::declare(builder, &format!("{layer}.self_attn"), norm, spec))
        })
    }
}

/// Reads dense latent attention, and gives `decoder` the context length that its RoPE allows.
pub fn read_attention(config: &Config, decoder: &mut Decoder, latent_norm_eps: f32) -> Result<MlaSpec> {
    expect_flag(config, "attention_bias", false)?;
    expect_flag(config, "rope_interleave", true)?;
    let keys: MlaConfig = config.read()?;
    let shape = MlaShape {
        heads: keys.num_attention_heads.get(),
        q_lora_rank: keys.q_lora_rank.map_or(0, Size::get),
        kv_lora_rank: keys.kv_lora_rank.get(),
        qk_nope_head_dim: keys.qk_nope_head_dim.get(),
        qk_rope_head_dim: keys.qk_rope_head_dim.get(),
        v_head_dim: keys.v_head_dim.get(),
    };
    let rope = RopeConfig::read(config)?;
    // These families' releases state their scaled context, so YaRN does not lengthen it.
    decoder.max_context = decoder.max_context.min(rope.max_context());
    Ok(MlaSpec {
        shape,
        rope: rope.whole_head(shape.qk_rope_head_dim)?,
        epsilon: latent_norm_eps,
        sparsity: Sparsity::Dense,
    })
}

/// Splits a tensor's name into the index of its layer and the rest.
pub fn split_layer(name: &str) -> Option<(usize, &str)> {
    let (number, rest) = name.strip_prefix("model.layers.")?.split_once('.')?;
    Some((number.parse().ok()?, rest))
}
