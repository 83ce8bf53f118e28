//! A small checkpoint that is made in memory. Each tensor's values depend only on its name and its shape.

use std::collections::BTreeMap;
use std::ops::Range;

use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::config::CONFIG_FILE;
use crate::error::{Error, Result};
use crate::weights::checkpoint::{Checkpoint, Contents};
use crate::weights::load::random_init::uniform;
use crate::weights::source::{Bytes, Pending, Source};
use crate::weights::spec::manifest::{Manifest, RandomInit};

const BIAS_RANGE: [f32; 2] = [-0.1, 0.1];

impl Checkpoint {
    /// Makes a checkpoint with the text `config` and the tensors of `manifest`, all in bf16.
    pub(crate) fn seeded(name: &str, config: String, manifest: &Manifest) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        let mut add = |name: &str, shape: &[u64], init: &RandomInit| {
            let shape: Vec<usize> = shape.iter().map(|size| *size as usize).collect();
            let values = match init {
                RandomInit::Uniform(range) => uniform(seed_of(name), *range).take(shape.iter().product()).collect(),
                RandomInit::Exactly(values) => values.clone(),
            };
            let values: Vec<half::bf16> = values.into_iter().map(half::bf16::from_f32).collect();
            tensors.insert(name.to_owned(), (shape, values));
        };
        for matrix in &manifest.matrices {
            // This size keeps a matmul's output as large as its input.
            let size = (3.0 / matrix.columns as f32).sqrt();
            for module in &matrix.modules {
                add(&module.weight, &module.float_shape(matrix.columns), &[-size, size].into());
                if let Some(bias) = &module.bias {
                    add(bias, &module.row_shape, &BIAS_RANGE.into());
                }
            }
        }
        for tensor in &manifest.tensors {
            add(&tensor.name, &tensor.shape, &tensor.random_init);
        }

        let views = tensors.iter().map(|(name, (shape, values))| {
            Ok((name, TensorView::new(Dtype::BF16, shape.clone(), bytemuck::cast_slice(values))?))
        });
        let weights = views
            .collect::<Result<Vec<_>, _>>()
            .and_then(|views| safetensors::serialize(views, None))
            .map_err(|cause| Error::Checkpoint(format!("cannot make the weights of {name}: {cause}")))?;
        let files = BTreeMap::from([(CONFIG_FILE, config.into_bytes()), ("model.safetensors", weights)]);
        Ok(Self::new(name, InMemory(files), Contents::Everything))
    }
}

/// This is FNV-1a.
fn seed_of(name: &str) -> u64 {
    name.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

struct InMemory(BTreeMap<&'static str, Vec<u8>>);

impl Source for InMemory {
    fn length<'a>(&'a self, file: &'a str) -> Pending<'a, Option<u64>> {
        Box::pin(async move { Ok(self.0.get(file).map(|bytes| bytes.len() as u64)) })
    }

    fn read<'a>(&'a self, file: &'a str, range: Range<u64>) -> Pending<'a, Bytes> {
        Box::pin(async move { Ok(Box::new(self.0[file][range.start as usize..range.end as usize].to_vec()) as Bytes) })
    }

    fn names(&self) -> Pending<'_, Vec<String>> {
        Box::pin(async { Ok(self.0.keys().map(|name| (*name).to_owned()).collect()) })
    }
}
