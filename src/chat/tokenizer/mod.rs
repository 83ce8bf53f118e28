//! Text to token ids and back, as the checkpoint's tokenizer files describe it.

mod config;
mod encode;
#[cfg(test)]
mod gguf_tests;
mod load;
#[cfg(feature = "grammar")]
pub(super) mod spelling;
#[cfg(test)]
mod tests;

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
#[cfg(feature = "grammar")]
use std::sync::OnceLock;

pub(super) use config::TokenizerConfig;
use encode::{AddedTokenMatcher, AllowAll, Encoder};
pub(super) use encode::{TokenFilter, TokenSpan};
pub(crate) use load::DocumentFrame;
use load::Loaded;
use tokenizers::AddedToken;

#[cfg(feature = "grammar")]
use super::grammar::Vocabulary;
use crate::printable::printable;
use crate::{Checkpoint, Error, Result};

/// A checkpoint's tokenizer. Clones share it.
#[derive(Clone)]
pub struct Tokenizer(Arc<Shared>);

struct Shared {
    inner: tokenizers::Tokenizer,
    frame: DocumentFrame,
    raw_matcher: AddedTokenMatcher,
    normalized_matcher: AddedTokenMatcher,
    /// Whether the config asks for special tokens to be encoded as ordinary text everywhere.
    split_special_tokens: bool,
    #[cfg(feature = "grammar")]
    vocabulary: OnceLock<Result<Vocabulary, String>>,
}

impl Tokenizer {
    /// Reads `tokenizer.json`, or else `vocab.json` and `merges.txt`, and adds the tokens that `tokenizer_config.json`,
    /// `special_tokens_map.json` and `added_tokens.json` list.
    pub async fn load(checkpoint: &Checkpoint) -> Result<Self> {
        Self::load_if_present(checkpoint).await?.ok_or_else(|| {
            if checkpoint.is_gguf() {
                return Error::Checkpoint(format!(
                    "{} has no tokenizer, so it takes only token ids",
                    checkpoint.name()
                ));
            }
            Error::Checkpoint(format!(
                "{} has no tokenizer.json, so it takes only token ids. A tokenizer.model or tekken.json is not read; \
                 transformers' `save_pretrained` converts it",
                printable(checkpoint.name())
            ))
        })
    }

    pub(crate) async fn load_if_present(checkpoint: &Checkpoint) -> Result<Option<Self>> {
        load::load(checkpoint).await?.map(Self::new).transpose()
    }

    /// The tokenizer that the text of a `tokenizer.json` describes by itself.
    #[cfg(test)]
    pub(super) fn parse(json: &str) -> Result<Self> {
        Self::new(load::parse(json)?)
    }

    fn new(Loaded { tokenizer, frame }: Loaded) -> Result<Self> {
        Ok(Self(Arc::new(Shared {
            frame,
            raw_matcher: AddedTokenMatcher::new(&tokenizer, false)?,
            normalized_matcher: AddedTokenMatcher::new(&tokenizer, true)?,
            split_special_tokens: tokenizer.get_encode_special_tokens(),
            inner: tokenizer,
            #[cfg(feature = "grammar")]
            vocabulary: OnceLock::new(),
        })))
    }

    /// The tokens of exactly this text. No token is added, and special tokens that the text spells out are read.
    ///
    /// For a conversation use [`Chat::prepare`](super::Chat::prepare), which keeps the messages from spelling them.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.encode_filtered(text, &AllowAll, usize::MAX, &mut |token| ids.push(token.id))?;
        Ok(ids)
    }

    /// The tokens of a text for the model to continue, with the beginning-of-text token if the tokenizer adds one and
    /// the text does not already start with it.
    pub fn encode_document(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_document_within(text, usize::MAX)
    }

    /// The tokens that surround a document, or a pair of them.
    pub(crate) fn frame(&self) -> &DocumentFrame {
        &self.0.frame
    }

    /// Returns at most the first `limit` tokens of exactly this text, and the number of all of them.
    pub(crate) fn encode_start(&self, text: &str, limit: usize) -> Result<(Vec<u32>, usize)> {
        let mut ids = Vec::new();
        let keep = &mut |token: &TokenSpan| ids.extend((ids.len() < limit).then_some(token.id));
        let count = self.encode_filtered(text, &AllowAll, usize::MAX, keep)?;
        Ok((ids, count))
    }

    /// As [`Tokenizer::encode_document`], but refuses a text of more than `context` tokens without encoding all of it.
    pub(crate) fn encode_document_within(&self, text: &str, context: usize) -> Result<Vec<u32>> {
        let DocumentFrame { prefix, suffix, .. } = &self.0.frame;
        let mut ids = Vec::new();
        let count = self.encode_filtered(text, &AllowAll, context, &mut |token| ids.push(token.id))?;
        let prefix = if ids.starts_with(prefix) { &[] } else { prefix.as_slice() };
        let count = prefix.len() + count + suffix.len();
        if count > context {
            return Err(Error::context_overflow(count, context));
        }
        Ok([prefix, &ids, suffix].concat())
    }

    /// The number of tokens of exactly this text. A text that is far over `limit` is refused instead.
    #[cfg(any(test, all(feature = "web", target_arch = "wasm32")))]
    pub(crate) fn count_tokens(&self, text: &str, limit: usize) -> Result<usize> {
        self.encode_filtered(text, &AllowAll, limit, &mut |_| {})
    }

    /// Passes the first `limit` tokens of `text` to `sink`, and returns the number of all of them. A text that is far
    /// over the limit is refused instead. Memory does not grow with the text.
    pub(super) fn encode_filtered(
        &self,
        text: &str,
        filter: &dyn TokenFilter,
        limit: usize,
        sink: &mut dyn FnMut(&TokenSpan),
    ) -> Result<usize> {
        Encoder { shared: &self.0, text, filter, limit, sink, count: 0 }.run()
    }

    /// The text of these tokens, special ones included. An id that the tokenizer does not have gives no text.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        catch_panic(|| self.0.inner.decode(ids, false)).map_err(failure("cannot decode the tokens"))
    }

    /// The vocabulary as constrained decoding needs it. It is made on first use, since that takes up to a second.
    #[cfg(feature = "grammar")]
    pub(super) fn vocabulary(&self) -> Result<&Vocabulary> {
        let make = || spelling::spellings(&self.0.inner).map(Vocabulary::new);
        let unusable =
            |cause| Error::request(format!("this model's tokenizer.json cannot be held to a schema: {cause}"));
        self.0.vocabulary.get_or_init(make).as_ref().map_err(unusable)
    }

    /// The bytes that one token adds to a text, which may be part of a character.
    #[cfg(any(feature = "http", all(feature = "web", target_arch = "wasm32")))]
    pub(crate) fn token_bytes(&self, id: u32) -> Vec<u8> {
        let spelled = self.vocabulary().ok().and_then(|vocabulary| vocabulary.bytes(id));
        spelled.map_or_else(|| self.decode(&[id]).unwrap_or_default().into(), Vec::from)
    }

    pub(super) fn id_of(&self, token: &str) -> Option<u32> {
        self.0.inner.token_to_id(token)
    }

    /// How the vocabulary spells `id`, before the decoder turns that into text.
    pub(super) fn spelling_of(&self, id: u32) -> Option<String> {
        self.0.inner.id_to_token(id)
    }

    /// A number that all token ids are below.
    pub(super) fn id_bound(&self) -> usize {
        let added = self.0.inner.get_added_vocabulary().get_added_tokens_decoder().keys();
        added.map(|id| *id as usize + 1).fold(self.0.inner.get_vocab_size(false), usize::max)
    }

    /// The tokens that are cut out of a text before the rest is split and merged, with their ids, in no order.
    pub(super) fn added_tokens(&self) -> impl Iterator<Item = (u32, &AddedToken)> {
        self.0.inner.get_added_vocabulary().get_added_tokens_decoder().iter().map(|(id, token)| (*id, token))
    }

    /// Whether `id` is one of the added tokens.
    pub(super) fn is_added(&self, id: u32) -> bool {
        self.0.inner.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id)
    }

    /// The text of `id`, if it is a special token.
    pub(super) fn special_text(&self, id: u32) -> Option<&str> {
        let token = self.0.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id)?;
        token.special.then_some(&token.content)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Tokenizer").finish_non_exhaustive()
    }
}

fn failure(problem: &str) -> impl FnOnce(tokenizers::Error) -> Error {
    move |cause| Error::Checkpoint(format!("the tokenizer {problem}: {}", printable(cause)))
}

/// Turns a panic inside the library into an error. [`load`] refuses the known causes, but it cannot check everything,
/// such as the tables of a precompiled normaliser.
fn catch_panic<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> tokenizers::Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err("its settings are inconsistent".into()))
}
