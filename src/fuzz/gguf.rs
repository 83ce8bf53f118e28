//! Fuzzes the readers of a GGUF file's header, of its config and of its tokenizer.

use std::fs::{self, File};
use std::io::Write;

use pollster::block_on;
use serde_json::json;

use super::kind_of_error;
use crate::chat::Tokenizer;
use crate::testing::entries;
use crate::weights::GgufWriter;
use crate::{Checkpoint, EngineOptions, inspect};

/// No seed's header is longer than this, and no seed's data is longer than the zeros that follow every input.
const HEADER_BYTES: usize = 8 << 10;
const FILE_BYTES: u64 = 1 << 20;

const DICTIONARY: [&str; 16] = [
    "\0",
    "\0\0\0\0",
    "\x01",
    "\x08",
    "\x09",
    "\x7f\x7f\x7f\x7f",
    "llama",
    "qwen2",
    "gpt2",
    "yarn",
    "attn_qkv",
    "attn_kv_b",
    "ssm_a",
    "ffn_up_exps",
    "weight",
    "bias",
];

#[test]
fn fuzz_gguf_headers() {
    let files = entries("tests/gguf").into_iter().filter(|path| path.extension().is_some_and(|it| it == "gguf"));
    let mut seeds: Vec<_> = files.map(|path| vec![fs::read(path).unwrap()[..HEADER_BYTES].to_vec()]).collect();
    for model in ["gpt2", "llama"] {
        let tokenizer = json!({
            "tokenizer.ggml.model": model,
            "tokenizer.ggml.pre": "llama3",
            "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "a", "b", "ab"],
            "tokenizer.ggml.token_type": [2, 3, 3, 1, 1, 1],
            "tokenizer.ggml.scores": [0.0, 0.0, 0.0, -1.0, -2.0, -3.0],
            "tokenizer.ggml.merges": ["a b"],
            "tokenizer.ggml.bos_token_id": 1,
        });
        seeds.push(vec![GgufWriter::llama().with(tokenizer).header()]);
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.gguf");

    super::run("gguf", seeds, &DICTIONARY, |input| {
        let mut file = File::create(&path).unwrap();
        file.write_all(&input[0]).and_then(|()| file.set_len(FILE_BYTES)).unwrap();
        let checkpoint = block_on(Checkpoint::open(&path)).unwrap();
        let model = block_on(inspect(&checkpoint, &EngineOptions::default())).map(|it| it.family.to_owned());
        let ids = block_on(Tokenizer::load(&checkpoint)).and_then(|it| it.encode_document("ab a</s>"));
        [model, ids.map(|ids| format!("{ids:?}"))].map(|outcome| {
            outcome.unwrap_or_else(|error| {
                assert!(!error.to_string().contains(char::is_control), "{error:?}");
                kind_of_error(&error.to_string().replace(checkpoint.name(), ""))
            })
        })
    });
}
