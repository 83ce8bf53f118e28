//! The tensors of a quantised checkpoint, and the header that describes them.

use std::collections::BTreeMap;

use serde_json::json;

use crate::error::{Error, Result};
use crate::weights::container::index::{HeaderEntry, Tensor};
use crate::weights::container::tensor_type::TensorType;
use crate::weights::load::layout::Layout;
use crate::weights::load::stored::packed_tensors;
use crate::weights::spec::manifest::Manifest;

/// A tensor's name, type and shape.
pub type Declaration = (String, TensorType, Vec<u64>);

/// Where the bytes of a quantised checkpoint's tensor come from.
#[derive(Clone, Debug)]
pub enum TensorSource {
    /// A tensor of the original, as it is.
    Copied(Tensor),
    /// The codes (0), group scales (1) or row scales (2) of a matrix's module.
    #[cfg_attr(not(any(test, target_arch = "wasm32")), expect(dead_code, reason = "a folder gets all three at once"))]
    Packed { matrix: usize, module: usize, plane: usize },
}

/// Lists every tensor of the checkpoint that holds the matrices of `layout`: the packed ones, then the others.
pub fn output_tensors(manifest: &Manifest, layout: &Layout) -> Result<Vec<(Declaration, TensorSource)>> {
    let stored = layout.stored()?;
    let mut copied: Vec<&Tensor> = stored.tensors.iter().map(|floats| &floats.tensor).collect();
    let mut tensors = Vec::new();
    for (matrix, spec) in manifest.matrices.iter().enumerate() {
        for (module, stored) in stored.matrices[matrix].modules.iter().enumerate() {
            copied.extend(stored.bias.as_ref().map(|bias| &bias.tensor));
            if let Some(format) = layout.packed_format(matrix, module) {
                let planes = (0..).map(|plane| TensorSource::Packed { matrix, module, plane });
                tensors.extend(packed_tensors(&spec.modules[module], spec.columns, format).into_iter().zip(planes));
            } else {
                copied.extend(stored.weights.tensors());
            }
        }
    }
    // A model may declare one tensor more than once.
    let copied: BTreeMap<_, _> = copied.into_iter().map(|tensor| (&tensor.name, tensor)).collect();
    for tensor in copied.into_values() {
        if let TensorType::Blocks(_) = tensor.dtype {
            let problem = format!("the tensor `{}` is already quantised to {}", tensor.name, tensor.dtype);
            return Err(Error::request(problem));
        }
        tensors.push(((tensor.name.clone(), tensor.dtype, tensor.shape.clone()), TensorSource::Copied(tensor.clone())));
    }
    Ok(tensors)
}

pub fn byte_count((_, dtype, shape): &Declaration) -> u64 {
    dtype.bytes_of(shape.iter().product()).expect("a tensor that was read or packed is whole bytes")
}

/// Returns all that comes before the data in a safetensors file, padded to a multiple of 8 bytes.
pub fn header(tensors: &[Declaration]) -> Vec<u8> {
    let (mut entries, mut end) = (BTreeMap::new(), 0);
    for tensor @ (name, dtype, shape) in tensors {
        let data_offsets = [end, end + byte_count(tensor)];
        entries.insert(name, HeaderEntry { dtype: *dtype, shape: shape.clone(), data_offsets });
        end = data_offsets[1];
    }
    let mut text = json!(entries).to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    [&(text.len() as u64).to_le_bytes(), &text[..]].concat()
}
