//! Turns the vocabulary in a GGUF file into the `tokenizer.json` that it was made from.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::HashMap;

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::metadata::{MAX_LIST_ENTRIES, Metadata};
use super::word_patterns::{SPACES_AS_MARKS, WordPatterns};
use crate::error::Result;

const MODEL: &str = "tokenizer.ggml.model";
const PRE: &str = "tokenizer.ggml.pre";
const TOKENS: &str = "tokenizer.ggml.tokens";
const TOKEN_TYPES: &str = "tokenizer.ggml.token_type";
const MERGES: &str = "tokenizer.ggml.merges";
const SCORES: &str = "tokenizer.ggml.scores";

/// Finding a piece's merges takes time in the square of its length. SentencePiece's own limit is 16 characters.
const MAX_PIECE_BYTES: usize = 256;

/// These are special tokens in Gemma 4's release. The converter calls them user-defined, so that llama.cpp prints them.
const PRINTED_CONTROL_TOKENS: [&str; 7] =
    ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", "<|\"|>"];

#[derive(Clone, Copy, PartialEq)]
enum TokenType {
    Normal,
    Unknown,
    Control,
    UserDefined,
    Unused,
    Byte,
}

/// The tokens of a GGUF file, by id.
pub struct Vocabulary<'a> {
    metadata: &'a Metadata,
    model: String,
    tokens: Vec<Cow<'a, str>>,
    types: Vec<TokenType>,
}

/// All that differs between the kinds of tokenizer.
struct Pipeline<'a> {
    normalizer: Value,
    pre_tokenizer: Value,
    decoder: Value,
    merges: Vec<(&'a str, &'a str)>,
    byte_fallback: bool,
    ignore_merges: bool,
    /// Whether a text starts with the beginning-of-text token, if the file does not say.
    adds_bos: bool,
}

impl<'a> Vocabulary<'a> {
    /// Gives `None` for a file without a tokenizer.
    pub fn read(metadata: &'a Metadata) -> Result<Option<Self>> {
        let model = metadata.or(MODEL, String::from("none"))?;
        if matches!(model.as_str(), "none" | "no_vocab") {
            return Ok(None);
        }
        let mut tokens = metadata.strings(TOKENS)?.ok_or_else(|| metadata.refuse(TOKENS, "is missing"))?;
        let types = one_for_each_token(metadata, TOKEN_TYPES, tokens.len())?.unwrap_or(vec![1.0; tokens.len()]);
        let token_type = |(number, token): (f64, &Cow<str>)| match number as i32 {
            2 => TokenType::Unknown,
            3 => TokenType::Control,
            4 if PRINTED_CONTROL_TOKENS.contains(&&**token) => TokenType::Control,
            4 => TokenType::UserDefined,
            5 => TokenType::Unused,
            6 => TokenType::Byte,
            _ => TokenType::Normal,
        };
        for (id, token) in tokens.iter_mut().enumerate().filter(|(_, token)| token.is_empty()) {
            *token = format!("[EMPTY_{id}]").into();
        }
        let types = types.into_iter().zip(&tokens).map(token_type).collect();
        Ok(Some(Self { metadata, model, tokens, types }))
    }

    /// Returns the token that has a role such as `bos`. Like llama.cpp, this passes over an id that no token has.
    pub fn id_of(&self, role: &str) -> Result<Option<usize>> {
        let usual = ["unknown", "bos", "eos"].iter().position(|known| *known == role).filter(|_| self.model == "llama");
        let given = self.metadata.get::<i64>(&format!("tokenizer.ggml.{role}_token_id"))?;
        Ok(given.map_or(usual, |id| usize::try_from(id).ok()).filter(|&id| id < self.tokens.len()))
    }

    pub fn text(&self, id: usize) -> &str {
        &self.tokens[id]
    }

    /// Whether the token is cut out of a text before the rest is split and merged.
    pub fn is_added(&self, id: usize) -> bool {
        matches!(self.types[id], TokenType::Unknown | TokenType::Control | TokenType::UserDefined)
    }

    pub fn control_tokens(&self) -> impl Iterator<Item = usize> {
        (0..self.tokens.len()).filter(|&id| self.types[id] == TokenType::Control)
    }

    pub fn tokenizer_json(&self) -> Result<String> {
        // The converter pads the list to the height of the embedding.
        let used = self.types.iter().rposition(|kind| *kind != TokenType::Unused).map_or(0, |last| last + 1);
        let tokens = &self.tokens[..used];
        let mut ids = HashMap::with_capacity(used);
        for (id, token) in tokens.iter().enumerate() {
            if ids.insert(&**token, id).is_some() {
                return Err(self.metadata.refuse(TOKENS, format!("has the token {token:?} twice")));
            }
        }
        let listed_merges = self.metadata.strings(MERGES)?;
        let merges = || match &listed_merges {
            Some(lines) => Ok(known_merges(lines, &ids)),
            None => Err(self.metadata.refuse(MERGES, "is missing")),
        };
        let pre = self.metadata.or(PRE, String::new())?;
        let pipeline = match self.model.as_str() {
            "llama" => Pipeline { adds_bos: true, ..self.marking_spaces(self.merges_by_score(&ids)?, true)? },
            "gemma4" => Pipeline { adds_bos: true, ..self.marking_spaces(merges()?, false)? },
            "gpt2" if SPACES_AS_MARKS.contains(&pre.as_str()) => self.marking_spaces(merges()?, false)?,
            "gpt2" => self.byte_level(&pre, merges()?)?,
            other => {
                let problem =
                    format!("is {other:?}; only gpt2 and gemma4 (BPE) and llama (SentencePiece) are supported");
                return Err(self.metadata.refuse(MODEL, problem));
            }
        };

        let added_token = |id: usize| {
            let special = self.types[id] != TokenType::UserDefined;
            json!({
                "id": id, "content": self.text(id), "special": special,
                "normalized": false, "single_word": false, "lstrip": false, "rstrip": false,
            })
        };
        let file = TokenizerFile {
            version: "1.0",
            added_tokens: (0..used).filter(|&id| self.is_added(id)).map(added_token).collect(),
            post_processor: self.post_processor(pipeline.adds_bos)?,
            normalizer: pipeline.normalizer,
            pre_tokenizer: pipeline.pre_tokenizer,
            decoder: pipeline.decoder,
            model: Bpe {
                r#type: "BPE",
                unk_token: self.id_of("unknown")?.filter(|_| pipeline.byte_fallback).map(|id| self.text(id)),
                fuse_unk: pipeline.byte_fallback,
                byte_fallback: pipeline.byte_fallback,
                ignore_merges: pipeline.ignore_merges,
                vocab: tokens,
                merges: pipeline.merges,
            },
        };
        Ok(serde_json::to_string(&file).expect("every key is a string"))
    }

    /// Returns the pipeline of GPT-2 and its heirs, whose tokens spell bytes.
    fn byte_level<'b>(&self, pre: &str, merges: Vec<(&'b str, &'b str)>) -> Result<Pipeline<'b>> {
        if pre.is_empty() {
            log::warn!("the GGUF file has no `{PRE}`, so text may not be split as the model expects; get a newer file");
        }
        let Some(words) = WordPatterns::named(if pre.is_empty() { "default" } else { pre }) else {
            let problem = format!("is {pre:?}, a pre-tokenizer that is not supported; take the safetensors release");
            return Err(self.metadata.refuse(PRE, problem));
        };
        let split =
            |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        let steps: Vec<Value> = words.patterns.iter().map(split).chain([bytes.clone()]).collect();
        Ok(Pipeline {
            normalizer: self
                .metadata
                .or("tokenizer.ggml.normalizer.nfc", words.nfc)?
                .then(|| json!({"type": "NFC"}))
                .into(),
            pre_tokenizer: json!({"type": "Sequence", "pretokenizers": steps}),
            decoder: bytes,
            merges,
            byte_fallback: false,
            ignore_merges: words.ignore_merges,
            adds_bos: words.adds_bos,
        })
    }

    /// Returns the pipeline of SentencePiece and its heirs, whose tokens spell a space as `▁` and fall back on bytes.
    /// `adds_space` says whether a text gets a space in front, if the file does not.
    fn marking_spaces<'b>(&self, merges: Vec<(&'b str, &'b str)>, adds_space: bool) -> Result<Pipeline<'b>> {
        let usual_scheme =
            if self.metadata.or("tokenizer.ggml.add_space_prefix", adds_space)? { "always" } else { "never" };
        let key = "tokenizer.ggml.metaspace.prepend_scheme";
        let scheme = self.metadata.or(key, String::from(usual_scheme))?;
        let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let (normalizer, pre_tokenizer) = match scheme.as_str() {
            "never" => (replace(" ", "▁"), Value::Null),
            "always" => {
                let steps = [json!({"type": "Prepend", "prepend": "▁"}), replace(" ", "▁")];
                (json!({"type": "Sequence", "normalizers": steps}), Value::Null)
            }
            "first" => (
                Value::Null,
                json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false}),
            ),
            other => return Err(self.metadata.refuse(key, format!("is {other:?}; it must be never, first or always"))),
        };
        let mut decoders = vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        if scheme != "never" {
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        let decoder = json!({"type": "Sequence", "decoders": decoders});
        Ok(Pipeline {
            normalizer,
            pre_tokenizer,
            decoder,
            merges,
            byte_fallback: true,
            ignore_merges: false,
            adds_bos: false,
        })
    }

    /// SentencePiece has no list of merges. It joins the neighbours whose joint piece has the best score, so every way
    /// to cut a piece into two others is a merge, with that piece's rank.
    fn merges_by_score(&self, ids: &HashMap<&str, usize>) -> Result<Vec<(&str, &str)>> {
        let scores = one_for_each_token(self.metadata, SCORES, self.tokens.len())?;
        let scores = scores.ok_or_else(|| self.metadata.refuse(SCORES, "is missing"))?;
        let mut pieces: Vec<usize> = (0..self.tokens.len()).filter(|&id| self.types[id] == TokenType::Normal).collect();
        pieces.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let mut merges = Vec::new();
        for equals in pieces.chunk_by(|&a, &b| scores[a] == scores[b]) {
            let first = merges.len();
            for piece in equals.iter().map(|&id| self.text(id)) {
                if piece.len() > MAX_PIECE_BYTES || merges.len() as u64 > MAX_LIST_ENTRIES {
                    return Err(self.metadata.refuse(TOKENS, "has pieces that are too long for SentencePiece"));
                }
                let cuts = piece.char_indices().skip(1).map(|(at, _)| piece.split_at(at));
                merges.extend(cuts.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right)));
            }
            // Among equal scores, as of runs of spaces, the leftmost pair wins, so a piece grows before another starts.
            merges[first..].sort_by_key(|(left, _)| Reverse(left.len()));
        }
        Ok(merges)
    }

    /// Describes the tokens that surround a text.
    fn post_processor(&self, adds_bos: bool) -> Result<Value> {
        let added = |role: &str, is_usual: bool| -> Result<Option<usize>> {
            let is_added = self.metadata.or(&format!("tokenizer.ggml.add_{role}_token"), is_usual)?;
            Ok(self.id_of(role)?.filter(|_| is_added))
        };
        let (bos, eos) = (added("bos", adds_bos)?, added("eos", false)?);
        let token = |id: usize| json!({"SpecialToken": {"id": self.text(id), "type_id": 0}});
        let framed = |name: &str| {
            let text = json!({"Sequence": {"id": name, "type_id": 0}});
            [bos.map(token), Some(text), eos.map(token)].into_iter().flatten().collect::<Vec<_>>()
        };
        let entry = |id: usize| (self.text(id), json!({"id": self.text(id), "ids": [id], "tokens": [self.text(id)]}));
        let (pair, special_tokens) =
            ([framed("A"), framed("B")].concat(), Value::from_iter(bos.into_iter().chain(eos).map(entry)));
        Ok(json!({"type": "TemplateProcessing", "single": framed("A"), "pair": pair, "special_tokens": special_tokens}))
    }
}

fn one_for_each_token(metadata: &Metadata, key: &str, tokens: usize) -> Result<Option<Vec<f64>>> {
    match metadata.numbers(key)? {
        Some(numbers) if numbers.len() != tokens => {
            Err(metadata.refuse(key, format!("has {} entries for {tokens} tokens", numbers.len())))
        }
        numbers => Ok(numbers),
    }
}

/// Splits each merge at its space. One that gives no token of the vocabulary is left out.
fn known_merges<'a>(lines: &'a [Cow<str>], ids: &HashMap<&str, usize>) -> Vec<(&'a str, &'a str)> {
    let is_known = |(left, right): &(&str, &str)| {
        ids.contains_key(left) && ids.contains_key(right) && ids.contains_key([*left, *right].concat().as_str())
    };
    lines.iter().filter_map(|line| line.split_once(' ')).filter(is_known).collect()
}

/// The layout of `tokenizer.json`. The large parts are borrowed.
#[derive(Serialize)]
struct TokenizerFile<'a> {
    version: &'static str,
    added_tokens: Vec<Value>,
    normalizer: Value,
    pre_tokenizer: Value,
    post_processor: Value,
    decoder: Value,
    model: Bpe<'a>,
}

#[derive(Serialize)]
struct Bpe<'a> {
    r#type: &'static str,
    unk_token: Option<&'a str>,
    fuse_unk: bool,
    byte_fallback: bool,
    ignore_merges: bool,
    #[serde(serialize_with = "with_ids")]
    vocab: &'a [Cow<'a, str>],
    merges: Vec<(&'a str, &'a str)>,
}

fn with_ids<S: Serializer>(tokens: &[Cow<str>], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(tokens.iter().zip(0_u32..))
}
