// A grid may have at most 65,535 workgroups on an axis, so the host folds larger ones. This file undoes the folds.

@if(FOLD_X || FOLD_Y) import constants::GRID_FOLDS;

// Returns the id that a workgroup would have if `kernels/grid.rs` had not moved a factor of GRID_FOLDS from the x or
// the y axis to the z axis. The last few ids on a folded axis may lie past the end of the work.
fn unfold_group(id: vec3<u32>) -> vec3<u32> {
    @if(FOLD_X) return vec3(id.x * GRID_FOLDS + id.z % GRID_FOLDS, id.y, id.z / GRID_FOLDS);
    @elif(FOLD_Y) return vec3(id.x, id.y * GRID_FOLDS + id.z % GRID_FOLDS, id.z / GRID_FOLDS);
    @else return id;
}

// A workgroup's place in a one-dimensional grid that `gpu::folded` laid over x and y.
struct FoldedGrid {
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) groups: vec3<u32>,
}

// The last few indices may lie past the end of the work, so the caller must check its bounds.
fn linear_workgroup_id(grid: FoldedGrid) -> u32 {
    return grid.group.y * grid.groups.x + grid.group.x;
}
