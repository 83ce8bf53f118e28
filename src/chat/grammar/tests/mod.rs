mod families;

use std::sync::{Arc, LazyLock};

use serde_json::{Map, Value, json};

use crate::chat::calls::{CallFormat, Tool};
use crate::chat::constraint::OutputConstraint;
use crate::chat::reply::ReplyStart;
use crate::chat::{Settings, Tokenizer, ToolChoice, testing};
use crate::engine::Grammar;
use crate::{Error, FinishReason, RequestError, Result, Sampling};

const END: u32 = 257;

/// An eighth of the stack that the engine's thread has, which leaves room for the larger frames of a debug build.
const SMALL_STACK_BYTES: usize = 256 << 10;

static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| Tokenizer::parse(&testing::family_tokenizer_json()).unwrap());

/// What a request asks of its reply.
struct Case {
    start: ReplyStart,
    format: CallFormat,
    tools: Vec<Value>,
    settings: Settings,
}

impl Case {
    fn with_schema(schema: Value) -> Self {
        let settings = Settings { schema: Some(schema), ..Settings::new(Sampling::default(), vec![END]) };
        Self { start: ReplyStart::NoReasoning, format: CallFormat::HERMES, tools: Vec::new(), settings }
    }

    fn with_tools(format: CallFormat, tools: Vec<Value>, tool_choice: ToolChoice) -> Self {
        let settings = Settings { tool_choice, ..Settings::new(Sampling::default(), vec![END]) };
        Self { start: ReplyStart::NoReasoning, format, tools, settings }
    }

    fn constraint(&self) -> OutputConstraint<'_> {
        let tools = Tool::read_all(&self.tools).unwrap().into();
        let Self { start, format, ref settings, .. } = *self;
        OutputConstraint { start, reasoning: testing::reasoning_tags(format), format, tools, settings }
    }

    fn grammar(&self) -> Result<Arc<dyn Grammar>> {
        self.constraint().grammar(&TOKENIZER).map(Option::unwrap)
    }

    /// Whether the masks allow each token of `reply`, and then its end. The matcher runs on a small stack.
    fn allows(&self, reply: &str) -> bool {
        let grammar = self.grammar().unwrap();
        let ids = TOKENIZER.encode(reply).unwrap();
        let follow = move || {
            let mut matcher = grammar.start();
            ids.into_iter().chain([END]).all(|id| {
                let is_allowed = matcher.mask().unwrap()[id as usize / 32] >> (id % 32) & 1 == 1;
                if is_allowed && id != END {
                    matcher.accept(id).unwrap();
                }
                is_allowed
            })
        };
        std::thread::Builder::new().stack_size(SMALL_STACK_BYTES).spawn(follow).unwrap().join().unwrap()
    }

    fn refusal(&self) -> String {
        let error = self.grammar().unwrap_err();
        assert!(matches!(error, Error::Request(RequestError::InvalidParam { .. })), "{error:?}");
        error.to_string()
    }
}

fn tool(parameters: Value, strict: bool) -> Value {
    json!({"name": "f", "parameters": parameters, "strict": strict})
}

/// An object with `count` optional properties of the schema `value`.
fn object_of(count: usize, value: &Value) -> Value {
    let properties: Map<String, Value> = (0..count).map(|index| (format!("p{index}"), value.clone())).collect();
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

/// `length` definitions, of which `link` makes each from a reference to the next. The last is an integer.
fn chain_of(length: usize, link: impl Fn(Value) -> Value) -> Value {
    let next = |index: usize| json!({"$ref": format!("#/$defs/d{}", index + 1)});
    let mut definitions: Map<String, Value> = (0..length).map(|it| (format!("d{it}"), link(next(it)))).collect();
    definitions.insert(format!("d{length}"), json!({"type": "integer"}));
    json!({"$defs": definitions, "$ref": "#/$defs/d0"})
}

#[test]
fn only_what_follows_the_reasoning_is_held_to_the_schema() {
    let schema = json!({"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]});
    for (start, reply, allowed) in [
        (ReplyStart::NoReasoning, r#"{"a": 1}"#, true),
        (ReplyStart::NoReasoning, r#"{"a": "1"}"#, false),
        (ReplyStart::NoReasoning, r#"{"a": 1"#, false),
        (ReplyStart::NoReasoning, r#"<think></think>{"a": 1}"#, false),
        (ReplyStart::InReasoning, "so {\n</think>\n\n{\"a\": 1}", true),
        (ReplyStart::InReasoning, r#"{"a": 1}"#, false),
        (ReplyStart::InReasoning, r#"so</think>no</think>{"a": 1}"#, false),
        (ReplyStart::MayReason, r#"<think>so</think>{"a": 1}"#, true),
        (ReplyStart::MayReason, r#"{"a": 1}"#, true),
    ] {
        assert_eq!(Case { start, ..Case::with_schema(schema.clone()) }.allows(reply), allowed, "{start:?}: {reply}");
    }
}

#[test]
fn calls_follow_their_familys_format_and_their_schema() {
    let properties = json!({"q": {"type": "string"}, "n": {"$ref": "#/$defs/n"}, "unit": {"enum": ["cm", "in"]}});
    let parameters = json!({"properties": properties, "required": ["n"], "$defs": {"n": {"type": "integer"}}});
    let arguments = r#"{"q": "a <b>", "n": 12, "unit": "cm"}"#;
    let pairs = [("q", "a <b>"), ("n", "12"), ("unit", "cm")];
    let xml = pairs.map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n")).concat();
    let glm =
        |gap| pairs.map(|(key, it)| format!("<arg_key>{key}</arg_key>{gap}<arg_value>{it}</arg_value>{gap}")).concat();
    for (format, call) in [
        (CallFormat::HERMES, format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>")),
        (CallFormat::NEMOTRON_2, format!(r#"<TOOLCALL>[{{"name": "f", "arguments": {arguments}}}]</TOOLCALL>"#)),
        (CallFormat::LLAMA, format!(r#"{{"name": "f", "parameters": {arguments}}}"#)),
        (CallFormat::ZAYA, format!("<zyphra_tool_call>\n<function=f>\n{xml}</function>\n</zyphra_tool_call>")),
        (CallFormat::GLM, format!("<tool_call>f{}</tool_call>", glm(""))),
        (CallFormat::GLM, format!("<tool_call>f\n{}</tool_call>", glm("\n"))),
    ] {
        for (choice, start) in [
            (ToolChoice::Required, ReplyStart::NoReasoning),
            (ToolChoice::Auto, ReplyStart::NoReasoning),
            (ToolChoice::Auto, ReplyStart::MayReason),
        ] {
            let must_call = choice == ToolChoice::Required;
            let case = Case { start, ..Case::with_tools(format, vec![tool(parameters.clone(), !must_call)], choice) };
            assert!(case.allows(&call), "{call}");
            assert_eq!(case.allows("No."), !must_call, "{call}");
            for (right, wrong) in [("12", "1.5"), ("cm", "km")] {
                assert!(!case.allows(&call.replace(right, wrong)), "{call} with {wrong}");
            }
            if start == ReplyStart::MayReason {
                let reasoning = format!("<think>The tag is {}.</think>\n\n", format.open);
                assert!(case.allows(&format!("{reasoning}{call}")) && case.allows(&format!("{reasoning}No.")));
                assert!(!case.allows(&format!("{reasoning}{}", call.replace("cm", "km"))), "{call}");
            }
        }
        for parallel_calls in [true, false] {
            let mut case = Case::with_tools(format, vec![tool(parameters.clone(), false)], ToolChoice::Required);
            case.settings.parallel_calls = parallel_calls;
            assert_eq!(case.allows(&format!("{call}\n{call}")), parallel_calls && format != CallFormat::LLAMA);
        }
    }
}

#[test]
fn the_decoder_reads_a_tagged_call_as_the_grammar_wrote_it() {
    let properties = json!({"a": {"type": "string"}, "b": {"maxLength": 9}, "c": {"$ref": "#/properties/b"}});
    let tools = vec![tool(json!({ "properties": properties }), true)];
    let case = Case::with_tools(CallFormat::NEMOTRON_3, tools, ToolChoice::Required);
    let values = [("a", "\"x\"\n<parameter=b>"), ("b", r#""y\n""#), ("c", "1")];
    let xml = values.map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n")).concat();
    let call = format!("<tool_call>\n<function=f>\n{xml}</function>\n</tool_call>");
    assert!(case.allows(&call));

    let mut decoder = case.constraint().decoder(&TOKENIZER, &[]).unwrap();
    for id in TOKENIZER.encode(&call).unwrap() {
        decoder.push(id).unwrap();
    }
    decoder.finish(FinishReason::Stop).unwrap();
    assert_eq!(decoder.reply().tool_calls[0].arguments, r#"{"a": "\"x\"\n<parameter=b>", "b": "y\n", "c": 1}"#);
}

#[test]
fn a_schema_that_cannot_be_followed_is_refused_with_its_cause() {
    let string = |pattern: &str| json!({"type": "string", "pattern": pattern});
    let twice = |next: Value| json!({"type": "object", "$ref": next["$ref"]});
    let either = json!({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]});
    let mut at_least_one = object_of(1000, &json!({}));
    at_least_one["minProperties"] = 1.into();
    for (schema, expected) in [
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"type": "text"}), "text"),
        (json!({"$ref": "#/$defs/missing"}), "#/$defs/missing"),
        (json!({"$ref": "#"}), "without end"),
        (string("^(?!-$)-?[0-9.]*$"), "look-ahead"),
        (string("a.{40}"), "too complex"),
        (string(&"a".repeat(4097)), "longer than 4096 bytes"),
        (string(&["(".repeat(1000), ")".repeat(1000)].concat()), "nested"),
        (json!({"enum": (0..10_001).collect::<Vec<_>>()}), "the limit is 10000"),
        (json!({"minItems": 10_001}), "the limit is 10000"),
        (object_of(1001, &json!({})), "1001 properties; the limit is 1000"),
        (object_of(11, &object_of(1000, &json!({}))), "10000 properties in all"),
        (json!({"anyOf": vec![object_of(1000, &json!({})); 3]}), "3003 alternatives and optional properties"),
        (json!({"type": "number", "multipleOf": 999_983}), "multipleOf"),
        (at_least_one, "too large"),
        (chain_of(2100, |next| json!({ "items": next })), "the limit is 4096 levels"),
        (chain_of(40, |next| object_of(2, &twice(next))), "too large"),
        (json!({"allOf": vec![either; 40]}), "too large"),
        ((0..100).fold(json!({}), |inner, _| json!({ "items": inner })), "100 levels"),
    ] {
        let message = Case::with_schema(schema).refusal();
        assert!(message.contains(expected), "{message} lacks {expected}");
    }
    let continued = Case { start: ReplyStart::ContinuedAnswer, ..Case::with_schema(json!({})) };
    assert!(continued.refusal().contains("already begun"));
}

#[test]
fn a_schema_at_a_limit_is_followed_to_the_end() {
    let integer = json!({"type": "integer"});
    let words: Vec<String> = (0..10_000).map(|index| format!("word {index}")).collect();
    let nested_groups = format!("^{}a{}$", "(b|".repeat(100), ")".repeat(100));
    for (schema, reply) in [
        (object_of(1000, &integer), r#"{"p0": 1, "p998": 2}"#.to_string()),
        (chain_of(2000, |next| object_of(1, &next)), r#"{"p0": {"p0": {}}}"#.into()),
        (json!({ "enum": words }), r#""word 9999""#.into()),
        (json!({"type": "string", "pattern": nested_groups}), r#""a""#.into()),
        (json!({"type": "string", "pattern": format!("^{}$", "a".repeat(4094))}), json!("a".repeat(4094)).to_string()),
        (json!({"type": "string", "pattern": "^.{1,100000}$"}), r#""a""#.into()),
        (json!({"type": "string", "pattern": ".{1,255}"}), r#""a""#.into()),
        (json!({"type": "string", "maxLength": 1u64 << 53}), r#""a""#.into()),
        (json!({"type": "array", "items": {"$ref": "#"}}), ["[".repeat(500), "]".repeat(500)].concat()),
    ] {
        assert!(Case::with_schema(schema).allows(&reply), "{reply}");
    }
}

#[test]
fn only_a_strict_tool_is_refused_for_its_schema() {
    let call = |arguments: &str| format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>");
    let decimal = json!({"type": "string", "pattern": "^(?!-$)-?[0-9.]*$"});
    for (schema, is_type_enforced) in [(decimal, true), (json!({"type": "text"}), false), (json!({"$ref": "x"}), false)]
    {
        let case = |strict| {
            Case::with_tools(CallFormat::HERMES, vec![tool(object_of(1, &schema), strict)], ToolChoice::Required)
        };
        assert!(case(true).refusal().contains("`tools"));
        assert!(case(false).allows(&call(r#"{"p0": "1.5"}"#)));
        assert_eq!(case(false).allows(&call(r#"{"p0": 1}"#)), !is_type_enforced);
        assert!(!case(false).allows(&call("[]")));
    }
}

#[test]
fn one_of_thousands_of_tools_can_be_forced() {
    let parameters = object_of(4, &json!({"type": "integer"}));
    let tools: Vec<Value> = (0..3000).map(|it| json!({"name": format!("t{it}"), "parameters": parameters})).collect();
    for (format, call) in [
        (CallFormat::LLAMA, r#"{"name": "t2999", "parameters": {"p1": 1}}"#),
        (CallFormat::GEMMA_4, "<|tool_call>call:t2999{p1:1}<tool_call|>"),
        (CallFormat::GLM, "<tool_call>t2999<arg_key>p1</arg_key><arg_value>1</arg_value></tool_call>"),
    ] {
        assert!(Case::with_tools(format, tools.clone(), ToolChoice::Required).allows(call));
    }
}
