//! Token ids to whole characters.

use std::char::REPLACEMENT_CHARACTER;

use crate::Result;
use crate::chat::Tokenizer;

/// Decodes a token at a time, to the text that decoding them all at once would give.
#[derive(Clone, Debug)]
pub struct Characters {
    tokenizer: Tokenizer,
    /// The tokens last given out. SentencePiece drops the space of a first token, so no token is decoded first.
    before: Vec<u32>,
    /// Tokens that end inside a character.
    held: Vec<u32>,
}

impl Characters {
    /// For text that goes on from `prompt`.
    pub fn after(tokenizer: &Tokenizer, prompt: &[u32]) -> Result<Self> {
        let mut before = Vec::from_iter(prompt.last().copied());
        if tokenizer.decode(&before)?.contains(REPLACEMENT_CHARACTER) {
            before.clear();
        }
        Ok(Self { tokenizer: tokenizer.clone(), before, held: Vec::new() })
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The text that `id` completes.
    pub fn push(&mut self, id: u32) -> Result<String> {
        self.held.push(id);
        let text = self.held_text()?;
        if text.is_empty() || text.ends_with(REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.before = std::mem::take(&mut self.held);
        Ok(text)
    }

    /// What has not been given out, with replacement marks for bytes that make no character.
    pub fn held_text(&self) -> Result<String> {
        let together = self.tokenizer.decode(&[&self.before[..], &self.held].concat())?;
        match together.strip_prefix(&self.tokenizer.decode(&self.before)?) {
            Some(text) => Ok(text.into()),
            // With byte fallback, one bad byte spoils the whole run of byte tokens before it.
            None => self.tokenizer.decode(&self.held),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::chat::testing::{seeded, tokenizer};

    static BYTES: LazyLock<Tokenizer> = LazyLock::new(tokenizer);

    fn stream(tokenizer: &Tokenizer, prompt: &[u32], ids: &[u32]) -> Vec<String> {
        let mut characters = Characters::after(tokenizer, prompt).unwrap();
        let mut pieces: Vec<String> = ids.iter().map(|&id| characters.push(id).unwrap()).collect();
        pieces.push(characters.held_text().unwrap());
        pieces
    }

    #[test]
    fn sentencepiece_keeps_its_spaces_and_joins_its_bytes() {
        let steps = json!([
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]);
        let file = json!({
            "decoder": {"type": "Sequence", "decoders": steps},
            "model": {"type": "BPE", "vocab": {"▁a": 0, "<0xC3>": 1, "<0xA9>": 2}, "merges": []},
        });
        let tokenizer = Tokenizer::parse(&file.to_string()).unwrap();
        assert_eq!(stream(&tokenizer, &[], &[0, 0, 1, 2, 0]), ["a", " a", "", "é", " a", ""]);
        assert_eq!(stream(&tokenizer, &[0], &[0]).concat(), " a");
        assert_eq!(stream(&tokenizer, &[], &[1, 2, 1]).concat(), "é\u{fffd}");
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn each_character_comes_whole_with_its_last_byte(text in "[a é歪🌸न]{0,12}") {
            let pieces = stream(&BYTES, &[], &BYTES.encode(&text).unwrap());
            let pieces: Vec<String> = pieces.into_iter().filter(|piece| !piece.is_empty()).collect();
            prop_assert_eq!(pieces, text.chars().map(String::from).collect::<Vec<_>>());
        }

        #[test]
        fn any_tokens_stream_to_the_unstreamed_text(ids in prop::collection::vec(0..270u32, 0..24)) {
            prop_assert_eq!(stream(&BYTES, &[], &ids).concat(), BYTES.decode(&ids).unwrap());
        }
    }
}
