// Which experts each row goes to. Choice number `row * CHOSEN + rank` is also the row of that expert's output.

struct Choice {
    expert: u32, // one past the last expert means none
    weight: f32,
}

// Up to a tile of choices of one expert: those at `first` and after in the sorted order.
struct Run {
    expert: u32,
    first: u32,
    count: u32,
}
