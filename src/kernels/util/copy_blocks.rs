//! Copies within a buffer, which wgpu's own copy command cannot make.

use crate::Result;
use crate::gpu::{Buffer, Dispatch, Gpu, Variant, folded};
use crate::kernels::{Extent, MAX_SPANS, Recorder};

/// Which units to copy where; at most one for each sequence.
pub struct CopyList(Buffer);

impl CopyList {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        gpu.buffer("a list of copies", 4 + 8 * MAX_SPANS as u64).map(Self)
    }

    /// Each is `[from, to]`. With none, the plan must not run.
    pub fn write(&self, gpu: &Gpu, copies: &[[u32; 2]]) {
        if !copies.is_empty() {
            gpu.write(&self.0, 0, &[&[copies.len() as u32], copies.as_flattened()].concat());
        }
    }
}

impl Recorder<'_> {
    pub fn copy_within(&mut self, pool: &Buffer, unit_bytes: u64, list: &CopyList) {
        let quads = (unit_bytes / 16) as u32;
        let variant = Variant::new("util/copy_blocks").int("QUADS", quads);
        let dispatch = Dispatch::new(variant, move |_: &Extent| folded(quads.div_ceil(256)));
        self.push(dispatch.bind("list", &list.0).bind("pool", pool));
    }
}
