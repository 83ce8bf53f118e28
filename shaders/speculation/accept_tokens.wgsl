// Ends a round. Each sequence keeps its draws up to the first that differs from the proposal, and its span is cut to the
// rows that gave those. Every row of a round has a draw. A thread has one sequence.

import constants::QUADS;
import package::lib::gumbel_max::is_penalised;
import package::lib::step::{Step, TOKEN_FED, TOKEN_NONE, recent_index};

@group(0) @binding(0) var<storage, read_write> verified: Step;
@group(0) @binding(1) var<storage, read_write> drawn: array<u32>; // [draws]; TOKEN_FED for those that do not count
@group(0) @binding(2) var<storage, read_write> recent: array<u32>; // [seats, RECENT_TOKENS]
@group(0) @binding(3) var<storage, read_write> seen: array<u32>; // [seats, 4 * QUADS]

@compute @workgroup_size(1)
fn main(@builtin(workgroup_id) group: vec3<u32>) {
    let span = verified.spans[group.x];
    var agrees = true;
    for (var row = 0u; row < span.rows; row++) {
        let token = drawn[span.first_row + row];
        if agrees {
            let place = recent_index(span.seat, span.position + row + 1);
            agrees = recent[place] == token;
            recent[place] = token;
            verified.spans[group.x].rows = row + 1;
            if token != TOKEN_NONE && is_penalised(verified.draws[span.first_row]) {
                seen[span.seat * 4 * QUADS + token] += 1;
            }
        } else {
            drawn[span.first_row + row] = TOKEN_FED;
        }
    }
}
