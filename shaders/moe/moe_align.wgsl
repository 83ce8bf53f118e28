// MoE dispatch: sorts a step's assignments by expert, with a counting sort in one workgroup, and cuts each expert's
// assignments into matmul tiles of up to TILE_TOKENS. The order within an expert is not deterministic, and no row's
// result depends on it.

import constants::{CHOSEN, EXPERTS, THREADS, TILE_TOKENS};
import package::lib::moe_routing::{Assignment, ExpertTile};
import package::lib::step::batch;

@group(0) @binding(1) var<storage> choices: array<Assignment>; // [rows, CHOSEN]
// The list of tiles has room for the worst case, and the unused ones at its end are empty.
@group(0) @binding(2) var<storage, read_write> runs: array<ExpertTile>; // [assignments / TILE_TOKENS + EXPERTS]
@group(0) @binding(3) var<storage, read_write> order: array<u32>; // [assignments]: their indices, sorted by expert

var<workgroup> sh_counts: array<atomic<u32>, EXPERTS>;
var<workgroup> sh_next_offsets: array<atomic<u32>, EXPERTS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    var count = batch.row_count * CHOSEN;
    @if(OUTPUT_ROWS) { count = batch.output_count * CHOSEN; }
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        atomicStore(&sh_counts[expert], 0u);
    }
    for (var tile = thread; tile < count / TILE_TOKENS + EXPERTS; tile += THREADS) {
        runs[tile] = ExpertTile(0, 0, 0);
    }
    workgroupBarrier();
    storageBarrier();
    for (var assignment = thread; assignment < count; assignment += THREADS) {
        if choices[assignment].expert < EXPERTS {
            atomicAdd(&sh_counts[choices[assignment].expert], 1u);
        }
    }
    workgroupBarrier();

    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        var first = 0u;
        var tile = 0u;
        for (var earlier = 0u; earlier < expert; earlier++) {
            let taken = atomicLoad(&sh_counts[earlier]);
            first += taken;
            tile += (taken + TILE_TOKENS - 1) / TILE_TOKENS;
        }
        atomicStore(&sh_next_offsets[expert], first);
        let own = atomicLoad(&sh_counts[expert]);
        for (var done = 0u; done < own; done += TILE_TOKENS) {
            runs[tile + done / TILE_TOKENS] = ExpertTile(expert, first + done, min(own - done, TILE_TOKENS));
        }
    }
    workgroupBarrier();
    for (var assignment = thread; assignment < count; assignment += THREADS) {
        if choices[assignment].expert < EXPERTS {
            order[atomicAdd(&sh_next_offsets[choices[assignment].expert], 1u)] = assignment;
        }
    }
}
