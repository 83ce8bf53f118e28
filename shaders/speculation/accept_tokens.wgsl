// Ends a verify step of speculative decoding. Each sequence accepts its samples up to and including the first that
// differs from the draft token, and its span is shortened to the rows that gave those. Every row of a verify step has a
// sample. A thread handles one sequence.

import constants::VEC4S;
import package::lib::gumbel_max::is_penalised;
import package::lib::step::{Step, TOKEN_NONE, TOKEN_PLACEHOLDER, recent_index};

@group(0) @binding(0) var<storage, read_write> verified: Step; // the step, whose spans are shortened in place
// [samples]; a rejected one becomes TOKEN_PLACEHOLDER
@group(0) @binding(1) var<storage, read_write> sampled_tokens: array<u32>;
@group(0) @binding(2) var<storage, read_write> recent_tokens: array<u32>; // [sequence slots, RECENT_TOKENS]
@group(0) @binding(3) var<storage, read_write> token_counts: array<u32>; // [table rows, 4 * VEC4S]

@compute @workgroup_size(1)
fn main(@builtin(workgroup_id) group: vec3<u32>) {
    let span = verified.spans[group.x];
    var is_accepted = true;
    for (var row = 0u; row < span.rows; row++) {
        let token = sampled_tokens[span.first_row + row];
        if is_accepted {
            let offset = recent_index(span.sequence_slot, span.position + row + 1);
            is_accepted = recent_tokens[offset] == token;
            recent_tokens[offset] = token;
            verified.spans[group.x].rows = row + 1;
            if token != TOKEN_NONE && is_penalised(verified.samples[span.first_row]) {
                token_counts[verified.samples[span.first_row].table_row * 4 * VEC4S + token] += 1;
            }
        } else {
            sampled_tokens[span.first_row + row] = TOKEN_PLACEHOLDER;
        }
    }
}
