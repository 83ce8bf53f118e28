//! A checkpoint's tensors, with a record of those that the model has found a place for.

use std::collections::{BTreeMap, BTreeSet};

use crate::error::{Error, Result};
use crate::weights::container::index::{Tensor, TensorIndex};
use crate::weights::container::tensor_type::TensorType;
use crate::weights::schemes::float::Float;
use crate::weights::schemes::scheme::{FloatTensor, refuse};
use crate::weights::spec::manifest::Manifest;

/// Tensors whose names end so quantise activations and the KV cache, which do not take a release's formats here.
const UNUSED_SCALES: [&str; 8] = [
    ".input_scale",
    ".input_global_scale",
    ".input_zero_point",
    ".activation_scale",
    ".output_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
];

/// The tensors go by the names under which the manifest declares them.
pub struct Claims<'a> {
    manifest: &'a Manifest,
    tensors: BTreeMap<String, Tensor>,
    unclaimed: BTreeSet<String>,
}

impl<'a> Claims<'a> {
    pub fn new(manifest: &'a Manifest, index: &TensorIndex) -> Result<Self> {
        let mut claims = Self { manifest, tensors: BTreeMap::new(), unclaimed: BTreeSet::new() };
        index.tensors().try_for_each(|tensor| claims.insert(manifest.canonical_name(&tensor.name), tensor.clone()))?;
        Ok(claims)
    }

    pub fn insert(&mut self, name: String, tensor: Tensor) -> Result<()> {
        if let Some(other) = self.tensors.get(&name) {
            return Err(refuse(&tensor.name, format!("is ambiguous: `{}` is another name for it", other.name)));
        }
        self.unclaimed.insert(name.clone());
        self.tensors.insert(name, tensor);
        Ok(())
    }

    /// Takes out the tensors that pass `test`, so that they can be put back in another form.
    pub fn extract(&mut self, test: impl Fn(&str, &Tensor) -> bool) -> Vec<(String, Tensor)> {
        let extracted: Vec<_> = self.tensors.extract_if(.., |name, tensor| test(name, tensor)).collect();
        self.unclaimed.retain(|name| self.tensors.contains_key(name));
        extracted
    }

    /// Looks at a tensor without claiming it.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name)
    }

    pub fn dtype(&self, name: &str) -> Option<TensorType> {
        self.get(name).map(|tensor| tensor.dtype)
    }

    /// Returns the length of a tensor's last axis, or 0 if there is no such tensor or axis.
    pub fn width(&self, name: &str) -> u64 {
        self.get(name).and_then(|tensor| tensor.shape.last().copied()).unwrap_or(0)
    }

    pub fn claim(&mut self, name: &str, shape: &[u64]) -> Result<Tensor> {
        let Some(tensor) = self.tensors.get(name) else {
            let cause = if name == "lm_head.weight" { ", and `tie_word_embeddings` is not true" } else { "" };
            return Err(self.mismatch(name, format!("is missing from the checkpoint{cause}")));
        };
        if tensor.shape != shape {
            let problem = format!("has the shape {:?}, but {} implies {shape:?}", tensor.shape, self.manifest.origin());
            return Err(self.mismatch(name, problem));
        }
        self.unclaimed.remove(name);
        Ok(tensor.clone())
    }

    pub fn exactly(&mut self, name: &str, dtype: impl Into<TensorType>, shape: &[u64]) -> Result<Tensor> {
        let dtype = dtype.into();
        match self.dtype(name) {
            Some(found) if found != dtype => Err(refuse(name, format!("has the type {found}, not {dtype}"))),
            _ => self.claim(name, shape),
        }
    }

    pub fn floats(&mut self, name: &str, shape: &[u64]) -> Result<FloatTensor> {
        let tensor = self.claim(name, shape)?;
        match Float::of(tensor.dtype) {
            Some(float) => Ok(FloatTensor { tensor, float }),
            None => Err(refuse(name, format!("has the type {}; only BF16, F16, F32 and F64 are read", tensor.dtype))),
        }
    }

    /// Returns the shape that a single value has under this name: `[1]`, or else `[]`.
    pub fn scalar_shape(&self, name: &str) -> Vec<u64> {
        if self.get(name).is_some_and(|tensor| tensor.shape == [1]) { vec![1] } else { Vec::new() }
    }

    /// Claims a single float.
    pub fn scalar(&mut self, name: &str) -> Result<FloatTensor> {
        self.floats(name, &self.scalar_shape(name))
    }

    /// Refuses a tensor that the model does not read, since the config then describes another model.
    pub fn refuse_unclaimed(&self) -> Result<()> {
        let is_harmless = |name: &str| self.manifest.skips(name) || UNUSED_SCALES.iter().any(|end| name.ends_with(end));
        let mut unclaimed = self.unclaimed.iter().filter(|name| !is_harmless(name));
        let Some(first) = unclaimed.next() else { return Ok(()) };
        let others = match unclaimed.count() {
            0 => String::new(),
            count => format!(", like {count} more,"),
        };
        let problem = format!(
            "is in the checkpoint but{others} has no place in the model that {} describes",
            self.manifest.origin()
        );
        Err(self.mismatch(&self.tensors[first].name, problem))
    }

    /// Makes the error for a tensor that contradicts the config, whose absent keys may be the cause.
    fn mismatch(&self, name: &str, problem: String) -> Error {
        let keys = &self.manifest.defaulted_keys;
        if keys.is_empty() {
            return refuse(name, problem);
        }
        let note = format!("config.json leaves `{}` to transformers' defaults", keys.join("`, `"));
        Error::Checkpoint(format!("{} ({note})", refuse(name, problem)))
    }
}
