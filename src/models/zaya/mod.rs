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
use crate::kernels::{Crossing, MergeWeights, MlpRule, NormKind, Operand, Tensor, Update};
use crate::layers::{
    Blueprint, Cca, CcaSpec, Ends, EndsSpec, FeedForward, HeadInput, Layer, MlpRouter, Model, Norm, Pass, Small,
};
use crate::weights::{TensorId, VectorId};

pub const ZAYA: Family = Family {
    model_type: "zaya",
    architectures: &["ZayaForCausalLM", "ZayaModel"],
    with_defaults: settings::with_defaults,
    declare,
    declare_mtp: None,
};

/// The tensor that holds the last norm's result.
const NORMED: &str = "normed";

struct Block {
    /// In the first block: the embedding's own scale and shift.
    entry: Option<VectorId>,
    attention: Cca,
    after_attention: VectorId,
    router: MlpRouter,
    experts: FeedForward,
    after_experts: VectorId,
    norm: NormKind,
    skip_passes_input: bool,
}

impl Layer for Block {
    fn record(&self, pass: &mut Pass, stream: &Tensor) -> Result<()> {
        let normed = &pass.kernels.tensor(NORMED, stream.width)?;
        let merge = |pass: &mut Pass, table: VectorId, update: Update| {
            pass.kernels.merge(&pass.weights[table], self.norm, update, stream, normed)
        };
        if let Some(entry) = self.entry {
            merge(pass, entry, Update::None)?;
        }
        let attended = self.attention.record(pass, normed)?;
        merge(pass, self.after_attention, Update::Rows(&attended))?;

        let input = &mut Operand::plain(normed);
        let routing = &self.router.record(pass, input)?;
        let outputs = &self.experts.of_experts(pass, routing, input)?;
        merge(pass, self.after_experts, Update::Mixture { routing, outputs, skip_passes_input: self.skip_passes_input })
    }

    fn crossings(&self, pass: &mut Pass, stream: &Tensor) -> Result<Vec<Crossing>> {
        let tensors = [Some(pass.kernels.tensor(NORMED, stream.width)?), self.router.memory(pass)?];
        Ok(tensors.into_iter().flatten().map(Crossing::from).collect())
    }

    fn record_rewind(&self, pass: &mut Pass) -> Result<()> {
        self.attention.record_convolution(pass).map(drop)
    }
}

fn declare(config: &Config, blueprint: &mut Blueprint, layer_limit: usize) -> Result<Model> {
    let settings = &Settings::read(config)?;
    let blocks = &settings.blocks[..settings.blocks.len().min(layer_limit)];
    let names = Names { legacy: settings.legacy, blocks: blocks.len() };
    let width = settings.hidden_size;

    let (entry, mut gain) = merge(blueprint, settings, [Some(names.input_scaling()), None], &names.attention_norm(0));
    let mut layers: Vec<Box<dyn Layer>> = Vec::new();
    for (index, block) in blocks.iter().enumerate() {
        blueprint.enter_layer(index);
        let spec = CcaSpec {
            shape: block.attention,
            frequencies: block.frequencies.clone(),
            bias: settings.attention_bias,
            log_temperature: settings.log_temperature,
        };
        let attention = Cca::declare(blueprint, names.attention(index), width, gain, spec);
        let (after_attention, experts_gain) =
            merge(blueprint, settings, names.attention_scalings(index), &names.experts_norm(index));

        let rule = MlpRule { remembers: settings.router.remembers && index > 0, ..settings.router };
        let router = MlpRouter::declare(blueprint, names.router(index), width, rule);
        let experts = names.experts(index, rule.experts, width, settings.moe_intermediate_size).fed_by(experts_gain);
        blueprint.note_choices(rule.chosen, &experts);
        let after_experts;
        (after_experts, gain) =
            merge(blueprint, settings, names.experts_scalings(index), &names.attention_norm(index + 1));
        layers.push(Box::new(Block {
            entry: (index == 0).then_some(entry),
            attention,
            after_attention,
            router,
            experts: experts.declare(blueprint),
            after_experts,
            norm: settings.norm,
            skip_passes_input: settings.legacy,
        }));
    }

    let ends = EndsSpec {
        embedding: "model.embed_tokens",
        vocabulary: settings.vocab_size,
        input: HeadInput::Normed(NORMED, gain),
        tied: settings.tie_word_embeddings,
        bias: settings.lm_head_bias,
    };
    let max_context = settings.max_position_embeddings;
    Ok(Model { family: "ZAYA", max_context, ends: Ends::declare(blueprint, width, ends), layers })
}

/// The table for `norm((stream + bias) ⊙ scale + (update + bias) ⊙ scale)`, and the norm's gain. `scalings` has the
/// start of the names of the stream's scale and bias, and of the update's.
fn merge(
    blueprint: &mut Blueprint,
    settings: &Settings,
    scalings: [Option<String>; 2],
    norm: &str,
) -> (VectorId, TensorId) {
    let width = settings.hidden_size;
    let [[kept, kept_bias], [added, added_bias]] =
        scalings.map(|name| match name.filter(|_| settings.scale_residual_merge) {
            Some(name) => [
                blueprint.small(format!("{name}_scale"), &[width], [0.9, 1.1]),
                blueprint.bias(true, format!("{name}_bias"), width),
            ],
            None => [Small::Filled(width, 1.0), Small::Filled(width, 0.0)],
        });
    let gain = Norm::declare_gain(blueprint, norm, width);
    let bias = blueprint.bias(settings.norm.centred, format!("{norm}.bias"), width);
    let parts = [kept, kept_bias, added, added_bias, Small::Stored(gain), bias];
    let table = blueprint.table(parts, |[kept, kept_bias, added, added_bias, gain, bias]| {
        let shift = (0..kept.len()).map(|at| kept[at] * kept_bias[at] + added[at] * added_bias[at]).collect();
        MergeWeights { kept, added, shift, gain, bias }.table()
    });
    (table, gain)
}
