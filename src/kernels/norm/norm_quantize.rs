//! A product's input: normalised or gated if the model says so, and encoded as the product's kernel wants it.

use crate::Result;
use crate::gpu::{Buffer, Dispatch};
use crate::kernels::matmul::tiling::BATCH_ROUND_COLUMNS;
use crate::kernels::{BLOCK, Bucket, Extent, Precision, Recorder, Tensor};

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
    encoded: Vec<Encoding>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::kernels) enum Encoding {
    Floats,
    /// The tensor as it is, with its norm's gain for scales.
    BeforeNorm,
    /// f16, with a scale for each row.
    Halves,
    /// The same for 16 rows, in tiles that are fragments of a cooperative product.
    HalfTiles,
    /// int8, with a scale for each block.
    Bytes,
}

#[derive(Clone)]
pub(in crate::kernels) struct Encoded {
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

    /// The result of a kernel that encodes it itself.
    pub(in crate::kernels) fn already_encoded(tensor: &'a Tensor, encoding: Encoding) -> Self {
        match encoding {
            Encoding::Floats => Self::plain(tensor),
            _ => Self { only_encoded: true, encoded: vec![encoding], ..Self::plain(tensor) },
        }
    }

    /// Only the rows that the step lists as its outputs.
    pub fn at_outputs(self) -> Self {
        Self { output_rows: true, ..self }
    }

    pub(in crate::kernels) fn is_at_outputs(&self) -> bool {
        self.output_rows
    }

    /// Its norm, if nothing else is to be done to the tensor and no dispatch has applied it yet.
    pub(in crate::kernels) fn pending_norm(&self) -> Option<RmsNorm<'a>> {
        self.norm.filter(|_| !self.output_rows && self.copies() == 1 && self.encoded.is_empty())
    }

    pub(in crate::kernels) fn width(&self) -> u32 {
        self.tensor.width
    }

    pub(in crate::kernels) fn copies(&self) -> u32 {
        self.tensor.copies
    }

    /// Whether a product in f32 can read the tensor as it is.
    pub(in crate::kernels) fn is_plain(&self) -> bool {
        self.norm.is_none() && self.gates.is_none() && !self.output_rows && !self.only_encoded
    }
}

impl Encoded {
    pub fn bind(&self, dispatch: Dispatch<Extent>) -> Dispatch<Extent> {
        let names = match self.encoding {
            Encoding::Floats | Encoding::BeforeNorm => ["floats", "gain"],
            Encoding::Halves | Encoding::HalfTiles => ["halves", "scales"],
            Encoding::Bytes => ["bytes", "scales"],
        };
        self.bind_as(dispatch, names)
    }

    pub fn bind_as(&self, dispatch: Dispatch<Extent>, [values, scales]: [&'static str; 2]) -> Dispatch<Extent> {
        dispatch.bind(values, &self.values).bind(scales, &self.scales)
    }
}

impl Recorder<'_> {
    pub(in crate::kernels) fn encoded(&mut self, operand: &mut Operand, encoding: Encoding) -> Result<Encoded> {
        if encoding == Encoding::BeforeNorm || (encoding == Encoding::Floats && operand.is_plain()) {
            let scales = operand.norm.map(|norm| norm.gain.clone());
            return Ok(Encoded { encoding, values: operand.tensor.buffer.clone(), scales });
        }
        if self.has_encoded(operand, encoding) {
            return self.allocate_encoded(operand.tensor, encoding);
        }
        assert!(!operand.only_encoded, "an operand is made in the encoding that its reader takes");
        // Floats are mostly for a router, and the experts after it will want bytes.
        let with_bytes = encoding == Encoding::Floats && self.may_use_bytes();
        let encodings: Vec<Encoding> = [encoding].into_iter().chain(with_bytes.then_some(Encoding::Bytes)).collect();
        self.prepare(operand, &encodings)?;
        operand.encoded.extend(encodings);
        self.allocate_encoded(operand.tensor, encoding)
    }

    /// Whether a product can read this encoding with no dispatch to make it.
    pub(in crate::kernels) fn has_encoded(&self, operand: &Operand, encoding: Encoding) -> bool {
        let from_its_maker = self.with_bytes.contains(&(operand.tensor.name, operand.tensor.width));
        operand.encoded.contains(&encoding) || (encoding == Encoding::Bytes && operand.is_plain() && from_its_maker)
    }

    pub(in crate::kernels) fn may_use_bytes(&self) -> bool {
        self.precision == Precision::Fast && self.caps.packed_dot && self.bucket != Bucket::Many
    }

    /// Has a kernel that imports `lib/bytes` write its result as int8 too, if a product might take that.
    pub(in crate::kernels) fn also_as_bytes(
        &mut self,
        mut maker: Dispatch<Extent>,
        result: &Tensor,
    ) -> Result<Dispatch<Extent>> {
        if !self.may_use_bytes() {
            return Ok(maker);
        }
        self.with_bytes.insert((result.name, result.width));
        maker.variant = maker.variant.switch("BYTES", true);
        Ok(self.allocate_encoded(result, Encoding::Bytes)?.bind(maker))
    }

    /// For a result that some layers write [`also_as_bytes`](Self::also_as_bytes), and this one does not.
    pub(in crate::kernels) fn forget_bytes(&mut self, result: &Tensor) {
        self.with_bytes.remove(&(result.name, result.width));
    }

    fn allocate_encoded(&mut self, tensor: &Tensor, encoding: Encoding) -> Result<Encoded> {
        let (rows, stride) = (tensor.rows(), u64::from(tensor.stride()));
        let few_rows = u64::from(Bucket::MOST_FEW * tensor.copies);
        let (value_bytes, scales) = match encoding {
            Encoding::Floats | Encoding::BeforeNorm => (rows * stride * 4, None),
            Encoding::Halves => (rows * stride * 2, Some(rows)),
            Encoding::HalfTiles => (few_rows * stride.next_multiple_of(BATCH_ROUND_COLUMNS.into()) * 2, Some(few_rows)),
            Encoding::Bytes => (few_rows * stride, Some(few_rows * stride / u64::from(BLOCK))),
        };
        let mut scratch = |part: &str, bytes| {
            self.workspace
                .scratch(&format!("{} {} {} {encoding:?} {part}", tensor.name, tensor.owner, tensor.width), bytes)
        };
        let values = scratch("values", value_bytes)?;
        Ok(Encoded { encoding, values, scales: scales.map(|count| scratch("scales", 4 * count)).transpose()? })
    }

    fn prepare(&mut self, operand: &Operand, encodings: &[Encoding]) -> Result<()> {
        let tensor = operand.tensor;
        let tiles = encodings.contains(&Encoding::HalfTiles);
        let halves = tiles || encodings.contains(&Encoding::Halves);
        let measures = operand.norm.is_some() || halves;
        let (variant, threads) =
            self.reducing("norm/norm_quantize", if measures { self.threads_for_row(tensor) } else { 128 });
        let turns = tensor.quads().div_ceil(threads);
        // A few rows cannot fill a GPU, so each is spread over as many workgroups as it can use.
        let slices = if self.bucket != Bucket::Many && !self.caps.software { turns } else { 1 };
        let variant = variant
            .switch("NORM", operand.norm.is_some())
            .switch("GATE", operand.gates.is_some())
            .switch("OUTPUT_ROWS", operand.output_rows)
            .switch("FLOATS", encodings.contains(&Encoding::Floats))
            .switch("HALVES", halves)
            .switch("TILES", tiles)
            .switch("BYTES", encodings.contains(&Encoding::Bytes))
            .int("BUNDLE", turns.min(4))
            .float("EPSILON", operand.norm.map_or(0.0, |norm| norm.epsilon))
            .int("WIDTH", tensor.width)
            .int("QUADS", tensor.quads())
            .int("GATE_QUADS", operand.gates.map_or(0, Tensor::quads))
            .int("SLICES", slices);
        let copies = tensor.copies;
        let mut dispatch = Dispatch::new(variant, move |extent: &Extent| [slices, extent.rows * copies, 1])
            .bind("input", &tensor.buffer)
            .bind("gates", operand.gates.map(|gates| &gates.buffer))
            .bind("gain", operand.norm.map(|norm| norm.gain));
        for encoding in encodings {
            dispatch = self.allocate_encoded(tensor, *encoding)?.bind(dispatch);
        }
        self.push(dispatch.reading(&format!("{:?} {}", encodings[0], tensor.width), 0));
        Ok(())
    }
}
