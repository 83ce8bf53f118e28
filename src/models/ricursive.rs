//! Ricursive: gated attention and a clamped MLP, each between two RMS norms. Values are made from a blend of the
//! layer's input and the token's embedding. Sliding layers have RoPE; full ones have no positions.
//!
//! A norm of an output shares its dispatch with the norm of the next input, so a block ends with the next one's first.

use super::{expect_flag, expect_one_of, layer_count, listed_windows, unscaled_rope};
use crate::Result;
use crate::kernels::{Crossing, Epilogue, Heads, SandwichOutputs, StreamChange, Tensor};
use crate::layers::{
    AttentionSpec, Blueprint, Ends, EndsSpec, FeedForward, FeedForwardSpec, GroupedAttention, HeadInput, Intake, Layer,
    Model, Norm, Pass, Sandwich, positive, read_heads, rope_frequencies,
};
use crate::weights::Config;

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

pub fn declare(config: &Config, blueprint: &mut Blueprint, layer_limit: usize) -> Result<Model> {
    expect_one_of(config, "hidden_act", &["silu"])?;
    let width = config.size("hidden_size")?;
    let inner = config.size("intermediate_size")?;
    let epsilon = Norm::read_epsilon(config, "rms_norm_eps", 1e-6)?;
    let embedding_scale = positive_if_given(config, "embed_scale")?.unwrap_or(1.0);
    let clamp_key = if config.has("ffn_activation_clamp") { "ffn_activation_clamp" } else { "ffn_clamp_threshold" };
    let activation = positive_if_given(config, clamp_key)?.map_or(Epilogue::SwiGlu, Epilogue::ClampedSwiGlu);
    let specs = attention_specs(config, epsilon)?;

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
        vocabulary: config.size("vocab_size")?,
        input: HeadInput::Normed(SandwichOutputs::NORMED, final_gain),
        tied: config.or("tie_word_embeddings", false)?,
        bias: false,
    };
    let max_context = config.size("max_position_embeddings")?;
    Ok(Model { family: "Ricursive", max_context, ends: Ends::declare(blueprint, width, ends), layers })
}

/// One for each layer.
fn attention_specs(config: &Config, epsilon: f32) -> Result<Vec<AttentionSpec>> {
    expect_flag(config, "attention_bias", false)?;
    let [query, kv, size] = ["num_attention_heads", "num_key_value_heads", "head_dim"];
    let heads = read_heads(config, (query, config.size(query)?), (kv, config.size(kv)?), (size, config.size(size)?))?;
    unscaled_rope(config, &[])?;
    let frequencies = rope_frequencies(config, heads.size)?;
    let gated = config.or("use_gated_attention", true)?;
    let values_apart = match config.get("use_valres")? {
        None if config.or("use_value_residuals", false)? => {
            return Err(config.refuse("use_value_residuals", "is true without `use_valres`, which is ambiguous"));
        }
        blends => blends.unwrap_or(false),
    };

    let count = layer_count(config, "num_hidden_layers", config.size("num_hidden_layers")? as usize)?;
    let window = Some(config.size_or("sliding_window", 1024)?);
    let every_fifth_is_full = || (0..count).map(|layer| window.filter(|_| layer % 5 != 4)).collect();
    let windows = listed_windows(config, count, window)?.unwrap_or_else(every_fifth_is_full);
    if windows.contains(&window) && config.has("sliding_window") && config.get::<f64>("sliding_window")?.is_none() {
        return Err(config.refuse("sliding_window", "is null, but some layers slide"));
    }
    let spec = |window: Option<u32>| AttentionSpec {
        frequencies: if window.is_some() { frequencies.clone() } else { Vec::new() },
        head_norms: Some(epsilon),
        gated,
        values_apart,
        ..AttentionSpec::plain(Heads { window, ..heads })
    };
    Ok(windows.into_iter().map(spec).collect())
}

fn positive_if_given(config: &Config, key: &str) -> Result<Option<f32>> {
    config.get::<f64>(key)?.map(|_| Ok(positive(config, key)? as f32)).transpose()
}
