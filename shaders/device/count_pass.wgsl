// Ends a compute pass, so that gpu/pass_counter.rs can tell that the pass has run.

@group(0) @binding(0) var<storage, read_write> passes: u32;

@compute @workgroup_size(1)
fn main() {
    passes += 1;
}
