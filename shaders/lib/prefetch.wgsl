// To save registers, a driver moves each load down to its first use, where it waits for memory alone. But it leaves loads
// in a branch where they are. So a kernel asks for a batch of values under `if together(…)`, and uses them after it.

// Give it an index that is within a buffer, and that buffer's `arrayLength`. It is then true, but no driver can tell.
fn together(index: u32, length: u32) -> bool {
    return index < length;
}
