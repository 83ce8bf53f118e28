//! How a layer above limits the tokens of a reply.

use crate::Result;

pub trait Grammar: Send + Sync + std::fmt::Debug {
    fn start(&self) -> Box<dyn Matcher>;
}

/// Follows one reply through a grammar.
pub trait Matcher: Send {
    /// A bit for each token that may come next. Tokens past its end may not.
    fn mask(&mut self) -> Result<Vec<u32>>;

    fn accept(&mut self, token: u32) -> Result<()>;

    /// A copy, to try tokens on that may not stand.
    fn fork(&self) -> Box<dyn Matcher>;
}
