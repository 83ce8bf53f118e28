//! Turns texts into a pooling model's inputs, as sentence-transformers does.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::{EmbedOptions, RerankOptions, Task};
use crate::chat::{DocumentFrame, Tokenizer};
use crate::engine::{PoolingEngine, PoolingInput, PoolingShape};
use crate::printable::printable;
use crate::{Checkpoint, EngineOptions, Error, Result};

const TRANSFORMER_FILE: &str = "sentence_bert_config.json";

/// The text side of a pooling model.
#[derive(Clone)]
pub struct Preprocessor {
    pub shape: PoolingShape,
    tokenizer: Tokenizer,
    lowercases: bool,
    /// The instructions that may go before a text, by their names.
    prompts: BTreeMap<String, String>,
    default_prompt_name: Option<String>,
}

impl Preprocessor {
    /// Refuses a model that no device could load, and reads neither its weights nor its tokenizer.
    pub async fn inspect(checkpoint: &Checkpoint, options: &EngineOptions) -> Result<PoolingShape> {
        let of_model = checkpoint.optional_config(TRANSFORMER_FILE).await?.get::<f64>("max_seq_length")?;
        // A tokenizer without a limit states 1e30.
        let of_tokenizer = checkpoint.optional_config("tokenizer_config.json").await?.get("model_max_length")?;
        let usual_context = of_model.or(of_tokenizer).map_or(usize::MAX, |tokens| tokens as usize);
        PoolingEngine::inspect(checkpoint, options, usual_context).await
    }

    /// Reads the checkpoint's text files and the headers of its tensors.
    pub async fn load(checkpoint: &Checkpoint, options: &EngineOptions) -> Result<Self> {
        let transformer = checkpoint.optional_config(TRANSFORMER_FILE).await?;
        let pipeline = checkpoint.optional_config("config_sentence_transformers.json").await?;
        let prompts = pipeline.or("prompts", BTreeMap::<String, Option<String>>::new())?;
        Ok(Self {
            shape: Self::inspect(checkpoint, options).await?,
            tokenizer: Tokenizer::load(checkpoint).await?,
            lowercases: transformer.or("do_lower_case", false)?,
            prompts: prompts.into_iter().map(|(name, prompt)| (name, prompt.unwrap_or_default())).collect(),
            default_prompt_name: pipeline.get("default_prompt_name")?,
        })
    }

    pub fn task(&self) -> Task {
        if self.shape.is_cross_encoder { Task::Rerank } else { Task::Embed }
    }

    /// Prepares a text to embed. `index` is its place among the texts, for an error to name.
    pub fn text(&self, index: usize, text: &str, options: &EmbedOptions) -> Result<PoolingInput> {
        let DocumentFrame { prefix, suffix, .. } = self.tokenizer.frame();
        let prompt = self.prompt(options.prompt_name.as_deref())?;
        let room = self.room(prefix.len() + suffix.len())?;
        let (ids, count) = self.encode(&format!("{prompt}{text}"), room)?;
        if count > room && !options.truncate {
            return Err(self.too_long(format!("input[{index}]"), count - room));
        }
        let prompt_tokens = if prompt.is_empty() { 0 } else { prefix.len() + self.encode(prompt, 0)?.1 };
        Ok(PoolingInput { prompt_tokens, ..self.ids(index, [&prefix[..], &ids, suffix].concat(), options)? })
    }

    /// Prepares tokens to embed as they are.
    pub fn ids(&self, index: usize, mut ids: Vec<u32>, options: &EmbedOptions) -> Result<PoolingInput> {
        if self.shape.is_cross_encoder {
            return Err(Error::request("this model is a reranker, and makes no embeddings"));
        }
        if ids.len() > self.shape.context && !options.truncate {
            return Err(self.too_long(format!("input[{index}]"), ids.len() - self.shape.context));
        }
        ids.truncate(self.shape.context);
        let input = PoolingInput::new(ids, options.dimensions.unwrap_or(self.shape.width));
        self.shape.check(&input).map(|()| input)
    }

    /// Prepares `query` beside each of the documents.
    pub fn pairs(
        &self,
        query: &str,
        documents: &[impl AsRef<str>],
        options: &RerankOptions,
    ) -> Result<Vec<PoolingInput>> {
        if !self.shape.is_cross_encoder {
            return Err(Error::request("this model makes embeddings; reranking needs a cross-encoder"));
        }
        let DocumentFrame { prefix, suffix, separator, has_token_types } = self.tokenizer.frame();
        let room = self.room(prefix.len() + separator.len() + suffix.len())?;
        let (query, query_count) = self.encode(&format!("{}{query}", self.prompt(None)?), room)?;
        let pair = |(index, document): (usize, &str)| {
            let (document, count) = self.encode(document, room)?;
            if query_count + count > room && !options.truncate {
                return Err(self.too_long(format!("documents[{index}]"), query_count + count - room));
            }
            let [first, second] = longest_first([query_count, count], room);
            let ids = [prefix, &query[..first], separator, &document[..second], suffix].concat();
            let second_type_from = if *has_token_types { prefix.len() + first + separator.len() } else { usize::MAX };
            let input = PoolingInput { second_type_from, ..PoolingInput::new(ids, 1) };
            self.shape.check(&input).map(|()| input)
        };
        documents.iter().map(AsRef::as_ref).enumerate().map(pair).collect()
    }

    fn prompt(&self, name: Option<&str>) -> Result<&str> {
        let Some(name) = name.or(self.default_prompt_name.as_deref()) else { return Ok("") };
        self.prompts.get(name).map(String::as_str).ok_or_else(|| {
            let known = printable(format_args!("{:?}", Vec::from_iter(self.prompts.keys())));
            Error::invalid_param("prompt_name", format!("is not among the model's prompts, which are {known}"))
        })
    }

    fn encode(&self, text: &str, limit: usize) -> Result<(Vec<u32>, usize)> {
        let text = if self.lowercases { Cow::Owned(text.to_lowercase()) } else { Cow::Borrowed(text) };
        self.tokenizer.encode_start(&text, limit)
    }

    /// Returns the tokens that the context leaves for text.
    fn room(&self, special_tokens: usize) -> Result<usize> {
        let context = self.shape.context;
        context.checked_sub(special_tokens).ok_or_else(|| Error::context_overflow_at_least(special_tokens, context))
    }

    fn too_long(&self, path: String, excess: usize) -> Error {
        let (context, together) =
            (self.shape.context, if self.shape.is_cross_encoder { " with the query" } else { "" });
        let problem =
            format!("is too long: it has {} tokens{together} and the model takes {context}", context + excess);
        Error::invalid_param(path, format!("{problem}; shorten it, or set `truncate` to have it cut"))
    }
}

/// Returns how many tokens of each text to keep. The shorter text is cut only once it is as long as the other.
fn longest_first([first, second]: [usize; 2], room: usize) -> [usize; 2] {
    let shorter = first.min(second).min(room / 2);
    let longer = first.max(second).min(room - shorter);
    if first > second { [longer, shorter] } else { [shorter, longer] }
}
