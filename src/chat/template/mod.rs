//! A checkpoint's chat template, rendered as transformers' `apply_chat_template` renders it.
//!
//! Loading finds the [`source`], [`rewrite`]s it for safety, compiles it with [`jinja`], and [`probe`]s what it can
//! show. Rendering [`marks`] the conversation's trusted tags, may [`adapt`] the messages to the template, runs it, and
//! takes the marks out again.

mod adapt;
mod adapt_calls;
mod effort;
mod jinja;
mod lexer;
mod marks;
mod probe;
mod python;
mod reasoning_parts;
mod rewrite;
mod source;
#[cfg(test)]
mod tests;
mod tojson;
mod values;

use effort::EffortLevels;
pub(super) use marks::{ControlTokens, Rendered};
use marks::{ConversationMarker, END_OF_CONTINUED_MESSAGE};
use minijinja::Environment;
use probe::{Gaps, THINKING_COMMANDS, ThinkingSwitch};
use serde_json::{Map, Value};
use source::{DEFAULT, Names, Source, TOOL_USE};

use super::calls::{self, CallFormat};
use super::reply::{ReasoningTags, harmony, is_tag};
use super::tokenizer::TokenizerConfig;
use super::{Conversation, Message, Role, Tokenizer};
use crate::{Checkpoint, Error, Result};

/// The fuel that any rendering may use. One unit pays for an instruction or for 64 bytes of text, so fuel limits time,
/// memory and output alike. A long conversation gets more, up to `MAX_FUEL`; see [`fuel_for`].
const BASE_FUEL: u64 = 1_000_000;
const MAX_FUEL: u64 = 100_000_000;
/// The fuel for each of the few dozen short conversations that are rendered at load time.
const PROBE_FUEL: u64 = 100_000;

/// Turns a conversation into the text of a prompt.
#[derive(Debug)]
pub struct Template {
    sources: Vec<Source>,
    environment: Environment<'static>,
    names: Names,
    /// The variables such as `bos_token`. One that the checkpoint lacks stays undefined, and so prints as nothing.
    special_tokens: Map<String, Value>,
    /// The added tokens that `tokenizer_config.json` declares to be tags, besides those that the template contains.
    declared_tags: Vec<String>,
    /// This is empty until the template is paired with a tokenizer.
    pub(super) controls: ControlTokens,
    gaps_without_tools: Gaps,
    gaps_with_tools: Gaps,
    thinking_switch: ThinkingSwitch,
    /// The format in which it writes calls, if that is a known one.
    pub(super) call_format: Option<CallFormat>,
    effort_levels: EffortLevels,
    /// Whether it shows earlier reasoning only as a part of a message's content.
    takes_reasoning_parts: bool,
    pub(super) reasoning_tags: ReasoningTags,
    /// Whether it knows of those tags.
    pub(super) has_reasoning: bool,
}

/// How far a conversation is changed to suit the template.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Adaptation {
    /// It is rendered as it is.
    None,
    /// Messages and documents that the template would refuse or leave out are rearranged.
    Messages,
    /// In addition, the tools are described in the system message unless the template's calls can be parsed. Calls,
    /// reasoning and its effort get the form that the template needs.
    MessagesAndTools,
}

impl Template {
    /// Reads the first there is of `chat_template.jinja`, and `chat_template` in `tokenizer_config.json` or in
    /// `chat_template.json`. A template named `tool_use` serves the conversations that have tools. It needs no
    /// tokenizer.
    pub async fn load(checkpoint: &Checkpoint) -> Result<Self> {
        Self::load_or_use(checkpoint, None).await
    }

    /// As [`Template::load`], with any `replacement` in the place of the checkpoint's own templates.
    pub(crate) async fn load_or_use(checkpoint: &Checkpoint, replacement: Option<&str>) -> Result<Self> {
        let sources = source::load(checkpoint, replacement).await?;
        let config = TokenizerConfig::load(checkpoint).await?;
        let named_tokens = config.named_tokens.iter().map(|(name, token)| (name.clone(), token.content.clone().into()));
        let mut special_tokens: Map<String, Value> = named_tokens.collect();
        if !config.extra_tokens.is_empty() {
            let tokens = config.extra_tokens.iter().map(|token| token.content.as_str());
            special_tokens.insert("additional_special_tokens".into(), tokens.collect());
        }
        let controls = ControlTokens::default();
        let call_format = sources.iter().rev().find_map(|source| CallFormat::of_template(&source.template));
        let all_sources: String = sources.iter().map(|source| source.template.as_str()).collect();
        let reasoning_tags = ReasoningTags::of_template(&all_sources, call_format);
        let mut template = Self {
            environment: compile(&sources, &controls)?,
            names: Names::of(&sources),
            special_tokens,
            declared_tags: config.file.or("chat_control_tokens", Vec::new())?,
            controls,
            gaps_without_tools: Gaps::default(),
            gaps_with_tools: Gaps::default(),
            thinking_switch: ThinkingSwitch::None,
            call_format,
            effort_levels: EffortLevels::default(),
            takes_reasoning_parts: false,
            reasoning_tags,
            // The first templates of Gemma 4 only remove reasoning, and so may lack its channel's name.
            has_reasoning: reasoning_tags != ReasoningTags::THINK || all_sources.contains(reasoning_tags.open),
            sources,
        };
        template.gaps_without_tools = template.probe_gaps(false);
        template.gaps_with_tools = template.probe_gaps(true);
        template.thinking_switch = template.probe_thinking_switch();
        template.effort_levels = template.probe_effort_levels();
        template.takes_reasoning_parts = template.probe_reasoning_parts();
        Ok(template)
    }

    /// Compiles the template again, so that it marks the control tokens of `tokenizer`.
    pub(super) fn paired_with(mut self, tokenizer: &Tokenizer) -> Result<Self> {
        let mut texts: Vec<String> = self.sources.iter().map(|source| source.template.clone()).collect();
        texts.extend(self.declared_tags.iter().cloned());
        texts.push(self.probe_samples());
        texts.push(self.probe_fallback_tags());
        if self.has_reasoning {
            texts.push(self.reasoning_tags.close.into());
        }
        self.controls = ControlTokens::new(tokenizer, &texts.join("\n"))?;
        self.environment = compile(&self.sources, &self.controls)?;
        Ok(self)
    }

    /// The prompt, as transformers renders it. A template that refuses the conversation gives [`Error::Template`] with
    /// its own message, and one that runs away is stopped.
    ///
    /// The text does not tell the template's special tokens from those that a message spells out, so take a prompt's
    /// ids from [`Chat::prepare`](super::Chat::prepare).
    pub fn render(&self, conversation: &Conversation) -> Result<String> {
        Ok(self.render_adapted(conversation, Adaptation::None)?.text)
    }

    /// The Jinja source of the default template.
    #[cfg(feature = "http")]
    pub(crate) fn source(&self) -> &str {
        self.sources.first().map_or("", |source| &source.template)
    }

    /// Whether the template's code reads a variable called `name`, so that setting it can change the prompt.
    pub fn reads_variable(&self, name: &str) -> bool {
        self.names.variables.contains(name)
    }

    /// Whether the model can reason before it answers, so that [`Conversation::thinking`] has an effect.
    pub fn can_reason(&self) -> bool {
        self.has_reasoning || self.thinking_switch != ThinkingSwitch::None
    }

    /// Makes `end_tokens` those that end the assistant's turn. The template must be paired with `tokenizer`.
    pub(super) fn correct_end_tokens(&self, tokenizer: &Tokenizer, end_tokens: &mut Vec<u32>) {
        end_tokens.extend(self.end_of_turn_token(tokenizer));
        let of_format = self.call_format.iter().flat_map(CallFormat::end_tokens);
        end_tokens.extend(of_format.filter_map(|text| tokenizer.id_of(text)).filter(|id| tokenizer.is_added(*id)));
        if self.call_format == Some(CallFormat::HARMONY) {
            // This ends each message of a turn but the last.
            end_tokens.retain(|id| Some(*id) != tokenizer.id_of(harmony::END));
        }
    }

    /// The control token that the template writes after an assistant's message.
    fn end_of_turn_token(&self, tokenizer: &Tokenizer) -> Option<u32> {
        let text = self.probe_text_after_reply()?;
        let spelling = &text[self.controls.find(&text).next().filter(|found| found.start() == 0)?.range()];
        // Outside Harmony, `<|end|>` is no tag.
        tokenizer.id_of(spelling).filter(|_| spelling == harmony::END || !is_tag(spelling))
    }

    pub(super) fn render_adapted(&self, conversation: &Conversation, adaptation: Adaptation) -> Result<Rendered> {
        let marker = ConversationMarker { controls: &self.controls, scramble_except: None };
        self.render_marked(marker.conversation(conversation)?, adaptation, MAX_FUEL)
    }

    /// Renders the conversation with its text scrambled. Any control token in the result is the template's own work.
    pub(super) fn render_scrambled(&self, conversation: &Conversation, adaptation: Adaptation) -> Result<Rendered> {
        let marker = ConversationMarker { controls: &self.controls, scramble_except: Some(&self.names.words) };
        self.render_marked(marker.conversation(conversation)?, adaptation, MAX_FUEL)
    }

    /// The prompt of a made-up conversation, which has nothing to mark, unless the template refuses it.
    fn render_probe(&self, conversation: &Conversation) -> Option<String> {
        Some(self.render_marked(conversation.clone(), Adaptation::None, PROBE_FUEL).ok()?.text)
    }

    fn render_marked(&self, mut conversation: Conversation, adaptation: Adaptation, max_fuel: u64) -> Result<Rendered> {
        let Some(last) = conversation.messages.last_mut() else {
            return Err(Error::request("the conversation has no messages"));
        };
        let continues = conversation.continue_final_message;
        if continues {
            if last.extra.contains_key("tool_calls") {
                return Err(Error::invalid_param(
                    "continue_final_message",
                    "cannot continue a message with tool calls",
                ));
            }
            // The space shows whether the template trims the message.
            last.content += &format!("{END_OF_CONTINUED_MESSAGE} ");
            conversation.add_generation_prompt = false;
        }
        self.set_thinking_switch(&mut conversation);
        let has_variable_switch = matches!(self.thinking_switch, ThinkingSwitch::Variable(_));
        let closes_reasoning = conversation.thinking == Some(false)
            && conversation.add_generation_prompt
            && self.has_reasoning
            && !has_variable_switch;

        let mut conversation = self.adapt(conversation, adaptation);
        if self.takes_reasoning_parts {
            reasoning_parts::show(&mut conversation.messages, adaptation == Adaptation::MessagesAndTools);
        }
        let mut prompt = self.run(conversation, max_fuel)?;
        if continues {
            cut_at_continued_message(&mut prompt)?;
        } else if closes_reasoning {
            self.close_reasoning(&mut prompt);
        }
        Ok(Rendered::from_marked(&prompt))
    }

    fn set_thinking_switch(&self, conversation: &mut Conversation) {
        let Some(thinks) = conversation.thinking else { return };
        match self.thinking_switch {
            ThinkingSwitch::Variable(name) => {
                conversation.variables.entry(name).or_insert(thinks.into());
            }
            ThinkingSwitch::Command => {
                // The last command counts, and the template removes it from the message.
                if let Some(message) = conversation.messages.iter_mut().rfind(|message| message.role == Role::User) {
                    message.content += &self.controls.mark_template_text(THINKING_COMMANDS[usize::from(thinks)]);
                }
            }
            ThinkingSwitch::None => {}
        }
    }

    /// Ends a marked prompt with an empty block of reasoning, unless the template has closed one itself.
    fn close_reasoning(&self, prompt: &mut String) {
        let ReasoningTags { open, close, empty_ending } = self.reasoning_tags;
        let [open, close, ending] = [open, close, empty_ending].map(|tag| self.controls.mark_template_text(tag));
        if prompt.trim_end().ends_with(&close) {
            return;
        }
        if prompt.trim_end().ends_with(&open) {
            prompt.truncate(prompt.trim_end().len());
        } else {
            *prompt += &open;
        }
        *prompt += &ending;
    }

    fn adapt(&self, mut conversation: Conversation, adaptation: Adaptation) -> Conversation {
        if adaptation == Adaptation::None {
            return conversation;
        }
        // The fallback asks for calls in the Hermes format, so it can also serve a template that writes this format.
        let hides_tools = self.call_format == Some(CallFormat::HERMES) && self.gaps_with_tools.tools;
        let needs_fallback = self.call_format.is_none() || (hides_tools && !conversation.tools.is_empty());
        if adaptation == Adaptation::MessagesAndTools && needs_fallback {
            conversation = calls::with_tools_as_text(&conversation);
        }
        if !self.reads_variable("documents") {
            adapt::show_documents_in_system_message(&mut conversation);
        }
        let gaps = if conversation.tools.is_empty() { &self.gaps_without_tools } else { &self.gaps_with_tools };
        if adaptation == Adaptation::Messages {
            conversation.messages = adapt::adapt_messages(conversation.messages, gaps);
            return conversation;
        }
        self.effort_levels.fit(&mut conversation);
        adapt_calls::adapt_tools(&mut conversation.tools, gaps);
        let messages = adapt::adapt_messages(adapt_calls::pair_results(conversation.messages, gaps), gaps);
        conversation.messages = adapt_calls::place_text_of_calls(messages, gaps);
        conversation
    }

    /// Runs the compiled template on a marked conversation.
    fn run(&self, conversation: Conversation, max_fuel: u64) -> Result<String> {
        let has_own_template = !conversation.tools.is_empty() && self.environment.get_template(TOOL_USE).is_ok();
        let name = if has_own_template { TOOL_USE } else { DEFAULT };
        let message_count = conversation.messages.len() as u64;
        let (variables, extent) = values::from_json(self.variables(conversation)?.into());

        // Fuel is a setting of the environment, whose clones share the compiled templates.
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(fuel_for(extent.bytes, message_count).min(max_fuel)));
        let missing = |_| Error::Template(format!("none of the checkpoint's chat templates is named `{DEFAULT}`"));
        jinja::render(&environment.get_template(name).map_err(missing)?, variables)
    }

    fn variables(&self, conversation: Conversation) -> Result<Map<String, Value>> {
        let mark = |token: &Value| Value::from(self.controls.mark_template_text(token.as_str().unwrap_or_default()));
        let mut variables = Map::new();
        for (name, value) in &self.special_tokens {
            let marked = value.as_array().map_or_else(|| mark(value), |tokens| tokens.iter().map(mark).collect());
            variables.insert(name.clone(), marked);
        }
        variables.insert("documents".into(), Value::Null);
        variables.extend(conversation.variables);
        let tools = Some(conversation.tools).filter(|tools| !tools.is_empty());
        for (name, value) in [
            ("messages", conversation.messages.into_iter().map(message_as_json).collect::<Value>()),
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

fn compile(sources: &[Source], controls: &ControlTokens) -> Result<Environment<'static>> {
    let mut environment = jinja::environment()?;
    for Source { name, template } in sources {
        environment.add_template_owned(name.clone(), rewrite::rewrite(template, controls)?).map_err(jinja::explain)?;
    }
    Ok(environment)
}

/// The fuel for a conversation of this size. Templates copy each text a dozen times and spend hundreds of instructions
/// on each message, and some scan the whole history again for each message.
fn fuel_for(bytes: u64, message_count: u64) -> u64 {
    BASE_FUEL + 2 * bytes + 1000 * message_count + 16 * message_count * message_count
}

/// Cuts the prompt where the continued message ends. If the template trims messages, the end is trimmed too.
fn cut_at_continued_message(prompt: &mut String) -> Result<()> {
    let Some((before, after)) = prompt.rsplit_once(END_OF_CONTINUED_MESSAGE) else {
        let problem = "cannot be obeyed, since the chat template does not show the end of the last message";
        return Err(Error::invalid_param("continue_final_message", problem));
    };
    prompt.truncate(if after.starts_with(' ') { before.len() } else { before.trim_end().len() });
    Ok(())
}

fn message_as_json(message: Message) -> Value {
    let mut entries = Map::new();
    entries.insert("role".into(), serde_json::json!(message.role));
    entries.insert("content".into(), message.content.into());
    if let Some(reasoning) = message.reasoning {
        // Families differ in what they call it.
        entries.extend(["reasoning_content", "thinking"].map(|key| (key.into(), reasoning.as_str().into())));
    }
    entries.extend(message.extra);
    entries.into()
}
