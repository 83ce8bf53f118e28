//! A checkpoint's chat template, rendered as transformers' `apply_chat_template` renders it.

mod jinja;
mod python;
#[cfg(test)]
mod tests;
mod tojson;

use minijinja::Environment;
use minijinja::value::Serde;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::calls::CallFormat;
use super::files::{self, SpecialToken};
use super::reply::THINK_OPEN;
use super::{Conversation, Message};
use crate::weights::printable;
use crate::{Checkpoint, Error, Result};

const DEFAULT: &str = "default";
/// The name of the template that some checkpoints keep for conversations with tools.
const TOOL_USE: &str = "tool_use";

const SPECIAL_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// Turns a conversation into the text of a prompt.
#[derive(Debug)]
pub struct Template {
    environment: Environment<'static>,
    special_tokens: Map<String, Value>,
    /// `None` if it does not show the model its tools.
    pub(super) call_format: Option<CallFormat>,
    /// Whether it knows of `<think>`.
    pub(super) has_reasoning: bool,
}

impl Template {
    /// Reads the first there is of `chat_template.jinja`, and `chat_template` in `tokenizer_config.json` or in
    /// `chat_template.json`. It needs no tokenizer.
    pub async fn load(checkpoint: &Checkpoint) -> Result<Self> {
        let mut environment = jinja::environment()?;
        let (mut call_format, mut has_reasoning) = (None, false);
        for Named { name, template } in sources(checkpoint).await? {
            if name == DEFAULT || name == TOOL_USE {
                call_format = call_format.or(CallFormat::of_template(&template));
                has_reasoning |= template.contains(THINK_OPEN);
                jinja::add(&mut environment, name, &template)?;
            }
        }
        Ok(Self { environment, special_tokens: special_tokens(checkpoint).await?, call_format, has_reasoning })
    }

    /// The prompt. A template that refuses the conversation gives [`Error::Template`] with its own message, and one
    /// that runs away is stopped.
    pub fn render(&self, conversation: &Conversation) -> Result<String> {
        if conversation.messages.is_empty() {
            return Err(Error::request("the conversation has no messages"));
        }
        let has_tools = !conversation.tools.is_empty();
        let for_tools = self.environment.get_template(TOOL_USE).ok().filter(|_| has_tools);
        let template = for_tools.or_else(|| self.environment.get_template(DEFAULT).ok());
        let missing = || Error::Template(format!("none of the checkpoint's chat templates is named `{DEFAULT}`"));
        template.ok_or_else(missing)?.render(Serde(&self.variables(conversation)?)).map_err(jinja::explain)
    }

    /// Whether the template's code mentions the variable `name`, so that setting it can change the prompt.
    pub fn reads_variable(&self, name: &str) -> bool {
        self.environment.templates().any(|(_, template)| template.source().contains(name))
    }

    fn variables(&self, conversation: &Conversation) -> Result<Map<String, Value>> {
        let tools = Some(conversation.tools.clone()).filter(|tools| !tools.is_empty());
        let mut variables = self.special_tokens.clone();
        variables.insert("documents".into(), Value::Null);
        if let Some(thinking) = conversation.thinking {
            variables.insert("enable_thinking".into(), thinking.into());
        }
        variables.extend(conversation.variables.clone());
        for (name, value) in [
            ("messages", conversation.messages.iter().map(message).collect::<Value>()),
            ("tools", tools.into()),
            ("add_generation_prompt", conversation.add_generation_prompt.into()),
        ] {
            if variables.insert(name.into(), value).is_some() {
                return Err(Error::request(format!("`{name}` is part of the request, not a template variable to set")));
            }
        }
        Ok(variables)
    }
}

fn message(message: &Message) -> Value {
    let mut entries = Map::new();
    entries.insert("role".into(), serde_json::json!(message.role));
    entries.insert("content".into(), message.content.as_str().into());
    if let Some(reasoning) = &message.reasoning {
        // Families differ in what they call it.
        entries.extend(["reasoning_content", "thinking"].map(|key| (key.into(), reasoning.as_str().into())));
    }
    entries.extend(message.extra.clone());
    entries.into()
}

#[derive(Deserialize)]
struct Named {
    name: String,
    template: String,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or a list of objects with `name` and `template`")]
enum Sources {
    One(String),
    Several(Vec<Named>),
}

async fn sources(checkpoint: &Checkpoint) -> Result<Vec<Named>> {
    let mut found = files::text(checkpoint, "chat_template.jinja").await?.map(Sources::One);
    for file in ["tokenizer_config.json", "chat_template.json"] {
        if found.is_none() {
            found = files::json(checkpoint, file).await?.get("chat_template")?;
        }
    }
    match found {
        Some(Sources::One(template)) if template.trim().is_empty() => {
            Err(Error::Template(format!("the chat template of {} is empty", checkpoint.name())))
        }
        Some(Sources::One(template)) => Ok(vec![Named { name: DEFAULT.into(), template }]),
        Some(Sources::Several(named)) => Ok(named),
        None => Err(Error::Template(format!(
            "{} has no chat template; take an instruction-tuned model, or let this one continue plain text (run --raw)",
            printable(checkpoint.name())
        ))),
    }
}

/// The variables such as `bos_token`. One that the checkpoint lacks stays undefined, and so prints as nothing.
async fn special_tokens(checkpoint: &Checkpoint) -> Result<Map<String, Value>> {
    let mut variables = Map::new();
    for file in files::special_token_files(checkpoint).await? {
        for key in SPECIAL_TOKENS {
            if let Some(token) = file.get::<SpecialToken>(key)? {
                variables.entry(key).or_insert(token.into_text().into());
            }
        }
        let key = "additional_special_tokens";
        if let Some(tokens) = file.get::<Vec<SpecialToken>>(key)? {
            variables.entry(key).or_insert(tokens.into_iter().map(SpecialToken::into_text).collect());
        }
    }
    Ok(variables)
}
