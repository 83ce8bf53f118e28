// What the attention kernels agree on.

import constants::{HEADS, KV_HEADS, SPLITS, WINDOW};

const GROUP_HEADS = HEADS / KV_HEADS;

// The first position that a query sees. WINDOW counts the query's own.
fn first_visible(position: u32) -> u32 {
    return position - min(position, WINDOW - 1);
}

// Where one split's share of a head is kept. Split `s` has the pages whose number is `s` modulo SPLITS.
fn share_index(row: u32, head: u32, split: u32) -> u32 {
    return (row * HEADS + head) * SPLITS + split;
}

// Scores are in powers of two.
struct Softmax {
    best: f32,
    total: f32, // the sum of 2^(score − best)
}
