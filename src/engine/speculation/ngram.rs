//! N-gram drafts, or prompt look-up: what followed the last tokens when they came before will probably follow again.

use crate::kernels::{MAX_VERIFY_ROWS, TOKEN_NONE};

/// A longer match is no better a sign than one of so many tokens.
pub const LONGEST_MATCH: usize = 4;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct NgramMatch {
    /// How many of the last tokens came before.
    pub matched: usize,
    /// The draft tokens, which are those that followed the match.
    pub tokens: Vec<u32>,
}

/// Continues the latest of the longest matches. Like a step's attention, the search reads the whole sequence.
pub fn look_up(tokens: &[u32], end_tokens: &[u32]) -> NgramMatch {
    let Some((last, earlier)) = tokens.split_last() else { return NgramMatch::default() };
    let mut matched = 0;
    let mut sequel: &[u32] = &[];
    for (position, _) in earlier.iter().enumerate().rev().filter(|(_, token)| *token == last) {
        let (before, after) = tokens.split_at(position + 1);
        let pairs = before.iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
        let length = pairs.take_while(|(one, other)| one == other && **one != TOKEN_NONE).count();
        if length > matched {
            matched = length;
            sequel = after;
        }
        if matched == LONGEST_MATCH {
            break;
        }
    }
    // A short sequel ends with the match itself, so it is taken to repeat.
    let guessed = sequel.iter().cycle().take(MAX_VERIFY_ROWS - 1).take_while(|token| !end_tokens.contains(token));
    NgramMatch { matched, tokens: guessed.copied().collect() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_of_the_longest_matches_is_continued_up_to_an_end_token() {
        let guess = |tokens: &[u32]| {
            let NgramMatch { matched, tokens } = look_up(tokens, &[0]);
            (matched, tokens.into_iter().take(5).collect::<Vec<_>>())
        };
        assert_eq!(guess(&[1, 2, 3]), (0, vec![]));
        assert_eq!(guess(&[7, 1, 7, 2, 7]), (1, vec![2, 7, 2, 7, 2]));
        assert_eq!(guess(&[6, 7, 1, 0, 7, 2, 6, 7]), (2, vec![1]));
        assert_eq!(guess(&[5; 9]), (LONGEST_MATCH, vec![5; 5]));
        assert_eq!(guess(&[TOKEN_NONE; 3]), (0, vec![]));
    }
}
