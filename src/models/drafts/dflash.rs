//! DFlash2: a few layers that fill in a whole block of masked tokens at once. They never run over the context, whose
//! keys and values come from the target's hidden states. Each sublayer lies between two convolutions along the block.

use serde::Deserialize;
use serde_json::json;

use super::{LayerSide, aux_layers, expect_neutral, expect_size};
use crate::Result;
use crate::config::{Config, Epsilon, Size};
use crate::kernels::{
    self, BlockConv, BlockConvSide, CandidateSelector, Causality, EmbeddedToken, Epilogue, Heads, MAX_CANDIDATES,
    MAX_VERIFY_ROWS, MatmulInput, RowCopy, Scratch, Tensor,
};
use crate::layers::{
    AttentionSpec, AuxHiddenStates, DRAFT_INPUT, DraftMethod, DraftResidual, Drafter, FeedForward, FeedForwardSpec,
    GroupedAttention, Model, ModelBuilder, Norm, NormedHidden, Pass, SUBLAYER_OUTPUT, Target, UniformInit,
};
use crate::models::common::{
    HeadsConfig, LayerType, MAX_LAYERS, RopeConfig, SILU, expect_flag, expect_one_of, windows_by_layer_type,
};
use crate::weights::{MatrixId, MatrixSpec, VectorId};

const MAX_RANK: u32 = 4096;

static CONVOLVED_INPUT: Scratch = Scratch::new("convolved sublayer input");
static DYNAMIC_KERNEL: Scratch = Scratch::new("dynamic convolution kernel");
static SELECTOR_INPUT: Scratch = Scratch::new("candidate selector input");

pub struct DFlash {
    method: DraftMethod,
    aux_layers: Vec<usize>,
    aux_hidden_states: AuxHiddenStates,
    /// This projects the aux hidden states to the context that all layers make their keys and values from.
    fc: MatrixId,
    hidden_norm: Norm,
    residual: DraftResidual,
    layers: Vec<Block>,
    final_norm: Norm,
    selector: Selector,
}

struct Block {
    causality: Causality,
    attention_conv: ConvWrapper,
    attention: GroupedAttention,
    mlp_conv: ConvWrapper,
    mlp: FeedForward,
}

/// The weights of a [`CandidateSelector`].
struct Selector {
    top_k: u32,
    hidden_projection: MatrixId,
    predecessor_codebook: VectorId,
    successor_codebook: VectorId,
}

/// `x += convolve(sublayer(convolve(norm(x))))`
struct ConvWrapper {
    norm: Norm,
    kernel_size: u32,
    group_size: u32,
    base_kernel: VectorId,
    kernel_projection: MatrixId,
}

impl ConvWrapper {
    fn declare(builder: &mut ModelBuilder, module: &str, norm: Norm, block: &BlockConfig) -> Self {
        let (kernel_size, group_size) = (block.conv_kernel_size.get(), block.conv_group_size.get());
        let random_init = UniformInit { low: 0.0, high: 0.5 };
        let base_kernel =
            builder.weights.tensor(format!("{module}.base_kernel"), &[2, kernel_size, norm.width], random_init);
        let rows = 2 * kernel_size * (norm.width / group_size);
        let projection =
            MatrixSpec::single(format!("{module}.kernel_projection"), rows, norm.width).with_input_norm(norm.weight);
        Self {
            norm,
            kernel_size,
            group_size,
            base_kernel: builder.weights.upload(base_kernel),
            kernel_projection: builder.weights.matrix(projection),
        }
    }

    /// `sublayer` is given its input, and the tensor to store its output in.
    fn record(
        &self,
        pass: &mut Pass,
        residual: &Tensor,
        sublayer: impl FnOnce(&mut Pass, MatmulInput, &Tensor) -> Result<()>,
    ) -> Result<()> {
        // The target's LM head has run by now, so the draft can reuse this memory.
        let normed = &NormedHidden { width: residual.width }.tensor(pass)?;
        let norm = Some(self.norm.loaded(pass.weights));
        kernels::copy_rows(&mut pass.recorder, residual, RowCopy { norm, ..RowCopy::default() }, normed)?;
        let conv = BlockConv {
            kernel_size: self.kernel_size,
            group_size: self.group_size,
            base_kernel: &pass.weights[self.base_kernel],
            dynamic_kernel: &pass.project(
                &DYNAMIC_KERNEL,
                self.kernel_projection,
                &mut MatmulInput::plain(normed),
                Epilogue::Store,
            )?,
        };
        let input = &pass.recorder.tensor(&CONVOLVED_INPUT, residual.width)?;
        let output = &pass.recorder.tensor(&SUBLAYER_OUTPUT, residual.width)?;
        kernels::block_conv(&mut pass.recorder, normed, conv, BlockConvSide::Input, input)?;
        sublayer(pass, MatmulInput::plain(input), output)?;
        kernels::block_conv(&mut pass.recorder, output, conv, BlockConvSide::Output, residual)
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
    conv_kernel_size: Size<{ MAX_VERIFY_ROWS as u32 }>,
    conv_group_size: Size,
    selector_rank: Size<MAX_RANK, 4>,
    selector_top_k: Size<MAX_CANDIDATES>,
}

pub fn declare(config: &Config, builder: &mut ModelBuilder, target: &Model) -> Result<DFlash> {
    let config = &config.with_defaults(json!({ "head_dim": 128, "rms_norm_eps": 1e-6 }));
    let (width, vocab_size) = (target.embedding_and_head.hidden_size, target.embedding_and_head.vocab_size);
    let own = config.section("dflash_config")?.ok_or_else(|| config.refuse("dflash_config", "is missing"))?;
    let (keys, block): (DFlashConfig, BlockConfig) = (config.read()?, own.read()?);
    expect_size(config, "hidden_size", Some(keys.hidden_size), width)?;
    expect_size(config, "vocab_size", Some(keys.vocab_size), vocab_size)?;
    expect_size(config, "draft_vocab_size", keys.draft_vocab_size, vocab_size)?;
    expect_size(config, "num_target_layers", keys.num_target_layers, target.layers.len() as u32)?;
    refuse_other_variants(config)?;
    refuse_other_variants(&own)?;
    let aux_layers = aux_layers(&own, "target_layer_ids", &block.target_layer_ids, LayerSide::Output, target)?;
    let group_size = block.conv_group_size.get();
    if !width.is_multiple_of(group_size) {
        return Err(own.refuse("conv_group_size", format!("is {group_size}, which does not divide the width {width}")));
    }
    let (rank, top_k) = (block.selector_rank.get(), block.selector_top_k.get());
    if top_k > vocab_size {
        return Err(own.refuse("selector_top_k", format!("is {top_k}; it must be at most {vocab_size}")));
    }

    let norm =
        |builder: &mut ModelBuilder, module: &str| Norm::declare(builder, module, width, keys.rms_norm_eps.get());
    let mut layers = Vec::new();
    for (index, spec) in attention_specs(config, &keys)?.into_iter().enumerate() {
        let name = |module: &str| format!("layers.{index}.{module}");
        let input_norm = norm(builder, &name("input_layernorm"));
        let attention_conv = ConvWrapper::declare(builder, &name("attention_conv"), input_norm, &block);
        let mlp_norm = norm(builder, &name("post_attention_layernorm"));
        let mlp_conv = ConvWrapper::declare(builder, &name("mlp_conv"), mlp_norm, &block);
        let is_causal = keys.is_causal.unwrap_or(spec.heads.window.is_some());
        layers.push(Block {
            causality: if is_causal { Causality::Causal } else { Causality::NonCausal },
            attention_conv,
            attention: GroupedAttention::declare(builder, &name("self_attn"), width, None, spec),
            mlp_conv,
            mlp: FeedForwardSpec::gated(&name("mlp"), width, keys.intermediate_size.get()).declare(builder),
        });
    }
    let [predecessor_codebook, successor_codebook] = ["predecessor", "successor"].map(|role| {
        let name = format!("candidate_selector.{role}_codebook");
        let codebook = builder.weights.tensor(name, &[vocab_size, rank], UniformInit::around_zero(0.1));
        builder.weights.upload(codebook)
    });
    let aux_hidden_states = AuxHiddenStates::of(&aux_layers, width);
    let hidden_projection = MatrixSpec::single("candidate_selector.hidden_projection".into(), rank, width);
    Ok(DFlash {
        method: draft_method(&own, &block, vocab_size)?,
        aux_layers,
        aux_hidden_states,
        fc: builder.weights.matrix(MatrixSpec::single("fc".into(), width, aux_hidden_states.width)),
        hidden_norm: norm(builder, "hidden_norm"),
        residual: DraftResidual { width },
        layers,
        final_norm: norm(builder, "norm"),
        selector: Selector {
            top_k,
            hidden_projection: builder.weights.matrix(hidden_projection),
            predecessor_codebook,
            successor_codebook,
        },
    })
}

fn refuse_other_variants(config: &Config) -> Result<()> {
    expect_one_of(config, "hidden_act", SILU)?;
    expect_one_of(config, "block_norm", &["pre"])?;
    expect_neutral(config, "output_multiplier", 1.0)?;
    expect_neutral(config, "input_embedding_scale", 1.0)?;
    expect_neutral(config, "final_logit_softcapping", 0.0)?;
    for key in ["use_swa", "causal", "attention_bias"] {
        expect_flag(config, key, false)?;
    }
    Ok(())
}

/// Reads the block's size and mask token. A block may be shorter than the draft was trained for.
fn draft_method(own: &Config, block: &BlockConfig, vocab_size: u32) -> Result<DraftMethod> {
    match (block.block_size.map_or(16, Size::get), block.mask_token_id) {
        (1, _) => Err(own.refuse("block_size", "is 1, which leaves no room for a proposal")),
        (rows, mask) if mask < vocab_size => Ok(DraftMethod::Block { rows: rows.min(MAX_VERIFY_ROWS as u32), mask }),
        (_, mask) => Err(own.refuse("mask_token_id", format!("is {mask}, and the target has {vocab_size} tokens"))),
    }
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
        attention_factor: rope.attention_factor,
        qk_norm_eps: Some(keys.rms_norm_eps.get()),
        ..AttentionSpec::plain(Heads { window, ..heads })
    };
    Ok(windows.into_iter().enumerate().map(spec).collect())
}

impl Drafter for DFlash {
    fn method(&self) -> DraftMethod {
        self.method
    }

    fn aux_layers(&self) -> &[usize] {
        &self.aux_layers
    }

    fn record_extend(&self, pass: &mut Pass, _: Target) -> Result<()> {
        let aux = self.aux_hidden_states.tensor(pass)?;
        let projected = pass.project(&DRAFT_INPUT, self.fc, &mut MatmulInput::plain(&aux), Epilogue::Store)?;
        let context = &mut self.hidden_norm.of(pass.weights, &projected).into();
        for layer in &self.layers {
            layer.attention.record_cache_write(pass, context)?;
        }
        Ok(())
    }

    fn record_forward(&self, pass: &mut Pass, target: Target, _: bool) -> Result<()> {
        let residual = &self.residual.tensor(pass)?;
        let table = &target.weights[target.embedding_and_head.embedding];
        kernels::embedding(&mut pass.recorder, table, EmbeddedToken::Own, target.sampler, residual)?;
        for layer in &self.layers {
            layer.attention_conv.record(pass, residual, |pass, input, output| {
                layer.attention.record(pass, &mut input.into(), layer.causality, Epilogue::Store, output)
            })?;
            layer.mlp_conv.record(pass, residual, |pass, mut input, output| {
                layer.mlp.record(pass, &mut input, Epilogue::Store, output)
            })?;
        }
        Ok(())
    }

    fn record_sampling(&self, pass: &mut Pass, target: Target, logits: &Tensor) -> Result<()> {
        let residual = self.residual.tensor(pass)?;
        let input = &mut self.final_norm.of(pass.weights, &residual).at_outputs();
        kernels::matmul(
            &mut pass.recorder,
            &target.weights[target.embedding_and_head.head],
            input,
            Epilogue::Store,
            logits,
        )?;
        let selector = CandidateSelector {
            top_k: self.selector.top_k,
            projected: &pass.project(&SELECTOR_INPUT, self.selector.hidden_projection, input, Epilogue::Store)?,
            predecessor_codebook: &pass.weights[self.selector.predecessor_codebook],
            successor_codebook: &pass.weights[self.selector.successor_codebook],
        };
        kernels::block_draft_sampling(&mut pass.recorder, logits, selector, target.sampler)
    }
}
