//! The bytes that each token adds to a text, which may be a part of a character.
//!
//! llguidance can work these out too, but whatever links to it keeps all of its C interface, and a browser is to fetch
//! that only for a grammar.

use std::collections::HashMap;

use serde_json::{Value, json};

/// A special token's bytes come after this one, which UTF-8 never has. It is llguidance's mark for them.
pub const SPECIAL_MARK: u8 = 0xff;

/// Returns the spelling of each id. One that no token has gets no bytes.
pub fn spellings(tokenizer: &tokenizers::Tokenizer) -> Result<Vec<Vec<u8>>, String> {
    let notation = Notation::of(&json!(tokenizer.get_decoder()))?;
    let (vocabulary, added) = (tokenizer.get_vocab(false), tokenizer.get_added_tokens_decoder());
    let count = vocabulary.values().chain(added.keys()).max().map_or(0, |last| *last as usize + 1);
    let mut spellings = vec![Vec::new(); count];
    for (token, id) in vocabulary.iter().filter(|(_, id)| !added.contains_key(*id)) {
        spellings[*id as usize] = notation.bytes(token);
    }
    for (id, token) in added {
        spellings[id as usize] =
            token.special.then_some(SPECIAL_MARK).into_iter().chain(token.content.bytes()).collect();
    }
    Ok(spellings)
}

/// How a vocabulary writes bytes.
enum Notation {
    /// GPT-2's has a visible character for each byte.
    ByteLevel(HashMap<char, u8>),
    /// SentencePiece's has this stand-in for a space, and a token such as `<0x0A>` for each byte.
    ByteFallback { space: String },
}

impl Notation {
    fn of(decoder: &Value) -> Result<Self, String> {
        let steps = decoder["decoders"].as_array().map_or(std::slice::from_ref(decoder), Vec::as_slice);
        let step = |kind: &str| steps.iter().find(|step| step["type"] == kind);
        if step("ByteLevel").is_some() {
            // The visible characters of Latin-1 stand for themselves. The other bytes are counted on from U+0100.
            let (visible, others): (Vec<u8>, Vec<u8>) =
                (0..=255).partition(|byte: &u8| byte.is_ascii_graphic() || (*byte > 0xa0 && *byte != 0xad));
            let alphabet = visible.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(others));
            return Ok(Self::ByteLevel(alphabet.collect()));
        }
        step("ByteFallback").ok_or("its decoder is neither byte-level nor has a byte fallback")?;
        let space = step("Replace").filter(|step| step["content"] == " ").map(|step| &step["pattern"]["String"]);
        let space = space.or(step("Metaspace").map(|step| &step["replacement"]));
        Ok(Self::ByteFallback { space: space.and_then(Value::as_str).unwrap_or(" ").into() })
    }

    fn bytes(&self, token: &str) -> Vec<u8> {
        match self {
            // The decoder leaves a token as it is if that has a character outside the alphabet.
            Self::ByteLevel(alphabet) => {
                token.chars().map(|it| alphabet.get(&it).copied()).collect::<Option<_>>().unwrap_or(token.into())
            }
            Self::ByteFallback { space } => {
                let digits = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
                let byte = digits.filter(|it| it.len() == 2).and_then(|it| u8::from_str_radix(it, 16).ok());
                byte.map_or_else(|| token.replace(space, " ").into(), |byte| vec![byte])
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokenizers::pre_tokenizers::byte_level::ByteLevel;

    use super::*;

    #[test]
    fn both_notations_are_spelled_as_llguidance_spells_them() {
        let flags = |id, content, special| {
            json!({"id": id, "content": content, "special": special,
                   "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
        };
        let replace = json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "});
        let fallback = json!({"type": "Sequence", "decoders": [replace, {"type": "ByteFallback"}]});
        let every_byte = ByteLevel::alphabet().into_iter().map(String::from).chain(["Ġwarp".into()]).collect();
        let pieces = Vec::from(["<0x0A>", "<0xE4>", "▁warp▁", "é"].map(String::from));
        for (decoder, tokens) in [(json!(ByteLevel::default()), every_byte), (fallback, pieces)] {
            let tokens = ["<s>".to_owned(), "<é b>".to_owned()].into_iter().chain::<Vec<String>>(tokens);
            let file = json!({
                "added_tokens": [flags(0, "<s>", true), flags(1, "<é b>", false)],
                "decoder": decoder,
                "model": {"type": "BPE", "vocab": tokens.zip(0..).collect::<HashMap<_, u32>>(), "merges": []},
            });
            let found = spellings(&file.to_string().parse().unwrap()).unwrap();
            assert_eq!(found, llguidance::token_bytes_from_tokenizer_json(&file).unwrap());
        }
    }
}
