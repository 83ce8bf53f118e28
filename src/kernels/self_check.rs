//! Tries each optional feature on a small product with known sums, before a model's answers depend on it.

use std::borrow::Cow;

use super::{Bucket, Epilogue, Extent, Format, GROUP, Matrix, Operand, PackedRows, Precision, Recorder, Workspace};
use crate::gpu::{Caps, Gpu};
use crate::{Error, Result};

const ROWS: usize = 40;
const COLUMNS: usize = 1024;

/// The device's capabilities, without those that give wrong numbers or do not compile.
pub async fn working_caps(gpu: &Gpu, precision: Precision) -> Result<Caps> {
    gpu.check()?;
    let offered = gpu.caps();
    let plain = offered.plain();
    let fast = precision == Precision::Fast;
    let works = async |present: bool, name: &str, caps: Caps, tokens: usize| {
        let Err(fault) = (if present { check_product(gpu, caps, tokens).await } else { return false }) else {
            return true;
        };
        log::warn!("not using {name}, which failed a self-check: {fault}");
        gpu.clear_fault();
        false
    };
    let subgroups = works(offered.subgroups, "subgroups", Caps { subgroups: true, ..plain }, 1).await;
    let packed_dot =
        works(offered.packed_dot && fast, "int8 dot products", Caps { packed_dot: true, ..plain }, 2).await;
    let with_matrices = Caps { cooperative: offered.cooperative, ..plain };
    let matrices = works(offered.cooperative.is_some() && fast, "cooperative matrices", with_matrices, 20).await;
    Ok(Caps { subgroups, packed_dot, cooperative: offered.cooperative.filter(|_| matrices), ..offered })
}

async fn check_product(gpu: &Gpu, caps: Caps, tokens: usize) -> Result<()> {
    let wave = |index: usize, period: usize| (index * index % period) as i32 - period as i32 / 2;
    let codes: Vec<i8> = (0..ROWS * COLUMNS).map(|index| wave(index, 251) as i8).collect();
    // Each block reaches 127, so that every encoding holds these exactly.
    let inputs: Vec<f32> =
        (0..tokens * COLUMNS).map(|index| if index % 32 == 0 { 127.0 } else { wave(index, 241) as f32 }).collect();

    let matrix = Matrix::allocate(gpu, "the self-check", Format::Q8, ROWS as u32, COLUMNS as u32)?;
    let scale_of_one = 0x70;
    let packed = PackedRows {
        codes: Cow::Borrowed(bytemuck::cast_slice(&codes)),
        group_scales: vec![scale_of_one; codes.len() / GROUP as usize],
        row_scales: vec![1.0; ROWS],
    };
    matrix.write_rows(gpu, 0, &packed);
    let mut workspace = Workspace::new(gpu, 1)?;
    workspace.write_step(&super::Step { outputs: (0..tokens as u32).collect(), ..Default::default() });
    let mut recorder = Recorder::new(&mut workspace, caps, Precision::Fast, Bucket::of(tokens as u32));
    let (input, output) = (recorder.tensor("input", COLUMNS as u32)?, recorder.tensor("output", ROWS as u32)?);
    gpu.write(&input.buffer, 0, &inputs);
    recorder.product(&matrix, &mut Operand::plain(&input).at_outputs(), Epilogue::Store, &output)?;
    let mut commands = gpu.commands();
    commands.run(&recorder.compile()?, &Extent::of_rows(tokens));
    commands.submit();

    let stride = output.stride() as usize;
    let found: Vec<f32> = gpu.read(&output.buffer, tokens * stride).await?;
    for (input, found) in inputs.chunks(COLUMNS).zip(found.chunks(stride)) {
        for (row, found) in codes.chunks(COLUMNS).zip(found) {
            let expected: f32 = row.iter().zip(input).map(|(code, input)| f32::from(*code) * input).sum();
            // Sums are about 200,000, and one term is about 4,000.
            if !(expected - 500.0..expected + 500.0).contains(found) {
                return Err(Error::Device(format!("a sum came out as {found}, not {expected}")));
            }
        }
    }
    Ok(())
}
