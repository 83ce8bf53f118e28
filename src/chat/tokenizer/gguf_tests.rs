//! The tokenizers, templates and settings in GGUF files. scripts/test-gguf tries real vocabularies.

use pollster::block_on;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::chat::{Chat, Conversation, Message, Role, Settings, Tokenizer};
use crate::weights::{GgufWriter, message};
use crate::{Checkpoint, Prompt};

fn file(keys: Value, changes: Value) -> (TempDir, Checkpoint) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("m.gguf"), GgufWriter::llama().with(keys).with(changes).bytes()).unwrap();
    let checkpoint = block_on(Checkpoint::open(folder.path())).unwrap();
    (folder, checkpoint)
}

fn byte_level() -> Value {
    json!({
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "llama-bpe",
        "tokenizer.ggml.tokens": ["a", "1", "Ġ", "11", "Ġa", "aaa", "<b>", "<e>", "<|eot_id|>", "<think>", "[PAD10]"],
        "tokenizer.ggml.token_type": [1, 1, 1, 1, 1, 1, 3, 3, 3, 4, 5],
        "tokenizer.ggml.merges": ["1 1", "Ġ a", "no such"],
        "tokenizer.ggml.bos_token_id": 6,
        "tokenizer.ggml.eos_token_id": 7,
        "tokenizer.ggml.padding_token_id": 0,
    })
}

#[test]
fn the_pre_tokenizer_s_name_decides_how_words_are_split() {
    for (changes, expected) in [
        (json!({}), vec![6, 5, 4, 3, 1, 1, 9]),
        (json!({"tokenizer.ggml.add_bos_token": false}), vec![5, 4, 3, 1, 1, 9]),
        (json!({"tokenizer.ggml.pre": "gpt-2", "tokenizer.ggml.add_eos_token": true}), vec![0, 0, 0, 4, 3, 3, 9, 7]),
        (json!({"tokenizer.ggml.pre": "tekken"}), vec![6, 5, 4, 1, 1, 1, 1, 9]),
        (json!({"tokenizer.ggml.pre": "tekken-num3"}), vec![6, 5, 4, 1, 3, 1, 9]),
        (json!({"tokenizer.ggml.pre": "smollm"}), vec![0, 0, 0, 4, 1, 1, 1, 1, 9]),
    ] {
        let (_folder, checkpoint) = file(byte_level(), changes);
        let tokenizer = block_on(Tokenizer::load(&checkpoint)).unwrap();
        assert_eq!(tokenizer.encode_document("aaa a1111<think>").unwrap(), expected);
        assert_eq!(tokenizer.decode(&[5, 4, 9, 10]).unwrap(), "aaa a<think>");
    }
}

#[test]
fn sentencepiece_merges_by_score_and_falls_back_on_bytes() {
    let keys = json!({
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "▁a", "ab"],
        "tokenizer.ggml.token_type": [2, 3, 3, 6, 6, 1, 1, 1, 1, 1],
        "tokenizer.ggml.scores": [0.0, 0.0, 0.0, 0.0, 0.0, -3.0, -4.0, -5.0, -2.0, -1.0],
    });
    for (changes, expected) in
        [(json!({}), vec![1, 5, 9, 8, 3, 4]), (json!({"tokenizer.ggml.add_space_prefix": false}), vec![1, 9, 8, 3, 4])]
    {
        let (_folder, checkpoint) = file(keys.clone(), changes);
        let tokenizer = block_on(Tokenizer::load(&checkpoint)).unwrap();
        assert_eq!(tokenizer.encode_document("ab aé").unwrap(), expected);
        assert_eq!(tokenizer.decode(&expected[1..]).unwrap(), "ab aé");
    }
}

#[test]
fn a_chat_has_the_file_s_template_end_tokens_and_sampling() {
    let changes = json!({
        "tokenizer.chat_template": "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}",
        "general.sampling.temp": 0.25,
        "general.sampling.top_k": 7,
    });
    let (_folder, checkpoint) = file(byte_level(), changes);
    let chat = block_on(Chat::load(&checkpoint)).unwrap();
    let (request, _) =
        chat.prepare(&Conversation::new(vec![Message::new(Role::User, "a a")]), &chat.settings()).unwrap();
    assert!(matches!(request.prompt, Prompt::Ids(ids) if ids == [6, 0, 4, 7]));
    assert_eq!((request.end_tokens, request.sampling.temperature, request.sampling.top_k), (vec![7, 8], 0.25, 7));
}

#[test]
fn harmonys_end_of_a_message_is_no_end_token() {
    let keys = json!({
        "tokenizer.ggml.pre": "gpt-4o",
        "tokenizer.ggml.tokens": ["a", "<|endoftext|>", "<|return|>", "<|end|>", "<|call|>"],
        "tokenizer.ggml.token_type": [1, 3, 3, 3, 3],
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.eot_token_id": 3,
    });
    let (_folder, checkpoint) = file(byte_level(), keys);
    assert_eq!(block_on(Settings::load(&checkpoint, None)).unwrap().end_tokens, [1, 2, 4]);
}

#[test]
fn gemmas_markers_are_special_as_in_its_release() {
    let keys = json!({
        "tokenizer.ggml.model": "gemma4",
        "tokenizer.ggml.tokens": ["<eos>", "<turn|>", "<|tool_response>", "<|\"|>", "</s>", "▁", "a", "▁a"],
        "tokenizer.ggml.token_type": [3, 3, 4, 4, 1, 1, 1, 1],
        "tokenizer.ggml.merges": ["▁ a"],
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.ggml.suppress_tokens": [4],
    });
    let (_folder, checkpoint) = file(keys, json!({}));
    let tokenizer = block_on(Tokenizer::load(&checkpoint)).unwrap();
    assert_eq!((tokenizer.encode("a a<|\"|>").unwrap(), tokenizer.special_text(3)), (vec![6, 7, 3], Some("<|\"|>")));
    let settings = block_on(Settings::load(&checkpoint, Some(&tokenizer))).unwrap();
    assert_eq!((settings.end_tokens, settings.sampling.logit_bias), (vec![0, 1, 2], vec![(4, -100.0)]));
}

#[test]
fn refuses_by_name_a_tokenizer_that_it_does_not_know() {
    for (changes, expected) in [
        (json!({"tokenizer.ggml.model": "none"}), "takes only token ids"),
        (json!({"tokenizer.ggml.model": "t5"}), "`tokenizer.ggml.model` is \"t5\""),
        (json!({"tokenizer.ggml.pre": "chameleon"}), "`tokenizer.ggml.pre` is \"chameleon\""),
        (json!({"tokenizer.ggml.token_type": [1, 1]}), "has 2 entries for 11 tokens"),
        (json!({"tokenizer.ggml.tokens": ["a", "a"], "tokenizer.ggml.token_type": [1, 1]}), "twice"),
    ] {
        let said = message(block_on(Tokenizer::load(&file(byte_level(), changes).1)));
        assert!(said.contains(expected), "{said}");
    }
}
