//! Gemma 4's thought channel and its notation of arguments.

use serde_json::{Value, json};

use super::{Turn, assert_replies, calls_of};
use crate::chat::calls::CallFormat;
use crate::chat::reply::{ReasoningTags, ReplyStart};

#[test]
fn a_thought_is_reasoning_wherever_it_stands() {
    let none = || json!([]);
    assert_replies(
        &Turn::new(CallFormat::GEMMA_4),
        &[
            ("<|channel>thought\nWhy.\n<channel|>So.", "Why.", "So.", none()),
            ("<|channel>thought\n<channel|>So.", "", "So.", none()),
            ("<|channel>Why.<channel|>So.", "Why.", "So.", none()),
            ("So.<|channel>thought\n<channel|>", "", "So.", none()),
            ("So.<channel|>", "", "So.", none()),
            ("<|channel>thought\nOne.\n<channel|>a<|channel>thought\nTwo.\n<channel|> b", "One.\nTwo.", "a b", none()),
            ("<think>a</think> <|chan", "", "<think>a</think> <|chan", none()),
            ("<|channel>thought\nWhy.\n<|tool_call>call:g{}<tool_call|>", "Why.", "", json!([{"g": {}}])),
        ],
    );
}

#[test]
fn the_prompt_may_open_a_thought_or_end_in_an_empty_one() {
    for (prompt, start) in [
        ("<|turn>model\n", ReplyStart::MayReason),
        ("<|turn>model\n<|channel>thought\n<channel|>", ReplyStart::NoReasoning),
        ("<tool_response|><|channel>thought\n", ReplyStart::InReasoning),
    ] {
        assert_eq!(ReplyStart::of_new_turn(prompt, ReasoningTags::GEMMA_4, true), start);
    }
    let turn = Turn { start: ReplyStart::InReasoning, ..Turn::new(CallFormat::GEMMA_4) };
    assert_replies(&turn, &[("Why.\n<channel|>So.", "Why.", "So.", json!([]))]);
}

#[test]
fn arguments_become_json() {
    for (arguments, expected) in [
        (r#"{n:2,q:<|"|>Zürich<|"|>}"#, json!({"n": 2, "q": "Zürich"})),
        ("{q:<|\"|>a \"b\" \\n\n{c:1},<|\"|>}", json!({"q": "a \"b\" \\n\n{c:1},"})),
        (r#"{q:<|"|><channel|><tool_call|><|"|>}"#, json!({"q": "<channel|><tool_call|>"})),
        (r#"{tags:[1.5e-07,true,null,[],{a:<|"|><|"|>}]}"#, json!({"tags": [1.5e-7, true, null, [], {"a": ""}]})),
        (r#"{$ref:1,a b/c:2,xml:lang:<|"|>de<|"|>}"#, json!({"$ref": 1, "a b/c": 2, "xml:lang": "de"})),
        (r#"{ <|"|>a,b<|"|> : None, "q": "c\n", n: 1, }"#, json!({"a,b": null, "q": "c\n", "n": 1})),
        ("{tags:[1,2", json!({"tags": [1, 2]})),
        ("{q:Zürich}", Value::Null),
        ("{q:12:30}", Value::Null),
        (r#"{q:<|"|>a<|"|>b<|"|>}"#, Value::Null),
        (r#"{q:<|"|>a}"#, Value::Null),
    ] {
        let reply = Turn::new(CallFormat::GEMMA_4).decode(&format!("<|tool_call>call:f{arguments}<tool_call|>"));
        assert_eq!((calls_of(&reply), &*reply.text), (json!([{ "f": expected }]), ""), "{arguments}");
    }
}

#[test]
fn an_answer_under_a_schema_keeps_the_tags_in_its_strings() {
    let mut turn = Turn::new(CallFormat::GEMMA_4);
    turn.settings.schema = Some(json!({"type": "string"}));
    assert_replies(&turn, &[("<|channel>thought\nWhy.<channel|>\"<channel|>\"", "Why.", "\"<channel|>\"", json!([]))]);
}
