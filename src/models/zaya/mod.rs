//! ZAYA: blocks of convolutional attention and of experts behind an MLP router, joined by scaled residual connections.
//!
//! Each connection shares a dispatch with the norm after it, so a block ends with the next block's first norm.

mod names;
mod settings;

use names::Names;
use settings::Settings;

use super::Family;
use crate::Result;
use crate::config::Config;
use crate::kernels::{IntermediateTensor, MatmulInput, MlpRouterSpec, Scratch, SublayerOutput, Tensor};
use crate::layers::{
    AttentionMode, Block, Cca, CcaSpec, EmbeddingAndHead, EmbeddingAndHeadSpec, Experts, HeadInput, Hidden, Layer,
    MlpRouter, Model, ModelBuilder, NormedHidden, Pass, ScaledResidual, ScaledResidualNames,
};

pub const ZAYA: Family = Family {
    model_type: "zaya",
    other_model_types: &[],
    architectures: &["ZayaForCausalLM", "ZayaModel"],
    with_defaults: settings::with_defaults,
    declare,
    declare_mtp: None,
    gguf: None,
};

/// Between a block's halves the residual stream is here. A connection that leaves its terms intact can run beside the
/// projection after it, which computes the sum again.
static MIDDLE_RESIDUAL: Scratch = Scratch::new("residual stream after attention");

struct ZayaBlock {
    /// The first block starts with the embedding's own scale and shift, and with its input norm.
    entry: Option<ScaledResidual>,
    /// Any other block finds its normalised input here.
    input: NormedHidden,
    attention: Cca,
    after_attention: ScaledResidual,
    router: MlpRouter,
    experts: Experts,
    after_experts: ScaledResidual,
    /// Whether a token that skips the experts gets their input as their output, and not zero.
    skip_passes_input: bool,
}

impl ZayaBlock {
    fn record_attention(&self, pass: &mut Pass, hidden: &mut Hidden, mode: AttentionMode) -> Result<Tensor> {
        let mut input = match (self.entry, hidden.normed.take()) {
            (Some(entry), _) => entry.record(pass, &hidden.residual, SublayerOutput::None, &hidden.residual)?.0,
            (None, Some(previous)) => previous.normed,
            // The previous block is on another device, which has sent its result as f32.
            (None, None) => MatmulInput::plain(&self.input.tensor(pass)?),
        };
        self.attention.record(pass, &mut input, hidden.scaled_sum.take().as_ref(), mode.causality())
    }
}

impl Layer for ZayaBlock {
    fn record(&self, pass: &mut Pass, hidden: &mut Hidden, mode: AttentionMode) -> Result<()> {
        let attended = SublayerOutput::Rows(self.record_attention(pass, hidden, mode)?);
        let middle = &pass.recorder.tensor(&MIDDLE_RESIDUAL, hidden.residual.width)?;
        let (mut input, sum) = self.after_attention.record(pass, &hidden.residual, attended, middle)?;
        let routing = self.router.record(pass, &mut input, &sum)?;
        let skipped = self.skip_passes_input.then(|| self.after_attention.normed.tensor(pass)).transpose()?;
        let output = self.experts.record_as_sublayer(pass, routing, &mut input, skipped.as_ref())?;
        let (normed, sum) = self.after_experts.record(pass, middle, output, &hidden.residual)?;
        (hidden.normed, hidden.scaled_sum) = (Some(normed.into()), Some(sum));
        Ok(())
    }

    fn record_cache_write(&self, pass: &mut Pass, hidden: &mut Hidden) -> Result<()> {
        self.record_attention(pass, hidden, AttentionMode::Causal).map(drop)
    }

    fn stage_inputs(&self, pass: &mut Pass) -> Result<Vec<IntermediateTensor>> {
        let mut inputs = vec![self.input.tensor(pass)?.into()];
        inputs.extend(self.router.stage_input(pass)?);
        Ok(inputs)
    }
}

fn declare(config: &Config, builder: &mut ModelBuilder, layer_limit: usize) -> Result<Model> {
    let settings = &Settings::read(config)?;
    let blocks = &settings.blocks[..settings.blocks.len().min(layer_limit)];
    let names = Names { legacy: settings.legacy, blocks: blocks.len() };
    let hidden_size = settings.hidden_size;

    let entry = scaled_residual(builder, settings, [Some(names.input_scaling()), None], names.attention_norm(0));
    // This connection applies the norm of the next block's input or, after the last block, the final norm.
    let mut previous = entry;
    let mut layers = Vec::new();
    for (index, block) in blocks.iter().enumerate() {
        builder.enter_layer(index);
        let spec = CcaSpec {
            shape: block.attention,
            frequencies: block.frequencies.clone(),
            bias: settings.attention_bias,
            log_temperature: settings.log_temperature,
        };
        let attention = Cca::declare(builder, names.attention(index), hidden_size, previous.norm_weight, spec);
        let after_attention =
            scaled_residual(builder, settings, names.attention_scalings(index), names.experts_norm(index));

        let router_spec =
            MlpRouterSpec { adds_previous_state: settings.router.adds_previous_state && index > 0, ..settings.router };
        let router = MlpRouter::declare(builder, names.router(index), hidden_size, router_spec);
        let experts = names
            .experts(index, router_spec.experts, hidden_size, settings.moe_intermediate_size)
            .with_input_norm(after_attention.norm_weight);
        let after_experts =
            scaled_residual(builder, settings, names.experts_scalings(index), names.attention_norm(index + 1));
        layers.push(Block::single(ZayaBlock {
            entry: (index == 0).then_some(entry),
            input: previous.normed,
            attention,
            after_attention,
            router,
            experts: experts.declare_experts(builder),
            after_experts,
            skip_passes_input: settings.legacy,
        }));
        previous = after_experts;
    }

    let embedding_and_head = EmbeddingAndHeadSpec {
        embedding: "model.embed_tokens",
        vocab_size: settings.vocab_size,
        input: HeadInput::Normed { tensor: previous.normed, norm_weight: previous.norm_weight },
        tied: settings.tie_word_embeddings,
        bias: settings.lm_head_bias,
    };
    let max_context = settings.max_position_embeddings;
    Ok(Model {
        family: "ZAYA",
        max_context,
        embedding_and_head: EmbeddingAndHead::declare(builder, hidden_size, embedding_and_head),
        layers,
    })
}

/// Declares a residual connection and the norm after it. `scalings` has the start of the names of the residual's scale
/// and bias, and of those of the sublayer's output.
fn scaled_residual(
    builder: &mut ModelBuilder,
    settings: &Settings,
    scalings: [Option<String>; 2],
    norm: String,
) -> ScaledResidual {
    let [residual, output] = if settings.scale_residual_merge { scalings } else { [None, None] };
    ScaledResidual::declare(
        builder,
        ScaledResidualNames { residual, output, norm },
        settings.hidden_size,
        settings.norm,
    )
}
