//! Ricursive: gated attention and a clamped MLP, each between two RMS norms. Values are made from a blend of the
//! layer's input and the token's embedding. Sliding layers have RoPE; full ones have no positions.
//!
//! A norm of an output shares its dispatch with the norm of the next input, so a block ends with the next one's first.

use serde::Deserialize;
use serde_json::json;

use super::Family;
use super::common::{
    DecoderConfig, HeadsConfig, LayerType, RopeConfig, expect_flag, expect_one_of, windows_by_layer_type,
};
use crate::Result;
use crate::config::{Config, Positive, Size};
use crate::kernels::{Crossing, Epilogue, Heads, SandwichOutputs, StreamChange, Tensor};
use crate::layers::{
    AttentionSpec, Blueprint, Ends, EndsSpec, FeedForward, FeedForwardSpec, GroupedAttention, HeadInput, Intake, Layer,
    Model, Norm, Pass, Sandwich,
};

pub const RICURSIVE: Family = Family {
    model_type: "ricursive",
    architectures: &["RicursiveForCausalLM"],
    with_defaults,
    declare,
    declare_mtp: None,
};

/// The keys besides those of [`DecoderConfig`], [`HeadsConfig`] and [`RopeConfig`].
#[derive(Deserialize)]
struct RicursiveConfig {
    intermediate_size: Size,
    embed_scale: Option<Positive>,
    ffn_activation_clamp: Option<Positive>,
    use_gated_attention: Option<bool>,
    /// Whether the values are made from a blend of the layer's input and the embedding.
    use_valres: Option<bool>,
    #[serde(default)]
    use_value_residuals: bool,
    sliding_window: Option<Size>,
    /// Without this, every fifth layer is full and the others slide.
    layer_types: Option<Vec<LayerType>>,
}

fn with_defaults(config: &Config) -> Result<Config> {
    let config = config.with_defaults(json!({ "sliding_window": 1024, "rms_norm_eps": 1e-6 }));
    if config.has("ffn_activation_clamp") {
        Ok(config)
    } else {
        Ok(config.with_alias("ffn_activation_clamp", "ffn_clamp_threshold"))
    }
}

struct Block {
    /// In the first block, which has no block before it to record `before_attention`.
    embedding_scale: Option<f32>,
    before_attention: Sandwich,
    attention: GroupedAttention,
    before_mlp: Sandwich,
    mlp: FeedForward,
    after_mlp: Sandwich,
}

impl Layer for Block {
    fn record(&self, pass: &mut Pass, stream: &Tensor) -> Result<()> {
        let update = &pass.kernels.tensor("update", stream.width)?;
        if let Some(scale) = self.embedding_scale {
            self.before_attention.record(pass, StreamChange::Scale(scale), stream)?;
        }
        let inputs = self.before_attention.outputs(pass)?;
        let (mut normed, blended) = inputs.operands();
        self.attention.record(pass, &mut normed, blended, Epilogue::Store, update)?;
        self.before_mlp.record(pass, StreamChange::Update(update), stream)?;

        let inputs = self.before_mlp.outputs(pass)?;
        let (mut normed, _) = inputs.operands();
        self.mlp.record(pass, &mut normed, Epilogue::Store, update)?;
        self.after_mlp.record(pass, StreamChange::Update(update), stream)
    }

    fn crossings(&self, pass: &mut Pass, _: &Tensor) -> Result<Vec<Crossing>> {
        let inputs = self.before_attention.outputs(pass)?;
        pass.kernels.sandwich_crossings(inputs)
    }
}

fn declare(config: &Config, blueprint: &mut Blueprint, layer_limit: usize) -> Result<Model> {
    expect_one_of(config, "hidden_act", &["silu"])?;
    let decoder: DecoderConfig = config.read()?;
    let keys: RicursiveConfig = config.read()?;
    let (width, inner) = (decoder.hidden_size.get(), keys.intermediate_size.get());
    let epsilon = decoder.rms_norm_eps.get();
    let embedding_scale = keys.embed_scale.map_or(1.0, Positive::get) as f32;
    let activation = match keys.ffn_activation_clamp {
        Some(limit) => Epilogue::ClampedSwiGlu(limit.get() as f32),
        None => Epilogue::SwiGlu,
    };
    let specs = attention_specs(config, &decoder, &keys)?;

    let gain = |blueprint: &mut Blueprint, module: &str| Norm::declare_gain(blueprint, module, width);
    let sandwich =
        |blueprint: &mut Blueprint, update_gain, next| Sandwich::declare(blueprint, width, epsilon, update_gain, next);
    // The joint before each layer's attention and before the head, and what lies between them.
    let (mut joints, mut middles, mut update_gain) = (Vec::new(), Vec::new(), None);
    for (index, spec) in specs.into_iter().enumerate().take(layer_limit) {
        blueprint.enter_layer(index);
        let name = |module: &str| format!("model.layers.{index}.{module}");
        let [input, post_attention, pre_mlp, post_mlp] =
            ["input", "post_attention", "pre_feedforward", "post_feedforward"]
                .map(|norm| gain(blueprint, &name(&format!("{norm}_layernorm"))));

        let attention = GroupedAttention::declare(blueprint, &name("self_attn"), width, Some(input), spec);
        let logit =
            |blueprint: &mut Blueprint| blueprint.weights.tensor(name("self_attn.value_res_lambda"), &[1], [-1.0, 1.0]);
        let blend = attention.values.map(|values| (values, logit(blueprint)));
        blueprint.enter_layer(index.saturating_sub(1));
        joints.push(sandwich(blueprint, update_gain, Intake { gain: input, reader: Some(attention.fused), blend }));
        blueprint.enter_layer(index);

        let mlp = FeedForwardSpec { activation, ..FeedForwardSpec::gated(&name("mlp"), width, inner) };
        let mlp = mlp.fed_by(pre_mlp).declare(blueprint);
        let intake = Intake { gain: pre_mlp, reader: Some(mlp.up), blend: None };
        middles.push((attention, sandwich(blueprint, Some(post_attention), intake), mlp));
        update_gain = Some(post_mlp);
    }
    let final_gain = gain(blueprint, "model.norm");
    joints.push(sandwich(blueprint, update_gain, Intake { gain: final_gain, reader: None, blend: None }));
    let block = |(index, (attention, before_mlp, mlp)): (usize, _)| -> Box<dyn Layer> {
        Box::new(Block {
            embedding_scale: (index == 0).then_some(embedding_scale),
            before_attention: joints[index].clone(),
            attention,
            before_mlp,
            mlp,
            after_mlp: joints[index + 1].clone(),
        })
    };
    let layers = middles.into_iter().enumerate().map(block).collect();

    let ends = EndsSpec {
        embedding: "model.embed_tokens",
        vocabulary: decoder.vocab_size.get(),
        input: HeadInput::Normed(SandwichOutputs::NORMED, final_gain),
        tied: decoder.tie_word_embeddings,
        bias: false,
    };
    let max_context = decoder.max_position_embeddings.get();
    Ok(Model { family: "Ricursive", max_context, ends: Ends::declare(blueprint, width, ends), layers })
}

/// Reads the attention of each layer.
fn attention_specs(config: &Config, decoder: &DecoderConfig, keys: &RicursiveConfig) -> Result<Vec<AttentionSpec>> {
    expect_flag(config, "attention_bias", false)?;
    // These two keys have no default in this family.
    config.size("num_key_value_heads")?;
    config.size("head_dim")?;
    let heads = HeadsConfig::read(config)?;
    let frequencies = RopeConfig::read(config)?.unscaled()?.partial_head(heads.size)?.frequencies;
    if frequencies.len() as u32 != heads.size / 2 {
        return Err(config.refuse("partial_rotary_factor", "must be 1 in this family"));
    }
    if keys.use_valres.is_none() && keys.use_value_residuals {
        return Err(config.refuse("use_value_residuals", "is true without `use_valres`, which is ambiguous"));
    }

    let layers = decoder.num_hidden_layers.get() as usize;
    let usual_type = |layer| if layer % 5 == 4 { LayerType::FullAttention } else { LayerType::SlidingAttention };
    let layer_types = keys.layer_types.clone().unwrap_or_else(|| (0..layers).map(usual_type).collect());
    if keys.sliding_window.is_none() && layer_types.contains(&LayerType::SlidingAttention) {
        return Err(config.refuse("sliding_window", "is null, but some layers slide"));
    }
    let windows = windows_by_layer_type(config, &layer_types, layers, keys.sliding_window.map(Size::get))?;
    let spec = |window: Option<u32>| AttentionSpec {
        frequencies: if window.is_some() { frequencies.clone() } else { Vec::new() },
        head_norms: Some(decoder.rms_norm_eps.get()),
        gated: keys.use_gated_attention.unwrap_or(true),
        values_apart: keys.use_valres.unwrap_or(false),
        ..AttentionSpec::plain(Heads { window, ..heads })
    };
    Ok(windows.into_iter().map(spec).collect())
}
