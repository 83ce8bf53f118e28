//! The `tokenizers` library is the reference for ids, and transformers for the meaning of the files.

use std::sync::LazyLock;

use pollster::block_on;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::Tokenizer;
use crate::chat::testing::{added_token, checkpoint, seeded, sentencepiece_json, tokenizer, tokenizer_json};
use crate::{Error, RequestError, Result};

fn byte_level_json() -> Value {
    let mut file: Value = tokenizer_json().parse().unwrap();
    file["truncation"] = Value::Null;
    file
}

/// Tokenizers with each way of prefixing a space and each option of an added token, beside the library's own.
static PAIRS: LazyLock<Vec<(Tokenizer, tokenizers::Tokenizer)>> = LazyLock::new(|| {
    let mut byte_level = byte_level_json();
    byte_level["pre_tokenizer"]["add_prefix_space"] = true.into();
    byte_level["normalizer"] = json!({"type": "Sequence", "normalizers": [{"type": "NFKC"}, {"type": "Lowercase"}]});
    let mut legacy = sentencepiece_json("never");
    legacy["normalizer"] = json!({"type": "Prepend", "prepend": "▁"});
    let files = [byte_level, legacy, sentencepiece_json("first"), sentencepiece_json("always")];
    let pairs = files.into_iter().map(|mut file| {
        file["added_tokens"].as_array_mut().unwrap().extend([
            added_token("<l>", &["lstrip"]),
            added_token("<r>", &["rstrip", "special"]),
            added_token("<n>", &["normalized", "rstrip"]),
            added_token("word", &["single_word"]),
        ]);
        let file = file.to_string();
        (Tokenizer::parse(&file).unwrap(), file.parse().unwrap())
    });
    pairs.collect()
});

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn ids_are_those_of_the_library(text in "(<s>|</s>|<l>|<r>|<n>|＜N>|word|<|s>|a|aa| |\n|é|歪){0,12}") {
        for (ours, library) in PAIRS.iter() {
            let expected = library.encode(text.as_str(), false).unwrap();
            prop_assert_eq!(ours.encode(&text).unwrap(), expected.get_ids());
        }
    }
}

#[test]
fn windows_join_without_a_trace() {
    let prose: String = (0..5000).map(|index| format!("{} 歪<n> {index}\n", "a".repeat(index % 9))).collect();
    for text in [prose, "a".repeat(80_001)] {
        for (ours, library) in &PAIRS[..3] {
            assert!(ours.encode(&text).unwrap() == library.encode(text.as_str(), false).unwrap().get_ids());
        }
    }
}

#[test]
fn an_over_long_text_is_abandoned_early_or_counted_exactly() {
    let overflow = |text: &str| match tokenizer().encode_document_within(text, 100) {
        Err(Error::Request(RequestError::ContextOverflow { tokens, is_lower_bound, .. })) => (tokens, is_lower_bound),
        other => panic!("expected an overflow, not {other:?}"),
    };
    assert_eq!(overflow(&"a".repeat(100)), (101, false));
    assert!(matches!(overflow(&"1 ".repeat(4_000_000)), (101..70_000, true)));
    assert!(matches!(overflow(&"<s>".repeat(1_000_000)), (101, true)));
    assert_eq!(tokenizer().count_tokens(&"a".repeat(1000), 100).unwrap(), 1000);
}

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

fn load(files: &[(&str, Value)]) -> Result<Tokenizer> {
    let texts: Vec<String> = files.iter().map(|(_, it)| it.as_str().map_or(it.to_string(), String::from)).collect();
    let files: Vec<(&str, &str)> = files.iter().zip(&texts).map(|((name, _), text)| (*name, text.as_str())).collect();
    block_on(Tokenizer::load(&checkpoint(&files).1))
}

#[test]
fn tokens_that_only_the_config_lists_are_added_in_the_order_of_their_ids() {
    let decoder = json!({"1000": added_token("<b>", &[]), "260": added_token("<a>", &["special", "rstrip"])});
    let config = json!({"added_tokens_decoder": decoder, "pad_token": "<p>", "extra_special_tokens": {"x": "<x>"}});
    let ignored = json!({"<old>": 260});
    let files =
        [("tokenizer.json", byte_level_json()), ("tokenizer_config.json", config), ("added_tokens.json", ignored)];
    let tokenizer = load(&files).unwrap();
    assert_eq!(tokenizer.encode("<a> <b><p><x>").unwrap(), [260, 261, 262, 263]);
    assert_eq!([260, 261, 262].map(|id| tokenizer.special_text(id)), [Some("<a>"), None, Some("<p>")]);
    assert_eq!(tokenizer.id_of("<old>"), None);
}

#[test]
fn the_older_files_count_without_added_tokens_decoder() {
    let tokenizer = load(&[
        ("tokenizer.json", byte_level_json()),
        ("added_tokens.json", json!({"<b>": 261, "<a>": 260})),
        ("special_tokens_map.json", json!({"eos_token": {"content": "<b>"}, "additional_special_tokens": ["<c>"]})),
    ]);
    let tokenizer = tokenizer.unwrap();
    assert_eq!(tokenizer.encode("<a><b><c>").unwrap(), [260, 261, 262]);
    assert_eq!([260, 261].map(|id| tokenizer.special_text(id)), [None, Some("<b>")]);
}

#[test]
fn the_configs_switches_mean_what_they_do_in_transformers() {
    let encode = |file: &Value, config: Value, text: &str| {
        let tokenizer = load(&[("tokenizer.json", file.clone()), ("tokenizer_config.json", config)]).unwrap();
        tokenizer.encode_document(text).unwrap()
    };
    let bytes = byte_level_json();
    assert_eq!(encode(&bytes, json!({"split_special_tokens": true}), "<s>"), [256, 60, 115, 62]);
    assert_eq!(encode(&bytes, json!({"add_bos_token": false, "add_prefix_space": true}), "a"), [256, 97]);
    assert_eq!(
        encode(&bytes, json!({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": true}), "a"),
        [256, 32, 97]
    );

    let (pieces, [a, start, spaced_a]) = (sentencepiece_json("never"), [257, 262, 263]);
    let llama = |key: &str, value: bool| json!({"tokenizer_class": "LlamaTokenizerFast", key: value});
    assert_eq!(encode(&pieces, llama("legacy", false), "a<s>a"), [spaced_a, start, a]);
    assert_eq!(encode(&pieces, llama("legacy", true), "a<s>a"), [spaced_a, start, spaced_a]);
    assert_eq!(encode(&pieces, llama("add_prefix_space", false), "a<s>a"), [a, start, a]);
}

#[test]
fn a_vocabulary_and_its_merges_make_a_tokenizer() {
    let files = |config: Value| {
        let vocabulary = json!({"a": 0, "1": 1, "aa": 2, "11": 3, "<|endoftext|>": 4});
        [
            ("vocab.json", vocabulary),
            ("merges.txt", "#version: 0.2\r\na a\r\n1 1\r\n".into()),
            ("tokenizer_config.json", config),
        ]
    };
    let encode = |config: Value| load(&files(config)).unwrap().encode_document("aa11").unwrap();
    assert_eq!(encode(json!({"tokenizer_class": "GPT2Tokenizer", "add_bos_token": true})), [4, 2, 3]);
    assert_eq!(encode(json!({"tokenizer_class": "Qwen2Tokenizer", "add_eos_token": true})), [2, 1, 1, 4]);
    assert!(load(&files(json!({}))).unwrap_err().to_string().contains("`tokenizer_class`"));
}

#[test]
fn a_file_that_would_bring_the_library_down_is_refused_by_its_cause() {
    let doubling = json!({"type": "Replace", "pattern": {"String": "a"}, "content": "aa"});
    let cases = [
        ("/model/merges", json!([["Ā", "Ā"]]), "is not in the vocabulary"),
        ("/model/vocab/a", json!(4_000_000_000_u32), "the id of \"a\""),
        ("/model", json!({"type": "Unigram", "vocab": [["a".repeat(100_000), 0.0]]}), "a token has 100000 bytes"),
        ("/post_processor/special_tokens", json!({}), "gives no ids"),
        ("/decoder", json!({"type": "Strip", "content": " ", "start": 1, "stop": 1}), "stripping the ends"),
        ("/pre_tokenizer", json!({"type": "FixedLength", "length": 0}), "at least 1"),
        ("/normalizer", json!({"type": "Precompiled", "precompiled_charsmap": "?"}), "`normalizer`"),
        ("/normalizer", json!({"type": "Sequence", "normalizers": vec![doubling; 40]}), "times as long"),
    ];
    for (pointer, value, expected) in cases {
        let mut file = byte_level_json();
        file["normalizer"] = Value::Null;
        *file.pointer_mut(pointer).unwrap() = value;
        let message = Tokenizer::parse(&file.to_string()).unwrap_err().to_string();
        assert!(message.starts_with("tokenizer.json") && message.contains(expected), "{message}");
    }
    assert!(Tokenizer::parse(&format!("{{\"model\": {}", "[".repeat(100_000))).is_err());
}
