//! A product's input: normalised or gated if the model says so, and encoded as the product's kernel wants it.

use super::{BLOCK, Bucket, Extent, MAX_ROWS, Recorder, Tensor};
use crate::Result;
use crate::gpu::{Buffer, Dispatch};

/// `gain ⊙ x / sqrt(mean(x²) + epsilon)`
#[derive(Clone, Copy)]
pub struct RmsNorm<'a> {
    pub gain: &'a Buffer,
    pub epsilon: f32,
}

/// Activations on their way into one or more products. Each encoding is made once, when it is first needed.
pub struct Operand<'a> {
    tensor: &'a Tensor,
    norm: Option<RmsNorm<'a>>,
    gates: Option<&'a Tensor>,
    output_rows: bool,
    /// Whether its maker wrote an encoding in place of the tensor.
    only_encoded: bool,
    encoded: Vec<Encoded>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Encoding {
    Floats,
    /// f16, with a scale for each row.
    Halves,
    /// int8, with a scale for each block.
    Bytes,
}

#[derive(Clone)]
pub(super) struct Encoded {
    encoding: Encoding,
    values: Buffer,
    scales: Option<Buffer>,
}

impl<'a> Operand<'a> {
    pub fn plain(tensor: &'a Tensor) -> Self {
        Self { tensor, norm: None, gates: None, output_rows: false, only_encoded: false, encoded: Vec::new() }
    }

    pub fn normed(tensor: &'a Tensor, norm: RmsNorm<'a>) -> Self {
        Self { norm: Some(norm), ..Self::plain(tensor) }
    }

    /// `tensor ⊙ sigmoid(gates)`, where the first channels of `gates` count.
    pub fn gated(tensor: &'a Tensor, gates: &'a Tensor) -> Self {
        Self { gates: Some(gates), ..Self::plain(tensor) }
    }

    /// Only the rows that the step lists as its outputs.
    pub fn at_outputs(self) -> Self {
        Self { output_rows: true, ..self }
    }

    pub(super) fn copies(&self) -> u32 {
        self.tensor.copies
    }

    /// Whether a product in f32 can read the tensor as it is.
    pub(super) fn is_plain(&self) -> bool {
        self.norm.is_none() && self.gates.is_none() && !self.output_rows && !self.only_encoded
    }
}

impl Encoded {
    pub fn bind(&self, dispatch: Dispatch<Extent>) -> Dispatch<Extent> {
        let name = match self.encoding {
            Encoding::Floats => "floats",
            Encoding::Halves => "halves",
            Encoding::Bytes => "bytes",
        };
        self.bind_as(dispatch, [name, "scales"])
    }

    pub fn bind_as(&self, dispatch: Dispatch<Extent>, [values, scales]: [&'static str; 2]) -> Dispatch<Extent> {
        dispatch.bind(values, &self.values).bind(scales, &self.scales)
    }
}

impl Recorder<'_> {
    pub(super) fn encoded(&mut self, operand: &mut Operand, encoding: Encoding) -> Result<Encoded> {
        if encoding == Encoding::Floats && operand.is_plain() {
            return Ok(Encoded { encoding, values: operand.tensor.buffer.clone(), scales: None });
        }
        if let Some(encoded) = operand.encoded.iter().find(|encoded| encoded.encoding == encoding) {
            return Ok(encoded.clone());
        }
        assert!(!operand.only_encoded, "an operand is made in the encoding that its reader takes");
        let encoded = self.allocate_encoded(operand.tensor, encoding)?;
        self.prepare(operand, &encoded);
        operand.encoded.push(encoded.clone());
        Ok(encoded)
    }

    /// The result of a kernel that encodes it itself.
    pub(super) fn already_encoded<'a>(&mut self, tensor: &'a Tensor, encoding: Encoding) -> Result<Operand<'a>> {
        if encoding == Encoding::Floats {
            return Ok(Operand::plain(tensor));
        }
        Ok(Operand {
            only_encoded: true,
            encoded: vec![self.allocate_encoded(tensor, encoding)?],
            ..Operand::plain(tensor)
        })
    }

    fn allocate_encoded(&mut self, tensor: &Tensor, encoding: Encoding) -> Result<Encoded> {
        let (rows, stride) = (MAX_ROWS as u64 * u64::from(tensor.copies), u64::from(tensor.stride()));
        let few_rows = u64::from(Bucket::MOST_FEW * tensor.copies);
        let (value_bytes, scales) = match encoding {
            Encoding::Floats => (rows * stride * 4, None),
            Encoding::Halves => (rows * stride * 2, Some(rows)),
            Encoding::Bytes => (few_rows * stride, Some(few_rows * stride / u64::from(BLOCK))),
        };
        let mut scratch =
            |part: &str, bytes| self.workspace.scratch(&format!("{} {encoding:?} {part}", tensor.name), bytes);
        let values = scratch("values", value_bytes)?;
        Ok(Encoded { encoding, values, scales: scales.map(|count| scratch("scales", 4 * count)).transpose()? })
    }

    fn prepare(&mut self, operand: &Operand, encoded: &Encoded) {
        let tensor = operand.tensor;
        let (variant, threads) = self.reducing("prepare", 256);
        // A few rows cannot fill a GPU, so each is spread over as many workgroups as it can use.
        let spread = self.bucket != Bucket::Many && !self.caps.software;
        let slices = if spread { tensor.quads().div_ceil(threads) } else { 1 };
        let variant = variant
            .switch("NORM", operand.norm.is_some())
            .switch("GATE", operand.gates.is_some())
            .switch("OUTPUT_ROWS", operand.output_rows)
            .switch("HALVES", encoded.encoding == Encoding::Halves)
            .switch("BYTES", encoded.encoding == Encoding::Bytes)
            .float("EPSILON", operand.norm.map_or(0.0, |norm| norm.epsilon))
            .int("WIDTH", tensor.width)
            .int("QUADS", tensor.quads())
            .int("GATE_QUADS", operand.gates.map_or(0, Tensor::quads))
            .int("SLICES", slices);
        let copies = tensor.copies;
        let dispatch = Dispatch::new(variant, move |extent: &Extent| [slices, extent.rows * copies, 1])
            .bind("input", &tensor.buffer)
            .bind("gates", operand.gates.map(|gates| &gates.buffer))
            .bind("gain", operand.norm.map(|norm| norm.gain));
        self.push(encoded.bind(dispatch).reading(&format!("{:?} {}", encoded.encoding, tensor.width), 0));
    }
}
