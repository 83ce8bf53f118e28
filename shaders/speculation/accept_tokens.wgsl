// Ends a verify step of speculative decoding. Each sequence accepts its samples up to and including the first that
// differs from the draft token, and its span is shortened to the rows that gave those. Every row of a verify step has a
// sample. A thread handles one sequence.

import constants::QUADS;
import package::lib::gumbel_max::is_penalised;
import package::lib::step::{Step, TOKEN_FED, TOKEN_NONE, recent_index};

@group(0) @binding(0) var<storage, read_write> verified: Step; // the step, whose spans are shortened in place
@group(0) @binding(1) var<storage, read_write> drawn: array<u32>; // [samples]; a rejected one becomes TOKEN_FED
@group(0) @binding(2) var<storage, read_write> recent: array<u32>; // [sequence slots, RECENT_TOKENS]
@group(0) @binding(3) var<storage, read_write> seen: array<u32>; // [sequence slots, 4 * QUADS]

@compute @workgroup_size(1)
fn main(@builtin(workgroup_id) group: vec3<u32>) {
    let span = verified.spans[group.x];
    var is_accepted = true;
    for (var row = 0u; row < span.rows; row++) {
        let token = drawn[span.first_row + row];
        if is_accepted {
            let offset = recent_index(span.seat, span.position + row + 1);
            is_accepted = recent[offset] == token;
            recent[offset] = token;
            verified.spans[group.x].rows = row + 1;
            if token != TOKEN_NONE && is_penalised(verified.draws[span.first_row]) {
                seen[span.seat * 4 * QUADS + token] += 1;
            }
        } else {
            drawn[span.first_row + row] = TOKEN_FED;
        }
    }
}
