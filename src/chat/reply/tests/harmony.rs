//! Harmony's messages and their headers.

use serde_json::json;

use super::{TOKENIZER, Turn, assert_replies, calls_of};
use crate::FinishReason;
use crate::chat::calls::{CallFormat, Tool};
use crate::chat::constraint::OutputConstraint;
use crate::chat::reply::{ReplyEvent, ReplyStart};

/// A reply of these messages. Each is a header and a body, with `:` for `<|message|>` and `#` for `<|channel|>`.
fn reply(messages: &[&str]) -> String {
    let spelled = messages.iter().map(|message| message.replacen(':', "<|message|>", 1).replace('#', "<|channel|>"));
    Vec::from_iter(spelled).join("<|end|><|start|>assistant")
}

#[test]
fn the_channel_says_what_a_message_is() {
    let none = || json!([]);
    assert_replies(
        &Turn::new(CallFormat::HARMONY),
        &[
            (&reply(&["#analysis:Why.", "#final:Hello."]), "Why.", "Hello.", none()),
            (&reply(&["#final <|constrain|>json:[1]<|end|>"]), "", "[1]", none()),
            (&reply(&["#analysis: a ", "#commentary:b", "#analysis:c", "#final:d"]), "a\nc", "b\nd", none()),
            (&reply(&["#commentary to=assistant#analysis:a", "#commentary?:b"]), "a", "b", none()),
            (&reply(&["#analysis to=python code:1 + 1"]), "1 + 1", "", none()),
            (
                &reply(&["#analysis:<|end|> ends it", "#final:So does <|end|>."]),
                "<|end|> ends it",
                "So does <|end|>.",
                none(),
            ),
            (&reply(&["#analysis:a<|end|>#finalHello, you."]), "a", "Hello, you.", none()),
            (" to be <|message|> plain", "", " to be <|message|> plain", none()),
        ],
    );
}

#[test]
fn the_parts_of_a_header_may_come_in_any_order() {
    for header in [
        "#commentary to=functions.f <|constrain|>json",
        "#commentary to=functions.f<|constrain|> json",
        "#commentary to=functions.f json",
        "#commentary to=functions.f",
        "#commentary to=f",
        "#commentary to=functions.f#commentary json",
        "#analysis to=functions.f code",
        " to=functions.f#commentary json",
        " to=functions.f#commentary <|constrain|>json",
    ] {
        let (call, calls) = (format!(r#"{header}:{{"n":2}}"#), json!([{"f": {"n": 2}}]));
        let cases = [
            (&*reply(&[&call]), "", "", calls.clone()),
            (&*reply(&["#analysis:Why.", "#commentary:On it.", &call, "#final:Done."]), "Why.", "On it.", calls),
        ];
        assert_replies(&Turn::new(CallFormat::HARMONY), &cases);
    }
}

#[test]
fn a_call_may_be_unknown_empty_or_malformed() {
    assert_replies(
        &Turn::new(CallFormat::HARMONY),
        &[
            (&reply(&["#commentary to=functions.other:{}"]), "", "", json!([{"other": {}}])),
            (&reply(&["#commentary to=functions.g:"]), "", "", json!([{"g": {}}])),
            (&reply(&["#commentary to=functions.f:"]), "", "", json!([{"f": null}])),
            (&reply(&["#commentary to=functions.f:n = 1", "#final:Sorry."]), "", "Sorry.", json!([{"f": null}])),
        ],
    );
}

#[test]
fn the_name_of_an_offered_tool_may_have_spaces() {
    let turn = Turn::new(CallFormat::HARMONY);
    let tools = Tool::read_all(&[json!({"name": "a"}), json!({"name": "a b"})]).unwrap().into();
    let mut decoder = OutputConstraint { tools, ..turn.constraint() }.decoder(&TOKENIZER, &[]).unwrap();
    decoder.push_text(&reply(&["#commentary to=functions.a b json:{}"]), Some(FinishReason::Stop));
    assert_eq!(calls_of(decoder.reply()), json!([{"a b": {}}]));
}

#[test]
fn no_part_of_a_header_comes_out_when_the_reply_is_cut() {
    let text = reply(&["#analysis:Why.", "#commentary to=functions.f <|constrain|>json:"]);
    let ids = TOKENIZER.encode(&text).unwrap();
    for length in 1..ids.len() {
        let turn = Turn { ending: FinishReason::Length, ..Turn::new(CallFormat::HARMONY) };
        let reply = turn.decode_pieces([&*TOKENIZER.decode(&ids[..length]).unwrap()]);
        assert!("Why.".starts_with(&reply.reasoning) && reply.text.is_empty(), "{reply:?}");
    }
}

#[test]
fn bodies_are_streamed() {
    let mut decoder = Turn::new(CallFormat::HARMONY).decoder();
    assert_eq!(decoder.push_text(&reply(&["#analysis:Wh"]), None), [ReplyEvent::Reasoning("Wh".into())]);
    assert_eq!(decoder.push_text(&reply(&["", "#final:He"]), None), [ReplyEvent::Text("He".into())]);
}

#[test]
fn a_continued_message_is_final_and_one_under_a_schema_never_ends_early() {
    let continued = Turn { start: ReplyStart::ContinuedAnswer, ..Turn::new(CallFormat::HARMONY) };
    assert_replies(&continued, &[(" to=day", "", " to=day", json!([]))]);

    let mut turn = Turn::new(CallFormat::HARMONY);
    turn.settings.schema = Some(json!({"type": "string"}));
    assert_replies(&turn, &[(&reply(&["#final:\"<|end|><|start|>\""]), "", "\"<|end|><|start|>\"", json!([]))]);
}
