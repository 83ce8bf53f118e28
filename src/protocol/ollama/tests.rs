//! Ollama's requests as its clients send them, and what they must come down to.

use std::time::Duration;

use proptest::prelude::*;

use serde_json::{Value, json};

use super::{EmbedRequest, KeepAlive, OllamaPrompt, OllamaRequest, Preamble, Route};
use crate::Result;
use crate::chat::{Conversation, Role};
use crate::protocol::tests::{defaults, merged, refused_param};
use crate::weights::seeded;

fn chat(more: Value) -> Result<OllamaRequest> {
    let base = json!({"model": "m", "messages": [{"role": "user", "content": "a"}], "tools": [], "keep_alive": "5m"});
    OllamaRequest::parse(&merged(base, more), Route::Chat, &defaults(), true)
}

fn generate(more: Value) -> Result<OllamaRequest> {
    let base = json!({"model": "m", "prompt": "a", "suffix": "", "system": "", "template": "", "images": []});
    OllamaRequest::parse(&merged(base, more), Route::Generate, &defaults(), true)
}

fn conversation(request: Result<OllamaRequest>) -> Conversation {
    match request.unwrap().prompt {
        OllamaPrompt::Conversation { conversation, .. } => conversation,
        OllamaPrompt::Raw(_) => panic!("expected a conversation"),
    }
}

#[test]
fn options_are_obeyed_or_refused() {
    let options = json!({"temperature": 0.25, "top_k": 7, "repeat_penalty": 1.5, "seed": 3, "num_predict": 9,
        "stop": ["x"], "num_ctx": 4096, "mirostat": 0, "mirostat_tau": 5.0, "tfs_z": 1, "top_p": null});
    let generation = chat(json!({ "options": options })).unwrap().generation;
    let sampling = &generation.settings.sampling;
    assert_eq!((sampling.temperature, sampling.top_k, sampling.repetition_penalty, sampling.seed), (0.25, 7, 1.5, 3));
    assert_eq!((generation.settings.max_tokens, &generation.settings.stop[..]), (Some(9), &["x".to_owned()][..]));
    assert!(generation.is_streamed);

    let settings = |options: Value| chat(json!({ "options": options })).unwrap().generation.settings;
    assert_eq!(settings(json!({"num_predict": -2})).max_tokens, None);
    assert_eq!(settings(json!({"repeat_penalty": 2, "repeat_last_n": 0})).sampling.repetition_penalty, 1.0);
    assert_ne!(settings(json!({"seed": -1})).sampling.seed, settings(json!({"seed": -1})).sampling.seed);

    assert_eq!(refused_param(chat(json!({"options": {"mirostat": 2}}))), "options.mirostat");
    assert_eq!(refused_param(chat(json!({"options": {"temperature": "hot"}}))), "options.temperature");
    assert_eq!(refused_param(chat(json!({"temperature": 0}))), "temperature");
    assert_eq!(refused_param(chat(json!({"format": "yaml"}))), "format");
    for (key, value) in [("suffix", json!("b")), ("template", json!("{{ .Prompt }}")), ("images", json!(["AA=="]))] {
        assert_eq!(refused_param(generate(json!({ key: value }))), key);
    }
    assert_eq!(refused_param(generate(json!({"raw": true, "system": "s"}))), "system");
}

#[test]
fn results_find_their_calls_by_name_or_by_order() {
    let call = |name: &str| json!({"function": {"name": name, "arguments": {"x": 1}}});
    let messages = json!([
        {"role": "USER", "content": "a", "images": []},
        {"role": "assistant", "thinking": "t", "tool_calls": [call("f"), call("g"), call("h")]},
        {"role": "tool", "tool_name": "g", "content": "1"},
        {"role": "tool"},
        {"role": "tool", "content": "3"},
    ]);
    let conversation = conversation(chat(json!({"messages": messages, "think": "high"})));
    let ids: Vec<&Value> = conversation.messages[2..].iter().map(|message| &message.extra["tool_call_id"]).collect();
    assert_eq!(ids, ["call_1", "call_0", "call_2"]);
    assert_eq!(conversation.messages[1].extra["tool_calls"][1]["id"], "call_1");
    assert_eq!((conversation.messages[1].reasoning.as_deref(), conversation.thinking), (Some("t"), Some(true)));
    assert!(!conversation.continue_final_message);
}

#[test]
fn a_last_message_of_the_assistant_is_continued() {
    let messages = json!([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]);
    assert!(conversation(chat(json!({ "messages": messages }))).continue_final_message);
}

#[test]
fn generate_makes_a_conversation_unless_it_is_raw() {
    let conversation = conversation(generate(json!({"system": "s", "think": false})));
    assert_eq!(
        conversation.messages.iter().map(|message| message.role).collect::<Vec<_>>(),
        [Role::System, Role::User]
    );
    assert_eq!(conversation.thinking, Some(false));
    assert!(matches!(generate(json!({"raw": true})).unwrap().prompt, OllamaPrompt::Raw(text) if text == "a"));
}

#[test]
fn embed_cuts_nothing_unless_it_is_asked_to() {
    let parse = |body: Value| EmbedRequest::parse(body.to_string().as_bytes(), false).unwrap().embeddings;
    assert!(!parse(json!({"model": "m", "input": "a", "options": {"mirostat": null}})).options.truncate);
    assert!(parse(json!({"input": ["a"], "truncate": true})).options.truncate);
    assert!(parse(json!({"input": ""})).inputs.is_empty());
}

#[test]
fn keep_alive_is_seconds_or_a_duration() {
    let read = |value: Value| Preamble::parse(json!({ "keep_alive": value }).to_string().as_bytes());
    let lasting = |seconds| KeepAlive::For(Duration::from_secs_f64(seconds));
    for (value, expected) in [
        (json!(0), KeepAlive::NONE),
        (json!("-0s"), KeepAlive::NONE),
        (json!(1.5), lasting(1.5)),
        (json!("300"), lasting(300.0)),
        (json!("1h30m"), lasting(5400.0)),
        (json!(-1), KeepAlive::Forever),
        (json!("-1m"), KeepAlive::Forever),
        (json!(1e300), KeepAlive::Forever),
    ] {
        assert_eq!(read(value).unwrap().keep_alive, Some(expected));
    }
    for value in [json!(""), json!("5 minutes"), json!("m"), json!("1h30"), json!("nan"), json!(true)] {
        assert_eq!(refused_param(read(value)), "keep_alive");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_duration_is_the_sum_of_its_parts(hours in 0..1000u64, minutes in 0..1000u64, seconds in 0..1000u64) {
        let sum = Duration::from_secs(3600 * hours + 60 * minutes + seconds);
        prop_assert_eq!(format!("{hours}h{minutes}m{seconds}s").parse(), Ok(KeepAlive::For(sum)));
    }

    #[test]
    fn only_a_text_with_a_digit_is_a_duration(parts in prop::collection::vec(prop::sample::select(&["9", "-", ".", "µ", "s", "h", "e", " "][..]), 0..12)) {
        let text = parts.concat();
        prop_assert!(text.parse::<KeepAlive>().is_err() || text.contains('9'));
    }
}
