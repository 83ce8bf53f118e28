//! The files that `quantize` would write, made while they are read.
//!
//! A browser loads from these and stores what it reads. So weights go from the network to the GPU in one pass, only
//! the quantised bytes are kept, and a load that was interrupted converts only what is missing.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use serde_json::Value;

use crate::config::CONFIG_FILE;
use crate::error::{Error, Result};
use crate::weights::checkpoint::Checkpoint;
use crate::weights::container::index::WEIGHTS_FILE;
use crate::weights::export::tensor_list::{TensorSource, byte_count, header, output_tensors};
use crate::weights::load::layout::Layout;
use crate::weights::load::reader::MatrixReader;
use crate::weights::schemes::modelopt::DESCRIPTION_FILE;
use crate::weights::schemes::quant::Quant;
use crate::weights::schemes::scheme::Chunk;
use crate::weights::source::{Bytes, Pending, Source};
use crate::weights::spec::manifest::Manifest;

impl Checkpoint {
    /// Returns a checkpoint whose files hold the weights that loading this one with `layout` gives. `layout` must have
    /// been made from `manifest`.
    pub(crate) async fn converted(self, manifest: Manifest, layout: Layout) -> Result<Self> {
        if layout.quant() == Quant::None {
            return Ok(self);
        }
        let mut config = self.config().await?;
        layout.quant().record(&mut config);
        let (declarations, sources): (Vec<_>, Vec<_>) = output_tensors(&manifest, &layout)?.into_iter().unzip();
        let header = header(&declarations);
        let places = declarations.iter().scan(header.len() as u64, |end, tensor| {
            let start = std::mem::replace(end, *end + byte_count(tensor));
            Some(start..*end)
        });
        let tensors = places.zip(sources).collect();
        let (name, config) = (self.name().to_owned(), Value::from(config).to_string().into_bytes());
        let converted =
            Converted { original: self, manifest, layout, config, header, tensors, latest: Mutex::default() };
        Ok(Self::of_source(name, converted))
    }
}

struct Converted {
    original: Checkpoint,
    manifest: Manifest,
    layout: Layout,
    config: Vec<u8>,
    header: Vec<u8>,
    /// This lists each tensor's bytes in the one file of weights, in order, and where they come from.
    tensors: Vec<(Range<u64>, TensorSource)>,
    /// The last chunk is kept, because a loader reads the three planes of the same rows in turn.
    latest: Mutex<Option<(Rows, Arc<Chunk>)>>,
}

#[derive(Clone, PartialEq)]
struct Rows {
    matrix: usize,
    module: usize,
    rows: Range<u64>,
}

impl Source for Converted {
    fn length<'a>(&'a self, file: &'a str) -> Pending<'a, Option<u64>> {
        let length = match file {
            CONFIG_FILE => Some(self.config.len() as u64),
            WEIGHTS_FILE => Some(self.tensors.last().map_or(self.header.len() as u64, |(place, _)| place.end)),
            DESCRIPTION_FILE => None,
            _ => return self.original.source().length(file),
        };
        Box::pin(async move { Ok(length) })
    }

    fn read<'a>(&'a self, file: &'a str, range: Range<u64>) -> Pending<'a, Bytes> {
        match file {
            CONFIG_FILE => Box::pin(async move { Ok(copy(&self.config, range)) }),
            WEIGHTS_FILE => Box::pin(self.weights(range)),
            _ => self.original.source().read(file, range),
        }
    }

    fn names(&self) -> Pending<'_, Vec<String>> {
        Box::pin(async { Ok(vec![CONFIG_FILE.into(), WEIGHTS_FILE.into()]) })
    }
}

impl Converted {
    /// Reads `range` of the file of weights. It must lie within the header or within one tensor.
    async fn weights(&self, range: Range<u64>) -> Result<Bytes> {
        if range.end <= self.header.len() as u64 {
            return Ok(copy(&self.header, range));
        }
        let index = self.tensors.partition_point(|(place, _)| place.end < range.end);
        let Some((place, source)) = self.tensors.get(index).filter(|(place, _)| place.start <= range.start) else {
            return Err(Error::request(format!("the bytes {range:?} of {WEIGHTS_FILE} are not within one tensor")));
        };
        let (start, end) = (range.start - place.start, range.end - place.start);
        match *source {
            TensorSource::Copied(ref tensor) => self.original.read(tensor, start..end).await,
            TensorSource::Packed { matrix, module, plane } => {
                let row_bytes = (place.end - place.start) / self.manifest.matrices[matrix].modules[module].rows();
                let rows = start / row_bytes..end.div_ceil(row_bytes);
                let skipped = rows.start * row_bytes;
                let chunk = self.chunk(Rows { matrix, module, rows }).await?;
                Ok(copy(chunk.planes()[plane], start - skipped..end - skipped))
            }
        }
    }

    async fn chunk(&self, wanted: Rows) -> Result<Arc<Chunk>> {
        let latest = || self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        let remembered = latest().take().filter(|(rows, _)| *rows == wanted);
        let chunk = match remembered {
            Some((_, chunk)) => chunk,
            None => {
                let Rows { matrix, module, rows } = wanted.clone();
                let (spec, format) = (&self.manifest.matrices[matrix], self.layout.formats[matrix][module]);
                let reader = MatrixReader::new(&self.original, self.layout.stored()?, matrix, spec, format).await?;
                Arc::new(reader.module_rows(module, rows).await?)
            }
        };
        *latest() = Some((wanted, chunk.clone()));
        Ok(chunk)
    }
}

fn copy(bytes: &[u8], range: Range<u64>) -> Bytes {
    Box::new(bytes[range.start as usize..range.end as usize].to_vec())
}

#[cfg(test)]
mod tests {
    use pollster::block_on;
    use safetensors::Dtype;

    use super::*;
    use crate::weights::testing::message;
    use crate::weights::tests::{Model, layout, manifest, matrix_bytes};

    #[test]
    fn loads_to_the_same_bytes_as_quantising_at_load() {
        let model = Model::new(Dtype::BF16);
        let (_folder, original) = model.save();
        let convert = |from: &Checkpoint, quant| block_on(from.clone().converted(manifest(), layout(from, quant)?));
        for quant in Quant::ALL {
            let once = convert(&original, quant).unwrap();
            for converted in [&convert(&once, Quant::None).unwrap(), &once] {
                assert_eq!(matrix_bytes(converted, Quant::None).unwrap(), matrix_bytes(&original, quant).unwrap());
                assert_eq!(block_on(converted.file("tokenizer.json")).unwrap().unwrap(), b"{}");
                let layout = layout(converted, Quant::None).unwrap();
                let norm = &layout.stored().unwrap().tensors[0];
                assert_eq!(block_on(norm.values(converted)).unwrap(), model.0[&norm.tensor.name].2);
            }
        }
        let converted = convert(&original, Quant::Q8).unwrap();
        let whole = block_on(converted.file(WEIGHTS_FILE));
        assert!(message(whole).contains("not within one tensor"));
    }
}
