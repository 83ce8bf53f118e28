use serde_json::{Value, json};

use super::Shape;
use crate::chat::calls::{CallFormat, Tool};
use crate::chat::reply::Thinking;
use crate::chat::testing::tokenizer;

const END: u32 = 257;

const PLAIN: Shape = Shape {
    thinking: Thinking::Closed,
    schema: None,
    format: CallFormat::HERMES,
    tools: &[],
    must_call: false,
    parallel_calls: true,
};

/// Whether the masks allow each token of `reply`, and then its end.
fn allows(shape: &Shape, reply: &str) -> bool {
    let tokenizer = tokenizer();
    let mut matcher = tokenizer.vocabulary().unwrap().grammar(shape, &[END]).unwrap().start();
    tokenizer.encode(reply).unwrap().into_iter().chain([END]).all(|id| {
        matcher.mask().unwrap()[id as usize / 32] >> (id % 32) & 1 == 1 && (id == END || matcher.accept(id).is_ok())
    })
}

fn tools() -> [Tool; 1] {
    let properties = json!({"q": {"type": "string"}, "n": {"$ref": "#/$defs/n"}, "unit": {"enum": ["cm", "in"]}});
    let parameters = json!({"properties": properties, "required": ["n"], "$defs": {"n": {"type": "integer"}}});
    [Tool::read(&json!({"name": "f", "parameters": parameters})).unwrap()]
}

#[test]
fn only_what_follows_the_reasoning_is_held_to_the_schema() {
    let schema = &json!({"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]});
    for (thinking, reply, allowed) in [
        (Thinking::Closed, r#"{"a": 1}"#, true),
        (Thinking::Closed, r#"{"a": "1"}"#, false),
        (Thinking::Closed, r#"{"a": 1"#, false),
        (Thinking::Closed, r#"<think></think>{"a": 1}"#, false),
        (Thinking::Open, "so {\n</think>\n\n{\"a\": 1}", true),
        (Thinking::Open, r#"{"a": 1}"#, false),
        (Thinking::Open, r#"so</think>no</think>{"a": 1}"#, false),
        (Thinking::Possible, r#"<think>so</think>{"a": 1}"#, true),
        (Thinking::Possible, r#"{"a": 1}"#, true),
    ] {
        assert_eq!(allows(&Shape { thinking, schema: Some(schema), ..PLAIN }, reply), allowed, "{thinking:?}: {reply}");
    }
}

#[test]
fn calls_follow_their_familys_format_and_their_schema() {
    let arguments = r#"{"q": "a", "n": 12, "unit": "cm"}"#;
    let pairs = [("q", "a <b>"), ("n", "12"), ("unit", "cm")];
    let xml = pairs.map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n")).concat();
    let glm =
        |gap| pairs.map(|(key, it)| format!("<arg_key>{key}</arg_key>{gap}<arg_value>{it}</arg_value>{gap}")).concat();
    let tools = &tools();
    for (format, call) in [
        (CallFormat::HERMES, format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>")),
        (CallFormat::NEMOTRON_2, format!(r#"<TOOLCALL>[{{"name": "f", "arguments": {arguments}}}]</TOOLCALL>"#)),
        (CallFormat::LLAMA, format!(r#"{{"name": "f", "parameters": {arguments}}}"#)),
        (CallFormat::ZAYA, format!("<zyphra_tool_call>\n<function=f>\n{xml}</function>\n</zyphra_tool_call>")),
        (CallFormat::GLM, format!("<tool_call>f{}</tool_call>", glm(""))),
        (CallFormat::GLM, format!("<tool_call>f\n{}</tool_call>", glm("\n"))),
    ] {
        for must_call in [true, false] {
            let shape = &Shape { format, tools, must_call, ..PLAIN };
            assert!(allows(shape, &call), "{call}");
            assert_eq!(allows(shape, "No."), !must_call, "{call}");
            for (right, wrong) in [("12", "1.5"), ("cm", "km")] {
                assert!(!allows(shape, &call.replace(right, wrong)), "{call} with {wrong}");
            }
        }
        for parallel_calls in [true, false] {
            let shape = &Shape { format, tools, must_call: true, parallel_calls, ..PLAIN };
            assert_eq!(allows(shape, &format!("{call}\n{call}")), parallel_calls && format != CallFormat::LLAMA);
        }
    }
}

#[test]
fn a_schema_that_cannot_be_followed_is_refused() {
    let refused = |schema: Value| {
        tokenizer().vocabulary().unwrap().grammar(&Shape { schema: Some(&schema), ..PLAIN }, &[END]).unwrap_err()
    };
    assert!(refused(json!({"type": "array", "uniqueItems": true})).to_string().contains("uniqueItems"));
    assert!(refused(json!({"type": "text"})).to_string().contains("text"));
    refused(json!({"$ref": "#/$defs/missing"}));
}
