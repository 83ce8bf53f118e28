//! Dispatch grids: the two usual shapes, and the limit of 65,535 workgroups on an axis.
//!
//! The [`Recorder`](super::Recorder) checks every grid against that limit, for the largest step of its bucket. A kernel
//! that legal shapes can take past the limit is folded: a constant factor moves from the long axis to the z axis, and
//! `shaders/lib/grid.wgsl` moves it back. A grid that fits is not folded, and its shader pays nothing.

use super::DynamicDims;
use crate::gpu::{Dispatch, Variant};
use crate::{Error, Result};

/// WebGPU guarantees this many workgroups on each axis, and many native drivers allow no more.
pub(super) const MAX_WORKGROUPS_PER_AXIS: u32 = 65_535;

/// An axis that can be folded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Axis {
    X = 0,
    Y = 1,
}

/// Returns a dispatch with a workgroup for each row of the step.
pub(super) fn per_row(variant: Variant) -> Dispatch<DynamicDims> {
    Dispatch::new(variant, |dims: &DynamicDims| [dims.rows, 1, 1])
}

/// Returns a dispatch with a thread for each of `items` in each row of the step.
pub(super) fn per_item(variant: Variant, items: u32) -> Dispatch<DynamicDims> {
    const THREADS: u32 = 64;
    Dispatch::new(variant.int("THREADS", THREADS), move |dims: &DynamicDims| [items.div_ceil(THREADS), dims.rows, 1])
}

/// Returns the factor by which `axis` has to shrink. It is a power of two, as the capacity of every bucket is, so an
/// axis that counts tokens is never rounded up past the last row of a tensor.
pub(super) fn folds_needed(largest: [u32; 3], axis: Axis) -> u32 {
    largest[axis as usize].div_ceil(MAX_WORKGROUPS_PER_AXIS).next_power_of_two()
}

/// Moves a factor of `folds` from `axis` to the z axis.
pub(super) fn fold(mut dispatch: Dispatch<DynamicDims>, axis: Axis, folds: u32) -> Dispatch<DynamicDims> {
    if folds == 1 {
        return dispatch;
    }
    let switch = if axis == Axis::X { "FOLD_X" } else { "FOLD_Y" };
    dispatch.variant = dispatch.variant.switch(switch, true).int("GRID_FOLDS", folds);
    dispatch.map_grid(move |mut grid| {
        grid[axis as usize] = grid[axis as usize].div_ceil(folds);
        grid[2] *= folds;
        grid
    })
}

/// Refuses a grid that a device would reject in the middle of a request.
pub(super) fn check(kernel: &str, largest: [u32; 3]) -> Result<()> {
    if largest.iter().any(|workgroups| *workgroups > MAX_WORKGROUPS_PER_AXIS) {
        return Err(Error::Device(format!(
            "the {kernel} kernel needs a grid of {largest:?} workgroups, and an axis holds {MAX_WORKGROUPS_PER_AXIS}"
        )));
    }
    Ok(())
}
