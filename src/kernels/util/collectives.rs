//! The operations in which the ranks of tensor parallelism meet.

use std::ops::Range;

use crate::gpu::{Collective, GatheredPart};
use crate::kernels::shapes::Shape;
use crate::kernels::{BLOCK, Recorder, Tensor};

/// Replaces each rank's `tensor` by the sum over the ranks. That of a rank which `is_duplicate` is left out.
pub fn all_reduce(recorder: &mut Recorder, tensor: &Tensor, is_duplicate: bool) {
    tensor.assert_shape(Shape::tokens(recorder.config.bucket, tensor.width));
    let (tensor, stride) = (tensor.buffer.clone(), tensor.stride() as usize);
    recorder.push_collective(Collective::AllReduce { tensor, stride, is_duplicate });
}

/// Copies each rank's `own` tensor to its `columns` of `whole`, which only the first rank has. The columns of each
/// start at a block.
pub fn gather(recorder: &mut Recorder, own: &Tensor, rank: usize, columns: &[Range<u32>], whole: Option<&Tensor>) {
    assert!(own.width as usize == columns[rank].len() && whole.is_some() == (rank == 0), "{columns:?}");
    let part = |columns: &Range<u32>| {
        assert!(columns.start.is_multiple_of(BLOCK), "{columns:?}");
        GatheredPart { stride: columns.len().next_multiple_of(BLOCK as usize), first_column: columns.start as usize }
    };
    recorder.push_collective(Collective::Gather {
        own: own.buffer.clone(),
        rank,
        parts: columns.iter().map(part).collect(),
        whole: whole.map(|whole| (whole.buffer.clone(), whole.stride() as usize)),
    });
}
