//! DFlash2: a few layers that fill in a whole block of masked tokens at once. They never run over the context, whose
//! keys and values come from the target's stream. Each half-layer lies between two convolutions along the block.

use serde::Deserialize;
use serde_json::json;

use super::{expect_neutral, expect_size, taps};
use crate::Result;
use crate::config::{Config, Epsilon, Size};
use crate::kernels::{
    BlockConvolution, Epilogue, Heads, MAX_CANDIDATES, MAX_ROUND_ROWS, Operand, Selector, Splice, Tensor,
};
use crate::layers::{
    AttentionSpec, Blueprint, Drafter, FeedForward, FeedForwardSpec, Gait, GroupedAttention, Model, Norm, Pass, Target,
    draft_stream, features, tapped,
};
use crate::models::common::{
    HeadsConfig, LayerType, MAX_LAYERS, RopeConfig, SILU, expect_flag, expect_one_of, windows_by_layer_type,
};
use crate::weights::{MatrixId, MatrixSpec, VectorId};

const MAX_RANK: u32 = 4096;

pub struct DFlash {
    gait: Gait,
    taps: Vec<usize>,
    fuse: MatrixId,
    context_norm: Norm,
    layers: Vec<Block>,
    final_norm: Norm,
    candidates: u32,
    projection: MatrixId,
    codebooks: [VectorId; 2],
}

struct Block {
    is_causal: bool,
    attention: (Wrapping, GroupedAttention),
    mlp: (Wrapping, FeedForward),
}

/// `x += convolve(half_layer(convolve(norm(x))))`
struct Wrapping {
    norm: Norm,
    taps: u32,
    group_size: u32,
    base: VectorId,
    changes: MatrixId,
}

impl Wrapping {
    fn declare(blueprint: &mut Blueprint, module: &str, norm: Norm, [taps, group_size]: [u32; 2]) -> Self {
        let base = blueprint.weights.tensor(format!("{module}.base_kernel"), &[2, taps, norm.width], [0.0, 0.5]);
        let rows = 2 * taps * (norm.width / group_size);
        let changes = MatrixSpec::single(format!("{module}.kernel_projection"), rows, norm.width).fed_by(norm.gain);
        Self {
            norm,
            taps,
            group_size,
            base: blueprint.weights.upload(base),
            changes: blueprint.weights.matrix(changes),
        }
    }

    fn record(
        &self,
        pass: &mut Pass,
        stream: &Tensor,
        half_layer: impl FnOnce(&mut Pass, &mut Operand, &Tensor) -> Result<()>,
    ) -> Result<()> {
        let [normed, input, update] =
            ["normed", "convolved", "update"].map(|name| pass.kernels.tensor(name, stream.width));
        let (normed, input, update) = (&normed?, &input?, &update?);
        pass.kernels.splice(stream, Splice { norm: Some(self.norm.loaded(pass.weights)), ..Splice::default() }, normed);
        let changes = &pass.project("kernel changes", self.changes, &mut Operand::plain(normed), Epilogue::Store)?;
        let kernel =
            BlockConvolution { taps: self.taps, group_size: self.group_size, base: &pass.weights[self.base], changes };
        pass.kernels.convolve_block(normed, kernel, Epilogue::Store, input);
        half_layer(pass, &mut Operand::plain(input), update)?;
        pass.kernels.convolve_block(update, kernel, Epilogue::Add, stream);
        Ok(())
    }
}

/// The keys besides those of [`HeadsConfig`] and [`RopeConfig`].
#[derive(Deserialize)]
struct DFlashConfig {
    hidden_size: Size,
    intermediate_size: Size,
    num_hidden_layers: Size<MAX_LAYERS>,
    num_target_layers: Option<Size>,
    vocab_size: Size,
    draft_vocab_size: Option<Size>,
    rms_norm_eps: Epsilon,
    sliding_window: Option<Size>,
    layer_types: Option<Vec<LayerType>>,
    /// The layers with these indices have no RoPE.
    #[serde(default)]
    no_rope_layers: Vec<usize>,
    /// Without this, only the layers with a window are causal.
    is_causal: Option<bool>,
}

/// The keys of the section `dflash_config`.
#[derive(Deserialize)]
struct BlockConfig {
    target_layer_ids: Vec<u32>,
    block_size: Option<Size>,
    mask_token_id: u32,
    conv_kernel_size: Size<{ MAX_ROUND_ROWS as u32 }>,
    conv_group_size: Size,
    selector_rank: Size<MAX_RANK, 4>,
    selector_top_k: Size<MAX_CANDIDATES>,
}

pub fn declare(config: &Config, blueprint: &mut Blueprint, target: &Model) -> Result<DFlash> {
    let config = &config.with_defaults(json!({ "head_dim": 128, "rms_norm_eps": 1e-6 }));
    let (width, vocabulary) = (target.ends.width, target.ends.vocabulary);
    let own = config.section("dflash_config")?.ok_or_else(|| config.refuse("dflash_config", "is missing"))?;
    let (keys, block): (DFlashConfig, BlockConfig) = (config.read()?, own.read()?);
    expect_size(config, "hidden_size", Some(keys.hidden_size), width)?;
    expect_size(config, "vocab_size", Some(keys.vocab_size), vocabulary)?;
    expect_size(config, "draft_vocab_size", keys.draft_vocab_size, vocabulary)?;
    expect_size(config, "num_target_layers", keys.num_target_layers, target.layers.len() as u32)?;
    [config, &own].into_iter().try_for_each(refuse_other_dialects)?;
    let taps = taps(&own, "target_layer_ids", &block.target_layer_ids, 1, target)?;
    let convolution = convolution(&own, &block, width)?;
    let (rank, candidates) = (block.selector_rank.get(), block.selector_top_k.get());
    if candidates > vocabulary {
        return Err(own.refuse("selector_top_k", format!("is {candidates}; it must be at most {vocabulary}")));
    }
    let (epsilon, inner) = (keys.rms_norm_eps.get(), keys.intermediate_size.get());

    let norm = |blueprint: &mut Blueprint, module: &str| Norm::declare(blueprint, module, width, epsilon);
    let mut layers = Vec::new();
    for (index, spec) in attention_specs(config, &keys)?.into_iter().enumerate() {
        let name = |module: &str| format!("layers.{index}.{module}");
        let [around_attention, around_mlp] =
            [("attention_conv", "input"), ("mlp_conv", "post_attention")].map(|(own, before)| {
                let norm = norm(blueprint, &name(&format!("{before}_layernorm")));
                Wrapping::declare(blueprint, &name(own), norm, convolution)
            });
        layers.push(Block {
            is_causal: keys.is_causal.unwrap_or(spec.heads.window.is_some()),
            attention: (around_attention, GroupedAttention::declare(blueprint, &name("self_attn"), width, None, spec)),
            mlp: (around_mlp, FeedForwardSpec::gated(&name("mlp"), width, inner).declare(blueprint)),
        });
    }
    let codebooks = ["predecessor", "successor"].map(|role| {
        let codebook =
            blueprint.weights.tensor(format!("candidate_selector.{role}_codebook"), &[vocabulary, rank], [-0.1, 0.1]);
        blueprint.weights.upload(codebook)
    });
    Ok(DFlash {
        gait: gait(&own, &block, vocabulary)?,
        fuse: blueprint.weights.matrix(MatrixSpec::single("fc".into(), width, taps.len() as u32 * width)),
        taps,
        context_norm: norm(blueprint, "hidden_norm"),
        layers,
        final_norm: norm(blueprint, "norm"),
        candidates,
        projection: blueprint.weights.matrix(MatrixSpec::single(
            "candidate_selector.hidden_projection".into(),
            rank,
            width,
        )),
        codebooks,
    })
}

fn refuse_other_dialects(config: &Config) -> Result<()> {
    expect_one_of(config, "hidden_act", SILU)?;
    expect_one_of(config, "block_norm", &["pre"])?;
    expect_neutral(config, "output_multiplier", 1.0)?;
    expect_neutral(config, "input_embedding_scale", 1.0)?;
    expect_neutral(config, "final_logit_softcapping", 0.0)?;
    ["use_swa", "causal", "attention_bias"].into_iter().try_for_each(|key| expect_flag(config, key, false))
}

/// A block may be shorter than the draft was trained for.
fn gait(own: &Config, block: &BlockConfig, vocabulary: u32) -> Result<Gait> {
    match (block.block_size.map_or(16, Size::get), block.mask_token_id) {
        (1, _) => Err(own.refuse("block_size", "is 1, which leaves no room for a proposal")),
        (rows, mask) if mask < vocabulary => Ok(Gait::Block { rows: rows.min(MAX_ROUND_ROWS as u32), mask }),
        (_, mask) => Err(own.refuse("mask_token_id", format!("is {mask}, and the target has {vocabulary} tokens"))),
    }
}

/// The number of taps, and the channels in a group.
fn convolution(own: &Config, block: &BlockConfig, width: u32) -> Result<[u32; 2]> {
    let group_size = block.conv_group_size.get();
    if !width.is_multiple_of(group_size) {
        return Err(own.refuse("conv_group_size", format!("is {group_size}, which does not divide the width {width}")));
    }
    Ok([block.conv_kernel_size.get(), group_size])
}

fn attention_specs(config: &Config, keys: &DFlashConfig) -> Result<Vec<AttentionSpec>> {
    let heads = HeadsConfig::read(config)?;
    let rope = RopeConfig::read(config)?.whole_head(heads.size)?;
    let layers = keys.num_hidden_layers.get() as usize;
    let layer_types = keys.layer_types.clone().unwrap_or_else(|| vec![LayerType::FullAttention; layers]);
    if keys.sliding_window.is_none() && layer_types.contains(&LayerType::SlidingAttention) {
        return Err(config.refuse("sliding_window", "is missing, but some layers slide"));
    }
    let windows = windows_by_layer_type(config, &layer_types, layers, keys.sliding_window.map(Size::get))?;
    let spec = |(layer, window)| AttentionSpec {
        frequencies: if keys.no_rope_layers.contains(&layer) { Vec::new() } else { rope.frequencies.clone() },
        attention_factor: rope.amplitude,
        head_norms: Some(keys.rms_norm_eps.get()),
        ..AttentionSpec::plain(Heads { window, ..heads })
    };
    Ok(windows.into_iter().enumerate().map(spec).collect())
}

impl Drafter for DFlash {
    fn gait(&self) -> Gait {
        self.gait
    }

    fn taps(&self) -> &[usize] {
        &self.taps
    }

    fn record_follow(&self, pass: &mut Pass, target: Target) -> Result<()> {
        let (taps, features) = (tapped(pass, &self.taps, target.ends.width)?, features(pass, target.ends.width)?);
        pass.kernels.product(&pass.weights[self.fuse], &mut Operand::plain(&taps), Epilogue::Store, &features)?;
        let context = &mut self.context_norm.of(pass.weights, &features);
        self.layers.iter().try_for_each(|layer| layer.attention.1.record_cache(pass, context, None).map(drop))
    }

    fn record_body(&self, pass: &mut Pass, target: Target, _: bool) -> Result<()> {
        let stream = &draft_stream(pass, target.ends.width)?;
        pass.kernels.embed(&target.weights[target.ends.embedding], &target.sampler.recent, stream);
        for Block { is_causal, attention: (around_attention, attention), mlp: (around_mlp, mlp) } in &self.layers {
            pass.kernels.to_horizon = !is_causal;
            around_attention.record(pass, stream, |pass, input, update| {
                attention.record(pass, input, None, Epilogue::Store, update)
            })?;
            around_mlp.record(pass, stream, |pass, input, update| mlp.record(pass, input, Epilogue::Store, update))?;
        }
        Ok(())
    }

    fn record_proposals(&self, pass: &mut Pass, target: Target, logits: &Tensor) -> Result<()> {
        let stream = draft_stream(pass, target.ends.width)?;
        let input = &mut self.final_norm.of(pass.weights, &stream).at_outputs();
        pass.kernels.product(&target.weights[target.ends.head], input, Epilogue::Store, logits)?;
        let projected = &pass.project("selector input", self.projection, input, Epilogue::Store)?;
        let codebooks = self.codebooks.map(|codebook| &pass.weights[codebook]);
        pass.kernels.walk(logits, Selector { candidates: self.candidates, projected, codebooks }, target.sampler)
    }
}
