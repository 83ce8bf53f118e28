//! Reads a model's weights without keeping them. A browser stores what is read, so this is its download.

use crate::error::Result;
use crate::weights::checkpoint::{Checkpoint, Progress};
use crate::weights::container::index::Tensor;
use crate::weights::load::layout::Layout;
use crate::weights::load::reader::MatrixReader;
use crate::weights::load::stored::StoredWeights;
use crate::weights::spec::manifest::Manifest;

const PIECE_BYTES: u64 = 4 << 20;

impl Checkpoint {
    /// Reads every tensor that a load would. `layout` must have been made from `manifest` and this checkpoint.
    pub(crate) async fn read_through(
        &self,
        manifest: &Manifest,
        layout: &Layout,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<()> {
        let stored = layout.stored()?;
        let total = layout.reading_order()?.map(|(_, bytes)| bytes.end - bytes.start).sum();
        let mut done = 0;
        let mut advance = |bytes: u64| {
            done += bytes;
            progress(Progress { what: "weights", done, total });
        };
        for (index, (matrix, spec)) in stored.matrices.iter().zip(&manifest.matrices).enumerate() {
            for (number, module) in matrix.modules.iter().enumerate() {
                if let StoredWeights::Packed(packed) = &module.weights {
                    // A checkpoint that is quantised while it is read makes the three planes of the same rows at once.
                    let reader = MatrixReader::new(self, stored, index, spec, packed.format).await?;
                    for rows in reader.chunks(0..spec.modules[number].rows()) {
                        let chunk = reader.module_rows(number, rows).await?;
                        advance(chunk.planes().iter().map(|plane| plane.len() as u64).sum());
                    }
                } else {
                    for tensor in module.weights.tensors() {
                        self.read_in_pieces(tensor, &mut advance).await?;
                    }
                }
                if let Some(bias) = &module.bias {
                    self.read_in_pieces(&bias.tensor, &mut advance).await?;
                }
            }
        }
        for floats in &stored.tensors {
            self.read_in_pieces(&floats.tensor, &mut advance).await?;
        }
        Ok(())
    }

    async fn read_in_pieces(&self, tensor: &Tensor, advance: &mut impl FnMut(u64)) -> Result<()> {
        let length = tensor.bytes.end - tensor.bytes.start;
        for start in (0..length).step_by(PIECE_BYTES as usize) {
            let end = length.min(start + PIECE_BYTES);
            self.read(tensor, start..end).await?;
            advance(end - start);
        }
        Ok(())
    }
}
