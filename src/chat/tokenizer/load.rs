//! Builds a tokenizer from `tokenizer.json`, or from `vocab.json` and `merges.txt`.
//!
//! The `tokenizers` library trusts its input, and panics or runs out of memory on some damaged files. The JSON is
//! therefore checked here before the library sees it.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokenizers::models::bpe::BPE;
use tokenizers::normalizers::Precompiled;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{AddedToken, DecoderWrapper, ModelWrapper, NormalizerWrapper, PreTokenizerWrapper};

use super::config::{TokenEntry, TokenizerClass, TokenizerConfig};
use crate::chat::files;
use crate::printable::printable;
use crate::{Checkpoint, Error, Result};

/// The longest tokens in use, which are runs of spaces, have about 1,500 bytes.
const MAX_TOKEN_BYTES: usize = 4096;
/// Token ids index tables, so a huge one would cost memory.
const MAX_TOKEN_ID: u64 = 1 << 24;
/// The most that the normaliser, the pre-tokenizer or the decoder may lengthen a text, as a factor.
const MAX_GROWTH: usize = 32;
/// The most steps that each of those three may have.
const MAX_STEPS: usize = 64;

/// How Qwen's tokenizers split a text into words.
const QWEN2_WORD_PATTERN: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// The tokens that surround a document, such as the beginning-of-text token.
#[derive(Default)]
pub struct DocumentFrame {
    pub prefix: Vec<u32>,
    pub suffix: Vec<u32>,
    /// In a pair of texts, these tokens stand between the two.
    pub separator: Vec<u32>,
    /// Whether the second text of a pair has the token type 1.
    pub has_token_types: bool,
}

/// A tokenizer without a post-processor, truncation or padding, and what its post-processor would add.
pub struct Loaded {
    pub tokenizer: tokenizers::Tokenizer,
    pub frame: DocumentFrame,
}

/// Reads the checkpoint's tokenizer, if it has one.
pub async fn load(checkpoint: &Checkpoint) -> Result<Option<Loaded>> {
    if let Some(text) = files::text(checkpoint, "tokenizer.json").await? {
        let config = TokenizerConfig::load(checkpoint).await?;
        let mut description = parse_object("tokenizer.json", &text)?;
        apply_class(&mut description, &config)?;
        let mut loaded = build(description).map_err(invalid("tokenizer.json"))?;
        configure(&mut loaded.tokenizer, &config)?;
        return Ok(Some(loaded));
    }

    let Some(vocab) = files::text(checkpoint, "vocab.json").await? else { return Ok(None) };
    let Some(merges) = files::text(checkpoint, "merges.txt").await? else {
        return Err(Error::Checkpoint("vocab.json needs merges.txt beside it, or else a tokenizer.json".into()));
    };
    let mut config = TokenizerConfig::load(checkpoint).await?;
    if !config.file.has("tokenizer_class") {
        let model_type = checkpoint.optional_config("config.json").await?.or("model_type", String::new())?;
        if model_type.starts_with("qwen") {
            config.class = TokenizerClass::Qwen2;
        }
    }
    let description = describe_byte_level_bpe(parse_object("vocab.json", &vocab)?, &merges, &config)?;
    let mut loaded = build(description).map_err(invalid("vocab.json with merges.txt"))?;
    configure(&mut loaded.tokenizer, &config)?;
    // transformers obeys these two switches only if there is no tokenizer.json.
    let frame = &mut loaded.frame;
    for (switch, name, ids) in
        [("add_bos_token", "bos_token", &mut frame.prefix), ("add_eos_token", "eos_token", &mut frame.suffix)]
    {
        if config.file.or(switch, false)? {
            ids.extend(config.named(name).and_then(|text| loaded.tokenizer.token_to_id(text)));
        }
    }
    Ok(Some(loaded))
}

/// Builds the tokenizer that the text of a `tokenizer.json` describes by itself.
#[cfg(test)]
pub fn parse(text: &str) -> Result<Loaded> {
    build(parse_object("tokenizer.json", text)?).map_err(invalid("tokenizer.json"))
}

fn parse_object(file: &str, text: &str) -> Result<Value> {
    let entries: serde_json::Map<String, Value> =
        serde_json::from_str(text).map_err(|cause| invalid(file)(cause.into()))?;
    Ok(entries.into())
}

fn invalid(file: &str) -> impl FnOnce(tokenizers::Error) -> Error {
    move |cause| Error::Checkpoint(format!("{file} is not a valid tokenizer: {}", printable(cause)))
}

/// The `tokenizer.json` that transformers makes of a vocabulary and its merges.
fn describe_byte_level_bpe(vocab: Value, merges: &str, config: &TokenizerConfig) -> Result<Value> {
    let Some(pre_tokenizer) = byte_level_pre_tokenizer(config.class, config.file.or("add_prefix_space", false)?) else {
        let problem = "must be GPT2Tokenizer or Qwen2Tokenizer if there is no tokenizer.json, since vocab.json does not \
                       say how text is split; transformers' `save_pretrained` writes a tokenizer.json";
        return Err(config.file.refuse("tokenizer_class", problem));
    };
    let merges: Vec<&str> = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
    let mut description = json!({
        "normalizer": (config.class == TokenizerClass::Qwen2).then(|| json!({"type": "NFC"})),
        "pre_tokenizer": pre_tokenizer,
        "model": {"type": "BPE", "merges": merges},
        "decoder": ByteLevel::default(),
    });
    description["model"]["vocab"] = vocab;
    Ok(description)
}

/// The pre-tokenizer that transformers gives to a byte-level class.
fn byte_level_pre_tokenizer(class: TokenizerClass, add_prefix_space: bool) -> Option<Value> {
    match class {
        TokenizerClass::Gpt2 => Some(json!(ByteLevel::new(add_prefix_space, false, true))),
        TokenizerClass::Qwen2 => {
            let pattern = json!({"Regex": QWEN2_WORD_PATTERN});
            let words = json!({"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": false});
            Some(json!({"type": "Sequence", "pretokenizers": [words, ByteLevel::new(add_prefix_space, false, false)]}))
        }
        TokenizerClass::Llama | TokenizerClass::Other => None,
    }
}

/// Applies the settings that transformers lets `tokenizer_config.json` override for the tokenizer's class.
fn apply_class(description: &mut Value, config: &TokenizerConfig) -> Result<()> {
    if config.class == TokenizerClass::Other {
        return Ok(());
    }
    let add_prefix_space = config.file.get::<bool>("add_prefix_space")?;
    if config.class != TokenizerClass::Llama {
        // The model was trained with the file's pre-tokenizer, so that stays unless the config contradicts it.
        let mut steps = Vec::new();
        collect_steps(&description["pre_tokenizer"], &mut steps);
        let file_adds_space = steps.iter().any(|step| step["add_prefix_space"] == true);
        if add_prefix_space == Some(!file_adds_space) {
            description["pre_tokenizer"] = byte_level_pre_tokenizer(config.class, !file_adds_space).into();
        }
        return Ok(());
    }
    // Many byte-level tokenizers name Llama's class. Only SentencePiece ones get its pipeline.
    if description["model"]["byte_fallback"] != true {
        return Ok(());
    }
    let add_prefix_space = add_prefix_space.unwrap_or(true);
    let prepend_scheme = match (add_prefix_space, config.file.or("legacy", false)?) {
        (false, _) => "never",
        (true, false) => "first",
        (true, true) => "always",
    };
    let mut decoders = vec![
        json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "}),
        json!({"type": "ByteFallback"}),
        json!({"type": "Fuse"}),
    ];
    if add_prefix_space {
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    description["normalizer"] = Value::Null;
    description["pre_tokenizer"] =
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": false});
    description["decoder"] = json!({"type": "Sequence", "decoders": decoders});
    Ok(())
}

fn build(mut description: Value) -> tokenizers::Result<Loaded> {
    let mut model = description["model"].take();
    check_model(&model)?;
    // Dropout is for training. It would give one text different tokens each time.
    if let Some(dropout) = model.get_mut("dropout") {
        *dropout = Value::Null;
    }
    super::catch_panic(|| {
        // Going through `ModelWrapper` copies the whole vocabulary once more, so the usual model goes directly.
        let model =
            if model["type"] == "BPE" { BPE::deserialize(&model)?.into() } else { ModelWrapper::deserialize(&model)? };
        let mut tokenizer = tokenizers::Tokenizer::new(model);
        tokenizer.with_normalizer(component::<NormalizerWrapper>(&description, "normalizer")?)?;
        tokenizer.with_pre_tokenizer(component::<PreTokenizerWrapper>(&description, "pre_tokenizer")?);
        tokenizer.with_decoder(component::<DecoderWrapper>(&description, "decoder")?);
        let added = Option::<Vec<TokenEntry>>::deserialize(&description["added_tokens"])?.unwrap_or_default();
        add_tokens(&mut tokenizer, added.into_iter().map(|entry| entry.into_token(false)).collect())?;

        let mut frame = DocumentFrame::default();
        read_frame(&description["post_processor"], &mut frame)?;
        Ok(Loaded { tokenizer, frame })
    })
}

fn configure(tokenizer: &mut tokenizers::Tokenizer, config: &TokenizerConfig) -> Result<()> {
    tokenizer.set_encode_special_tokens(config.file.or("split_special_tokens", false)?);
    add_configured_tokens(tokenizer, config).map_err(invalid("tokenizer_config.json"))
}

/// Adds the tokens that only the config lists. As in transformers, a new token takes the next free id.
fn add_configured_tokens(tokenizer: &mut tokenizers::Tokenizer, config: &TokenizerConfig) -> tokenizers::Result<()> {
    add_tokens(tokenizer, config.added_tokens.clone())?;
    let added = tokenizer.get_added_vocabulary();
    let mut tokens = Vec::new();
    for (name, token) in &config.named_tokens {
        let is_default = config.class.default_tokens().contains(&(name.as_str(), token.content.as_str()));
        match added.get_vocab().get(&token.content) {
            Some(id) => tokens.push(added.get_added_tokens_decoder()[id].clone().special(true)),
            // The model has no embedding for a token that only the class's defaults name.
            None if is_default && tokenizer.token_to_id(&token.content).is_none() => {}
            None => tokens.push(token.clone()),
        }
    }
    tokens.extend(config.extra_tokens.iter().filter(|token| !added.get_vocab().contains_key(&token.content)).cloned());
    add_tokens(tokenizer, tokens)
}

fn add_tokens(tokenizer: &mut tokenizers::Tokenizer, tokens: Vec<AddedToken>) -> tokenizers::Result<()> {
    for token in &tokens {
        check_token(&token.content)?;
    }
    if !tokens.is_empty() {
        super::catch_panic(|| tokenizer.add_tokens(tokens))?;
    }
    Ok(())
}

fn check_token(text: &str) -> tokenizers::Result<()> {
    if text.len() > MAX_TOKEN_BYTES {
        return Err(format!("a token has {} bytes; the limit is {MAX_TOKEN_BYTES}", text.len()).into());
    }
    Ok(())
}

fn check_model(model: &Value) -> tokenizers::Result<()> {
    let mut longest_token = 0;
    match &model["vocab"] {
        Value::Object(vocab) => {
            for (text, id) in vocab {
                check_token(text)?;
                longest_token = longest_token.max(text.len());
                if id.as_u64().is_none_or(|id| id >= MAX_TOKEN_ID) {
                    return Err(format!("the id of {text:?} must be a whole number below {MAX_TOKEN_ID}").into());
                }
            }
        }
        // A Unigram model lists pairs of a token and its score.
        Value::Array(vocab) => vocab.iter().filter_map(|entry| entry[0].as_str()).try_for_each(check_token)?,
        _ => return Err("`model.vocab` is missing".into()),
    }

    let prefix_bytes = model["continuing_subword_prefix"].as_str().map_or(0, str::len);
    for merge in model["merges"].as_array().into_iter().flatten() {
        let pair = match merge {
            Value::String(line) => line.split_once(' '),
            pair => pair[0].as_str().zip(pair[1].as_str()),
        };
        let Some((left, right)) = pair else { continue };
        if right.get(prefix_bytes..).is_none_or(|rest| left.len() + rest.len() > longest_token) {
            return Err(format!("the merge of {left:?} and {right:?} is not in the vocabulary").into());
        }
    }
    Ok(())
}

/// Reads the normaliser, the pre-tokenizer or the decoder.
fn component<T: DeserializeOwned>(description: &Value, key: &str) -> tokenizers::Result<Option<T>> {
    let mut steps = Vec::new();
    collect_steps(&description[key], &mut steps);
    if steps.len() > MAX_STEPS {
        return Err(format!("`{key}` has {} steps; the limit is {MAX_STEPS}", steps.len()).into());
    }
    let mut growth = 1;
    for step in steps {
        growth *= check_step(step).map_err(|cause| format!("`{key}`: {cause}"))?.min(MAX_GROWTH + 1);
        if growth > MAX_GROWTH {
            return Err(format!("`{key}` can make a text more than {MAX_GROWTH} times as long").into());
        }
    }
    Option::<T>::deserialize(&description[key]).map_err(|cause| format!("`{key}`: {cause}").into())
}

/// Flattens nested `Sequence`s.
fn collect_steps<'a>(component: &'a Value, steps: &mut Vec<&'a Value>) {
    match ["normalizers", "pretokenizers", "decoders"].iter().find_map(|key| component[key].as_array()) {
        Some(children) => children.iter().for_each(|child| collect_steps(child, steps)),
        None => steps.push(component),
    }
}

/// Refuses the settings on which the library panics, and returns the factor by which the step can lengthen a text.
fn check_step(step: &Value) -> tokenizers::Result<usize> {
    let bytes = |value: &Value| value.as_str().map_or(1, str::len).max(1);
    if step["type"] == "Precompiled" {
        serde_json::from_str::<Precompiled>(&step.to_string())?;
    } else if step["type"] == "FixedLength" && step["length"] == 0 {
        return Err("`length` must be at least 1".into());
    } else if step["stop"].as_u64().is_some_and(|count| count > 0) {
        return Err("stripping the ends of tokens is not supported".into());
    } else if step["pattern"]["String"] == "" || step["pattern"]["Regex"] == "" {
        return Err("`pattern` is empty".into());
    } else if step["type"] == "ByteLevel" {
        return Ok(2);
    } else if step.get("pattern").is_some() {
        return Ok(bytes(&step["content"]).div_ceil(bytes(&step["pattern"]["String"])));
    }
    Ok(bytes(&step["prepend"]))
}

/// Adds to `frame` the tokens that a post-processor puts around a single text, and between a pair.
fn read_frame(processor: &Value, frame: &mut DocumentFrame) -> tokenizers::Result<()> {
    let (mut prefix, mut suffix) = (Vec::new(), Vec::new());
    let ids_of = |name: &str| {
        Vec::<u32>::deserialize(&processor["special_tokens"][name]["ids"])
            .map_err(|_| format!("`post_processor` gives no ids for {name:?}"))
    };
    if let Some(steps) = processor["processors"].as_array() {
        return steps.iter().try_for_each(|step| read_frame(step, frame));
    } else if let Some(pieces) = processor["single"].as_array() {
        let mut is_after_text = false;
        for piece in pieces {
            let Some(name) = piece["SpecialToken"]["id"].as_str() else {
                is_after_text = true;
                continue;
            };
            let ids = ids_of(name)?;
            if is_after_text {
                suffix.extend(ids)
            } else {
                prefix.extend(ids)
            }
            if prefix.len() + suffix.len() > MAX_STEPS {
                return Err(format!("`post_processor` adds more than {MAX_STEPS} tokens").into());
            }
        }
        let pair = processor["pair"].as_array().into_iter().flatten().take(MAX_STEPS);
        let after_first = pair.clone().skip_while(|piece| piece.get("Sequence").is_none()).skip(1);
        for name in after_first.map_while(|piece| piece["SpecialToken"]["id"].as_str()) {
            frame.separator.extend(ids_of(name)?.into_iter().take(MAX_STEPS));
        }
        frame.has_token_types = pair.into_iter().any(|piece| piece["Sequence"]["type_id"] == 1);
    } else if processor.get("cls").is_some() {
        prefix.push(u32::deserialize(&processor["cls"][1])?);
        suffix.push(u32::deserialize(&processor["sep"][1])?);
        frame.has_token_types = processor["type"] == "BertProcessing";
        frame.separator = suffix.repeat(if frame.has_token_types { 1 } else { 2 });
    } else if !processor.is_null() && processor["type"] != "ByteLevel" {
        return Err("`post_processor` is of an unknown type".into());
    }
    frame.prefix.splice(..0, prefix);
    frame.suffix.extend(suffix);
    Ok(())
}
