//! A model as the engine sees it: an embedding, layers that change the residual stream, and a head.

use std::ops::Range;

use super::{Block, Blueprint, Norm, State, tapped};
use crate::Result;
use crate::gpu::Buffer;
use crate::kernels::{Crossing, Epilogue, Operand, Recorder, Splice, SplicedRows, Tensor};
use crate::weights::{MatrixId, MatrixSpec, TensorId, Weights};

/// One plan being recorded, with what its dispatches may bind.
pub struct Pass<'a> {
    pub kernels: Recorder<'a>,
    pub weights: &'a Weights,
    pub state: &'a State,
}

impl Pass<'_> {
    /// A product into the tensor called `name`.
    pub fn project(
        &mut self,
        name: &'static str,
        id: MatrixId,
        input: &mut Operand,
        epilogue: Epilogue,
    ) -> Result<Tensor> {
        let matrix = &self.weights[id];
        let output = self.kernels.tensor(name, epilogue.output_width(matrix))?;
        self.kernels.product(matrix, input, epilogue, &output)?;
        Ok(output)
    }

    /// The same, while the kernels that were recorded before it run.
    pub fn project_aside(
        &mut self,
        name: &'static str,
        id: MatrixId,
        input: &mut Operand,
        epilogue: Epilogue,
    ) -> Result<Tensor> {
        let matrix = &self.weights[id];
        let output = self.kernels.side_tensor(name, epilogue.output_width(matrix))?;
        self.kernels.product(matrix, input, epilogue, &output)?;
        Ok(output)
    }

    /// `stream += matrix · input`
    pub fn add_product(&mut self, id: MatrixId, input: &Tensor, stream: &Tensor) -> Result<()> {
        self.kernels.product(&self.weights[id], &mut Operand::plain(input), Epilogue::Add, stream)
    }
}

pub trait Layer: Send + Sync {
    /// Records what the layer does to the residual stream.
    fn record(&self, pass: &mut Pass, stream: &Tensor) -> Result<()>;

    /// What it and later layers take from earlier ones, besides the stream.
    fn crossings(&self, _pass: &mut Pass, _stream: &Tensor) -> Result<Vec<Crossing>> {
        Ok(Vec::new())
    }

    /// Records at least what it writes to its cache, where the stream after it is of no use.
    fn record_cache(&self, pass: &mut Pass, stream: &Tensor) -> Result<()> {
        self.record(pass, stream)
    }

    /// Writes its fixed state again, from the inputs that it kept, for a step whose spans have been cut short.
    fn record_rewind(&self, _pass: &mut Pass) -> Result<()> {
        Ok(())
    }

    fn as_block(&self) -> Option<&Block> {
        None
    }
}

/// What the head reads.
pub enum HeadInput {
    /// The stream, through a norm.
    Stream(Norm),
    /// The tensor of this name, which the last layer has normalised with this gain.
    Normed(&'static str, TensorId),
}

pub struct EndsSpec {
    pub embedding: &'static str,
    pub vocabulary: u32,
    pub input: HeadInput,
    /// A tied head is the embedding, whether or not the checkpoint also has a copy of it.
    pub tied: bool,
    pub bias: bool,
}

/// The two ends of a model, where tokens become vectors and vectors become logits.
pub struct Ends {
    pub vocabulary: u32,
    pub width: u32,
    pub embedding: MatrixId,
    input: HeadInput,
    pub head: MatrixId,
}

impl Ends {
    pub fn declare(blueprint: &mut Blueprint, width: u32, spec: EndsSpec) -> Self {
        let EndsSpec { embedding, vocabulary, input, tied, bias } = spec;
        let (HeadInput::Stream(Norm { gain, .. }) | HeadInput::Normed(_, gain)) = input;
        let table = |module: &str| MatrixSpec::single(module.into(), vocabulary, width);
        let head = table(if tied { embedding } else { "lm_head" }).fed_by(gain).adapted_as(Some("lm_head"));
        let head = blueprint.weights.matrix(if bias { head.with_bias_from("lm_head".into()) } else { head });
        let embedding = if tied {
            blueprint.weights.skip(|name| name == "lm_head.weight");
            head
        } else {
            blueprint.weights.matrix(table(embedding).adapted_as(None))
        };
        blueprint.weights.set_readers(embedding, [0, if tied { blueprint.weights.layer } else { 0 }]);
        Self { vocabulary, width, embedding, input, head }
    }

    /// For a draft, which runs beside the head.
    pub fn lend_embedding(&self, blueprint: &mut Blueprint) {
        blueprint.weights.set_readers(self.embedding, [0, blueprint.weights.layer]);
    }

    /// Unless the last layer applies it.
    pub fn final_norm(&self) -> Option<Norm> {
        if let HeadInput::Stream(norm) = self.input { Some(norm) } else { None }
    }
}

pub struct Model {
    pub family: &'static str,
    /// The longest sequence that it was trained for.
    pub max_context: u32,
    pub ends: Ends,
    /// As the config counts them.
    pub layers: Vec<Box<dyn Layer>>,
}

/// Some of a model's layers.
pub struct Stretch<'a> {
    pub layers: Range<usize>,
    /// The layers whose input is kept for a draft.
    pub taps: &'a [usize],
    /// Whether to leave what it can of the model's last layer to [`Model::record_rest`].
    pub is_short: bool,
}

impl Model {
    /// From the step's tokens, or from what crosses into the first of the layers, to the stream after the last.
    pub fn record_body(
        &self,
        pass: &mut Pass,
        recent_tokens: &Buffer,
        stream: &Tensor,
        stretch: Stretch,
    ) -> Result<()> {
        let Stretch { layers, taps, is_short } = stretch;
        if layers.start == 0 {
            pass.kernels.embed(&pass.weights[self.ends.embedding], recent_tokens, stream);
            record_taps(pass, stream, taps, 0)?;
        }
        for index in layers {
            match self.last_block().filter(|_| is_short && index + 1 == self.layers.len()) {
                Some(block) => block.attention.record(pass, stream)?,
                None => self.layers[index].record(pass, stream)?,
            }
            record_taps(pass, stream, taps, index + 1)?;
        }
        Ok(())
    }

    pub fn record_rewind(&self, pass: &mut Pass, layers: Range<usize>) -> Result<()> {
        self.layers[layers].iter().try_for_each(|layer| layer.record_rewind(pass))
    }

    /// What the layers from this one on need of those before it.
    pub fn boundary(&self, pass: &mut Pass, stream: &Tensor, layer: usize, taps: &[usize]) -> Result<Vec<Crossing>> {
        let mut crossings = vec![stream.clone().into()];
        if let Some(next) = self.layers.get(layer).filter(|_| layer > 0) {
            crossings.extend(next.crossings(pass, stream)?);
            if taps.iter().any(|tap| *tap <= layer) {
                crossings.push(tapped(pass, taps, stream.width)?.into());
            }
        }
        Ok(crossings)
    }

    /// From the stream to the logits of the step's outputs.
    pub fn record_head(&self, pass: &mut Pass, stream: &Tensor, logits: &Tensor) -> Result<()> {
        let normed;
        let input = match self.ends.input {
            HeadInput::Stream(norm) => norm.of(pass.weights, stream),
            HeadInput::Normed(name, _) => {
                normed = pass.kernels.tensor(name, stream.width)?;
                Operand::plain(&normed)
            }
        };
        pass.kernels.product(&pass.weights[self.ends.head], &mut input.at_outputs(), Epilogue::Store, logits)
    }

    /// The same from where a short stretch ends. The step must have few outputs.
    pub fn record_rest(&self, pass: &mut Pass, stream: &Tensor, logits: &Tensor) -> Result<()> {
        let Some((block, norm)) = self.last_block().zip(self.ends.final_norm()) else {
            return self.record_head(pass, stream, logits);
        };
        let outputs = &pass.kernels.few_rows_tensor("outputs' stream", stream.width)?;
        pass.kernels.splice(stream, Splice { rows: SplicedRows::FromOutputs, ..Splice::default() }, outputs);
        block.feed_forward.record(pass, outputs)?;
        let input = &mut norm.of(pass.weights, outputs);
        pass.kernels.product(&pass.weights[self.ends.head], input, Epilogue::Store, logits)
    }

    /// If the last layer is a block, and leaves the final norm to the head.
    fn last_block(&self) -> Option<&Block> {
        self.layers.last()?.as_block().filter(|_| self.ends.final_norm().is_some())
    }
}

fn record_taps(pass: &mut Pass, stream: &Tensor, taps: &[usize], layer: usize) -> Result<()> {
    for (place, _) in (0..).zip(taps).filter(|(_, tap)| **tap == layer) {
        let tapped = tapped(pass, taps, stream.width)?;
        pass.kernels.splice(stream, Splice { first_column: place * stream.width, ..Splice::default() }, &tapped);
    }
    Ok(())
}
