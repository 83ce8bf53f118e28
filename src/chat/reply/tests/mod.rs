//! Tests of the whole decoder, and what they share.

mod calls;
mod fuzz;
mod gemma;
mod harmony;
mod named;
mod properties;
mod reasoning;
mod thinking_budget;
mod tokens;

use std::sync::LazyLock;

use serde_json::{Value, json};

use super::{Reply, ReplyDecoder, ReplyEvent, ReplyStart};
use crate::chat::calls::{Body, CallFormat, Tool, Tools};
use crate::chat::constraint::OutputConstraint;
use crate::chat::{Settings, Tokenizer, testing};
use crate::{FinishReason, Sampling};

const END_TOKEN: u32 = 257;

const FORMATS: [CallFormat; 6] = [
    CallFormat::HERMES,
    CallFormat::NEMOTRON_2,
    CallFormat::LLAMA,
    CallFormat::ZAYA,
    CallFormat::NEMOTRON_3,
    CallFormat::GLM,
];

/// The formats in which a call's name stands before an object of arguments.
const NAMED_FORMATS: [CallFormat; 3] = [CallFormat::GEMMA_4, CallFormat::HARMONY, CallFormat::MISTRAL];

static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| Tokenizer::parse(&testing::family_tokenizer_json()).unwrap());

/// `f` has a parameter of each kind, `g` has none, and `h` requires one.
static TOOLS: LazyLock<Tools> = LazyLock::new(|| {
    let properties = json!({
        "q": {"type": "string"}, "path": {"type": "string"}, "n": {"type": "integer"}, "on": {"type": "boolean"},
        "tags": {"$ref": "#/$defs/tags"}, "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "size": {"enum": ["1", "2"]},
    });
    let tools = [
        json!({"name": "f", "parameters": {"properties": properties, "$defs": {"tags": {"type": "array"}}}}),
        json!({"function": {"name": "g"}}),
        json!({"name": "h", "parameters": {"properties": {"q": {"type": "string"}, "n": {}}, "required": ["n"]}}),
    ];
    Tool::read_all(&tools).unwrap().into()
});

/// The circumstances of a reply.
#[derive(Clone, Debug)]
struct Turn {
    format: CallFormat,
    start: ReplyStart,
    settings: Settings,
    ending: FinishReason,
}

impl Turn {
    fn new(format: CallFormat) -> Self {
        let settings = Settings::new(Sampling::default(), vec![END_TOKEN]);
        Self { format, start: ReplyStart::MayReason, settings, ending: FinishReason::Stop }
    }

    fn stopping_at(mut self, stop: &[&str]) -> Self {
        self.settings.stop = stop.iter().map(|&text| text.into()).collect();
        self
    }

    fn constraint(&self) -> OutputConstraint<'_> {
        let Self { start, format, ref settings, .. } = *self;
        OutputConstraint { start, reasoning: testing::reasoning_tags(format), format, tools: TOOLS.clone(), settings }
    }

    fn decoder(&self) -> ReplyDecoder {
        self.constraint().decoder(&TOKENIZER, &[]).unwrap()
    }

    /// Decodes a reply that comes in these pieces, and checks that its events add up to it.
    fn decode_pieces<'a>(&self, pieces: impl IntoIterator<Item = &'a str>) -> Reply {
        let mut decoder = self.decoder();
        let mut events: Vec<ReplyEvent> = pieces.into_iter().flat_map(|text| decoder.push_text(text, None)).collect();
        events.extend(decoder.finish(self.ending).unwrap());
        let reply = decoder.reply().clone();

        let (mut reasoning, mut text, mut calls) = (String::new(), String::new(), Vec::new());
        assert_eq!(events.pop(), reply.finish_reason.map(ReplyEvent::Done));
        let may_reason_again = [CallFormat::GEMMA_4, CallFormat::HARMONY].contains(&self.format);
        for event in events {
            match event {
                ReplyEvent::Reasoning(more) if may_reason_again || (text.is_empty() && calls.is_empty()) => {
                    reasoning += &more
                }
                ReplyEvent::Text(more) => text += &more,
                ReplyEvent::Call(name) => calls.push((name, String::new())),
                ReplyEvent::Arguments(more) => calls.last_mut().unwrap().1 += &more,
                event => panic!("{event:?} is out of order"),
            }
        }
        assert_eq!((&reasoning, &text), (&reply.reasoning, &reply.text));
        assert!(calls.into_iter().eq(reply.tool_calls.iter().map(|call| (call.name.clone(), call.arguments.clone()))));
        reply
    }

    /// Decodes a reply, and checks that a cut anywhere, or everywhere, changes nothing.
    #[track_caller]
    fn decode(&self, text: &str) -> Reply {
        let whole = self.decode_pieces([text]);
        for (cut, _) in text.char_indices() {
            assert_eq!(self.decode_pieces([&text[..cut], &text[cut..]]), whole, "{text:?} cut at {cut}");
        }
        assert_eq!(self.decode_pieces(text.split_inclusive(|_| true)), whole, "{text:?}");
        whole
    }
}

/// Each call as `{NAME: ARGUMENTS}`, with null for the arguments of one that is not complete.
fn calls_of(reply: &Reply) -> Value {
    let arguments =
        |call: &super::ToolCall| if call.is_complete { call.arguments.parse().unwrap() } else { Value::Null };
    reply.tool_calls.iter().map(|call| json!({ &call.name: arguments(call) })).collect()
}

/// A call as the templates of `format` write it.
fn write_call(format: CallFormat, name: &str, arguments: &Value) -> String {
    let body = match format.body {
        Body::Object { arguments_key } => format!("\n{}\n", json!({"name": name, arguments_key: arguments})),
        Body::List => json!([{"name": name, "arguments": arguments}]).to_string(),
        Body::NameAndJson => format!("{name}[ARGS]{arguments}"),
        Body::BareKeys => format!("call:{name}{}", with_bare_keys(arguments)),
        Body::Harmony => format!("<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}"),
        Body::Tagged(tags) => {
            let newline = if tags.has_line_breaks { "\n" } else { "" };
            let mut body = [newline, tags.name_open, name, tags.name_close, newline].concat();
            for (key, value) in arguments.as_object().unwrap() {
                let value = value.as_str().map_or_else(|| value.to_string(), String::from);
                body += &[tags.key_open, key, tags.key_close, tags.value_open, newline].concat();
                body += &[&value, newline, tags.value_close, newline].concat();
            }
            body + tags.function_close + newline
        }
    };
    [format.open, &body, format.close].concat()
}

/// A value in Gemma 4's notation. A key that is no word is quoted.
fn with_bare_keys(value: &Value) -> String {
    let member = |(key, member): (&String, &Value)| {
        let is_word = !key.is_empty() && key.chars().all(char::is_alphanumeric);
        let key = if is_word { key.clone() } else { with_bare_keys(&key.as_str().into()) };
        format!("{key}:{}", with_bare_keys(member))
    };
    match value {
        Value::String(text) => format!("<|\"|>{text}<|\"|>"),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(with_bare_keys)).join(",")),
        Value::Object(members) => format!("{{{}}}", Vec::from_iter(members.iter().map(member)).join(",")),
        _ => value.to_string(),
    }
}

/// Checks the reasoning, the text and the calls of each reply.
#[track_caller]
fn assert_replies(turn: &Turn, cases: &[(&str, &str, &str, Value)]) {
    for (text, reasoning, answer, calls) in cases {
        let reply = turn.decode(text);
        assert_eq!((&*reply.reasoning, &*reply.text, &calls_of(&reply)), (*reasoning, *answer, calls), "{text}");
    }
}
