//! The ways in which clients turn reasoning on or off, set its effort, and limit it.
//!
//! OpenAI, Anthropic, vLLM, SGLang, llama.cpp, Ollama and OpenRouter each have spellings of their own, and clients send
//! whichever they were written for. All are read, in every API.

use serde::Deserialize;
use serde_json::Value;

use super::json::{Object, deserialize, from_value, inside};
use crate::chat::Conversation;
use crate::printable::printable;
use crate::{Error, Result};

/// What a request says about reasoning.
#[derive(Debug, Default)]
pub struct Reasoning {
    enabled: Option<bool>,
    /// A level such as `low`, for the templates that know of levels.
    pub effort: Option<String>,
    /// The most tokens that the reasoning may take.
    pub budget: Option<usize>,
    /// Whether the response leaves the reasoning out.
    pub is_hidden: bool,
    /// The request's `chat_template_kwargs`.
    template_variables: Object,
}

#[derive(Deserialize)]
struct Params {
    enable_thinking: Option<bool>,
    /// A boolean or an effort.
    think: Option<Value>,
    /// A boolean or a [`ThinkingObject`].
    thinking: Option<Value>,
    /// A boolean or a [`ReasoningObject`].
    reasoning: Option<Value>,
    reasoning_effort: Option<String>,
    #[serde(alias = "thinking_token_budget", alias = "thinking_budget_tokens", alias = "max_thinking_tokens")]
    #[serde(alias = "reasoning_budget", alias = "reasoning_budget_tokens")]
    thinking_budget: Option<i64>,
    include_reasoning: Option<bool>,
    chat_template_kwargs: Option<Object>,
    #[serde(flatten)]
    rest: Object,
}

/// Anthropic's form, which DeepSeek and GLM take in chat completions too.
#[derive(Deserialize)]
#[serde(expecting = "a boolean or an object")]
struct ThinkingObject {
    #[serde(rename = "type")]
    kind: Option<ThinkingKind>,
    #[serde(alias = "budgetTokens")]
    budget_tokens: Option<i64>,
    /// GLM's switch for dropping earlier turns' reasoning, which its template takes under the same name.
    clear_thinking: Option<bool>,
    #[serde(flatten)]
    rest: Object,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum ThinkingKind {
    Enabled,
    Adaptive,
    BetweenTools,
    Disabled,
}

/// The form of OpenAI's responses, with OpenRouter's additions.
#[derive(Deserialize)]
#[serde(expecting = "a boolean or an object")]
struct ReasoningObject {
    effort: Option<String>,
    enabled: Option<bool>,
    max_tokens: Option<i64>,
    exclude: Option<bool>,
    #[serde(flatten)]
    rest: Object,
}

/// These keys only advise how to show the reasoning, or how much of it to keep. It always comes in full.
const ADVISORY_KEYS: [&str; 4] = ["display", "summary", "generate_summary", "context"];

impl Reasoning {
    /// Reads its parameters from the keys of a request, and returns the others.
    pub fn read(keys: Object) -> Result<(Self, Object)> {
        let params: Params = deserialize(Value::Object(keys))?;
        let mut this = Self {
            effort: params.reasoning_effort,
            is_hidden: params.include_reasoning == Some(false),
            template_variables: params.chat_template_kwargs.unwrap_or_default(),
            ..Self::default()
        };
        this.switch(params.enable_thinking, "enable_thinking")?;
        this.limit(params.thinking_budget, "thinking_budget")?;
        match params.think {
            Some(Value::String(effort)) => this.effort = this.effort.or(Some(effort)),
            Some(other) => this.switch(Some(from_value(other, "think")?), "think")?,
            None => {}
        }
        match params.thinking {
            Some(Value::Bool(enabled)) => this.switch(Some(enabled), "thinking")?,
            Some(other) => this.read_thinking(from_value(other, "thinking")?).map_err(inside("thinking"))?,
            None => {}
        }
        match params.reasoning {
            Some(Value::Bool(enabled)) => this.switch(Some(enabled), "reasoning")?,
            Some(other) => this.read_reasoning(from_value(other, "reasoning")?).map_err(inside("reasoning"))?,
            None => {}
        }
        this.read_template_variables().map_err(inside("chat_template_kwargs"))?;
        Ok((this, params.rest))
    }

    /// Gives `conversation` the switch, the effort and the request's template variables.
    pub fn apply_to(&self, conversation: &mut Conversation) {
        // A budget of zero leaves no room to reason, and any effort but `none` asks for some.
        let by_budget = self.budget.map(|tokens| tokens > 0);
        let by_effort = self.effort.as_deref().map(|effort| effort != "none");
        conversation.thinking = self.enabled.or(by_effort).or(by_budget);
        conversation.variables.extend(self.template_variables.clone());
        if let Some(effort) = &self.effort {
            conversation.variables.entry("reasoning_effort").or_insert(effort.as_str().into());
        }
    }

    fn read_thinking(&mut self, thinking: ThinkingObject) -> Result<()> {
        self.switch(thinking.kind.map(|kind| kind != ThinkingKind::Disabled), "type")?;
        self.limit(thinking.budget_tokens, "budget_tokens")?;
        if let Some(clears) = thinking.clear_thinking {
            self.template_variables.entry("clear_thinking").or_insert(clears.into());
        }
        refuse_all_but_advice(&thinking.rest)
    }

    fn read_reasoning(&mut self, reasoning: ReasoningObject) -> Result<()> {
        self.switch(reasoning.enabled, "enabled")?;
        self.limit(reasoning.max_tokens, "max_tokens")?;
        self.effort = reasoning.effort.or(self.effort.take());
        self.is_hidden |= reasoning.exclude == Some(true);
        refuse_all_but_advice(&reasoning.rest)
    }

    /// Clients do not know which variable a template reads, so the usual ones count for every template. They are
    /// written for one model in particular, and so they override the request's other switches.
    fn read_template_variables(&mut self) -> Result<()> {
        let variables = &self.template_variables;
        let switch = ["enable_thinking", "thinking"].into_iter().find_map(|key| variables.get(key)?.as_bool());
        let effort = variables.get("reasoning_effort").and_then(Value::as_str).map(String::from);
        let budget = variables.get("thinking_budget").and_then(Value::as_i64);
        self.enabled = switch.or(self.enabled);
        self.effort = effort.or(self.effort.take());
        self.limit(budget, "thinking_budget")
    }

    fn switch(&mut self, enabled: Option<bool>, key: &str) -> Result<()> {
        if enabled.is_some() && self.enabled.is_some() && enabled != self.enabled {
            return Err(Error::invalid_param(key, "contradicts another parameter that turns reasoning on or off"));
        }
        self.enabled = enabled.or(self.enabled);
        Ok(())
    }

    /// The smallest of a request's budgets counts. A budget of -1 is none.
    fn limit(&mut self, tokens: Option<i64>, key: &str) -> Result<()> {
        let Some(tokens) = tokens.filter(|tokens| *tokens != -1) else { return Ok(()) };
        let tokens = usize::try_from(tokens).map_err(|_| Error::invalid_param(key, "must be -1, 0 or more"))?;
        self.budget = Some(self.budget.map_or(tokens, |known| known.min(tokens)));
        Ok(())
    }
}

fn refuse_all_but_advice(keys: &Object) -> Result<()> {
    for (key, value) in keys {
        let is_default = value.is_null() || (key == "mode" && value == "standard");
        if !is_default && !ADVISORY_KEYS.contains(&key.as_str()) {
            return Err(Error::invalid_param(printable(key), "is not supported"));
        }
    }
    Ok(())
}
