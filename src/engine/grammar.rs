//! Constrained decoding: how a layer above limits the tokens of a completion.

use crate::Result;

/// A set of allowed completions, which several requests may share.
pub trait Grammar: Send + Sync + std::fmt::Debug {
    fn start(&self) -> Box<dyn Matcher>;
}

/// Follows one completion through a grammar.
pub trait Matcher: Send {
    /// Returns a bit for each token that may come next. Tokens past the end of the mask may not.
    fn mask(&mut self) -> Result<Vec<u32>>;

    fn accept(&mut self, token: u32) -> Result<()>;

    /// How many of the next tokens are sure to be free, whichever they are. Sampling those waits for no mask, so the
    /// GPU keeps running ahead of the host.
    fn free_tokens(&self) -> usize {
        0
    }

    /// Returns a copy, on which draft tokens can be tried that may be rejected.
    fn fork(&self) -> Box<dyn Matcher>;
}
