// Sorts a step's choices by expert and cuts them into runs of up to a tile, in one workgroup. The order within an
// expert is left to chance, since no row's result depends on it.

import constants::{CHOSEN, EXPERTS, THREADS, TILE_TOKENS};
import package::lib::moe_routing::{Choice, Run};
import package::lib::step::batch;

@group(0) @binding(1) var<storage> choices: array<Choice>; // [rows, CHOSEN]
@group(0) @binding(2) var<storage, read_write> runs: array<Run>; // [choices / TILE_TOKENS + EXPERTS], the last ones empty
@group(0) @binding(3) var<storage, read_write> order: array<u32>; // [choices]

var<workgroup> sh_counts: array<atomic<u32>, EXPERTS>;
var<workgroup> sh_next_places: array<atomic<u32>, EXPERTS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    var count = batch.row_count * CHOSEN;
    @if(OUTPUT_ROWS) { count = batch.output_count * CHOSEN; }
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        atomicStore(&sh_counts[expert], 0u);
    }
    for (var run = thread; run < count / TILE_TOKENS + EXPERTS; run += THREADS) {
        runs[run] = Run(0, 0, 0);
    }
    workgroupBarrier();
    storageBarrier();
    for (var choice = thread; choice < count; choice += THREADS) {
        if choices[choice].expert < EXPERTS {
            atomicAdd(&sh_counts[choices[choice].expert], 1u);
        }
    }
    workgroupBarrier();

    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        var first = 0u;
        var run = 0u;
        for (var earlier = 0u; earlier < expert; earlier++) {
            let taken = atomicLoad(&sh_counts[earlier]);
            first += taken;
            run += (taken + TILE_TOKENS - 1) / TILE_TOKENS;
        }
        atomicStore(&sh_next_places[expert], first);
        let own = atomicLoad(&sh_counts[expert]);
        for (var done = 0u; done < own; done += TILE_TOKENS) {
            runs[run + done / TILE_TOKENS] = Run(expert, first + done, min(own - done, TILE_TOKENS));
        }
    }
    workgroupBarrier();
    for (var choice = thread; choice < count; choice += THREADS) {
        if choices[choice].expert < EXPERTS {
            order[atomicAdd(&sh_next_places[choices[choice].expert], 1u)] = choice;
        }
    }
}
