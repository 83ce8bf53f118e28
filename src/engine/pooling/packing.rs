//! Packs texts into as few steps as their lengths allow.

use std::collections::BTreeSet;

use crate::kernels::{MAX_ROWS, MAX_SPANS};

/// Groups the indices of texts with these lengths. A group fits one step, or else is one text that needs several.
///
/// Each group takes the longest text that still fits, again and again, which is the first-fit-decreasing heuristic.
pub fn pack(lengths: impl Iterator<Item = usize>) -> Vec<Vec<usize>> {
    let mut waiting: BTreeSet<(usize, usize)> = lengths.zip(0..).collect();
    let mut groups = Vec::new();
    while let Some((length, index)) = waiting.pop_last() {
        let (mut group, mut free_rows) = (vec![index], MAX_ROWS.saturating_sub(length));
        while group.len() < MAX_SPANS
            && let Some(&(length, index)) = waiting.range(..(free_rows + 1, 0)).next_back()
        {
            waiting.remove(&(length, index));
            group.push(index);
            free_rows -= length;
        }
        groups.push(group);
    }
    groups
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::weights::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn every_text_is_in_one_group_that_fits(lengths in vec(prop_oneof![9 => 1..3_usize, 1 => 1..700_usize], 0..600)) {
            let groups = pack(lengths.iter().copied());
            for group in &groups {
                let rows: usize = group.iter().map(|index| lengths[*index]).sum();
                prop_assert!(group.len() == 1 || (rows <= MAX_ROWS && group.len() <= MAX_SPANS));
            }
            let mut all = groups.concat();
            all.sort();
            prop_assert_eq!(all, Vec::from_iter(0..lengths.len()));
        }
    }

    #[test]
    fn short_texts_fill_what_long_ones_leave() {
        assert_eq!(pack([300, 300, 200, 200, 12].into_iter()), [vec![1, 3, 4], vec![0, 2]]);
    }
}
