//! Matches a manifest with a checkpoint: where each weight is stored, and which format it gets on the GPU.

use std::borrow::Cow;
use std::ops::Range;

use super::columns::column_alignment;
use super::finder;
use super::segments::{expert_bytes, segments};
use crate::config::Config;
use crate::error::{Error, RequestError, Result};
use crate::kernels::{BLOCK, Format, Segment};
use crate::weights::container::index::TensorIndex;
use crate::weights::load::stored::Stored;
use crate::weights::schemes::float::Float;
use crate::weights::schemes::methods::{Method, method_of};
use crate::weights::schemes::quant::Quant;
use crate::weights::spec::manifest::Manifest;
use crate::weights::spec::matrix::{MatrixSpec, Module};
use crate::weights::spec::slice::Slice;

/// A plan for loading: where the weights are, their formats on the GPU, and their size. Making one reads no weights.
#[derive(Debug)]
pub struct Layout {
    quant: Quant,
    /// This has the GPU format of each module of each matrix of the manifest.
    pub(in crate::weights) formats: Vec<Vec<Format>>,
    /// This says whether each matrix has its columns in activation order.
    pub(super) is_reordered: Vec<bool>,
    stored: Option<Stored>,
    bytes: u64,
    parameters: u64,
}

impl Layout {
    /// Finds the manifest's tensors in `index`. Without an index, the weights are taken to be stored as `config` says.
    pub fn new(manifest: &Manifest, index: Option<&TensorIndex>, config: &Config, quant: Quant) -> Result<Self> {
        if let Some(block) = index.filter(|_| quant != Quant::None).and_then(TensorIndex::main_block_type) {
            return Err(
                RequestError::AlreadyQuantised { stored: block.name().into(), wanted: quant.to_string() }.into()
            );
        }
        let stored_quant = Quant::stored(config)?;
        let quant = match (stored_quant, quant) {
            (Quant::None, quant) | (quant, Quant::None) => quant,
            (stored, wanted) if stored == wanted => stored,
            (stored, wanted) => {
                return Err(
                    RequestError::AlreadyQuantised { stored: stored.to_string(), wanted: wanted.to_string() }.into()
                );
            }
        };
        let method = &*method_of(config, manifest)?;
        let stored =
            index.map(|index| finder::find(manifest, index, stored_quant.saved_formats(), method)).transpose()?;
        let mut formats = Vec::new();
        for (index, spec) in manifest.matrices.iter().enumerate() {
            let as_stored: Vec<Format> = match &stored {
                Some(stored) => stored.matrices[index].modules.iter().map(|it| it.weights.format()).collect(),
                None => estimated_formats(spec, method, declared_float(config)?),
            };
            formats.push(if spec.quantisable {
                as_stored.into_iter().map(|format| quant.applied_to(format, manifest, index)).collect()
            } else {
                vec![common_float(&as_stored); as_stored.len()]
            });
        }

        let mut is_reordered = vec![false; formats.len()];
        for (index, matrix) in stored.iter().flat_map(|stored| &stored.matrices).enumerate() {
            is_reordered[index] = matrix.is_reordered(&manifest.matrices[index], &formats[index])?;
        }

        let matrices = manifest.matrices.iter().zip(&formats);
        let matrices = matrices.map(|(spec, formats)| matrix_bytes(spec, formats, 0..spec.experts));
        let vectors = manifest.vectors.iter().map(|spec| vector_bytes(manifest.source_length(spec)));
        let bytes = matrices.chain(vectors).fold(0, u64::saturating_add);
        let small_tensors = manifest.tensors.iter().map(|spec| spec.length());
        let parameters =
            manifest.matrices.iter().map(matrix_parameters).chain(small_tensors).fold(0, u64::saturating_add);
        Ok(Self { quant, formats, is_reordered, stored, bytes, parameters })
    }

    /// Returns how the loaded matrices are quantised, whether on request or in the checkpoint.
    #[cfg_attr(not(feature = "web"), allow(dead_code, reason = "only conversions ask, and a bare wasm build has none"))]
    pub fn quant(&self) -> Quant {
        self.quant
    }

    /// Returns the GPU format of each module.
    pub fn formats(&self) -> impl Iterator<Item = &Format> {
        self.formats.iter().flatten()
    }

    /// Returns the bytes that all the weights take on one GPU.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn parameters(&self) -> u64 {
        self.parameters
    }

    /// Returns the bits for each parameter, counting scales, padding and the f32 vectors.
    pub fn bits_per_weight(&self) -> f64 {
        self.bytes as f64 * 8.0 / self.parameters as f64
    }

    /// Lists the file and the bytes of each tensor, in about the order in which loading reads them.
    #[cfg(all(feature = "web", target_arch = "wasm32"))]
    pub fn reading_order(&self) -> Result<impl Iterator<Item = (&str, &Range<u64>)>> {
        let Stored { matrices, tensors, .. } = self.stored()?;
        let modules = matrices.iter().flat_map(|matrix| &matrix.modules);
        let large = modules.flat_map(|it| it.weights.tensors().into_iter().chain(it.bias.iter().map(|it| &it.tensor)));
        Ok(large.chain(tensors.iter().map(|floats| &floats.tensor)).map(|tensor| (&*tensor.file, &tensor.bytes)))
    }

    /// Returns the format in which a quantised checkpoint packs a module, unless it keeps the module's tensors as the
    /// original has them.
    #[cfg(any(not(target_arch = "wasm32"), feature = "web"))]
    pub(in crate::weights) fn packed_format(&self, matrix: usize, module: usize) -> Option<Format> {
        let format = self.formats[matrix][module];
        let is_released = match &self.stored.as_ref()?.matrices[matrix].modules[module].weights {
            super::stored::StoredWeights::Released(scheme) => scheme.format() == format,
            _ => false,
        };
        (self.quant.saved_formats().contains(&format) && !is_released).then_some(format)
    }

    /// Fails if every matrix stays as it is stored, which leaves a calibration nothing to improve.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn require_rounding(&self) -> Result<()> {
        let modules = self.stored()?.matrices.iter().flat_map(|matrix| &matrix.modules);
        let mut formats = modules.zip(self.formats.iter().flatten());
        if formats.any(|(stored, format)| format.is_quantised() && stored.weights.format() != *format) {
            return Ok(());
        }
        Err(Error::request("the model is already quantised, so calibration changes nothing; give its original"))
    }

    /// Returns the columns that the device holds of the manifest's matrix number `index`. They are more than its own where
    /// those end within a block of the format, and all where they are in activation order.
    pub(super) fn held_columns(&self, manifest: &Manifest, index: usize) -> Slice {
        let spec = &manifest.matrices[index];
        if self.is_reordered[index] {
            return Slice::all(spec.columns);
        }
        spec.own_columns().aligned(column_alignment(self.formats[index][0], spec.columns))
    }

    /// Describes what the device holds of that matrix.
    pub(super) fn held<'a>(&self, manifest: &'a Manifest, index: usize) -> Cow<'a, MatrixSpec> {
        manifest.matrices[index].shard(self.held_columns(manifest, index).count())
    }

    /// Returns the segments that the device holds of that matrix.
    pub(in crate::weights) fn segments(&self, manifest: &Manifest, index: usize) -> Vec<Segment> {
        segments(&self.held(manifest, index), &self.formats[index])
    }

    pub(in crate::weights) fn stored(&self) -> Result<&Stored> {
        self.stored.as_ref().ok_or_else(|| Error::request("the checkpoint was opened without its weights"))
    }
}

/// Returns the bytes that some `experts` of a matrix take on the GPU, with their bias.
pub(super) fn matrix_bytes(spec: &MatrixSpec, formats: &[Format], experts: Range<u32>) -> u64 {
    let bias_bytes = if spec.has_bias() { vector_bytes(experts.len() as u64 * u64::from(spec.rows())) } else { 0 };
    experts.map(|expert| expert_bytes(spec, formats, expert)).fold(bias_bytes, u64::saturating_add)
}

fn matrix_parameters(spec: &MatrixSpec) -> u64 {
    spec.all_rows().saturating_mul(u64::from(spec.columns) + u64::from(spec.has_bias()))
}

/// Guesses how each module is stored from the config alone. All experts are taken to be like the first.
fn estimated_formats(spec: &MatrixSpec, method: &dyn Method, float: Float) -> Vec<Format> {
    let of_first = spec.modules.iter().take(spec.modules.len().div_ceil(spec.experts as usize));
    let estimate = |module: &Module| method.estimate(&module.name, spec.columns, float).filter(|_| spec.quantisable);
    let formats: Vec<Format> = of_first.map(|module| estimate(module).unwrap_or(float.format())).collect();
    formats.into_iter().cycle().take(spec.modules.len()).collect()
}

/// Returns the bytes of an f32 vector, which is padded to a whole block.
pub(in crate::weights) fn vector_bytes(length: u64) -> u64 {
    length.div_ceil(BLOCK.into()).saturating_mul(u64::from(BLOCK) * 4)
}

/// Returns the float format that all modules share, or else f32, which holds any weights. A router's kernels take no other.
fn common_float(formats: &[Format]) -> Format {
    let is_shared = formats.iter().all(|format| *format == formats[0] && !format.is_quantised());
    if is_shared { formats[0] } else { Format::F32 }
}

fn declared_float(config: &Config) -> Result<Float> {
    let name: Option<String> = config.get("dtype")?.or(config.get("torch_dtype")?);
    Ok(match name.as_deref() {
        Some("float32") => Float::F32,
        Some("float16") => Float::F16,
        _ => Float::Bf16,
    })
}
