// Joins the shares that the splits of attention left. A thread makes one quad of one head.

import constants::{HEADS, OUTPUT_HEAD_QUADS, OUTPUT_QUADS, SPLITS, THREADS, VALUE_QUADS};
import package::lib::attention::{Softmax, first_key, last_key, output, share_index, shares, softmaxes};
import package::lib::bytes::store_bytes;
import package::lib::loads::together;
import package::lib::maths::LOWEST;
import package::lib::step::{PAGE_TOKENS, batch};

// Shares are read so many at a time, so that their loads overlap.
const BUNDLE = 16u;

fn joined(row: u32, head: u32, quad: u32) -> vec4<f32> {
    let position = batch.rows[row].position;
    let first_page = first_key(position) / PAGE_TOKENS;
    let last_page = min(last_key(batch.spans[batch.rows[row].span], position) / PAGE_TOKENS, first_page + SPLITS - 1);
    var whole = Softmax(LOWEST, 0.0);
    var mixed = vec4(0.0);
    for (var bundle = first_page; bundle <= last_page; bundle += BUNDLE) {
        var parts: array<Softmax, BUNDLE>;
        var values: array<vec4<f32>, BUNDLE>;
        if together(bundle - first_page, arrayLength(&softmaxes)) {
            @unroll for (var turn = 0u; turn < BUNDLE; turn++) {
                let share = share_index(row, head, min(bundle + turn, last_page) % SPLITS);
                parts[turn] = softmaxes[share];
                values[turn] = shares[share * VALUE_QUADS + quad];
            }
        }
        @unroll for (var turn = 0u; turn < BUNDLE; turn++) {
            let part = parts[turn];
            let best = max(whole.reference, part.reference);
            let kept = exp2(whole.reference - best);
            let added = select(0.0, exp2(part.reference - best), bundle + turn <= last_page);
            whole = Softmax(best, whole.total * kept + part.total * added);
            mixed = mixed * kept + values[turn] * added;
        }
    }
    return mixed / whole.total;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    var result = vec4(0.0);
    if id.x / OUTPUT_HEAD_QUADS < HEADS && id.x % OUTPUT_HEAD_QUADS < VALUE_QUADS {
        result = joined(id.y, id.x / OUTPUT_HEAD_QUADS, id.x % OUTPUT_HEAD_QUADS);
        output[id.y * OUTPUT_QUADS + id.x] = result;
    }
    @if(BYTES) store_bytes(thread, id.y * OUTPUT_QUADS + id.x, result, id.x < OUTPUT_QUADS);
}
