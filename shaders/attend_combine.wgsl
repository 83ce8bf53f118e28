// Joins the shares that the splits of `attend` left. A thread makes one quad of one head.

import constants::{HEAD_QUADS, HEADS, QUERY_QUADS, SPLITS, THREADS};
import package::lib::attention::{Softmax, first_visible, share_index};
import package::lib::maths::LOWEST;
import package::lib::step::{PAGE_TOKENS, batch};

@group(0) @binding(1) var<storage> shares: array<vec4<f32>>; // [rows, HEADS, SPLITS, HEAD_QUADS]
@group(0) @binding(2) var<storage> softmaxes: array<Softmax>; // [rows, HEADS, SPLITS]
@group(0) @binding(3) var<storage, read_write> output: array<vec4<f32>>; // [rows, QUERY_QUADS]

// Shares are read so many at a time, so that their loads overlap.
const BUNDLE = 4u;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let head = id.x / HEAD_QUADS;
    if head >= HEADS {
        return;
    }
    let position = batch.rows[id.y].position;
    let first_page = first_visible(position) / PAGE_TOKENS;
    let last_page = min(position / PAGE_TOKENS, first_page + SPLITS - 1);

    var whole = Softmax(LOWEST, 0.0);
    var mixed = vec4(0.0);
    for (var bundle = first_page; bundle <= last_page; bundle += BUNDLE) {
        @unroll for (var turn = 0u; turn < BUNDLE; turn++) {
            let share = share_index(id.y, head, min(bundle + turn, last_page) % SPLITS);
            let part = softmaxes[share];
            let best = max(whole.best, part.best);
            let kept = exp2(whole.best - best);
            let added = select(0.0, exp2(part.best - best), bundle + turn <= last_page);
            whole = Softmax(best, whole.total * kept + part.total * added);
            mixed = mixed * kept + shares[share * HEAD_QUADS + id.x % HEAD_QUADS] * added;
        }
    }
    output[id.y * QUERY_QUADS + id.x] = mixed / whole.total;
}
