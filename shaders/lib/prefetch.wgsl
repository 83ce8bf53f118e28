// Keeps a batch of loads in flight together.
//
// To save registers, a driver moves each load down to its first use, where it waits for memory alone. But a driver
// leaves loads inside a branch where they are. So a kernel issues a batch of loads under `if opaque_true(…)`, and uses
// the values after the branch.
//
// NVIDIA's driver counts all such loads together, and the first use of any waits for all that have been issued. So a
// prefetch belongs just after the first use of the batch before it.

// Returns true in a way that no driver can prove. Pass an index that is within a buffer, and that buffer's
// `arrayLength`.
fn opaque_true(index: u32, length: u32) -> bool {
    return index < length;
}
