//! A residual connection between two RMS norms, fused with the encoding of the next products' inputs.

use crate::Result;
use crate::gpu::Buffer;
use crate::kernels::norm::norm_quantize::Encoding;
use crate::kernels::util::tables::padded;
use crate::kernels::{BLOCK, Crossing, Matrix, Operand, Recorder, Tensor};

/// `stream += update_gain ⊙ norm(update)`, then `normed = gain ⊙ norm(stream)` and
/// `blended = share · normed + (1 − share) · embedding`
pub struct SandwichWeights {
    pub update_gain: Vec<f32>,
    pub gain: Vec<f32>,
    pub share: f32,
}

impl SandwichWeights {
    pub fn table(self) -> Vec<f32> {
        let stride = self.gain.len().next_multiple_of(BLOCK as usize);
        [padded(self.update_gain, stride), padded(self.gain, stride), vec![self.share]].concat()
    }
}

#[derive(Clone, Copy)]
pub enum StreamChange<'a> {
    /// For a model's first: scales the stream, and keeps it as the embedding to blend with.
    Scale(f32),
    /// Adds this, normalised.
    Update(&'a Tensor),
}

/// Where a sandwich leaves its results.
pub struct SandwichOutputs {
    normed: Tensor,
    blended: Option<Tensor>,
    /// If not floats, they are only in the tensors' encodings.
    encoding: Encoding,
}

impl SandwichOutputs {
    /// The tensor that has `normed`, if no reader was named.
    pub const NORMED: &str = "normed";

    /// `normed` and `blended`, as the inputs of their readers.
    pub fn operands(&self) -> (Operand<'_>, Option<Operand<'_>>) {
        let operand = |tensor| Operand::already_encoded(tensor, self.encoding);
        (operand(&self.normed), self.blended.as_ref().map(operand))
    }
}

impl Recorder<'_> {
    /// `readers` are the dense matrices that will meet `normed` and `blended`. Without any, the outputs are floats.
    pub fn sandwich_outputs(&mut self, width: u32, blends: bool, readers: &[&Matrix]) -> Result<SandwichOutputs> {
        let normed = self.tensor(SandwichOutputs::NORMED, width)?;
        let blended = blends.then(|| self.tensor("blended", width)).transpose()?;
        let as_bytes = Operand::already_encoded(&normed, Encoding::Bytes);
        let wanted = |matrix: &&Matrix| match self.update_of(matrix) {
            Some(_) => Encoding::Floats,
            None => self.dense_tiling(matrix, &as_bytes).encoding,
        };
        let agreed = readers.iter().map(wanted).reduce(|one, other| if one == other { one } else { Encoding::Floats });
        Ok(SandwichOutputs { normed, blended, encoding: agreed.unwrap_or(Encoding::Floats) })
    }

    /// All that a later sandwich, and the readers of these outputs in floats, need besides the stream.
    pub fn sandwich_crossings(&mut self, outputs: SandwichOutputs) -> Result<Vec<Crossing>> {
        let embedding = outputs.blended.as_ref().map(|blended| self.tensor("embedding", blended.width)).transpose()?;
        Ok([Some(outputs.normed), outputs.blended, embedding].into_iter().flatten().map(Crossing::from).collect())
    }

    pub fn sandwich(
        &mut self,
        table: &Buffer,
        epsilon: f32,
        change: StreamChange,
        stream: &Tensor,
        outputs: &SandwichOutputs,
    ) -> Result<()> {
        let (scale, update) = match change {
            StreamChange::Scale(scale) => (scale, None),
            StreamChange::Update(update) => (1.0, Some(&update.buffer)),
        };
        let (variant, _) = self.reducing("norm/post_norm_residual", self.threads_for_row(stream));
        let variant = variant
            .switch("UPDATE", update.is_some())
            .switch("BLEND", outputs.blended.is_some())
            .switch("BYTES", outputs.encoding == Encoding::Bytes)
            .switch("HALVES", matches!(outputs.encoding, Encoding::Halves | Encoding::HalfTiles))
            .switch("TILES", outputs.encoding == Encoding::HalfTiles)
            .float("EPSILON", epsilon)
            .float("SCALE", scale)
            .int("WIDTH", stream.width)
            .int("QUADS", stream.quads());
        let dispatch =
            Self::per_row(variant).bind("table", table).bind("update", update).bind("stream", &stream.buffer);
        let (mut normed, blended) = outputs.operands();
        let mut dispatch = self.encoded(&mut normed, outputs.encoding)?.bind_as(dispatch, ["normed", "normed_scales"]);
        if let Some(mut blended) = blended {
            dispatch = self.encoded(&mut blended, outputs.encoding)?.bind_as(dispatch, ["blended", "blended_scales"]);
            dispatch = dispatch.bind("embedding", &self.tensor("embedding", stream.width)?.buffer);
        }
        self.push(dispatch);
        Ok(())
    }
}
