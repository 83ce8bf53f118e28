//! The list of tensors that a model needs.
//!
//! A family declares its tensors here and keeps the handles. Nothing is read yet, so one declaration serves to check a
//! checkpoint, size it, load it, quantise it, or stand random weights in for it.

/// Names a matrix of a [`Manifest`], and of the weights loaded from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatrixId(pub(super) usize);

/// Names a vector of a [`Manifest`], and of the weights loaded from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VectorId(pub(super) usize);

/// A linear module of the checkpoint: `{module}.weight`, `[rows, columns]`, and perhaps `{module}.bias`, `[rows]`.
#[derive(Clone, Debug)]
pub struct Part {
    pub module: String,
    pub rows: u32,
}

/// One matrix on the GPU, made of the modules that share its input.
#[derive(Clone, Debug)]
pub struct MatrixSpec {
    pub parts: Vec<Part>,
    pub columns: u32,
    /// Whether the parts, all of one height, take turns row by row. If not, they follow each other.
    pub interleaved: bool,
    /// Whether every part has a bias.
    pub bias: bool,
    /// The weight of the norm that feeds the matrix. It tells the quantiser which columns matter most.
    pub input_gain: Option<VectorId>,
}

impl MatrixSpec {
    /// Modules, as `(name, rows)`, one below the other.
    pub fn stacked(parts: impl IntoIterator<Item = (String, u32)>, columns: u32) -> Self {
        let parts = parts.into_iter().map(|(module, rows)| Part { module, rows }).collect();
        Self { parts, columns, interleaved: false, bias: false, input_gain: None }
    }

    /// One module.
    pub fn single(module: String, rows: u32, columns: u32) -> Self {
        Self::stacked([(module, rows)], columns)
    }

    /// Two modules whose rows alternate, so that a gated activation finds its two inputs side by side.
    pub fn paired(modules: [String; 2], rows: u32, columns: u32) -> Self {
        Self { interleaved: true, ..Self::stacked(modules.map(|module| (module, rows)), columns) }
    }

    pub fn with_bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    pub fn fed_by(self, gain: VectorId) -> Self {
        Self { input_gain: Some(gain), ..self }
    }

    pub fn rows(&self) -> u32 {
        self.parts.iter().map(|part| part.rows).sum()
    }
}

/// A small tensor, kept flat and in f32, padded with zeros to a whole block.
#[derive(Clone, Debug)]
pub struct VectorSpec {
    pub name: String,
    pub shape: Vec<u32>,
    /// The range that random weights are drawn from.
    pub typical: [f32; 2],
}

/// Every tensor that a model reads, and those that it knowingly leaves.
#[derive(Debug, Default)]
pub struct Manifest {
    pub(super) matrices: Vec<MatrixSpec>,
    pub(super) vectors: Vec<VectorSpec>,
    pub(super) skipped: Vec<fn(&str) -> bool>,
}

impl Manifest {
    pub fn matrix(&mut self, spec: MatrixSpec) -> MatrixId {
        self.matrices.push(spec);
        MatrixId(self.matrices.len() - 1)
    }

    pub fn vector(&mut self, name: String, shape: &[u32], typical: [f32; 2]) -> VectorId {
        self.vectors.push(VectorSpec { name, shape: shape.to_vec(), typical });
        VectorId(self.vectors.len() - 1)
    }

    /// `[rows, columns]` of each matrix.
    pub fn shapes(&self) -> impl Iterator<Item = [u32; 2]> {
        self.matrices.iter().map(|matrix| [matrix.rows(), matrix.columns])
    }

    /// Lets a checkpoint hold tensors with such names although nothing reads them.
    pub fn skip(&mut self, names: fn(&str) -> bool) {
        self.skipped.push(names);
    }
}
