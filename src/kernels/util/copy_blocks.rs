//! Copies blocks of a cache within one buffer, which wgpu's own copy command cannot do.

use crate::Result;
use crate::gpu::{Allocator, Buffer, Dispatch, Gpu, Variant, folded};
use crate::kernels::{DynamicDims, MAX_SPANS, Recorder};

/// Lists on the GPU which blocks to copy where. It holds at most one copy for each sequence.
pub struct CopyList(Buffer);

impl CopyList {
    pub fn new(allocator: impl Into<Allocator>) -> Result<Self> {
        allocator.into().buffer("a list of copies", 4 + 8 * MAX_SPANS as u64).map(Self)
    }

    /// Uploads copies of the form `[from, to]`. If there are none, the old list stays, so the plan must not run.
    pub fn write(&self, gpu: &Gpu, copies: &[[u32; 2]]) {
        if !copies.is_empty() {
            gpu.write(&self.0, 0, &[&[copies.len() as u32], copies.as_flattened()].concat());
        }
    }
}

/// Makes the listed copies in `pool`, whose blocks have `block_bytes` each.
pub fn copy_blocks(recorder: &mut Recorder, pool: &Buffer, block_bytes: u64, list: &CopyList) -> Result<()> {
    assert!(block_bytes.is_multiple_of(16), "a block of {block_bytes} bytes is not whole vec4s");
    let vec4s = (block_bytes / 16) as u32;
    let variant = Variant::new("util/copy_blocks").int("VEC4S", vec4s);
    let dispatch = Dispatch::new(variant, move |_: &DynamicDims| folded(vec4s.div_ceil(256)));
    recorder.push(dispatch.bind("list", &list.0).bind("pool", pool))
}
