//! `tokenizer_config.json` and the two older files that it replaced, read as transformers' `from_pretrained` does.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;
use serde_json::Value;
use tokenizers::AddedToken;

use crate::config::Config;
use crate::{Checkpoint, Result};

/// The special tokens that every tokenizer can have. Any other key that ends in `_token` is model-specific.
const STANDARD_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// What a checkpoint says about its tokenizer outside `tokenizer.json`.
pub struct TokenizerConfig {
    /// The contents of `tokenizer_config.json`.
    pub file: Config,
    /// The contents of `special_tokens_map.json`.
    pub special_tokens_map: Config,
    pub class: TokenizerClass,
    /// The special tokens that have a name, such as `bos_token`. Each is a template variable.
    pub named_tokens: Vec<(String, AddedToken)>,
    /// The special tokens that have no name.
    pub extra_tokens: Vec<AddedToken>,
    /// The entries of `added_tokens_decoder`, or else of `added_tokens.json`, in the order of their ids.
    pub added_tokens: Vec<AddedToken>,
}

/// The values of `tokenizer_class` for which transformers has defaults or a pipeline of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TokenizerClass {
    Gpt2,
    Llama,
    Qwen2,
    Other,
}

impl TokenizerClass {
    /// The special tokens that the class has unless the config names others.
    pub fn default_tokens(self) -> &'static [(&'static str, &'static str)] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Gpt2 => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::Qwen2 => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
            Self::Other => &[],
        }
    }
}

impl TokenizerConfig {
    pub async fn load(checkpoint: &Checkpoint) -> Result<Self> {
        let file = checkpoint.optional_config("tokenizer_config.json").await?;
        let special_tokens_map = checkpoint.optional_config("special_tokens_map.json").await?;
        let class = match file.get::<String>("tokenizer_class")?.as_deref().map(|name| name.trim_end_matches("Fast")) {
            Some("GPT2Tokenizer") => TokenizerClass::Gpt2,
            Some("LlamaTokenizer") => TokenizerClass::Llama,
            Some("Qwen2Tokenizer") => TokenizerClass::Qwen2,
            _ => TokenizerClass::Other,
        };
        let mut config = Self {
            file: file.clone(),
            special_tokens_map: special_tokens_map.clone(),
            class,
            named_tokens: Vec::new(),
            extra_tokens: Vec::new(),
            added_tokens: Vec::new(),
        };
        for (name, text) in class.default_tokens() {
            config.set_named(name, Some(AddedToken::from(*text, true)));
        }
        config.read_special_tokens(&file)?;

        // transformers reads the older files only if the config has no `added_tokens_decoder`.
        if let Some(decoder) = file.get::<BTreeMap<String, TokenEntry>>("added_tokens_decoder")? {
            let mut by_id = BTreeMap::new();
            for (id, entry) in decoder {
                let not_an_id = |_| file.refuse("added_tokens_decoder", format!("has the key {id:?}, which is no id"));
                by_id.insert(id.parse::<u32>().map_err(not_an_id)?, entry.into_token(false));
            }
            config.added_tokens = by_id.into_values().collect();
        } else {
            config.read_special_tokens(&special_tokens_map)?;
            config.read_added_tokens_file(&checkpoint.optional_config("added_tokens.json").await?)?;
        }
        Ok(config)
    }

    /// The text of the special token called `name`.
    pub fn named(&self, name: &str) -> Option<&str> {
        self.named_tokens.iter().find(|(key, _)| key == name).map(|(_, token)| token.content.as_str())
    }

    /// Every token that either file calls `eos_token` or `eot_token`, even where the other file overrides it.
    pub fn end_tokens(&self) -> Result<Vec<String>> {
        let mut tokens = Vec::new();
        for name in ["eos_token", "eot_token"] {
            tokens.extend(self.named(name).map(String::from));
            for file in [&self.file, &self.special_tokens_map] {
                tokens.extend(file.get::<TokenEntry>(name)?.map(|entry| entry.into_token(true).content));
            }
        }
        Ok(tokens)
    }

    /// Takes the special tokens of `file`, whose named ones replace those that were read before.
    fn read_special_tokens(&mut self, file: &Config) -> Result<()> {
        let Value::Object(entries) = Value::from(file.clone()) else { return Ok(()) };
        for (key, value) in &entries {
            // Switches such as `add_bos_token` end in `_token` too.
            let is_model_specific = key.ends_with("_token") && (value.is_string() || value.get("content").is_some());
            if STANDARD_NAMES.contains(&key.as_str()) || is_model_specific {
                self.set_named(key, file.get::<TokenEntry>(key)?.map(|entry| entry.into_token(true)));
            }
        }
        for key in ["additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"] {
            match file.get::<ExtraTokens>(key)? {
                // transformers ignores the older key in special_tokens_map.json if the config has such a list.
                Some(ExtraTokens::Unnamed(_))
                    if key == "additional_special_tokens" && !self.extra_tokens.is_empty() => {}
                Some(ExtraTokens::Unnamed(entries)) => {
                    self.extra_tokens.extend(entries.into_iter().map(|entry| entry.into_token(true)));
                }
                Some(ExtraTokens::Named(entries)) => {
                    for (name, entry) in entries {
                        self.set_named(&name, Some(entry.into_token(true)));
                    }
                }
                None => {}
            }
        }
        let mut seen = HashSet::new();
        self.extra_tokens.retain(|token| seen.insert(token.content.clone()));
        Ok(())
    }

    fn set_named(&mut self, name: &str, token: Option<AddedToken>) {
        self.named_tokens.retain(|(key, _)| key != name);
        self.named_tokens.extend(token.map(|token| (name.into(), token)));
    }

    /// Reads `added_tokens.json`, which maps each token to its id and does not say which are special.
    fn read_added_tokens_file(&mut self, file: &Config) -> Result<()> {
        let Value::Object(entries) = Value::from(file.clone()) else { return Ok(()) };
        let special = self.named_tokens.iter().map(|(_, token)| token).chain(&self.extra_tokens);
        let special: HashSet<&str> = special.map(|token| token.content.as_str()).collect();
        let mut by_id = BTreeMap::new();
        for text in entries.keys() {
            by_id.insert(file.require::<u32>(text)?, AddedToken::from(text, special.contains(text.as_str())));
        }
        self.added_tokens = by_id.into_values().collect();
        Ok(())
    }
}

/// A token as these files write it.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or an object with `content`")]
pub enum TokenEntry {
    Plain(String),
    Described {
        content: String,
        #[serde(default)]
        single_word: bool,
        #[serde(default)]
        lstrip: bool,
        #[serde(default)]
        rstrip: bool,
        #[serde(default)]
        special: bool,
        normalized: Option<bool>,
    },
}

impl TokenEntry {
    /// The token, which is special if the entry says so or if `is_special` is set.
    pub fn into_token(self, is_special: bool) -> AddedToken {
        match self {
            Self::Plain(content) => AddedToken::from(content, is_special),
            Self::Described { content, single_word, lstrip, rstrip, special, normalized } => {
                let special = special || is_special;
                AddedToken { content, single_word, lstrip, rstrip, special, normalized: normalized.unwrap_or(!special) }
            }
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a list of tokens, or an object that gives each a name")]
enum ExtraTokens {
    Unnamed(Vec<TokenEntry>),
    Named(BTreeMap<String, TokenEntry>),
}
