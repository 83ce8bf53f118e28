//! The list of tensors that a model needs.
//!
//! A family declares its tensors here and keeps the handles. Nothing is read yet, so one declaration serves to check a
//! checkpoint, size it, load it, quantise it, or stand random weights in for it.

use std::fmt;
use std::ops::Range;

use crate::config::CONFIG_FILE;
use crate::weights::spec::matrix::MatrixSpec;

/// Names a matrix of a [`Manifest`], and of the weights loaded from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatrixId(pub(in crate::weights) usize);

/// Names a small tensor of a [`Manifest`], which stays on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorId(pub(in crate::weights) usize);

/// Names a vector of a [`Manifest`], and of the weights loaded from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VectorId(pub(in crate::weights) usize);

/// What a small tensor holds in a model with random weights.
#[derive(Clone, Debug)]
pub enum RandomInit {
    /// The values are drawn uniformly from this range.
    Uniform([f32; 2]),
    /// The tensor holds these values, one for each element.
    Exactly(Vec<f32>),
}

impl From<[f32; 2]> for RandomInit {
    fn from(range: [f32; 2]) -> Self {
        Self::Uniform(range)
    }
}

impl From<Vec<f32>> for RandomInit {
    fn from(values: Vec<f32>) -> Self {
        Self::Exactly(values)
    }
}

/// A small tensor of floats.
#[derive(Debug)]
pub struct TensorSpec {
    pub name: String,
    pub shape: Vec<u64>,
    pub random_init: RandomInit,
    /// This is added to each value as it is loaded.
    pub offset: f32,
}

impl TensorSpec {
    pub fn length(&self) -> u64 {
        self.shape.iter().fold(1, |length, &size| length.saturating_mul(size))
    }
}

/// A vector on the GPU: f32, padded with zeros to a whole block.
pub struct VectorSpec {
    pub sources: Vec<TensorId>,
    /// This makes the vector from the values of the sources.
    pub build: Build,
    pub layer: usize,
}

type Build = Box<dyn Fn(Vec<Vec<f32>>) -> Vec<f32> + Send + Sync>;
type NameTest = Box<dyn Fn(&str) -> bool + Send + Sync>;

/// Every tensor that a model reads, and those that it knowingly leaves.
#[derive(Default)]
pub struct Manifest {
    /// Whatever is declared next belongs to this layer. The final norm and the LM head count as the last layer's.
    pub layer: usize,
    /// The sizes that config.json leaves to their defaults. An error about a tensor names them as a likely cause.
    pub defaulted_keys: Vec<String>,
    /// The name of the GGUF file whose metadata describes the model, where no config.json does.
    pub gguf_file: Option<String>,
    /// This has the two layers that read each matrix. They differ only for a tied or shared embedding.
    readers: Vec<[usize; 2]>,
    pub(in crate::weights) matrices: Vec<MatrixSpec>,
    pub(in crate::weights) tensors: Vec<TensorSpec>,
    pub(in crate::weights) vectors: Vec<VectorSpec>,
    skipped: Vec<NameTest>,
    name_maps: Vec<fn(&str) -> Option<String>>,
}

impl Manifest {
    /// Lists the modules that can have a LoRA: the name that an adapter has for each, that of its weights, and their
    /// shape.
    #[cfg(test)]
    pub fn lora_modules(&self) -> impl Iterator<Item = (&str, &str, [usize; 2])> {
        let modules = self.matrices.iter().flat_map(|spec| spec.modules.iter().map(|module| (module, spec.columns)));
        modules.filter_map(|(it, columns)| {
            Some((it.lora_name.as_deref()?, &*it.weight, [it.rows() as usize, columns as usize]))
        })
    }

    /// Names what the model was declared from, for an error about a tensor that contradicts it.
    pub(in crate::weights) fn origin(&self) -> String {
        self.gguf_file.as_ref().map_or(CONFIG_FILE.into(), |file| format!("the metadata of {file}"))
    }

    /// Declares a matrix of the current layer.
    pub fn matrix(&mut self, spec: MatrixSpec) -> MatrixId {
        self.matrices.push(spec);
        self.readers.push([self.layer; 2]);
        MatrixId(self.matrices.len() - 1)
    }

    /// Counts the linear modules, of which each expert has its own.
    pub fn module_count(&self) -> usize {
        self.matrices.iter().map(|spec| spec.modules.len()).sum()
    }

    /// Says which two layers read a matrix, so that each of their devices gets a copy.
    pub fn set_readers(&mut self, id: MatrixId, layers: [usize; 2]) {
        self.readers[id.0] = layers;
    }

    /// Keeps a matrix off this device. The checkpoint must still have it.
    pub fn leave_unloaded(&mut self, id: MatrixId) {
        self.set_readers(id, [usize::MAX; 2]);
    }

    pub(in crate::weights) fn reads_matrix(&self, layers: &Range<usize>, index: usize) -> bool {
        self.readers[index].iter().any(|layer| layers.contains(layer))
    }

    /// Declares a small tensor. `random_init` gives its values in a model with random weights.
    pub fn tensor(&mut self, name: String, shape: &[u32], random_init: impl Into<RandomInit>) -> TensorId {
        let shape = shape.iter().map(|&size| size.into()).collect();
        self.tensors.push(TensorSpec { name, shape, random_init: random_init.into(), offset: 0.0 });
        TensorId(self.tensors.len() - 1)
    }

    /// Has `offset` added to each of a tensor's values, for all that read it.
    pub fn set_offset(&mut self, id: TensorId, offset: f32) {
        self.tensors[id.0].offset = offset;
    }

    /// Declares a vector that `build` makes, while loading, from the flat values of `sources`. When memory is counted,
    /// it is taken to be as long as they are together.
    pub fn derive(
        &mut self,
        sources: Vec<TensorId>,
        build: impl Fn(Vec<Vec<f32>>) -> Vec<f32> + Send + Sync + 'static,
    ) -> VectorId {
        self.vectors.push(VectorSpec { sources, build: Box::new(build), layer: self.layer });
        VectorId(self.vectors.len() - 1)
    }

    /// Declares a vector of the values of `tensor`.
    pub fn upload(&mut self, tensor: TensorId) -> VectorId {
        self.derive(vec![tensor], |sources| sources.concat())
    }

    /// Lists the `[rows, columns]` of each matrix, or of one of its experts.
    #[cfg(test)]
    pub fn shapes(&self) -> impl Iterator<Item = [u32; 2]> {
        self.matrices.iter().map(|matrix| [matrix.rows(), matrix.columns])
    }

    /// Lets a checkpoint hold tensors with such canonical names, although nothing reads them.
    pub fn skip(&mut self, names: impl Fn(&str) -> bool + Send + Sync + 'static) {
        self.skipped.push(Box::new(names));
    }

    /// Accepts other names for tensors. `map` gives the declared name for one that a checkpoint uses, or `None` to
    /// leave it. Maps apply in the order in which they were added.
    pub fn remap_names(&mut self, map: fn(&str) -> Option<String>) {
        self.name_maps.push(map);
    }

    pub(in crate::weights) fn skips(&self, name: &str) -> bool {
        self.skipped.iter().any(|skips| skips(name))
    }

    /// Returns the name under which a checkpoint's tensor or module is declared.
    pub fn canonical_name(&self, name: &str) -> String {
        self.name_maps.iter().fold(name.into(), |name, map| map(&name).unwrap_or(name))
    }

    /// Returns the length of the sources of `vector` together.
    pub(in crate::weights) fn source_length(&self, vector: &VectorSpec) -> u64 {
        vector.sources.iter().map(|id| self.tensors[id.0].length()).fold(0, u64::saturating_add)
    }
}

impl fmt::Debug for Manifest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Manifest");
        fields.field("matrices", &self.matrices).field("tensors", &self.tensors).finish_non_exhaustive()
    }
}
