//! Lets independent dispatches run at the same time, which hides the microseconds that each takes to start and to end.
//!
//! wgpu puts a barrier before a dispatch if a buffer of it has been written since it was last read, or if it writes one
//! that the pass has used before. So a dispatch can join an earlier one if what it writes is new to the plan, and if what
//! it reads is made readable before that one starts. The barriers are still wgpu's, so this changes no result.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

/// The buffers that one dispatch reads and writes.
pub struct Access<B> {
    pub reads: Vec<B>,
    pub writes: Vec<B>,
}

/// Returns the indices of the dispatches, in groups that can run concurrently. Each dispatch goes as early as it can.
pub fn groups<B: Eq + Hash>(dispatches: &[Access<B>]) -> Vec<Vec<usize>> {
    let mut groups: Vec<Vec<usize>> = Vec::new();
    let mut used = HashSet::new();
    // For each buffer that has been written, this holds the first group that may read it.
    let mut readable_from = HashMap::new();
    for (index, Access { reads, writes }) in dispatches.iter().enumerate() {
        let earliest = reads.iter().filter_map(|buffer| readable_from.get(buffer).copied()).max().unwrap_or(0);
        let group = if writes.iter().any(|buffer| used.contains(buffer)) { groups.len() } else { earliest };
        groups.resize_with(groups.len().max(group + 1), Vec::new);
        groups[group].push(index);
        used.extend(reads.iter().chain(writes));
        readable_from.extend(writes.iter().map(|buffer| (buffer, group + 1)));
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    fn access(reads: &str, writes: &str) -> Access<char> {
        Access { reads: reads.chars().collect(), writes: writes.chars().collect() }
    }

    #[test]
    fn a_branch_with_its_own_buffers_joins_the_main_one() {
        let main = [access("s", "x"), access("x", "a"), access("a", "x")];
        let branch = [access("s", "b"), access("b", "c"), access("xc", "s")];
        let dispatches: Vec<_> = main.into_iter().chain(branch).collect();
        assert_eq!(groups(&dispatches), [vec![0, 3], vec![1, 4], vec![2], vec![5]]);
    }

    #[test]
    fn dispatches_that_conflict_keep_their_order() {
        let mut random = Random::new(1);
        for _ in 0..200 {
            let dispatches: Vec<Access<u32>> = (0..12)
                .map(|_| random.shuffled(20))
                .map(|buffers| Access { reads: buffers[..2].to_vec(), writes: buffers[2..3].to_vec() })
                .collect();
            let groups = groups(&dispatches);
            let group_of = |index| groups.iter().position(|group| group.contains(&index)).unwrap();
            let touches = |one: &Access<u32>, other: &Access<u32>| {
                one.writes.iter().any(|buffer| other.reads.contains(buffer) || other.writes.contains(buffer))
            };
            for (later, second) in dispatches.iter().enumerate() {
                for (earlier, first) in dispatches[..later].iter().enumerate() {
                    assert!(group_of(earlier) < group_of(later) || !(touches(first, second) || touches(second, first)));
                }
            }
        }
    }
}
