mod format;
mod matrix;
mod sources;

pub use format::{BLOCK, Format, GROUP, PackedRows};
pub use matrix::Matrix;

use crate::Result;
use crate::gpu::{Dispatch, Gpu, Plan};

fn run_once(gpu: &Gpu, dispatches: Vec<Dispatch<()>>) -> Result<()> {
    let mut commands = gpu.commands();
    commands.run(&Plan::compile(gpu, sources::library, dispatches)?, &());
    commands.submit();
    Ok(())
}
