//! llguidance's matcher behind the engine's traits.

use std::sync::Arc;

use super::compiler::{Compiler, Parser};
use crate::engine::{Grammar, Matcher};
use crate::printable::printable;
use crate::{Error, Result};

/// Follows one reply through a compiled grammar. The one that has seen no token yet is the [`Grammar`].
#[derive(Clone)]
pub struct SchemaMatcher {
    parser: Parser,
    /// The token that stands for all of `end_tokens` in llguidance's vocabulary. It is the last one there.
    end: u32,
    end_tokens: Arc<[u32]>,
}

impl SchemaMatcher {
    pub fn new(compiler: &Compiler, lark: String, end: u32, end_tokens: &[u32]) -> Result<Self, String> {
        Ok(Self { parser: compiler.compile(lark).map_err(first_line)?, end, end_tokens: end_tokens.into() })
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
        let mut mask = self.parser.mask().map_err(failure)?;
        let place = |token: u32| (token as usize / 32, 1 << (token % 32));
        let (word, bit) = place(self.end);
        let may_end = mask[word] & bit != 0;
        mask[word] &= !bit;
        for (word, bit) in self.end_tokens.iter().filter(|token| **token < self.end).map(|token| place(*token)) {
            mask[word] = if may_end { mask[word] | bit } else { mask[word] & !bit };
        }
        Ok(mask)
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        self.parser.accept(token).map_err(failure)
    }

    fn fork(&self) -> Box<dyn Matcher> {
        Box::new(self.clone())
    }
}

fn failure(cause: String) -> Error {
    Error::request(format!("the schema cannot be followed: {}", first_line(cause)))
}

/// llguidance's messages start with a position in the grammar and go on to quote it. The user has never seen it.
fn first_line(cause: String) -> String {
    let line = cause.lines().next().unwrap_or_default();
    // llguidance checks the number of a grammar's symbols with an assertion, whose panic it catches.
    if line.contains("grammar.symbols.len()") {
        return "it is too large, since its grammar would have more than 65,000 symbols".into();
    }
    printable(line.split_once("failed to compile JSON schema: ").map_or(line, |(_, problem)| problem))
}
