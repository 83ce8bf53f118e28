// Passes two words from one thread to its whole workgroup.
//
// naga makes workgroup variables parameters of a Metal kernel, and Apple's compiler may then move a plain load of one
// to before the barrier, so that only the writing thread sees the value (https://github.com/gfx-rs/wgpu/issues/4500).
// It does not move an atomic load.

var<workgroup> sh_sent: array<atomic<u32>, 2>;
var<workgroup> sh_received: vec2<u32>;

// Returns the sender's words as a uniform value. Every thread must call this, and exactly one as the sender.
fn workgroup_broadcast(is_sender: bool, words: vec2<u32>) -> vec2<u32> {
    if is_sender {
        atomicStore(&sh_sent[0], words.x);
        atomicStore(&sh_sent[1], words.y);
    }
    workgroupBarrier();
    // WGSL takes an atomic load for divergent. Every thread stores the same here, so it may as well read its own store.
    sh_received = vec2(atomicLoad(&sh_sent[0]), atomicLoad(&sh_sent[1]));
    return workgroupUniformLoad(&sh_received);
}
