//! llguidance's matcher behind the engine's traits.

use std::sync::Arc;

use crate::engine::{Grammar, Matcher};
use crate::printable::printable;
use crate::{Error, Result};

/// Follows one reply through a compiled grammar. The one that has seen no token yet is the [`Grammar`].
///
/// Clones share the grammar and the lexer's automaton, which are nearly all of the memory.
#[derive(Clone)]
pub struct SchemaMatcher {
    matcher: llguidance::Matcher,
    /// The token that stands for all of `end_tokens` in llguidance's vocabulary. It is the last one there.
    end: u32,
    end_tokens: Arc<[u32]>,
}

impl SchemaMatcher {
    pub fn new(mut matcher: llguidance::Matcher, end: u32, end_tokens: &[u32]) -> Result<Self, String> {
        // Some faults show only when the first mask is made.
        matcher.compute_mask_or_eos().map_err(first_line)?;
        Ok(Self { matcher, end, end_tokens: end_tokens.into() })
    }
}

impl std::fmt::Debug for SchemaMatcher {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("SchemaMatcher").finish_non_exhaustive()
    }
}

impl Grammar for SchemaMatcher {
    fn start(&self) -> Box<dyn Matcher> {
        self.fork()
    }
}

impl Matcher for SchemaMatcher {
    fn mask(&mut self) -> Result<Vec<u32>> {
        let mut mask = self.matcher.compute_mask_or_eos().map_err(failure)?;
        let may_end = mask.is_allowed(self.end);
        mask.disallow_token(self.end);
        for &token in self.end_tokens.iter().filter(|token| **token < self.end) {
            mask.set(token as usize, may_end);
        }
        Ok(mask.as_slice().into())
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        self.matcher.consume_token(token).map_err(failure)
    }

    fn fork(&self) -> Box<dyn Matcher> {
        Box::new(self.clone())
    }
}

fn failure(cause: impl ToString) -> Error {
    Error::request(format!("the schema cannot be followed: {}", first_line(cause)))
}

/// llguidance's messages start with a position in the grammar and go on to quote it. The user has never seen it.
fn first_line(cause: impl ToString) -> String {
    let cause = cause.to_string();
    let line = cause.lines().next().unwrap_or_default();
    // llguidance checks the number of a grammar's symbols with an assertion, whose panic it catches.
    if line.contains("grammar.symbols.len()") {
        return "it is too large, since its grammar would have more than 65,000 symbols".into();
    }
    printable(line.split_once("failed to compile JSON schema: ").map_or(line, |(_, problem)| problem))
}
