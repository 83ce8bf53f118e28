// MoE dispatch: sorts a step's assignments by expert, with a counting sort in one workgroup, and cuts each expert's
// assignments into matmul tiles of up to TILE_TOKENS. The order within an expert is not deterministic, and no row's
// result depends on it.

import constants::{EXPERTS, EXPERTS_PER_TOKEN, THREADS, TILE_TOKENS};
import package::lib::moe_routing::{Assignment, ExpertTile};
import package::lib::step::batch;

@group(0) @binding(1) var<storage> assignments: array<Assignment>; // [rows, EXPERTS_PER_TOKEN]
// The list of tiles has room for the worst case, and the unused ones at its end are empty.
@group(0) @binding(2) var<storage, read_write> expert_tiles: array<ExpertTile>; // [assignments / TILE_TOKENS + EXPERTS]
// [assignments]: their indices, sorted by expert
@group(0) @binding(3) var<storage, read_write> sorted_assignments: array<u32>;

var<workgroup> sh_counts: array<atomic<u32>, EXPERTS>;
var<workgroup> sh_next_offsets: array<atomic<u32>, EXPERTS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    var count = batch.row_count * EXPERTS_PER_TOKEN;
    @if(OUTPUT_ROWS) { count = batch.output_count * EXPERTS_PER_TOKEN; }
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        atomicStore(&sh_counts[expert], 0u);
    }
    for (var tile = thread; tile < count / TILE_TOKENS + EXPERTS; tile += THREADS) {
        expert_tiles[tile] = ExpertTile(0, 0, 0);
    }
    workgroupBarrier();
    storageBarrier();
    for (var assignment = thread; assignment < count; assignment += THREADS) {
        if assignments[assignment].expert < EXPERTS {
            atomicAdd(&sh_counts[assignments[assignment].expert], 1u);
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
            expert_tiles[tile + done / TILE_TOKENS] = ExpertTile(expert, first + done, min(own - done, TILE_TOKENS));
        }
    }
    workgroupBarrier();
    for (var assignment = thread; assignment < count; assignment += THREADS) {
        if assignments[assignment].expert < EXPERTS {
            sorted_assignments[atomicAdd(&sh_next_offsets[assignments[assignment].expert], 1u)] = assignment;
        }
    }
}
