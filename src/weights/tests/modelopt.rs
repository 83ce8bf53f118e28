//! FP8 and NVFP4 checkpoints, against the definitions of those formats.

use super::*;
use crate::kernels::{
    Bucket, DynamicDims, Epilogue, MAX_ROWS, MatmulInput, Matrix, PlanConfig, Precision, Recorder, Step, Tensor,
    Workspace, matmul,
};
use crate::weights::schemes::modelopt::DESCRIPTION_FILE;

/// Enough for each column to meet every code, and every scale.
const ROWS: usize = 256;
/// Three groups, so that rows need padding.
const WIDTH: usize = 48;

/// A checkpoint's tensors, and the weights that each module stands for.
#[derive(Default)]
struct Release {
    tensors: BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>,
    weights: BTreeMap<String, Vec<f32>>,
}

fn e4m3_by_definition(byte: u8) -> f32 {
    let (exponent, mantissa) = (i32::from(byte >> 3 & 15), f32::from(byte & 7));
    let magnitude = if exponent == 0 { mantissa * 2f32.powi(-9) } else { (8.0 + mantissa) * 2f32.powi(exponent - 10) };
    if byte & 0x80 == 0 { magnitude } else { -magnitude }
}

/// `[ROWS, columns]`: in each column, every byte that is not NaN.
fn e4m3_bytes(columns: usize) -> Vec<u8> {
    let bytes = (0..ROWS * columns).map(|at| (at / columns + at % columns * 37) as u8);
    bytes.map(|byte| if byte & 0x7f == 0x7f { 0 } else { byte }).collect()
}

impl Release {
    fn with(mut self, module: &str, format: Format, scale: f32) -> Self {
        let mut add = |suffix: &str, dtype, shape: &[usize], bytes: Vec<u8>| {
            self.tensors.insert(format!("{module}.{suffix}"), (dtype, shape.to_vec(), bytes));
        };
        let scalar = scale.to_le_bytes().to_vec();
        add("input_scale", Dtype::F32, &[], scalar.clone());
        let weights: Vec<f32> = match format {
            Format::Fp8 => {
                add("weight", Dtype::F8_E4M3, &[ROWS, WIDTH], e4m3_bytes(WIDTH));
                add("weight_scale", Dtype::F32, &[], scalar);
                e4m3_bytes(WIDTH).into_iter().map(|byte| e4m3_by_definition(byte) * scale).collect()
            }
            Format::Nvfp4 => {
                // Each group has all 16 codes.
                let codes: Vec<u8> =
                    (0..ROWS * WIDTH).map(|at| ((at * (at / 256 * 2 + 1) + at / 16) % 16) as u8).collect();
                let scales = e4m3_bytes(WIDTH / 16);
                add("weight", Dtype::U8, &[ROWS, WIDTH / 2], codes.chunks(2).map(|two| two[0] | two[1] << 4).collect());
                add("weight_scale", Dtype::F8_E4M3, &[ROWS, WIDTH / 16], scales.clone());
                add("weight_scale_2", Dtype::F32, &[1], scalar);
                let value = |code: u8| {
                    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code & 7)] * if code < 8 { 1.0 } else { -1.0 }
                };
                let weight = |(at, &code)| value(code) * e4m3_by_definition(scales[at / 16]) * scale;
                codes.iter().enumerate().map(weight).collect()
            }
            _ => {
                let bytes = Float::Bf16.narrow(&bell_curve(1, ROWS * WIDTH));
                add("k_scale", Dtype::F32, &[], scalar);
                add("weight", Dtype::BF16, &[ROWS, WIDTH], bytes.clone());
                Float::Bf16.widen(&bytes)
            }
        };
        self.weights.insert(module.into(), weights);
        self
    }

    fn save(&self) -> (TempDir, Checkpoint) {
        let views = self.tensors.iter();
        let views =
            views.map(|(name, (dtype, shape, bytes))| (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
        folder_with(&[(WEIGHTS_FILE, &safetensors::serialize(views, None).unwrap()), (CONFIG_FILE, b"{}")])
    }

    fn stacked(&self, modules: &[&str]) -> Vec<f32> {
        modules.iter().flat_map(|&module| self.weights[module].clone()).collect()
    }
}

/// The modules of each matrix.
const MATRICES: [&[&str]; 4] = [&["a.q", "a.k"], &["b.up", "b.down"], &["a.embed"], &["c.x", "c.y", "c.z"]];

fn manifest() -> Manifest {
    let mut manifest = Manifest::default();
    for modules in MATRICES {
        manifest.matrix(MatrixSpec::stacked(modules.iter().map(|&name| (name.into(), ROWS as u32)), WIDTH as u32));
    }
    manifest
}

fn release() -> Release {
    use Format::{Bf16, Fp8, Nvfp4};
    let modules = MATRICES.concat().into_iter().zip([Fp8, Fp8, Nvfp4, Nvfp4, Bf16, Fp8, Nvfp4, Bf16]).zip(1u8..);
    modules.fold(Release::default(), |all, ((module, format), nth)| all.with(module, format, 3e-4 * f32::from(nth)))
}

/// `[rows, columns]`, found by multiplying with `tokens` unit vectors at a time.
fn weights_by_products(gpu: &Gpu, matrix: &Matrix, precision: Precision, tokens: usize) -> Vec<f32> {
    // Every encoding of inputs holds this value exactly.
    const INPUT: f32 = 127.0;
    let (rows, columns) = (matrix.rows as usize, matrix.columns as usize);
    let mut workspace = Workspace::new(gpu, 1).unwrap();
    workspace.write_step(&Step { outputs: (0..tokens as u32).collect(), ..Default::default() });
    let mut recorder = Recorder::new(&mut workspace, PlanConfig::new(gpu.caps(), precision, Bucket::of(tokens as u32)));
    let input = Tensor::new(gpu, "in", MAX_ROWS, matrix.columns).unwrap();
    let output = Tensor::new(gpu, "out", MAX_ROWS, matrix.rows).unwrap();
    matmul(&mut recorder, matrix, &mut MatmulInput::plain(&input).at_outputs(), Epilogue::Store, &output).unwrap();
    let plan = recorder.compile().unwrap();
    let [input_stride, output_stride] = [&input, &output].map(|tensor| tensor.stride() as usize);
    let mut weights = vec![0.0; rows * columns];
    for first in (0..columns).step_by(tokens) {
        let mut inputs = vec![0.0; tokens * input_stride];
        (0..tokens).for_each(|token| inputs[token * input_stride + first + token] = INPUT);
        gpu.write(&input.buffer, 0, &inputs);
        let mut commands = gpu.commands();
        commands.run(&plan, &DynamicDims::of_rows(tokens));
        commands.submit();
        let sums: Vec<f32> = block_on(gpu.read(&output.buffer, tokens * output_stride)).unwrap();
        for (token, sums) in sums.chunks(output_stride).enumerate() {
            (0..rows).for_each(|row| weights[row * columns + first + token] = sums[row] / INPUT);
        }
    }
    weights
}

#[test]
fn every_kernel_decodes_every_code_and_scale() {
    let (gpu, release) = (block_on(Gpu::open(&GpuOptions::default())).unwrap(), release());
    let (_folder, checkpoint) = release.save();
    let layout = layout_of(&manifest(), &checkpoint, Quant::None).unwrap();
    let weights =
        block_on(Weights::load(&gpu, &checkpoint, &manifest(), &layout, &crate::weights::Partition::ALL, &mut |_| ()))
            .unwrap();
    for (index, modules) in MATRICES.into_iter().enumerate().take(2) {
        for (precision, tokens) in [Precision::Exact, Precision::Fast].map(|each| [(each, 2), (each, WIDTH)]).concat() {
            let found = weights_by_products(&gpu, &weights[MatrixId(index)], precision, tokens);
            for (at, (found, expected)) in found.into_iter().zip(release.stacked(modules)).enumerate() {
                let is_close = (found - expected).abs() <= 1e-6 * expected.abs();
                assert!(is_close, "{found} for {expected} at {at} of matrix {index}, {precision:?}, {tokens} tokens");
            }
        }
    }
}

#[test]
fn mixed_parts_keep_their_formats_and_survive_an_export() {
    use Format::{Bf16, Fp8, Nvfp4, Q4, Q8};
    let (manifest, release) = (manifest(), release());
    let (_folder, checkpoint) = release.save();
    for (quant, [fp8, bf16]) in Quant::ALL.into_iter().zip([[Fp8, Bf16], [Fp8, Q8], [Q4, Q4]]) {
        let (layout, formats) =
            (layout_of(&manifest, &checkpoint, quant).unwrap(), [fp8, fp8, Nvfp4, Nvfp4, bf16, fp8, Nvfp4, bf16]);
        assert_eq!(layout.formats.concat(), formats);
        let restored = EditedFiles::dequantised(&checkpoint, &manifest, &layout).tensors;
        for (module, format) in MATRICES.concat().into_iter().zip(formats) {
            let mut expected = release.weights[module].clone();
            if matches!(format, Q8 | Q4) {
                expected = dequantise(format, WIDTH as u32, &quantise(format, WIDTH as u32, &expected));
            }
            assert!(restored[&format!("{module}.weight")].values == expected, "{module} in {quant}");
        }
        let loaded = matrix_bytes_of(&manifest, &checkpoint, quant).unwrap();
        if quant != Quant::None {
            let (_folder, saved) = exported(&manifest, &checkpoint, quant);
            assert!(matrix_bytes_of(&manifest, &saved, Quant::None).unwrap() == loaded, "{quant}");
        }
    }
}

#[test]
fn rounding_to_either_format_stays_close() {
    let weights = bell_curve(3, 5 * 72);
    for (format, bound) in [(Format::Fp8, 0.002), (Format::Nvfp4, 0.02)] {
        let restored = dequantise(format, 72, &quantise(format, 72, &weights));
        let error: f32 = weights.iter().zip(restored).map(|(a, b)| (a - b).powi(2)).sum();
        assert!(error < bound * weights.len() as f32, "{format:?}: {error}");
    }
}

#[test]
fn a_faulty_tensor_is_named() {
    let refusal = |damage: &dyn Fn(&mut Release)| {
        let mut release = release();
        damage(&mut release);
        let (_folder, checkpoint) = release.save();
        message(matrix_bytes_of(&manifest(), &checkpoint, Quant::None))
    };
    for name in ["a.k.weight", "a.k.weight_scale", "b.up.weight_scale", "b.up.weight_scale_2", "c.x.weight"] {
        let nan = refusal(&|release| release.tensors.get_mut(name).unwrap().2[..4].fill(0xff));
        assert!(nan.contains(&format!("`{name}` holds NaN")), "{nan}");
        assert!(refusal(&|release| drop(release.tensors.remove(name))).contains(&format!("`{name}` is missing")));
    }
    for name in ["b.up.pre_quant_scale", "a.embed.weight_scale", "a.q.weight_scale_2"] {
        let extra = refusal(&|release| drop(release.tensors.insert(name.into(), (Dtype::F32, vec![], vec![0; 4]))));
        assert!(extra.contains(&format!("`{name}` is in the checkpoint but has no place")), "{extra}");
    }
    let huge =
        |release: &mut Release| release.tensors.get_mut("a.q.weight_scale").unwrap().2 = 1e38f32.to_le_bytes().into();
    assert!(refusal(&huge).contains("`a.q.weight_scale` has a value that would make weights infinite"));
}

#[test]
fn without_tensors_the_description_gives_the_formats() {
    use Format::{Bf16, Fp8, Nvfp4};
    let from_either_file = |section: &str| {
        let config = format!(r#"{{"quantization_config": {{"quant_method": "modelopt", {section}}}}}"#);
        let description = format!(r#"{{"quantization": {{{section}}}}}"#);
        [&[(CONFIG_FILE, config.as_bytes())][..], &[(CONFIG_FILE, b"{}"), (DESCRIPTION_FILE, description.as_bytes())]]
            .map(|files| {
                let (_folder, checkpoint) = folder_with(files);
                let layout = Layout::new(&manifest(), None, &block_on(checkpoint.config())?, Quant::None)?;
                Ok(layout.formats.iter().map(|modules| modules[0]).collect::<Vec<_>>())
            })
    };
    let mixed = |algorithm: &str| {
        format!(r#""quant_algo": "MIXED_PRECISION", "quantized_layers": {{"c.x": {{"quant_algo": "{algorithm}"}}}}"#)
    };
    for (section, expected) in [
        (r#""quant_algo": "FP8", "ignore": ["b*"]"#, [Fp8, Bf16, Bf16, Fp8]),
        (r#""quant_algo": "NVFP4", "exclude_modules": ["a.q", "a.k"]"#, [Bf16, Nvfp4, Bf16, Nvfp4]),
        (&mixed("W4A16_NVFP4"), [Bf16, Bf16, Bf16, Nvfp4]),
    ] {
        assert_eq!(from_either_file(section).map(Result::unwrap), [expected, expected], "{section}");
    }
    for (section, expected) in [
        (r#""quant_algo": "W4A8_AWQ""#, ".quant_algo` is \"W4A8_AWQ\""),
        (r#""quant_algo": "NVFP4", "group_size": 32"#, ".group_size` must be 16"),
        (&mixed("MXFP8"), ".quantized_layers.c.x.quant_algo` is \"MXFP8\""),
    ] {
        let [config, description] = from_either_file(section).map(message);
        assert!(config.contains(expected) && description.contains(expected) && description.contains(DESCRIPTION_FILE));
    }
}
