// Copies blocks of VEC4S vec4s within one buffer, such as pages of the KV cache. A thread copies the same vec4 of every
// block, so the copies take effect in the order of the list.

import constants::VEC4S;
import package::lib::grid::{FoldedGrid, linear_workgroup_id};

struct CopyList {
    count: u32,
    copies: array<array<u32, 2>>, // the source and the destination of each copy
}

@group(0) @binding(1) var<storage> list: CopyList; // one list for the whole dispatch
@group(0) @binding(2) var<storage, read_write> pool: array<vec4<u32>>; // [blocks, VEC4S]

@compute @workgroup_size(256)
fn main(grid: FoldedGrid, @builtin(local_invocation_index) thread: u32) {
    let vec4_idx = linear_workgroup_id(grid) * 256 + thread;
    for (var index = 0u; index < list.count && vec4_idx < VEC4S; index++) {
        pool[list.copies[index][1] * VEC4S + vec4_idx] = pool[list.copies[index][0] * VEC4S + vec4_idx];
    }
}
