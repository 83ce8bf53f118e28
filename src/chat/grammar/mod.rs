//! Holds a reply to a JSON schema or to its tools' schemas, with llguidance.

mod lark;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};

use super::Shape;
use super::reply::is_tag;
use crate::engine::{Grammar, Matcher};
use crate::weights::printable;
use crate::{Error, Result};

/// A tokenizer's tokens as llguidance needs them.
pub struct Vocabulary {
    /// The bytes of each token. Those of a special token that is no tag come after a byte that text never has.
    spellings: Vec<Vec<u8>>,
    factory: ParserFactory,
}

impl Vocabulary {
    pub fn new(tokenizer_json: &serde_json::Value) -> Result<Self, String> {
        let mut spellings = llguidance::token_bytes_from_tokenizer_json(tokenizer_json).map_err(|it| it.to_string())?;
        for spelling in &mut spellings {
            if let [TokTrie::SPECIAL_TOKEN_MARKER, text @ ..] = &spelling[..]
                && str::from_utf8(text).is_ok_and(is_tag)
            {
                spelling.remove(0);
            }
        }
        // Requests differ in their end tokens, so one more token stands for all of them.
        let words = [&spellings[..], &[vec![TokTrie::SPECIAL_TOKEN_MARKER, b'.']]].concat();
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, spellings.len() as u32), &words);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment).map_err(|cause| cause.to_string())?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { spellings, factory })
    }

    #[cfg(feature = "server")]
    pub fn bytes(&self, id: u32) -> Option<&[u8]> {
        match &self.spellings.get(id as usize)?[..] {
            [TokTrie::SPECIAL_TOKEN_MARKER, text @ ..] if !text.is_empty() => Some(text),
            bytes => Some(bytes),
        }
    }

    /// A reply that is whole may go on with one of `end_tokens`.
    pub fn grammar(&self, shape: &Shape, end_tokens: &[u32]) -> Result<Arc<dyn Grammar>> {
        if end_tokens.is_empty() {
            return Err(Error::request("a reply that follows a schema needs an end token"));
        }
        let matcher = llguidance::Matcher::new(self.factory.create_parser(TopLevelGrammar::from_lark(shape.lark())));
        let mut follower = Follower { matcher, end: self.spellings.len() as u32, end_tokens: end_tokens.into() };
        // Some faults show only when the first mask is made.
        follower.mask()?;
        Ok(Arc::new(follower))
    }
}

#[derive(Clone)]
struct Follower {
    matcher: llguidance::Matcher,
    /// The token that stands for all of `end_tokens`.
    end: u32,
    end_tokens: Vec<u32>,
}

impl std::fmt::Debug for Follower {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Grammar").finish_non_exhaustive()
    }
}

impl Grammar for Follower {
    fn start(&self) -> Box<dyn Matcher> {
        Box::new(Self { matcher: self.matcher.deep_clone(), end: self.end, end_tokens: self.end_tokens.clone() })
    }
}

impl Matcher for Follower {
    fn mask(&mut self) -> Result<Vec<u32>> {
        let mut mask = self.matcher.compute_mask_or_eos().map_err(refusal)?;
        let may_end = mask.is_allowed(self.end);
        mask.disallow_token(self.end);
        self.end_tokens.iter().filter(|token| **token < self.end).for_each(|token| mask.set(*token as usize, may_end));
        Ok(mask.as_slice().into())
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        self.matcher.consume_token(token).map_err(refusal)
    }

    fn fork(&self) -> Box<dyn Matcher> {
        Box::new(self.clone())
    }
}

/// Later lines quote the grammar, which the user has never seen.
fn refusal(cause: impl ToString) -> Error {
    let cause = cause.to_string();
    Error::request(format!("the schema cannot be followed: {}", printable(cause.lines().next().unwrap_or_default())))
}
