//! What the formats of Gemma 4, Harmony and Mistral have in common, and Mistral's own ways.

use serde_json::json;

use super::{END_TOKEN, NAMED_FORMATS, TOKENIZER, Turn, assert_replies, calls_of, write_call};
use crate::FinishReason;
use crate::chat::ReplyEvent;
use crate::chat::calls::CallFormat;
use crate::chat::testing::reasoning_tags;

#[test]
fn tags_that_are_special_tokens_reach_the_parser() {
    let arguments = json!({"q": "<s> 歪 [ARGS] <|end|> }", "n": 1});
    for format in NAMED_FORMATS {
        let tags = reasoning_tags(format);
        let text = [tags.open, "Why.<s>", tags.empty_ending, &write_call(format, "f", &arguments)].concat();
        let mut decoder = Turn::new(format).decoder();
        for id in TOKENIZER.encode(&text).unwrap().into_iter().chain([END_TOKEN]) {
            decoder.push(id).unwrap();
        }
        decoder.finish(FinishReason::Stop).unwrap();
        let reply = decoder.reply();
        assert_eq!((&*reply.reasoning, &*reply.text, calls_of(reply)), ("Why.", "", json!([{ "f": arguments }])));
        assert!((5..16).contains(&reply.reasoning_tokens), "{}", reply.reasoning_tokens);
    }
}

#[test]
fn arguments_are_streamed() {
    for format in NAMED_FORMATS {
        let call = write_call(format, "f", &json!({"q": "a long text"}));
        let events = Turn::new(format).decoder().push_text(call.split(" text").next().unwrap(), None);
        assert_eq!(events, [ReplyEvent::Call("f".into()), ReplyEvent::Arguments(r#"{"q":"a long"#.into())]);
    }
}

#[test]
fn calls_follow_text_and_each_other() {
    for format in [CallFormat::GEMMA_4, CallFormat::MISTRAL, CallFormat::MISTRAL_LIST] {
        let tags = reasoning_tags(format);
        let calls = write_call(format, "f", &json!({"tags": [1]})) + &write_call(format, "g", &json!({}));
        let text = [tags.open, "Why.", tags.close, "On [it].", &calls].concat();
        let mut turn = Turn::new(format).stopping_at(&["1", "Why"]);
        assert_replies(&turn, &[(&text, "Why.", "On [it].", json!([{"f": {"tags": [1]}}, {"g": {}}]))]);
        turn.settings.parallel_calls = false;
        assert_replies(&turn, &[(&text, "Why.", "On [it].", json!([{"f": {"tags": [1]}}]))]);
    }
}

#[test]
fn every_generation_of_mistrals_calls_is_read() {
    let texts = [
        r#"[TOOL_CALLS]f[ARGS]{"n": 1}"#,
        r#"[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]{"n": 1}"#,
        r#"[TOOL_CALLS]f{"n": 1}}"#,
        r#"[TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}, "id": "a1B2c3D4e"}]"#,
        r#"[THINK][TOOL_CALLS]f[ARGS]{"n": 1}"#,
    ];
    assert_replies(&Turn::new(CallFormat::MISTRAL), &texts.map(|text| (text, "", "", json!([{"f": {"n": 1}}]))));
}

#[test]
fn a_mistral_call_ends_with_its_object_unless_that_ended_inside_a_string() {
    let mention = "Write [TOOL_CALLS] and [THINK], as in [1].";
    assert_replies(
        &Turn::new(CallFormat::MISTRAL),
        &[
            ("[TOOL_CALLS]f[ARGS]{\"n\": 1}\nWait.", "", "Wait.", json!([{"f": {"n": 1}}])),
            (r#"[TOOL_CALLS]f[ARGS]{"q": "print("}")"}"#, "", "", json!([{"f": null}])),
            (r#"[TOOL_CALLS]f[ARGS]{"n": oops}[TOOL_CALLS]g[ARGS]"#, "", "", json!([{"f": null}, {"g": {}}])),
            (mention, "", mention, json!([])),
        ],
    );
}
