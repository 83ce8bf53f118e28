//! Fuzz targets for the reply decoder. [`crate::fuzz`] says how to run them for longer.

use serde_json::{Value, json};

use super::{END_TOKEN, FORMATS, NAMED_FORMATS, Turn, write_call};
use crate::FinishReason;
use crate::chat::calls::{Body, CallFormat};
use crate::chat::reply::{ReasoningTags, Reply, ReplyStart};
use crate::chat::testing::reasoning_tags;
use crate::fuzz::Input;

const DICTIONARY: &str = concat!(
    r#"<think>|</think>|<tool_call>|</tool_call>|<zyphra_tool_call>|</zyphra_tool_call>|<TOOLCALL>|</TOOLCALL>|"#,
    r#"<function=f>|</function>|<parameter=q>|<parameter=n>|<parameter name="on">|</parameter>|<arg_key>|</arg_key>|"#,
    r#"<arg_value>|</arg_value>|```json|```|<tools>|{|}|[|]|,|:|"|'|\|\u00|\ud83d|"name": "g", |"arguments": |"#,
    "\"function\": {|True|None|1e999|f|g|h|STOP|<|>| |\n|\u{a0}|歪|\u{fffd}",
);

/// The tags of the named formats, with spaces between them.
const NAMED_DICTIONARY: &str = concat!(
    r#"<|channel>thought <|channel> <channel|> <|tool_call>call:f{ <tool_call|> <|"|> q: "#,
    "[THINK] [/THINK] [TOOL_CALLS] ",
    "[ARGS] [CALL_ID] <|start|>assistant <|channel|> analysis commentary final to=functions.f <|message|> <|end|>",
);

/// The parts of an input are the reply, and bytes whose sum chooses its circumstances.
fn seeds(formats: &[CallFormat]) -> Vec<Input> {
    let arguments = json!({"q": "say \"hi\"\n歪", "n": 12, "on": true, "tags": [1.5, {"a": null}], "note": "seven"});
    let mut seeds = Vec::new();
    for (index, &format) in formats.iter().enumerate() {
        let (call, other) = (write_call(format, "f", &arguments), write_call(format, "h", &json!({"n": 1})));
        let ReasoningTags { open, close, empty_ending } = reasoning_tags(format);
        for text in [
            call.clone(),
            format!("{open}So.{empty_ending}{call}"),
            format!("{open}So.{close}\n\nYes.\n{call}\n{other}"),
            format!("{open}I need {other}{close}Done. STOP"),
            format!("```json\n{}\n```", json!({"arguments": arguments.to_string(), "name": "f"})),
        ] {
            seeds.push(vec![text.into(), vec![index as u8]]);
        }
    }
    seeds
}

fn turn_of(formats: &[CallFormat], choices: &[u8]) -> Turn {
    let mut sum: usize = choices.iter().map(|&byte| usize::from(byte)).sum();
    let mut choose = |options: usize| {
        let choice = sum % options;
        sum /= options;
        choice
    };
    let mut turn = Turn::new(formats[choose(formats.len())]).stopping_at(&["STOP"]);
    turn.ending = [FinishReason::Stop, FinishReason::Length][choose(2)];
    turn.start = [ReplyStart::MayReason, ReplyStart::InReasoning, ReplyStart::ContinuedAnswer][choose(3)];
    turn.settings.parallel_calls = choose(2) == 0;
    turn
}

/// Checks what must hold of any reply.
fn check(turn: &Turn, bytes: &[u8]) -> Reply {
    let text = String::from_utf8_lossy(bytes);
    let reply = turn.decode_pieces([&*text]);
    assert_eq!(turn.decode_pieces(text.split_inclusive(['>', '"', '\n'])), reply, "the cuts changed the reply");
    assert_eq!(turn.decode_pieces(text.split_inclusive(|_| true)), reply, "the cuts changed the reply");

    // Tokens are slow to decode, so only some inputs take that way. The test tokenizer has one token for each byte.
    if bytes.len().is_multiple_of(16) {
        let mut decoder = turn.decoder();
        for id in bytes.iter().map(|&byte| u32::from(byte)).chain([END_TOKEN]) {
            decoder.push(id).unwrap();
        }
        decoder.finish(turn.ending).unwrap();
        assert_eq!(Reply { ids: Vec::new(), reasoning_tokens: 0, ..decoder.reply().clone() }, reply);
    }

    for call in &reply.tool_calls {
        assert!(!call.name.is_empty() && !call.arguments.is_empty(), "{call:?}");
        let is_object = call.arguments.parse::<Value>().is_ok_and(|arguments| arguments.is_object());
        assert_eq!(is_object, call.is_complete, "a client would misjudge {call:?}");
    }
    if reply.tool_calls.is_empty() && reply.stop_string.is_none() && FORMATS.contains(&turn.format) {
        let visible = |text: &str| text.replace("<think>", "").replace("</think>", "").replace(char::is_whitespace, "");
        let kept = visible(&reply.reasoning).len() + visible(&reply.text).len();
        assert_eq!(kept, visible(&text).len(), "text was lost: {reply:?}");
    }
    reply
}

fn fuzz_formats(name: &str, is_tagged: bool) {
    let formats: Vec<_> = FORMATS.into_iter().filter(|it| matches!(it.body, Body::Tagged(_)) == is_tagged).collect();
    fuzz(name, &formats, &Vec::from_iter(DICTIONARY.split('|')));
}

fn fuzz(name: &str, formats: &[CallFormat], dictionary: &[&str]) {
    crate::fuzz::run(name, seeds(formats), dictionary, |input| {
        let turn = turn_of(formats, &input[1]);
        let reply = check(&turn, &input[0][..input[0].len().min(2048)]);
        let calls = reply.tool_calls.iter().take(2).map(|call| (call.is_complete, call.arguments.len().ilog2() / 2));
        let parts = [reply.reasoning.is_empty(), reply.text.is_empty(), turn.ending == FinishReason::Stop];
        (turn.format.open, turn.start as u8, parts, calls.collect::<Vec<_>>())
    });
}

#[test]
fn fuzz_replies_with_json_calls() {
    fuzz_formats("JSON calls", false);
}

#[test]
fn fuzz_replies_with_tagged_calls() {
    fuzz_formats("tagged calls", true);
}

#[test]
fn fuzz_replies_with_named_calls() {
    let punctuation = DICTIONARY.split('|').filter(|word| word.len() < 5);
    fuzz("named calls", &NAMED_FORMATS, &Vec::from_iter(NAMED_DICTIONARY.split(' ').chain(punctuation)));
}
