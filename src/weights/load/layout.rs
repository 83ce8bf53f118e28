//! Matches a manifest with a checkpoint: where each weight is stored, and which format it gets on the GPU.

use super::finder;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::kernels::{BLOCK, Format};
use crate::weights::container::index::TensorIndex;
use crate::weights::load::stored::Stored;
use crate::weights::schemes::block_fp8::ScaleBlock;
use crate::weights::schemes::float::Float;
use crate::weights::schemes::modelopt::Description;
use crate::weights::schemes::quant::Quant;
use crate::weights::spec::manifest::Manifest;
use crate::weights::spec::matrix::MatrixSpec;

/// What loading will do, and how much memory it takes. Making one reads no weights.
#[derive(Debug)]
pub struct Layout {
    quant: Quant,
    /// One for each matrix of the manifest.
    pub(in crate::weights) formats: Vec<Format>,
    stored: Option<Stored>,
    bytes: u64,
    parameters: u64,
}

impl Layout {
    /// Without an `index`, the weights are taken to be stored as `config` says.
    pub fn new(manifest: &Manifest, index: Option<&TensorIndex>, config: &Config, quant: Quant) -> Result<Self> {
        let stored_quant = Quant::stored(config)?;
        let quant = match (stored_quant, quant) {
            (Quant::None, quant) | (quant, Quant::None) => quant,
            (stored, wanted) if stored == wanted => stored,
            (stored, wanted) => {
                return Err(Error::request(format!(
                    "the checkpoint is already quantised to {stored}; load it as it is, or make {wanted} from the \
                     original model"
                )));
            }
        };
        let block = ScaleBlock::of(config)?;
        let description = Description::of(config, manifest)?;
        let stored = index.map(|index| finder::find(manifest, index, stored_quant.format(), block)).transpose()?;
        let declared = if stored.is_some() { Format::F32 } else { declared_float(config)?.format() };
        let format = |(index, spec): (usize, &MatrixSpec)| {
            let format = match &stored {
                Some(stored) => {
                    common_format(stored.matrices[index].modules.iter().map(|module| module.weights.format()))
                }
                None if spec.quantisable => common_format(
                    spec.expert_parts(0)
                        .iter()
                        .map(|part| description.format(&spec.modules[part.module].name).unwrap_or(declared)),
                ),
                None => declared,
            };
            if spec.quantisable { quant.applied_to(format) } else { format }
        };
        let formats: Vec<Format> = manifest.matrices.iter().enumerate().map(format).collect();

        let matrices = manifest.matrices.iter().zip(&formats).map(|(spec, &format)| matrix_size(spec, format));
        let vectors = manifest.vectors.iter().map(|spec| (vector_bytes(manifest.source_length(spec)), 0));
        let tensors = manifest.tensors.iter().map(|spec| (0, spec.length()));
        let add = |sum: (u64, u64), size: (u64, u64)| (sum.0.saturating_add(size.0), sum.1.saturating_add(size.1));
        let (bytes, parameters) = matrices.chain(vectors).chain(tensors).fold((0, 0), add);
        Ok(Self { quant, formats, stored, bytes, parameters })
    }

    /// How the loaded matrices are quantised, whether on request or in the checkpoint.
    #[cfg_attr(not(feature = "web"), allow(dead_code, reason = "only conversions ask, and a bare wasm build has none"))]
    pub fn quant(&self) -> Quant {
        self.quant
    }

    /// What the weights take on the GPU.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn parameters(&self) -> u64 {
        self.parameters
    }

    /// Scales, padding and the f32 vectors included.
    pub fn bits_per_weight(&self) -> f64 {
        self.bytes as f64 * 8.0 / self.parameters as f64
    }

    /// The file and the bytes of each tensor, in about the order in which loading reads them.
    #[cfg(all(feature = "web", target_arch = "wasm32"))]
    pub fn reading_order(&self) -> Result<impl Iterator<Item = (&str, &std::ops::Range<u64>)>> {
        let Stored { matrices, tensors } = self.stored()?;
        let modules = matrices.iter().flat_map(|matrix| &matrix.modules);
        let large = modules.flat_map(|it| it.weights.tensors().into_iter().chain(it.bias.iter().map(|it| &it.tensor)));
        Ok(large.chain(tensors.iter().map(|floats| &floats.tensor)).map(|tensor| (&*tensor.file, &tensor.bytes)))
    }

    pub(in crate::weights) fn stored(&self) -> Result<&Stored> {
        self.stored.as_ref().ok_or_else(|| Error::request("the checkpoint was opened without its weights"))
    }
}

/// Bytes on the GPU, and parameters.
pub(in crate::weights) fn matrix_size(spec: &MatrixSpec, format: Format) -> (u64, u64) {
    let rows = spec.all_rows();
    let biases = if spec.has_bias() { rows } else { 0 };
    let bytes = rows.saturating_mul(format.row_bytes(spec.columns)).saturating_add(vector_bytes(biases));
    (bytes, rows.saturating_mul(spec.columns.into()).saturating_add(biases))
}

pub(in crate::weights) fn vector_bytes(length: u64) -> u64 {
    length.div_ceil(BLOCK.into()).saturating_mul(u64::from(BLOCK) * 4)
}

/// The format of all modules, or else one that holds each of them.
fn common_format(formats: impl Iterator<Item = Format>) -> Format {
    formats.reduce(|a, b| if a == b { a } else { Format::F32 }).unwrap_or(Format::F32)
}

fn declared_float(config: &Config) -> Result<Float> {
    let name: Option<String> = config.get("dtype")?.or(config.get("torch_dtype")?);
    Ok(match name.as_deref() {
        Some("float32") => Float::F32,
        Some("float16") => Float::F16,
        _ => Float::Bf16,
    })
}
