//! A small model's way from its files to the GPU.

mod experts;
mod modelopt;
mod releases;

use std::collections::BTreeMap;

use pollster::block_on;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tempfile::TempDir;

use super::*;
use crate::config::{CONFIG_FILE, Config};
use crate::error::Result;
use crate::gpu::{Gpu, GpuOptions};
use crate::kernels::{Format, Segment};
use crate::weights::container::index::WEIGHTS_FILE;
use crate::weights::load::reader::MatrixReader;
use crate::weights::schemes::float::Float;
use crate::weights::testing::{bell_curve, folder_with, message};

/// Not a whole block, and few enough rows to a chunk that chunks cross from part to part.
const COLUMNS: u32 = 72;

pub(super) fn manifest() -> Manifest {
    let mut manifest = Manifest::default();
    let norm = manifest.tensor("norm.weight".into(), &[COLUMNS], [0.5, 1.5]);
    manifest.upload(norm);
    let attention = [("q", 33), ("k", 5), ("v", 5)].map(|(module, rows)| (module.into(), rows));
    manifest.matrix(MatrixSpec::stacked(attention, COLUMNS).with_bias(true));
    manifest.matrix(MatrixSpec::paired(["gate".into(), "up".into()], 21, COLUMNS).with_bias(true));
    manifest.matrix(MatrixSpec::single("head".into(), 50, COLUMNS).with_input_norm(norm));
    manifest.skip(|name| name.ends_with("inv_freq"));
    manifest
}

/// Tensors by name, as their type, shape and values.
pub(super) struct Model(pub BTreeMap<String, (Dtype, Vec<usize>, Vec<f32>)>);

impl Model {
    /// What `manifest` lists. The values are exact in every type.
    pub fn new(dtype: Dtype) -> Self {
        let mut model = Self::of(&manifest(), dtype);
        model.0.insert("rope.inv_freq".into(), (dtype, vec![4], vec![1.0; 4]));
        model
    }

    pub fn of(manifest: &Manifest, dtype: Dtype) -> Self {
        let mut shapes: Vec<_> = manifest.tensors.iter().map(|spec| (spec.name.clone(), spec.shape.clone())).collect();
        for spec in &manifest.matrices {
            for module in &spec.modules {
                shapes.push((module.weight.clone(), module.shape(spec.columns.into())));
                shapes.extend(module.bias.clone().map(|bias| (bias, module.row_shape.clone())));
            }
        }
        let tensor = |((name, shape), seed): ((String, Vec<u64>), u64)| {
            let shape: Vec<usize> = shape.into_iter().map(|size| size as usize).collect();
            let values = bell_curve(seed, shape.iter().product()).iter().map(|x| (x * 16.0).round() / 16.0).collect();
            (name, (dtype, shape, values))
        };
        Self(shapes.into_iter().zip(0..).map(tensor).collect())
    }

    pub fn save(&self) -> (TempDir, Checkpoint) {
        let encode = |(dtype, _, values): &(Dtype, _, Vec<f32>)| Float::of(*dtype).unwrap_or(Float::F32).narrow(values);
        let data: Vec<Vec<u8>> = self.0.values().map(encode).collect();
        let views = self.0.iter().zip(&data);
        let views =
            views.map(|((name, tensor), data)| (name, TensorView::new(tensor.0, tensor.1.clone(), data).unwrap()));
        let weights = safetensors::serialize(views, None).unwrap();
        folder_with(&[(WEIGHTS_FILE, &weights), (CONFIG_FILE, br#"{"vocab_size": 50}"#), ("tokenizer.json", b"{}")])
    }

    pub fn tensor(&mut self, name: &str) -> &mut (Dtype, Vec<usize>, Vec<f32>) {
        self.0.get_mut(name).unwrap()
    }

    /// The `weight` or `bias` of the first two matrices, put together by hand.
    fn assembled(&self, kind: &str, row_length: usize) -> [Vec<f32>; 2] {
        let [q, k, v, gate, up] =
            ["q", "k", "v", "gate", "up"].map(|module| &self.0[&format!("{module}.{kind}")].2[..]);
        let pairs = gate.chunks(row_length).zip(up.chunks(row_length));
        [[q, k, v].concat(), pairs.flat_map(|(gate, up)| [gate, up].concat()).collect()]
    }
}

pub(super) fn layout(checkpoint: &Checkpoint, quant: Quant) -> Result<Layout> {
    layout_of(&manifest(), checkpoint, quant)
}

pub(super) fn layout_of(manifest: &Manifest, checkpoint: &Checkpoint, quant: Quant) -> Result<Layout> {
    block_on(async { Layout::new(manifest, checkpoint.tensors().await?.as_ref(), &checkpoint.config().await?, quant) })
}

/// The codes, group scales and row scales that loading writes to the GPU for each matrix.
pub(super) fn matrix_bytes(checkpoint: &Checkpoint, quant: Quant) -> Result<Vec<[Vec<u8>; 3]>> {
    matrix_bytes_of(&manifest(), checkpoint, quant)
}

pub(super) fn matrix_bytes_of(manifest: &Manifest, checkpoint: &Checkpoint, quant: Quant) -> Result<Vec<[Vec<u8>; 3]>> {
    let layout = layout_of(manifest, checkpoint, quant)?;
    let read = |(index, spec): (usize, &MatrixSpec)| {
        let mut planes = [const { Vec::new() }; 3];
        for segment in layout.segments(manifest, index) {
            let reader = block_on(MatrixReader::new(checkpoint, layout.stored()?, index, spec, segment.format))?;
            for rows in reader.chunks(0..segment.all_rows()) {
                assert_eq!(rows.start % 2, 0);
                let chunk = block_on(reader.rows(&segment, rows))?;
                planes.iter_mut().zip(chunk.planes()).for_each(|(all, chunk)| all.extend(chunk));
            }
        }
        Ok(planes)
    };
    manifest.matrices.iter().enumerate().map(read).collect()
}

/// What `quantize` makes of `checkpoint`.
fn exported(manifest: &Manifest, checkpoint: &Checkpoint, quant: Quant) -> (TempDir, Checkpoint) {
    let (folder, layout) = (tempfile::tempdir().unwrap(), layout_of(manifest, checkpoint, quant).unwrap());
    let out = folder.path().join("out");
    block_on(write_quantised(checkpoint, manifest, &layout, &Calibration::default(), &out, u64::MAX, &mut |_| ()))
        .unwrap();
    (folder, block_on(Checkpoint::open(out)).unwrap())
}

#[test]
fn another_spelling_is_accepted_but_not_both() {
    let mut manifest = manifest();
    manifest.remap_names(|name| name.strip_prefix("old.").map(String::from));
    manifest.skip(|name| name == "spare");
    let mut model = Model::new(Dtype::BF16);
    let expected = matrix_bytes(&model.save().1, Quant::Q4).unwrap();
    model.0.insert("spare".into(), model.0["q.bias"].clone());
    model.0 = model.0.into_iter().map(|(name, tensor)| (format!("old.{name}"), tensor)).collect();
    let (_folder, checkpoint) = model.save();
    assert_eq!(matrix_bytes_of(&manifest, &checkpoint, Quant::Q4).unwrap(), expected);
    let (_folder, saved) = exported(&manifest, &checkpoint, Quant::Q4);
    assert_eq!(matrix_bytes_of(&manifest, &saved, Quant::None).unwrap(), expected);
    model.0.insert("q.bias".into(), model.0["old.q.bias"].clone());
    assert!(message(layout_of(&manifest, &model.save().1, Quant::None)).contains("`q.bias` is ambiguous"));
}

#[test]
fn a_derived_vector_gets_its_sources_in_order() {
    let mut manifest = Manifest::default();
    let (a, b) = (manifest.tensor("a".into(), &[1, 2], vec![1.0, 2.0]), manifest.tensor("b".into(), &[1], [5.0, 5.0]));
    let vector = manifest.derive(vec![b, a], |sources| vec![sources[0][0] - sources[1][1], sources[1][0]]);
    let tied = manifest.matrix(MatrixSpec::single("table".into(), 3, 8).with_bias_from("head".into()));
    let (gpu, model) = (block_on(Gpu::open(&GpuOptions::default())).unwrap(), Model::of(&manifest, Dtype::F16));
    let load = |checkpoint: &Checkpoint| {
        let layout = layout_of(&manifest, checkpoint, Quant::None).unwrap();
        block_on(Weights::load(&gpu, checkpoint, &manifest, &layout, &crate::weights::Partition::ALL, &mut |_| ()))
            .unwrap()
    };
    let read = |buffer| block_on(gpu.read::<f32>(buffer, 3)).unwrap();
    let (folder, checkpoint) = model.save();
    let (weights, a, b) = (load(&checkpoint), &model.0["a"].2, &model.0["b"].2);
    assert_eq!(read(&weights[vector]), [b[0] - a[1], a[0], 0.0]);
    assert_eq!(read(weights[tied].bias.as_ref().unwrap()), model.0["head.bias"].2);
    let random = load(&block_on(Checkpoint::random(folder.path().join(CONFIG_FILE), None)).unwrap());
    assert_eq!(read(&random[vector]), [3.0, 1.0, 0.0]);
}

#[test]
fn parts_are_stacked_or_interleaved_in_every_format() {
    for (dtype, quant, format) in [
        (Dtype::F32, Quant::None, Format::F32),
        (Dtype::F16, Quant::None, Format::F16),
        (Dtype::BF16, Quant::None, Format::Bf16),
        (Dtype::F16, Quant::Q8, Format::Q8),
        (Dtype::BF16, Quant::Q4, Format::Q4),
    ] {
        let model = Model::new(dtype);
        let (_folder, checkpoint) = model.save();
        let loaded = matrix_bytes(&checkpoint, quant).unwrap();
        for (loaded, values) in loaded.iter().zip(model.assembled("weight", COLUMNS as usize)) {
            let packed = quantise(format, COLUMNS, &values);
            let expected = [packed.codes.to_vec(), packed.group_scales, Float::F32.narrow(&packed.row_scales)];
            assert_eq!(loaded, &expected, "{format:?}");
        }
    }
}

#[test]
fn the_norm_that_feeds_a_matrix_steers_its_q4() {
    let mut model = Model::new(Dtype::BF16);
    let (_folder, before) = model.save();
    model.tensor("norm.weight").2.reverse();
    let (_folder, after) = model.save();
    let [before, after] = [before, after].map(|checkpoint| matrix_bytes(&checkpoint, Quant::Q4).unwrap());
    assert_eq!(before[..2], after[..2]);
    assert_ne!(before[2], after[2]);
}

#[test]
fn parts_of_different_types_keep_them() {
    use Format::{Bf16, F16, F32};
    let mut model = Model::new(Dtype::BF16);
    model.tensor("v.weight").0 = Dtype::F16;
    model.tensor("up.weight").0 = Dtype::F32;
    let (_folder, checkpoint) = model.save();
    let (layout, loaded) = (layout(&checkpoint, Quant::None).unwrap(), matrix_bytes(&checkpoint, Quant::None).unwrap());
    let segment = |format, first_row, row_step, rows| Segment { format, experts: 0..1, first_row, row_step, rows };
    assert_eq!(layout.segments(&manifest(), 0), [segment(Bf16, 0, 1, 38), segment(F16, 38, 1, 5)]);
    assert_eq!(layout.segments(&manifest(), 1), [segment(Bf16, 0, 2, 21), segment(F32, 1, 2, 21)]);
    let codes = |format, module| quantise(format, COLUMNS, &model.0[&format!("{module}.weight")].2).codes.to_vec();
    assert_eq!(loaded[0][0], [codes(Bf16, "q"), codes(Bf16, "k"), codes(F16, "v")].concat());
    assert_eq!(loaded[1][0], [codes(Bf16, "gate"), codes(F32, "up")].concat());
    assert_eq!(layout.bytes(), (135 + 21) * 96 * 2 + (64 + 64 + 96) * 4);
}

#[test]
fn a_faulty_tensor_is_named() {
    let refusal = |damage: fn(&mut Model), quant| {
        let mut model = Model::new(Dtype::F32);
        damage(&mut model);
        let (_folder, checkpoint) = model.save();
        message(matrix_bytes(&checkpoint, quant))
    };
    for quant in Quant::ALL {
        assert!(refusal(|model| drop(model.0.remove("v.bias")), quant).contains("`v.bias` is missing"));
        assert!(
            refusal(|model| model.tensor("k.weight").1.reverse(), quant).contains("`k.weight` has the shape [72, 5]")
        );
        assert!(
            refusal(|model| model.tensor("norm.weight").0 = Dtype::I32, quant).contains("`norm.weight` has the type")
        );
        assert!(refusal(|model| model.tensor("up.weight").2[1400] = f32::NAN, quant).contains("`up.weight` holds NaN"));
        let extra = |model: &mut Model| drop(model.0.insert("head.bias".into(), (Dtype::F32, vec![1], vec![0.0])));
        assert!(refusal(extra, quant).contains("`head.bias` is in the checkpoint but has no place"));
    }
}

#[test]
fn without_weights_the_config_gives_the_type() {
    let layout =
        |config: &str| Layout::new(&manifest(), None, &Config::parse(CONFIG_FILE, config).unwrap(), Quant::None);
    assert_eq!(layout(r#"{"torch_dtype": "float16"}"#).unwrap().formats[0][0], Format::F16);
    assert_eq!(layout(r#"{"dtype": "float32", "torch_dtype": "float16"}"#).unwrap().formats[0][0], Format::F32);
    let default = layout("{}").unwrap();
    assert_eq!((default.parameters(), default.bytes()), (135 * 72 + 43 + 42 + 72, 135 * 96 * 2 + (64 + 64 + 96) * 4));
    assert_eq!(default.bits_per_weight(), 26816.0 * 8.0 / 9877.0);
    assert!(message(default.stored()).contains("without its weights"));
}

#[test]
fn vectors_and_biases_reach_the_gpu_padded() {
    let gpu = block_on(Gpu::open(&GpuOptions::default())).unwrap();
    let model = Model::new(Dtype::BF16);
    let (folder, checkpoint) = model.save();
    let load = |checkpoint: &Checkpoint| {
        let (layout, mut last) = (layout(checkpoint, Quant::Q4).unwrap(), (0, 0));
        let mut progress = |progress: Progress| last = (progress.done, progress.total);
        let weights = block_on(Weights::load(
            &gpu,
            checkpoint,
            &manifest(),
            &layout,
            &crate::weights::Partition::ALL,
            &mut progress,
        ))
        .unwrap();
        assert_eq!(last, (layout.bytes(), layout.bytes()));
        weights
    };
    let read = |buffer, count| block_on(gpu.read::<f32>(buffer, count)).unwrap();

    let weights = load(&checkpoint);
    assert_eq!(read(&weights[VectorId(0)], 96), [&model.0["norm.weight"].2[..], &[0.0; 24]].concat());
    for (index, mut bias) in model.assembled("bias", 1).into_iter().enumerate() {
        bias.resize(64, 0.0);
        assert_eq!(read(weights[MatrixId(index)].bias.as_ref().unwrap(), 64), bias);
    }
    assert!(weights[MatrixId(2)].bias.is_none());

    let random = load(&block_on(Checkpoint::random(folder.path().join(CONFIG_FILE), None)).unwrap());
    assert!(read(&random[VectorId(0)], 72).iter().all(|gain| (0.5..=1.5).contains(gain)));
}
