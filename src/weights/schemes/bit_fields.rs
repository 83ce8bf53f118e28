//! Takes small integers out of the words into which releases pack them.

use std::ops::Range;

/// Fills `fields` from a little-endian stream that has them one after the other, `bits` bits each.
pub fn unpack_fields(stream: &[u8], bits: u32, fields: &mut [u8]) {
    match bits {
        8 => fields.copy_from_slice(&stream[..fields.len()]),
        // The usual width has a loop of its own, which vectorises.
        4 if fields.len().is_multiple_of(2) => {
            fields.as_chunks_mut().0.iter_mut().zip(stream).for_each(|(pair, byte)| *pair = [byte & 15, byte >> 4]);
        }
        _ => {
            for (eight, bytes) in fields.chunks_mut(8).zip(stream.chunks(bits as usize)) {
                let word = bytes.iter().rev().fold(0, |word: u64, byte| word << 8 | u64::from(*byte));
                (0..).zip(eight).for_each(|(at, field)| *field = (word >> (at * bits)) as u8 & ((1 << bits) - 1));
            }
        }
    }
}

/// Returns some `columns` of a matrix of words that has `lines` rows, transposed.
pub fn transposed_words(matrix: &[u8], lines: usize, columns: Range<usize>) -> Vec<u8> {
    let words = matrix.as_chunks::<4>().0;
    let mut transposed = vec![[0; 4]; columns.len() * lines];
    // Sixteen lines at a time fill whole cache lines of the result.
    for (band, stored) in words.chunks(16 * (words.len() / lines)).enumerate() {
        for (column, own) in columns.clone().zip(transposed.chunks_mut(lines)) {
            let down = stored[column..].iter().step_by(words.len() / lines);
            own[16 * band..].iter_mut().zip(down).for_each(|(word, stored)| *word = *stored);
        }
    }
    transposed.into_flattened()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::weights::testing::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn fields_are_consecutive_bits(stream in prop::collection::vec(any::<u8>(), 1..40), bits in 2..=8u32) {
            let mut fields = vec![0; stream.len() * 8 / bits as usize];
            unpack_fields(&stream, bits, &mut fields);
            let bit = |at: u32| stream[at as usize / 8] >> (at % 8) & 1;
            for (number, field) in (0..).zip(fields) {
                prop_assert_eq!(field, (0..bits).map(|place| bit(number * bits + place) << place).sum::<u8>());
            }
        }

        #[test]
        fn words_change_their_axes(lines in 1..40u32, first in 0..5u32, count in 1..5u32, spare in 0..3u32) {
            let width = first + count + spare;
            let matrix: Vec<u8> = (0..lines * width).flat_map(u32::to_le_bytes).collect();
            let expected = (first..first + count).flat_map(|column| (0..lines).map(move |line| line * width + column));
            let found = transposed_words(&matrix, lines as usize, first as usize..(first + count) as usize);
            prop_assert_eq!(found, expected.flat_map(u32::to_le_bytes).collect::<Vec<_>>());
        }
    }
}
