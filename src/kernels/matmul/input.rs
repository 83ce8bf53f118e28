//! The input of a matmul: activations, with the quantised copies of them that are current.

use super::gemm::{MAX_SKINNY_TOKENS, SKINNY_ROUND_COLUMNS};
use super::selection::InputState;
use crate::Result;
use crate::gpu::{Buffer, Dispatch};
use crate::kernels::norm::norm_quantize;
use crate::kernels::shapes::assert_holds;
use crate::kernels::{BLOCK, DynamicDims, Recorder, RmsNorm, Tensor};

/// The form in which a matmul kernel reads its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::kernels) enum Encoding {
    F32,
    /// The tensor as it is, beside the weight of a norm that the matmul applies itself.
    F32BeforeNorm,
    /// f16, with a scale for each row.
    F16,
    /// 16 or 32 rows of f16 with a scale each, in tiles that are cooperative matrix fragments.
    F16Tiles,
    /// int8, with a scale for each block.
    Int8,
}

impl Encoding {
    pub fn is_f16(self) -> bool {
        matches!(self, Self::F16 | Self::F16Tiles)
    }
}

/// The buffers that hold a tensor in one encoding.
#[derive(Clone)]
pub(in crate::kernels) struct Encoded {
    pub encoding: Encoding,
    pub values: Buffer,
    pub scales: Option<Buffer>,
}

impl Encoded {
    /// Returns the scratch buffers for a copy of `tensor`, which the caller has to fill.
    pub fn allocate(recorder: &mut Recorder, tensor: &Tensor, encoding: Encoding) -> Result<Self> {
        let (rows, stride) = (tensor.rows(), u64::from(tensor.stride()));
        let skinny_rows = u64::from(MAX_SKINNY_TOKENS);
        let (value_bytes, scale_count) = match encoding {
            Encoding::F32 | Encoding::F32BeforeNorm => (rows * stride * 4, None),
            Encoding::F16 => (rows * stride * 2, Some(rows)),
            Encoding::F16Tiles => {
                (skinny_rows * stride.next_multiple_of(SKINNY_ROUND_COLUMNS.into()) * 2, Some(skinny_rows))
            }
            Encoding::Int8 => (rows * stride, Some(rows * stride / u64::from(BLOCK))),
        };
        let workspace = &mut *recorder.workspace;
        if let Some(encoded) = workspace.encodings.get(&(tensor.id, encoding)) {
            return Ok(encoded.clone());
        }
        let label = format!("{} as {encoding:?}", tensor.label);
        let values = workspace.allocator.buffer(&label, value_bytes)?;
        let scales = scale_count.map(|count| workspace.allocator.buffer(&label, 4 * count)).transpose()?;
        let encoded = Self { encoding, values, scales };
        workspace.encodings.insert((tensor.id, encoding), encoded.clone());
        Ok(encoded)
    }

    /// Returns the buffers for an f16 copy whose values all fit f16 as they are, so that the scales are a table of ones.
    pub fn allocate_unscaled(recorder: &mut Recorder, tensor: &Tensor, encoding: Encoding) -> Result<Self> {
        assert!(encoding.is_f16(), "only f16 has a scale for each row");
        let ones = recorder.workspace.table(vec![1f32.to_bits(); tensor.rows() as usize])?;
        Ok(Self { scales: Some(ones), ..Self::allocate(recorder, tensor, encoding)? })
    }

    /// Returns the tensor's own buffer, for a kernel that reads or writes plain f32.
    pub fn in_place(tensor: &Tensor) -> Self {
        Self { encoding: Encoding::F32, values: tensor.buffer.clone(), scales: None }
    }

    /// Binds the buffers under the names that the matmul kernels and their producers give this encoding.
    pub fn bind(&self, dispatch: Dispatch<DynamicDims>) -> Dispatch<DynamicDims> {
        let (values, scales) = match self.encoding {
            Encoding::F32 | Encoding::F32BeforeNorm => ("f32_values", "norm_weight"),
            Encoding::F16 | Encoding::F16Tiles => ("f16_values", "scales"),
            Encoding::Int8 => ("int8_values", "scales"),
        };
        dispatch.bind(values, &self.values).bind(scales, &self.scales)
    }
}

/// What is done to a tensor on its way into a matmul.
#[derive(Clone)]
pub(in crate::kernels) enum Transform {
    None,
    RmsNorm { weight: Buffer, epsilon: f32 },
    Gate(Tensor, Gating),
}

/// How an input `x` meets some columns `g` of a second tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gating {
    /// `x · sigmoid(g)`, where `g` is the first columns.
    Sigmoid,
    /// `x · sigmoid(g)`, where the second tensor has for each head so many other columns, and then as many of `g`.
    SigmoidByHead { head_size: u32 },
    /// `gelu(x) · g`, where `g` starts at this column.
    Gelu { first_column: u32 },
}

/// Activations on their way into one or more matmuls.
///
/// The handle carries the encoded copies that are current. A kernel that quantises its own result returns a handle that
/// has the copy already; any other copy is made by one dispatch when a matmul first needs it. A new handle has none, so
/// it cannot read a copy that another layer left in the same buffers. A handle must not be used after its tensor has
/// been written again.
#[derive(Clone)]
pub struct MatmulInput {
    pub(in crate::kernels) tensor: Tensor,
    pub(in crate::kernels) transform: Transform,
    /// Whether only the rows that the step lists as its outputs are gathered.
    pub(in crate::kernels) gathers_outputs: bool,
    /// This is false if the producer wrote an encoded copy in place of the tensor.
    has_f32: bool,
    copies: Vec<Encoded>,
}

impl MatmulInput {
    /// Takes the tensor as it is.
    pub fn plain(tensor: &Tensor) -> Self {
        Self {
            tensor: tensor.clone(),
            transform: Transform::None,
            gathers_outputs: false,
            has_f32: true,
            copies: Vec::new(),
        }
    }

    /// Takes the RMS norm of the tensor. The norm has no dispatch of its own: it joins the encoding or the matmul.
    pub fn normed(tensor: &Tensor, norm: RmsNorm) -> Self {
        assert_holds(norm.weight, tensor.stride(), "a norm's weight");
        let transform = Transform::RmsNorm { weight: norm.weight.clone(), epsilon: norm.epsilon };
        Self { transform, ..Self::plain(tensor) }
    }

    /// Takes the result of a kernel that wrote `encoded` in place of the tensor.
    pub(in crate::kernels) fn encoded_only(tensor: &Tensor, encoded: Encoded) -> Self {
        if encoded.encoding == Encoding::F32 {
            return Self::plain(tensor);
        }
        Self { has_f32: false, copies: vec![encoded], ..Self::plain(tensor) }
    }

    /// Adds a copy that the tensor's producer wrote beside it.
    pub(in crate::kernels) fn with_copy(mut self, copy: Encoded) -> Self {
        self.copies.push(copy);
        self
    }

    /// Gates a plain input.
    pub fn gated(self, gates: &Tensor, gating: Gating) -> Self {
        assert!(self.is_plain(), "only a plain input can be gated");
        Self { transform: Transform::Gate(gates.clone(), gating), ..Self::plain(&self.tensor) }
    }

    /// Keeps only the rows that the step lists as its outputs.
    pub fn at_outputs(self) -> Self {
        assert!(self.has_f32, "rows are gathered from f32");
        Self { gathers_outputs: true, copies: Vec::new(), ..self }
    }

    /// Whether a matmul in f32 can read the tensor as it is.
    fn is_plain(&self) -> bool {
        matches!(self.transform, Transform::None) && !self.gathers_outputs && self.has_f32
    }

    fn copy(&self, encoding: Encoding) -> Option<&Encoded> {
        self.copies.iter().find(|copy| copy.encoding == encoding)
    }

    /// Returns what kernel selection has to know of this input.
    pub(super) fn state(&self) -> InputState {
        let is_untouched = !self.gathers_outputs && self.tensor.rows_per_token == 1 && self.copies.is_empty();
        let fusable_norm_epsilon = match self.transform {
            Transform::RmsNorm { epsilon, .. } if is_untouched => Some(epsilon),
            _ => None,
        };
        InputState { fusable_norm_epsilon, int8_is_free: !self.is_plain() || self.copy(Encoding::Int8).is_some() }
    }

    /// Returns the input in an encoding, and records the dispatch that makes it unless it is current.
    pub(super) fn encode(&mut self, recorder: &mut Recorder, encoding: Encoding) -> Result<Encoded> {
        if let (Encoding::F32BeforeNorm, Transform::RmsNorm { weight, .. }) = (encoding, &self.transform) {
            return Ok(Encoded { encoding, values: self.tensor.buffer.clone(), scales: Some(weight.clone()) });
        }
        if encoding == Encoding::F32 && self.is_plain() {
            return Ok(Encoded::in_place(&self.tensor));
        }
        if let Some(copy) = self.copy(encoding) {
            return Ok(copy.clone());
        }
        assert!(self.has_f32, "`{}` was not written as {encoding:?}, which its reader takes", self.tensor.label);
        let wanted = Encoded::allocate(recorder, &self.tensor, encoding)?;
        let mut copies = vec![wanted.clone()];
        // An f32 copy is mostly for a router, and the experts after it will want int8.
        if encoding == Encoding::F32 && recorder.config.allows_int8_experts() {
            copies.push(Encoded::allocate(recorder, &self.tensor, Encoding::Int8)?);
        }
        norm_quantize(recorder, self, &copies)?;
        self.copies.extend(copies);
        Ok(wanted)
    }
}

/// Has a kernel that imports `lib/int8_output` also write its result as int8, if the plan's matmuls may read that.
/// Returns the dispatch, and the handle through which they can.
pub(in crate::kernels) fn with_int8_output(
    recorder: &mut Recorder,
    mut producer: Dispatch<DynamicDims>,
    result: &Tensor,
) -> Result<(Dispatch<DynamicDims>, MatmulInput)> {
    let mut input = MatmulInput::plain(result);
    if recorder.config.allows_int8() {
        let copy = Encoded::allocate(recorder, result, Encoding::Int8)?;
        producer.variant = producer.variant.switch("INT8", true);
        producer = copy.bind(producer);
        input = input.with_copy(copy);
    }
    Ok((producer, input))
}
