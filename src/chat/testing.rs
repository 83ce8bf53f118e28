//! What the tests of this layer share.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use super::Tokenizer;
use super::calls::CallFormat;
use super::reply::ReasoningTags;
use crate::Checkpoint;

/// A byte-level tokenizer: ids 0 to 255 are the bytes, then come `<s>`, `</s>`, `<think>` and `</think>`, all special.
/// It puts `<s>` before a text, and asks for truncation to 4 tokens.
pub fn tokenizer_json() -> String {
    let mut stand_ins = ('\u{100}'..).map(String::from);
    let mut spell = |byte: u8| match byte {
        33..=126 | 161..=172 | 174.. => char::from(byte).to_string(),
        _ => stand_ins.next().unwrap(),
    };
    let vocabulary: Map<String, Value> = (0..=255).map(|byte| (spell(byte), byte.into())).collect();
    let added = ["<s>", "</s>", "<think>", "</think>"].into_iter().zip(256..).map(|(content, id)| {
        json!({"id": id, "content": content, "special": true,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let single = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    json!({
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": added.collect::<Value>(),
        "pre_tokenizer": bytes,
        "decoder": bytes,
        "post_processor": {"type": "TemplateProcessing", "single": single, "pair": single,
                           "special_tokens": {"<s>": {"id": "<s>", "ids": [256], "tokens": ["<s>"]}}},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    })
    .to_string()
}

pub fn tokenizer() -> Tokenizer {
    Tokenizer::parse(&tokenizer_json()).unwrap()
}

/// The special tokens of Gemma 4, Harmony and Mistral, with spaces between them.
const FAMILY_TOKENS: &str = concat!(
    r#"<bos> <eos> <|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <|"|> "#,
    "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|return|> <|call|> <|endoftext|> ",
    "[INST] [THINK] [/THINK] [TOOL_CALLS] [CALL_ID] [ARGS] [TOOL_RESULTS]",
);

/// [`tokenizer_json`] with those tokens too.
pub fn family_tokenizer_json() -> String {
    let mut file: Value = tokenizer_json().parse().unwrap();
    let tokens = FAMILY_TOKENS.split(' ').map(|content| added_token(content, &["special"]));
    file["added_tokens"].as_array_mut().unwrap().extend(tokens);
    file.to_string()
}

/// The tags in which the models that write calls in `format` reason.
pub fn reasoning_tags(format: CallFormat) -> ReasoningTags {
    match format {
        CallFormat::GEMMA_4 => ReasoningTags::GEMMA_4,
        CallFormat::HARMONY => ReasoningTags::HARMONY,
        CallFormat::MISTRAL | CallFormat::MISTRAL_LIST => ReasoningTags::MISTRAL,
        _ => ReasoningTags::THINK,
    }
}

/// A checkpoint of these files, which lasts as long as the folder.
pub fn checkpoint(files: &[(&str, &str)]) -> (TempDir, Checkpoint) {
    let folder = TempDir::new().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    let checkpoint = pollster::block_on(Checkpoint::open(folder.path())).unwrap();
    (folder, checkpoint)
}

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 512, ..Config::default() }
}

/// A text that matches `pattern`, cut at random places between its characters.
pub fn pieces(pattern: &'static str) -> impl Strategy<Value = Vec<String>> {
    (pattern, any::<u64>()).prop_map(|(text, cuts)| {
        let mut pieces = vec![String::new()];
        for (index, character) in text.chars().enumerate() {
            pieces.last_mut().unwrap().push(character);
            if cuts >> (index % 64) & 1 == 1 {
                pieces.push(String::new());
            }
        }
        pieces
    })
}

/// An entry of `added_tokens`, with these of its options turned on.
pub fn added_token(content: &str, options: &[&str]) -> Value {
    let mut token = json!({"id": 0, "content": content});
    for option in ["special", "single_word", "lstrip", "rstrip", "normalized"] {
        token[option] = options.contains(&option).into();
    }
    token
}

/// A SentencePiece tokenizer with byte fallback. Its vocabulary holds `<s>`, and its merges can build that from text.
pub fn sentencepiece_json(prepend_scheme: &str) -> Value {
    let merges = [["<", "s"], ["<s", ">"], ["▁", "a"], ["a", "a"], ["aa", "aa"], ["a", "<"], ["▁", "▁"]];
    let mut tokens: Vec<String> = (0..=255).map(|byte| format!("<0x{byte:02X}>")).collect();
    tokens.extend(["▁", "a", "<", "s", ">"].map(String::from));
    tokens.extend(merges.map(|pair| pair.concat()));
    let vocabulary: Map<String, Value> = tokens.into_iter().zip(0..).map(|(token, id)| (token, json!(id))).collect();
    let spaces = json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "});
    json!({
        "added_tokens": [added_token("<s>", &["special"]), added_token("</s>", &["special"])],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": false},
        "decoder": {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": true},
    })
}
