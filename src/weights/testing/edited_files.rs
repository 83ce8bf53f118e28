//! Checkpoints and adapters that tests edit in memory and then save.

use std::collections::BTreeMap;

use pollster::block_on;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::Value;
use tempfile::TempDir;

use super::{bell_curve, dequantise, folder_with};
use crate::config::CONFIG_FILE;
use crate::error::Result;
use crate::weights::container::index::WEIGHTS_FILE;
use crate::weights::load::reader::MatrixReader;
use crate::weights::schemes::float::Float;
use crate::weights::schemes::scheme::FloatTensor;
use crate::weights::{Checkpoint, Layout, Manifest, lora};

/// A tensor of floats in memory.
#[derive(Clone)]
pub struct FloatValues {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

impl FloatValues {
    fn read(checkpoint: &Checkpoint, floats: &FloatTensor) -> Self {
        let shape = floats.tensor.shape.iter().map(|size| *size as usize).collect();
        Self {
            dtype: floats.tensor.dtype.scalar().unwrap(),
            shape,
            values: block_on(floats.values(checkpoint)).unwrap(),
        }
    }

    pub fn random(seed: u64, shape: &[usize]) -> Self {
        Self { dtype: Dtype::F32, shape: shape.into(), values: bell_curve(seed, shape.iter().product()) }
    }
}

#[derive(Clone)]
pub struct EditedFiles {
    pub config: Value,
    pub tensors: BTreeMap<String, FloatValues>,
}

impl EditedFiles {
    /// Reads a model of `tests/fixtures` that is stored in plain floats.
    pub fn of_fixture(name: &str) -> Self {
        let checkpoint = block_on(Checkpoint::open(format!("tests/fixtures/{name}"))).unwrap();
        let mut tensors = BTreeMap::new();
        for tensor in block_on(checkpoint.tensors()).unwrap().unwrap().tensors() {
            let floats = FloatTensor { tensor: tensor.clone(), float: Float::of(tensor.dtype).unwrap() };
            tensors.insert(tensor.name.clone(), FloatValues::read(&checkpoint, &floats));
        }
        Self { config: block_on(checkpoint.config()).unwrap().into(), tensors }
    }

    /// Makes a model in f32 whose weights are exactly those that loading `checkpoint` with `layout` gives.
    pub fn dequantised(checkpoint: &Checkpoint, manifest: &Manifest, layout: &Layout) -> Self {
        let (stored, mut tensors) = (layout.stored().unwrap(), BTreeMap::new());
        let mut small_tensors: Vec<&FloatTensor> = stored.tensors.iter().collect();
        for (index, (spec, formats)) in manifest.matrices.iter().zip(&layout.formats).enumerate() {
            for (number, (module, &format)) in spec.modules.iter().zip(formats).enumerate() {
                let reader = block_on(MatrixReader::new(checkpoint, stored, index, spec, format)).unwrap();
                let rows = block_on(reader.module_rows(number, 0..module.rows())).unwrap();
                let shape: Vec<usize> = module.float_shape(spec.columns).iter().map(|size| *size as usize).collect();
                let mut values = dequantise(format, spec.columns, &rows.packed());
                if module.is_transposed {
                    let (columns, rows) = (shape[1], shape[2]);
                    let source = |at: usize| (at / (columns * rows) * rows + at % rows) * columns + at / rows % columns;
                    values = (0..values.len()).map(|at| values[source(at)]).collect();
                }
                tensors.insert(module.weight.clone(), FloatValues { dtype: Dtype::F32, shape, values });
            }
            small_tensors.extend(stored.matrices[index].modules.iter().filter_map(|module| module.bias.as_ref()));
        }
        for floats in small_tensors {
            tensors.insert(floats.tensor.name.clone(), FloatValues::read(checkpoint, floats));
        }
        Self { config: block_on(checkpoint.config()).unwrap().into(), tensors }
    }

    /// Saves the files as a model, which lasts as long as the folder.
    pub fn save(&self) -> (TempDir, Checkpoint) {
        self.save_as(CONFIG_FILE, WEIGHTS_FILE)
    }

    pub fn save_as_adapter(&self) -> (TempDir, Checkpoint) {
        self.save_as(lora::CONFIG_FILE, lora::WEIGHTS_FILE)
    }

    fn save_as(&self, config_file: &str, weights_file: &str) -> (TempDir, Checkpoint) {
        let encode = |tensor: &FloatValues| Float::of(tensor.dtype).unwrap().narrow(&tensor.values);
        let data: Vec<Vec<u8>> = self.tensors.values().map(encode).collect();
        let mut views = Vec::new();
        for ((name, tensor), data) in self.tensors.iter().zip(&data) {
            views.push((name, TensorView::new(tensor.dtype, tensor.shape.clone(), data).unwrap()));
        }
        let weights = safetensors::serialize(views, None).unwrap();
        folder_with(&[(config_file, self.config.to_string().as_bytes()), (weights_file, &weights)])
    }
}

/// Returns what loading would write to the GPU for each matrix, and then the values of each small tensor.
pub fn loaded_bytes(checkpoint: &Checkpoint, manifest: &Manifest, layout: &Layout) -> Result<Vec<Vec<u8>>> {
    let (stored, mut loaded) = (layout.stored()?, Vec::new());
    for (index, spec) in manifest.matrices.iter().enumerate() {
        let mut bytes = Vec::new();
        for segment in layout.segments(manifest, index) {
            let reader = block_on(MatrixReader::new(checkpoint, stored, index, spec, segment.format))?;
            for rows in reader.chunks(0..segment.all_rows()) {
                bytes.extend(block_on(reader.rows(&segment, rows))?.planes().concat());
            }
        }
        loaded.push(bytes);
    }
    for (tensor, offset) in stored.tensors.iter().zip(&stored.offsets) {
        let values: Vec<f32> = block_on(tensor.values(checkpoint))?.iter().map(|value| value + offset).collect();
        loaded.push(Float::F32.narrow(&values));
    }
    Ok(loaded)
}
