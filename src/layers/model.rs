//! A model as the engine sees it: an embedding, layers that change the residual stream, and a head.

use super::{Blueprint, Norm, State};
use crate::Result;
use crate::gpu::Buffer;
use crate::kernels::{Epilogue, Operand, Recorder, Tensor};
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

    /// `stream += matrix · input`
    pub fn add_product(&mut self, id: MatrixId, input: &Tensor, stream: &Tensor) -> Result<()> {
        self.kernels.product(&self.weights[id], &mut Operand::plain(input), Epilogue::Add, stream)
    }
}

pub trait Layer: Send + Sync {
    /// Records what the layer does to the residual stream.
    fn record(&self, pass: &mut Pass, stream: &Tensor) -> Result<()>;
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
    embedding: MatrixId,
    input: HeadInput,
    head: MatrixId,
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
        Self { vocabulary, width, embedding, input, head }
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

impl Model {
    /// From the step's tokens to the stream after the last layer.
    pub fn record_body(&self, pass: &mut Pass, last_tokens: &Buffer, stream: &Tensor) -> Result<()> {
        pass.kernels.embed(&pass.weights[self.ends.embedding], last_tokens, stream);
        self.layers.iter().try_for_each(|layer| layer.record(pass, stream))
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
}
