//! The incremental detokenizer, which turns token ids into whole characters.
//!
//! A decoded token that ends in U+FFFD may hold the first bytes of a character, or that very character. tokenizers'
//! `DecodeStream` cannot tell the two apart, and holds such tokens for as long as they keep coming. This detokenizer
//! reads their bytes instead, so it never holds more than the three bytes of an unfinished character.

use std::char::REPLACEMENT_CHARACTER;
use std::mem::take;

use crate::Result;
use crate::chat::Tokenizer;

/// Decodes one token at a time.
#[derive(Clone, Debug)]
pub struct Detokenizer {
    tokenizer: Tokenizer,
    /// The latest token and its own text. SentencePiece drops the space of a first token, so each token is decoded
    /// after the one before it.
    previous: Option<(u32, String)>,
    /// The bytes of a character that is not whole yet.
    unfinished: Vec<u8>,
}

impl Detokenizer {
    /// Makes the detokenizer for text that goes on from `prompt`.
    pub fn after(tokenizer: &Tokenizer, prompt: &[u32]) -> Result<Self> {
        let previous = match prompt.last() {
            Some(&id) => Some((id, tokenizer.decode(&[id])?)),
            None => None,
        };
        Ok(Self { tokenizer: tokenizer.clone(), previous, unfinished: Vec::new() })
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Whether the tokens so far end inside a character.
    pub fn is_in_character(&self) -> bool {
        !self.unfinished.is_empty()
    }

    /// Gives the characters that `id` completes. Bytes that can be part of no character become U+FFFD.
    pub fn push(&mut self, id: u32) -> Result<String> {
        let bytes = [take(&mut self.unfinished), self.bytes_of(id)?].concat();
        let invalid_end = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        if str::from_utf8(invalid_end).is_err_and(|error| error.error_len().is_none()) {
            self.unfinished = invalid_end.into();
        }
        Ok(String::from_utf8_lossy(&bytes[..bytes.len() - self.unfinished.len()]).into())
    }

    /// Gives U+FFFD if the tokens ended inside a character.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&take(&mut self.unfinished)).into()
    }

    /// The bytes that `id` adds after the previous token.
    fn bytes_of(&mut self, id: u32) -> Result<Vec<u8>> {
        let Some(spelling) = self.tokenizer.spelling_of(id) else { return Ok(Vec::new()) };
        let alone = self.tokenizer.decode(&[id])?;
        let previous = self.previous.replace((id, alone.clone()));
        let mut text = alone.clone();
        if let Some((previous_id, previous_text)) = previous
            && let Some(added) = self.tokenizer.decode(&[previous_id, id])?.strip_prefix(&previous_text)
        {
            text = added.into();
        }
        let may_split_character = alone.contains(REPLACEMENT_CHARACTER) || text.contains(REPLACEMENT_CHARACTER);
        let bytes = if may_split_character { raw_bytes(&spelling) } else { None };
        Ok(bytes.unwrap_or_else(|| text.into()))
    }
}

/// The bytes of a token that is spelled as a byte, such as `<0xE2>`, or in GPT-2's byte-level alphabet.
fn raw_bytes(spelling: &str) -> Option<Vec<u8>> {
    if let Some(digits) = spelling.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')) {
        return u8::from_str_radix(digits, 16).ok().map(|byte| vec![byte]);
    }
    // In that alphabet the printable bytes stand for themselves, and the others follow in order from U+0100.
    let is_printable = |byte: &u8| matches!(byte, 33..=126 | 161..=172 | 174..);
    let byte_of = |character: char| match u8::try_from(character) {
        Ok(byte) => Some(byte).filter(is_printable),
        Err(_) => (0..=255).filter(|byte| !is_printable(byte)).nth(character as usize - 0x100),
    };
    spelling.chars().map(byte_of).collect()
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
        let mut detokenizer = Detokenizer::after(tokenizer, prompt).unwrap();
        let mut pieces: Vec<String> = ids.iter().map(|&id| detokenizer.push(id).unwrap()).collect();
        pieces.push(detokenizer.finish());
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
        let vocabulary = json!({"▁a": 0, "<0xC3>": 1, "<0xA9>": 2, "▁\u{fffd}": 3, "<0x0A>": 4});
        let file = json!({
            "decoder": {"type": "Sequence", "decoders": steps},
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        });
        let tokenizer = Tokenizer::parse(&file.to_string()).unwrap();
        assert_eq!(stream(&tokenizer, &[], &[0, 0, 1, 2, 0]), ["a", " a", "", "é", " a", ""]);
        assert_eq!(stream(&tokenizer, &[0], &[0]).concat(), " a");
        assert_eq!(stream(&tokenizer, &[], &[1, 2, 1]).concat(), "é\u{fffd}");
        assert_eq!(stream(&tokenizer, &[], &[0, 3, 3, 1, 4]), ["a", " \u{fffd}", " \u{fffd}", "", "\u{fffd}\n", ""]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn each_character_comes_whole_with_its_last_byte(text in "[a é歪🌸न\u{fffd}]{0,12}") {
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
