//! Where the reasoning starts and ends.

use serde_json::json;

use super::{FORMATS, Turn, calls_of, write_call};
use crate::FinishReason;
use crate::chat::calls::CallFormat;
use crate::chat::reply::{ReasoningTags, ReplyEvent, ReplyStart};

fn formats_with_tags() -> impl Iterator<Item = CallFormat> {
    FORMATS.into_iter().filter(|format| !format.open.is_empty())
}

#[test]
fn splits_by_the_tags_and_the_prompt() {
    let cases = [
        ("", "\n<think>\na\n\nb\n</think>\n\nc\n", "a\n\nb", "c\n"),
        ("assistant\n<think>\n", "a</think>b</think>", "a", "b</think>"),
        ("assistant\n<think>\n", "<think>a</think>b", "a", "b"),
        ("assistant\n<think></think>", "a", "", "a"),
        ("assistant\n<think></think>", "</think>\na", "", "a"),
        ("", " a <think>b</think>", "", " a <think>b</think>"),
        ("", "<think>cut short</thi", "cut short</thi", ""),
        ("", "<thi", "", "<thi"),
    ];
    for (prompt, text, reasoning, answer) in cases {
        let reply = Turn {
            start: ReplyStart::of_new_turn(prompt, ReasoningTags::THINK, true),
            ..Turn::new(CallFormat::HERMES)
        }
        .decode(text);
        assert_eq!((&*reply.reasoning, &*reply.text), (reasoning, answer));
    }
}

#[test]
fn a_continued_message_goes_on_where_it_stopped() {
    for (before, content, reasoning, answer) in [
        ("user <think> assistant\n", "It is", "", " a</think> b"),
        ("assistant\n<think>\n\n</think>\n\n", "It is", "", " a</think> b"),
        ("assistant\n", "<think>So</think>It is", "", " a</think> b"),
        ("assistant\n", "<think>It is", " a", "b"),
        ("assistant\n<think>\n", "It is", " a", "b"),
        ("assistant\n<think>\n", "", "a", "b"),
    ] {
        let start = ReplyStart::of_continuation(&[before, content].concat(), content, ReasoningTags::THINK, true);
        let reply = Turn { start, ..Turn::new(CallFormat::HERMES) }.decode(" a</think> b");
        assert_eq!((&*reply.reasoning, &*reply.text), (reasoning, answer), "{before}{content}");
    }
}

#[test]
fn a_real_call_ends_the_reasoning() {
    for format in formats_with_tags() {
        for (value, after, answer) in
            [("a", "", ""), ("a", "\nDone.", "Done."), ("a", "\n</think>\nWait.", "Wait."), ("a </think> b", "", "")]
        {
            let text = format!("<think>I need f.\n{}{after}", write_call(format, "f", &json!({ "q": value })));
            let reply = Turn::new(format).decode(&text);
            let expected = ("I need f.", answer, json!([{"f": {"q": value}}]));
            assert_eq!((&*reply.reasoning, &*reply.text, calls_of(&reply)), expected, "{text}");
        }
    }
}

#[test]
fn a_mention_or_a_draft_of_a_call_stays_reasoning() {
    for format in formats_with_tags() {
        let draft = write_call(format, "f", &json!({"q": "draft"}));
        let real = write_call(format, "f", &json!({"q": "real"}));
        for reasoning in [
            format!("The format uses {} tags, but none is needed.", format.open),
            format!("I could write {draft} but I will not."),
            format!("It starts {} and so on", draft.split("draft").next().unwrap()),
            format!("The example is {}", write_call(format, "example", &json!({})).trim()),
        ] {
            let reply = Turn::new(format).decode(&format!("<think>{reasoning}</think>It is noon."));
            assert_eq!((&*reply.reasoning, &*reply.text, calls_of(&reply)), (&*reasoning, "It is noon.", json!([])));
        }
        let reply = Turn::new(format).decode(&format!("<think>So: {draft}</think>{real}"));
        assert_eq!((calls_of(&reply), reply.reasoning), (json!([{"f": {"q": "real"}}]), format!("So: {draft}")));

        let cut = Turn { ending: FinishReason::Length, ..Turn::new(format) }.decode(&format!("<think>{draft} But"));
        assert_eq!((calls_of(&cut), cut.reasoning), (json!([]), format!("{draft} But")));
    }
}

#[test]
fn reasoning_that_mentions_a_tag_is_streamed() {
    for format in formats_with_tags() {
        let reasoning = format!("It uses {} tags.\nSo", format.open);
        let events = Turn::new(format).decoder().push_text(&format!("<think>{reasoning}"), None);
        assert_eq!(events, [ReplyEvent::Reasoning(reasoning)]);
    }
}

#[test]
fn the_closing_tag_can_be_a_stop_string() {
    let reply = Turn::new(CallFormat::HERMES).stopping_at(&["</think>"]).decode("<think>a</think>b");
    assert_eq!((&*reply.reasoning, &*reply.text, reply.stop_string), ("a", "", Some("</think>".into())));
}
