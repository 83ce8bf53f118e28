// The index of a workgroup in a grid that `gpu::folded` laid out. The last row may run past the end.
fn unfolded(group: vec3<u32>) -> u32 {
    return group.y * 4096 + group.x;
}
