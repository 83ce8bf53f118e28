//! Finds out what a template can do, by rendering made-up conversations when it is loaded.
//!
//! Templates do not declare what they support. Some refuse a conversation that they were not written for, and some
//! leave parts of it out without a word. Probing once, rather than for each request, makes the outcome independent of
//! a conversation's text, so that successive turns are arranged alike and keep hitting the prefix cache.

use serde_json::{Value, json};

use super::effort::{EFFORT, EffortLevels, LEVELS};
use super::{Template, reasoning_parts};
use crate::chat::calls::{self, CallFormat};
use crate::chat::{Conversation, Message, Role};

/// The variables by which templates turn reasoning on and off.
const THINKING_VARIABLES: [&str; 2] = ["enable_thinking", "thinking"];
/// What Nemotron Nano 2 looks for in the messages instead, to turn it off and on.
pub const THINKING_COMMANDS: [&str; 2] = ["/no_think", "/think"];

/// The arrangements of messages that a template refuses or does not show in full. The default has none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Gaps {
    pub system: bool,
    /// A system message directly after the first.
    pub second_system: bool,
    /// A system message after the dialogue has begun.
    pub later_system: bool,
    pub consecutive_users: bool,
    pub consecutive_assistants: bool,
    pub leading_assistant: bool,
    pub empty_assistant: bool,
    /// The descriptions of the tools.
    pub tools: bool,
    pub tool_results: bool,
    /// A tool result that follows no call.
    pub orphan_results: bool,
    /// Several calls in one message.
    pub parallel_calls: bool,
    /// A user's message directly after a tool result.
    pub user_after_result: bool,
    /// A conversation without any user's message.
    pub no_user: bool,
    /// A user's message directly after a call.
    pub unanswered_calls: bool,
    /// Ids that are missing, repeated or of any form, and results in any order.
    pub loose_call_ids: bool,
    pub text_of_calls: TextOfCalls,
    /// A tool without a description.
    pub undescribed_tools: bool,
    /// The default of an `enum` that is no string.
    pub typed_defaults: bool,
}

/// Where the text of a message with calls has to go.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum TextOfCalls {
    /// It stays in its message.
    #[default]
    InPlace,
    /// It goes into a message before the calls. The template would show it after their results, and end the turn there.
    OwnMessage,
    /// It joins the reasoning, since the template would also end the turn after a message of its own.
    Reasoning,
    /// It joins the reasoning if there is any. The template refuses a message with both.
    ReasoningIfAny,
    /// It is left out, since the template refuses it.
    Nowhere,
}

/// How a template turns reasoning on and off.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ThinkingSwitch {
    #[default]
    None,
    /// By this boolean variable.
    Variable(&'static str),
    /// By one of the [`THINKING_COMMANDS`] in a message.
    Command,
}

/// An id for a call. Mistral's templates insist on nine letters and digits.
pub fn call_id(number: usize) -> String {
    format!("call{number:05}")
}

/// The made-up conversation that `outline` describes, with a letter for each message: `s`ystem, `u`ser, `a`ssistant,
/// `e`mpty assistant, `t`ool result, a `c`all that need not be shown, `1` or `2` calls that must be, or a call with
/// te`x`t. Each text that must be shown is returned too.
fn made_up(outline: &str, with_tools: bool) -> (Conversation, Vec<String>) {
    let mut texts = Vec::new();
    let mut next_text = || {
        texts.push(format!("probe{}text", texts.len()));
        texts[texts.len() - 1].clone()
    };
    let (mut calls, mut results) = (0, 0);
    let mut conversation = Conversation::new(Vec::new());
    for letter in outline.chars() {
        let mut message = Message::new(Role::Assistant, "");
        match letter {
            's' => message = Message::new(Role::System, next_text()),
            'u' => message = Message::new(Role::User, next_text()),
            'a' => message.content = next_text(),
            't' => {
                message = Message::tool_result(&call_id(results), next_text());
                message.extra.insert("name".into(), "probe".into());
                results += 1;
            }
            'c' | 'x' => {
                if letter == 'x' {
                    message.content = next_text();
                }
                message.add_call(&call_id(calls), "probe", json!({"query": "text"}));
                calls += 1;
            }
            '1' | '2' => {
                for _ in '1'..=letter {
                    message.add_call(&call_id(calls), "probe", json!({"query": next_text()}));
                    calls += 1;
                }
            }
            _ => {}
        }
        conversation.messages.push(message);
    }
    if with_tools {
        let properties = json!({"query": {"type": "string", "description": "Any text."}});
        let parameters = json!({"type": "object", "properties": properties, "required": ["query"]});
        let function = json!({"name": "probe", "description": "probetool", "parameters": parameters});
        conversation.tools.push(json!({"type": "function", "function": function}));
    }
    (conversation, texts)
}

impl Template {
    pub(super) fn probe_gaps(&self, with_tools: bool) -> Gaps {
        let lacks = |outline: &str| {
            let (conversation, texts) = made_up(outline, with_tools);
            self.render_probe(&conversation).is_none_or(|prompt| !texts.iter().all(|text| prompt.contains(text)))
        };
        // A template that does not show a plain dialogue is no chat template that could be worked round.
        if lacks("uau") {
            return Gaps::default();
        }
        let tool_results = lacks("uct");
        let refuses_tool = |change: fn(&mut Value)| {
            with_tools && self.refuses("u", true, |conversation| change(&mut conversation.tools[0]["function"]))
        };
        // Gemma 4 names a result by its id. Mistral's older templates check ids, and its newer ones go by the order.
        let formats_with_pairs = [CallFormat::GEMMA_4, CallFormat::MISTRAL, CallFormat::MISTRAL_LIST];
        Gaps {
            // Mistral NeMo's shows the system message only if the conversation ends with the user's.
            system: lacks("su") || (with_tools && !tool_results && lacks("suct")),
            second_system: lacks("ssu"),
            later_system: lacks("suasu") || lacks("uausau"),
            consecutive_users: lacks("uu"),
            consecutive_assistants: lacks("uaau") || (!tool_results && lacks("uact")),
            leading_assistant: lacks("au"),
            empty_assistant: lacks("ueu"),
            tools: self.render_probe(&made_up("u", true).0).is_some_and(|prompt| !prompt.contains("probetool")),
            tool_results,
            orphan_results: lacks("ut"),
            parallel_calls: !lacks("u1t") && lacks("u2tt"),
            user_after_result: !tool_results && lacks("uctu"),
            no_user: self.render_probe(&made_up("s", with_tools).0).is_none(),
            unanswered_calls: !tool_results && lacks("ucu"),
            loose_call_ids: self.call_format.is_some_and(|format| formats_with_pairs.contains(&format)),
            text_of_calls: self.probe_text_of_calls(with_tools),
            undescribed_tools: refuses_tool(|function| {
                *function = json!({"name": "probe", "parameters": function["parameters"].take()});
            }),
            typed_defaults: refuses_tool(|function| {
                function["parameters"]["properties"]["query"] =
                    json!({"type": "integer", "description": "A number.", "enum": [1, 2], "default": 1});
            }),
        }
    }

    /// Whether the template accepts a made-up conversation, and refuses it after a `change`.
    fn refuses(&self, outline: &str, with_tools: bool, change: impl Fn(&mut Conversation)) -> bool {
        let mut conversation = made_up(outline, with_tools).0;
        let is_accepted = self.render_probe(&conversation).is_some();
        change(&mut conversation);
        is_accepted && self.render_probe(&conversation).is_none()
    }

    fn probe_text_of_calls(&self, with_tools: bool) -> TextOfCalls {
        // What the template writes after the assistant's text, and the text of the result.
        let after_text = |outline: &str| {
            let (conversation, texts) = made_up(outline, with_tools);
            Some((self.render_probe(&conversation)?.split_once(&texts[1])?.1.to_owned(), texts[2].clone()))
        };
        let is_call_next = |rest: &str| self.call_format.is_some_and(|format| rest.starts_with(format.open));
        if self.refuses("uct", with_tools, |it| it.messages[1].content = "probe".into()) {
            TextOfCalls::Nowhere
        } else if self.refuses("uxt", with_tools, |it| it.messages[1].reasoning = Some("probe".into())) {
            TextOfCalls::ReasoningIfAny
        } else if self.call_format != Some(CallFormat::GEMMA_4)
            || after_text("uxt").is_none_or(|(rest, result)| rest.contains(&result))
        {
            TextOfCalls::InPlace
        } else if after_text("uact").is_some_and(|(rest, _)| is_call_next(&rest)) {
            TextOfCalls::OwnMessage
        } else {
            TextOfCalls::Reasoning
        }
    }

    pub(super) fn probe_thinking_switch(&self) -> ThinkingSwitch {
        let differ = |set: &dyn Fn(&mut Conversation, bool)| {
            let [off, on] = [false, true].map(|thinks| {
                let mut conversation = made_up("u", false).0;
                set(&mut conversation, thinks);
                self.render_probe(&conversation)
            });
            off.zip(on).filter(|(off, on)| off != on).map(|(off, _)| off)
        };
        for name in THINKING_VARIABLES {
            let set = |conversation: &mut Conversation, thinks: bool| {
                conversation.variables.insert(name.into(), Value::from(thinks));
            };
            if differ(&set).is_some() {
                return ThinkingSwitch::Variable(name);
            }
        }
        let command = |conversation: &mut Conversation, thinks: bool| {
            conversation.messages[0].content += THINKING_COMMANDS[usize::from(thinks)];
        };
        // A template that knows the command takes it out of the message.
        match differ(&command) {
            Some(off) if !off.contains(THINKING_COMMANDS[0]) => ThinkingSwitch::Command,
            _ => ThinkingSwitch::None,
        }
    }

    pub(super) fn probe_effort_levels(&self) -> EffortLevels {
        // Harmony's templates print any word, and its models know these.
        if self.call_format == Some(CallFormat::HARMONY) {
            return EffortLevels(vec!["low", "medium", "high"]);
        }
        let is_accepted = |level: &&str| {
            let mut conversation = made_up("u", false).0;
            conversation.variables.insert(EFFORT.into(), (*level).into());
            self.render_probe(&conversation).is_some()
        };
        EffortLevels(LEVELS.into_iter().filter(|_| self.reads_variable(EFFORT)).filter(is_accepted).collect())
    }

    /// Whether earlier reasoning is shown between its tags as a part of the content, and not otherwise.
    pub(super) fn probe_reasoning_parts(&self) -> bool {
        let mut conversation = made_up("uau", false).0;
        conversation.messages[1].reasoning = Some("probe".into());
        let block = [self.reasoning_tags.open, "probe", self.reasoning_tags.close].concat();
        let shows = |conversation: &Conversation| self.render_probe(conversation).is_some_and(|it| it.contains(&block));
        let shows_field = shows(&conversation);
        reasoning_parts::show(&mut conversation.messages, true);
        !shows_field && shows(&conversation)
    }

    /// Prompts that contain the tags which the template builds from parts, such as `'<|' + role + '|>'`.
    pub(super) fn probe_samples(&self) -> String {
        let samples = [("uau", false), ("su", false), ("uct", true)];
        samples.into_iter().filter_map(|(outline, tools)| self.render_probe(&made_up(outline, tools).0)).collect()
    }

    /// Text that contains the tags of the fallback tool prompt, if the template may need that.
    pub(super) fn probe_fallback_tags(&self) -> String {
        let gaps = &self.gaps_with_tools;
        if self.call_format.is_some() && !gaps.tools && !gaps.tool_results && !gaps.orphan_results {
            return String::new();
        }
        let messages = calls::with_tools_as_text(&made_up("uct", true).0).messages;
        messages.into_iter().map(|message| message.content).collect()
    }

    /// What the template writes after an assistant's message: at the end of a conversation, or else before a user's.
    pub(super) fn probe_text_after_reply(&self) -> Option<String> {
        ["ua", "uau"].into_iter().find_map(|outline| {
            let (mut conversation, texts) = made_up(outline, false);
            conversation.add_generation_prompt = false;
            let prompt = self.render_probe(&conversation)?;
            let (_, after) = prompt.split_once(&texts[1])?;
            Some(after.trim_start().to_owned()).filter(|after| !after.is_empty())
        })
    }
}
