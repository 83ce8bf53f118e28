// Where a workgroup is in a grid that `gpu::folded` laid out.

struct Folded {
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) groups: vec3<u32>,
}

// The last few indices may lie past the end of the work.
fn unfolded(grid: Folded) -> u32 {
    return grid.group.y * grid.groups.x + grid.group.x;
}
