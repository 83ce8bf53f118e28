//! Text to token ids and back, by the checkpoint's `tokenizer.json`.

use std::fmt;
use std::sync::{Arc, OnceLock};

use super::files;
#[cfg(feature = "grammar")]
use super::grammar::Vocabulary;
use crate::weights::printable;
use crate::{Checkpoint, Error, Result};

const FILE: &str = "tokenizer.json";

/// A checkpoint's tokenizer. Clones share it.
#[derive(Clone)]
pub struct Tokenizer(Arc<Shared>);

struct Shared {
    inner: tokenizers::Tokenizer,
    longest_token_bytes: OnceLock<usize>,
    #[cfg(feature = "grammar")]
    vocabulary: OnceLock<Result<Vocabulary, String>>,
}

impl Tokenizer {
    /// Reads `tokenizer.json`.
    pub async fn load(checkpoint: &Checkpoint) -> Result<Self> {
        let missing = || Error::Checkpoint(format!("{} has no {FILE}, so it takes only token ids", checkpoint.name()));
        Self::load_if_present(checkpoint).await?.ok_or_else(missing)
    }

    pub(crate) async fn load_if_present(checkpoint: &Checkpoint) -> Result<Option<Self>> {
        files::text(checkpoint, FILE).await?.as_deref().map(Self::parse).transpose()
    }

    pub(super) fn parse(json: &str) -> Result<Self> {
        let mut tokenizer = tokenizers::Tokenizer::from_bytes(json).map_err(failure("is not a valid tokenizer"))?;
        // Some files keep their training settings, which would cut or pad a prompt without a word.
        tokenizer.with_padding(None).with_truncation(None).map_err(failure("is not a valid tokenizer"))?;
        Ok(Self(Arc::new(Shared {
            inner: tokenizer,
            longest_token_bytes: OnceLock::new(),
            #[cfg(feature = "grammar")]
            vocabulary: OnceLock::new(),
        })))
    }

    /// The tokens of exactly this text. A rendered template already has its special tokens, so none is added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, false)
    }

    /// The tokens of a text for the model to continue, with the beginning-of-text token if the tokenizer adds one and
    /// the text does not already start with it.
    pub fn encode_document(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.encode_with(text, true)?;
        if matches!(ids[..], [first, second, ..] if first == second && self.encode_with("", true)?.starts_with(&[first]))
        {
            ids.remove(0);
        }
        Ok(ids)
    }

    /// As [`Tokenizer::encode_document`], but refuses a text of more than `context` tokens without encoding all of it.
    #[cfg_attr(not(feature = "server"), allow(dead_code))]
    pub(crate) fn encode_document_within(&self, text: &str, context: usize) -> Result<Vec<u32>> {
        self.check_length(text, context)?;
        self.encode_document(text)
    }

    /// The text of these tokens, special ones included. An id that the tokenizer does not have gives no text.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.0.inner.decode(ids, false).map_err(failure("cannot decode the tokens"))
    }

    /// The tokens of exactly this text, and the byte at which each ends.
    pub(super) fn encode_with_ends(&self, text: &str) -> Result<(Vec<u32>, Vec<usize>)> {
        let encoding = self.0.inner.encode(text, false).map_err(failure("cannot encode the text"))?;
        Ok((encoding.get_ids().to_vec(), encoding.get_offsets().iter().map(|(_, end)| *end).collect()))
    }

    /// Refuses a text that is far too long, without the time that encoding it would take.
    pub(crate) fn check_length(&self, text: &str, context: usize) -> Result<()> {
        let longest = || self.0.inner.get_vocab(true).keys().map(String::len).max().unwrap_or(1).max(1);
        match text.len() / self.0.longest_token_bytes.get_or_init(longest) {
            least if least > context => Err(Error::context_overflow_at_least(least, context)),
            _ => Ok(()),
        }
    }

    /// Made when it is first needed, since that takes up to a second.
    #[cfg(feature = "grammar")]
    pub(super) fn vocabulary(&self) -> Result<&Vocabulary> {
        let make = || Vocabulary::new(&serde_json::to_value(&self.0.inner).map_err(|cause| cause.to_string())?);
        let unusable = |cause| Error::request(format!("this model's {FILE} cannot be held to a schema: {cause}"));
        self.0.vocabulary.get_or_init(make).as_ref().map_err(unusable)
    }

    /// What one token adds to a text, which may be part of a character.
    #[cfg(feature = "server")]
    pub(crate) fn token_bytes(&self, id: u32) -> Vec<u8> {
        let spelled = self.vocabulary().ok().and_then(|vocabulary| vocabulary.bytes(id));
        spelled.map_or_else(|| self.decode(&[id]).unwrap_or_default().into(), Vec::from)
    }

    pub(super) fn id_of(&self, token: &str) -> Option<u32> {
        self.0.inner.token_to_id(token)
    }

    /// Whether `id` is one of the tokens that are cut out of a text before the rest is split and merged.
    pub(super) fn is_added(&self, id: u32) -> bool {
        self.0.inner.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id)
    }

    /// The text of `id`, if it is a special token.
    pub(super) fn special_text(&self, id: u32) -> Option<&str> {
        let token = self.0.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id)?;
        token.special.then_some(&token.content)
    }

    fn encode_with(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let encoding = self.0.inner.encode_fast(text, add_special_tokens).map_err(failure("cannot encode the text"))?;
        Ok(encoding.get_ids().to_vec())
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Tokenizer").finish_non_exhaustive()
    }
}

fn failure(problem: &str) -> impl FnOnce(tokenizers::Error) -> Error {
    move |cause| Error::Checkpoint(format!("{FILE} {problem}: {}", printable(cause)))
}

#[cfg(test)]
mod tests {
    use super::super::testing::tokenizer;

    #[test]
    fn only_a_document_gets_a_bos_and_only_one() {
        let tokenizer = tokenizer();
        assert_eq!(tokenizer.encode("aa").unwrap(), [97, 97]);
        assert_eq!(tokenizer.encode_document("aa").unwrap(), [256, 97, 97]);
        assert_eq!(tokenizer.encode_document("<s>aa").unwrap(), [256, 97, 97]);
    }

    #[test]
    fn the_truncation_in_the_file_is_not_applied() {
        assert_eq!(tokenizer().encode(&"a".repeat(100)).unwrap().len(), 100);
    }
}
