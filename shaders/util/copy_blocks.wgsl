// Copies units of QUADS quads within a pool. A thread has the same quad of each, so the copies happen in their order.

import constants::QUADS;
import package::lib::grid::{Folded, unfolded};

struct List {
    count: u32,
    copies: array<array<u32, 2>>, // from, to
}

@group(0) @binding(1) var<storage> list: List;
@group(0) @binding(2) var<storage, read_write> pool: array<vec4<u32>>; // [units, QUADS]

@compute @workgroup_size(256)
fn main(grid: Folded, @builtin(local_invocation_index) thread: u32) {
    let quad = unfolded(grid) * 256 + thread;
    for (var index = 0u; index < list.count && quad < QUADS; index++) {
        pool[list.copies[index][1] * QUADS + quad] = pool[list.copies[index][0] * QUADS + quad];
    }
}
