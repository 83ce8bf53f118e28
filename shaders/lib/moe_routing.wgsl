// The result of MoE routing. An assignment sends one row to one of its top-k experts. The assignment's index, `row *
// EXPERTS_PER_TOKEN + rank`, is also the row of that expert's output.

struct Assignment {
    expert: u32, // one past the last expert means that the row skips the experts
    weight: f32,
}

// Up to one matmul tile of assignments to the same expert: `count` of them, from `first` on in the sorted order.
struct ExpertTile {
    expert: u32,
    first: u32,
    count: u32,
}
