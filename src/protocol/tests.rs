//! Requests as clients send them, and what they must come down to.

use serde_json::{Value, json};

use super::chat_completions::ChatRequest;
use super::completions::CompletionRequest;
use super::messages::MessagesRequest;
use super::responses::{ItemStore, ResponsesRequest};
use crate::chat::{Conversation, Message, Role, Settings, ToolChoice, testing};
use crate::{Error, RequestError, Result};

const OMITTED_IMAGE: &str = "[image omitted: this model reads only text]";

pub(super) fn defaults() -> Settings {
    pollster::block_on(Settings::load(&testing::checkpoint(&[]).1, None)).unwrap()
}

pub(super) fn merged(mut base: Value, more: Value) -> Vec<u8> {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base.to_string().into_bytes()
}

fn chat(more: Value) -> Result<ChatRequest> {
    ChatRequest::parse(&merged(json!({"messages": [{"role": "user", "content": "a"}]}), more), &defaults())
}

fn messages(more: Value) -> Result<MessagesRequest> {
    let base = json!({"messages": [{"role": "user", "content": "a"}], "max_tokens": 1});
    MessagesRequest::parse(&merged(base, more), &defaults())
}

fn responses(more: Value) -> Result<ResponsesRequest> {
    ResponsesRequest::parse(&merged(json!({"input": "a"}), more), &defaults(), &ItemStore::default())
}

pub(super) fn refused_param<T: std::fmt::Debug>(result: Result<T>) -> String {
    match result {
        Err(Error::Request(RequestError::InvalidParam { path, .. })) => path,
        other => panic!("expected a refused parameter, not {other:?}"),
    }
}

fn contents(conversation: &Conversation) -> Vec<&str> {
    conversation.messages.iter().map(|message| message.content.as_str()).collect()
}

#[test]
fn normalises_what_clients_send() {
    let call = json!({"id": "c", "function": {"name": "f", "arguments": "{\"z\": 1, \"a\": [true]}"}});
    let conversation = Conversation::from_openai(&json!({
        "messages": [
            {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
            {"role": "assistant", "content": null, "reasoning": "r", "tool_calls": [call]},
            {"role": "assistant", "content": "c", "tool_calls": [], "refusal": null},
        ],
        "reasoning_effort": "high",
        "chat_template_kwargs": {"enable_thinking": false},
    }))
    .unwrap();
    let [system, calling, plain] = &conversation.messages[..] else { panic!("expected three messages") };
    assert_eq!(*system, Message::new(Role::System, "a\nb"));
    assert_eq!((&*calling.content, calling.reasoning.as_deref()), ("", Some("r")));
    assert_eq!(calling.extra["tool_calls"][0]["function"]["arguments"].to_string(), r#"{"z":1,"a":[true]}"#);
    assert_eq!(*plain, Message::new(Role::Assistant, "c"));
    assert_eq!(Value::from(conversation.variables), json!({"enable_thinking": false, "reasoning_effort": "high"}));
}

#[test]
fn errors_name_the_place_and_quote_no_text() {
    let with = |message: Value| json!({ "messages": [message] });
    let cases = [
        (json!([]), "must be a JSON object"),
        (json!({"prompt": "a"}), "`messages` is missing"),
        (with(json!("secret")), "`messages[0]` must be an object"),
        (with(json!({"role": "secret"})), "`messages[0].role` must be one of"),
        (with(json!({"role": "user", "text": "a"})), "`messages[0].content` is missing"),
        (with(json!({"role": "user", "content": 1})), "`messages[0].content` must be a string"),
        (
            with(json!({"role": "user", "content": ["secret, expected secret"]})),
            "`messages[0].content[0]` must be an object",
        ),
        (with(json!({"role": "user", "content": [{"type": "image_url"}]})), "only text is supported"),
        (
            with(json!({"role": "assistant", "tool_calls": [{"function": {}}]})),
            "`messages[0].tool_calls[0].function.name`",
        ),
    ];
    for (request, expected) in cases {
        let message = Conversation::from_openai(&request).unwrap_err().to_string();
        assert!(message.contains(expected) && !message.contains("secret"), "{message}");
    }
}

#[test]
fn every_spelling_of_do_not_think_works_in_every_api() {
    for spelling in [
        json!({"enable_thinking": false}),
        json!({"think": false}),
        json!({"thinking": false}),
        json!({"thinking": {"type": "disabled"}}),
        json!({"reasoning_effort": "none"}),
        json!({"reasoning": {"effort": "none"}}),
        json!({"reasoning": {"enabled": false}}),
        json!({"thinking_budget": 0}),
        json!({"chat_template_kwargs": {"thinking": false}}),
        json!({"chat_template_kwargs": {"enable_thinking": false}, "reasoning_effort": "high"}),
    ] {
        assert_eq!(chat(spelling.clone()).unwrap().conversation.thinking, Some(false), "{spelling}");
        assert_eq!(messages(spelling.clone()).unwrap().conversation.thinking, Some(false), "{spelling}");
        assert_eq!(responses(spelling.clone()).unwrap().conversation.thinking, Some(false), "{spelling}");
    }
    assert_eq!(chat(json!({})).unwrap().conversation.thinking, None);
    assert_eq!(refused_param(chat(json!({"enable_thinking": true, "think": false}))), "think");
}

#[test]
fn a_thinking_budget_has_several_spellings() {
    for spelling in [
        json!({"thinking": {"type": "enabled", "budget_tokens": 7}}),
        json!({"thinking_token_budget": 7}),
        json!({"reasoning": {"max_tokens": 7}}),
        json!({"chat_template_kwargs": {"thinking_budget": 7}}),
    ] {
        assert_eq!(chat(spelling.clone()).unwrap().generation.settings.thinking_budget, Some(7), "{spelling}");
    }
}

#[test]
fn a_parameter_is_obeyed_or_refused() {
    let settings = |more| chat(more).unwrap().generation.settings;
    assert_eq!(settings(json!({"do_sample": false, "temperature": 2})).sampling.temperature, 0.0);
    assert_eq!(settings(json!({"top_k": 12.0})).sampling.top_k, 12);
    assert_eq!(settings(json!({"repeat_penalty": 1.5})).sampling.repetition_penalty, 1.5);
    assert_eq!(settings(json!({"max_tokens": -1})).max_tokens, Some(usize::MAX));
    assert_eq!(settings(json!({"stop": ["", "a"]})).stop, ["a"]);
    assert_eq!(settings(json!({"stop_token_ids": [5]})).end_tokens, [5]);
    settings(json!({"user": "a", "min_tokens": 0, "echo": false, "unknown": null, "verbosity": "low"}));

    for (request, param) in [
        (json!({"unknown": false}), "unknown"),
        (json!({"unknown": 0}), "unknown"),
        (json!({"skip_special_tokens": false}), "skip_special_tokens"),
        (json!({"web_search_options": {}}), "web_search_options"),
        (json!({"stream_options": {"unknown": true}}), "stream_options.unknown"),
        (json!({"reasoning": {"mode": "pro"}}), "reasoning.mode"),
        (json!({"top_k": 1.5}), "top_k"),
        (json!({"response_format": {"type": "xml"}}), "response_format.type"),
    ] {
        assert_eq!(refused_param(chat(request)), param);
    }
    assert_eq!(refused_param(messages(json!({"output_config": {"task_budget": 5}}))), "output_config.task_budget");
    assert_eq!(refused_param(responses(json!({"tool_choice": {"type": "web_search"}}))), "tool_choice");
}

#[test]
fn allowed_tools_narrow_the_choice() {
    let tool = |name| json!({"type": "function", "function": {"name": name}});
    let choice = json!({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool("b")]}});
    let request = chat(json!({"tools": [tool("a"), tool("b")], "tool_choice": choice})).unwrap();
    assert_eq!(request.conversation.tools, [tool("b")]);
    assert_eq!(request.generation.settings.tool_choice, ToolChoice::Required);
}

#[test]
fn each_api_can_continue_the_assistants_message() {
    let turns = |last: Value| json!([{"role": "user", "content": "a"}, last]);
    let started = turns(json!({"role": "assistant", "content": "b"}));
    let unfinished = turns(json!({"role": "assistant", "content": "b", "status": "in_progress"}));
    assert!(
        chat(json!({"messages": started, "continue_final_message": true})).unwrap().conversation.continue_final_message
    );
    assert!(messages(json!({"messages": started})).unwrap().conversation.continue_final_message);
    assert!(responses(json!({"input": unfinished})).unwrap().conversation.continue_final_message);
    assert!(!chat(json!({"messages": started})).unwrap().conversation.continue_final_message);
}

#[test]
fn claude_codes_history_is_accepted() {
    let text = |text| json!({"type": "text", "text": text});
    let result = |content| json!({"type": "tool_result", "tool_use_id": "c", "content": [content]});
    let request = messages(json!({
        "system": [text("x-anthropic-billing-header: cc_version=1;"), text("Be brief."), text("Be right.")],
        "messages": [
            {"role": "user", "content": "a"},
            {"role": "system", "content": [], "output_config": {"effort": "low"}},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "Read", "input": {}}]},
            {"role": "user", "content": [
                result(json!({"type": "image", "source": {}})),
                result(json!({"type": "tool_reference", "tool_name": "WebFetch"})),
                {"type": "document", "source": {"type": "base64"}},
            ]},
        ],
    }));
    let conversation = request.unwrap().conversation;
    let document = "[document omitted: this model reads only text]";
    assert_eq!(contents(&conversation), ["Be brief.\nBe right.", "a", "", OMITTED_IMAGE, "WebFetch", document]);
    assert_eq!(conversation.variables["reasoning_effort"], "low");
}

#[test]
fn only_an_image_that_the_user_has_just_sent_is_refused() {
    let image = json!({"role": "user", "content": [{"type": "image_url"}]});
    let result = json!({"role": "tool", "content": "b"});
    let later = json!({"role": "user", "content": "b"});
    assert_eq!(refused_param(chat(json!({"messages": [image]}))), "messages[0].content[0].type");
    assert_eq!(contents(&chat(json!({"messages": [result, image]})).unwrap().conversation), ["b", OMITTED_IMAGE]);
    assert_eq!(contents(&chat(json!({"messages": [image, later]})).unwrap().conversation), [OMITTED_IMAGE, "b"]);
}

#[test]
fn every_api_says_why_it_refuses_an_image() {
    let turn = |kind: &str| json!([{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": kind}]}]);
    for (error, place) in [
        (chat(json!({"messages": turn("image_url")})).unwrap_err(), "`messages[0].content[1].type` is \"image_url\""),
        (messages(json!({"messages": turn("image")})).unwrap_err(), "`messages[0].content[1].type` is \"image\""),
        (
            responses(json!({"input": turn("input_image")})).unwrap_err(),
            "`input[0].content[1].type` is \"input_image\"",
        ),
        (
            chat(json!({"messages": [{"role": "user", "content": "a", "images": ["b"]}]})).unwrap_err(),
            "`messages[0].images`",
        ),
    ] {
        let message = error.to_string();
        assert!(message.contains(place) && message.contains("only text is supported"), "{message}");
    }
}

#[test]
fn a_requests_biases_leave_the_models_suppressed_tokens_suppressed() {
    let mut defaults = defaults();
    defaults.sampling.logit_bias = vec![(3, -100.0)];
    let body = br#"{"messages": [], "logit_bias": {"1": 2, "3": 100}}"#;
    let biases = ChatRequest::parse(body, &defaults).unwrap().generation.settings.sampling.logit_bias;
    assert_eq!(biases, [(1, 2.0), (3, -100.0)]);
}

#[test]
fn half_of_a_surrogate_pair_becomes_a_replacement_character() {
    let body = br#"{"messages": [{"role": "user", "content": "\ud83d|\ud83d\ude00|\\ud83d|\ude00"}]}"#;
    let request = ChatRequest::parse(body, &defaults()).unwrap();
    assert_eq!(contents(&request.conversation), ["\u{fffd}|😀|\\ud83d|\u{fffd}"]);
}

#[test]
fn codexs_tools_become_functions() {
    let function = |name| json!({"type": "function", "name": name, "parameters": {}});
    let namespace = json!({"type": "namespace", "name": "n", "tools": [function("g")]});
    let request = responses(json!({
        "tools": [function("f"), {"type": "web_search"}],
        "input": [
            {"type": "additional_tools", "role": "developer", "tools": [namespace, {"type": "custom", "name": "h"}]},
            {"role": "user", "content": "a"},
            {"type": "function_call", "call_id": "c", "namespace": "n", "name": "g", "arguments": "{\"cut"},
            {"type": "custom_tool_call", "call_id": "d", "name": "h", "input": "text"},
        ],
    }));
    let conversation = request.unwrap().conversation;
    let names: Vec<_> = conversation.tools.iter().map(|tool| &tool["function"]["name"]).collect();
    assert_eq!(names, ["f", "n__g", "h"]);
    let calls = &conversation.messages[1].extra["tool_calls"];
    assert_eq!(calls[0]["function"], json!({"name": "n__g", "arguments": {"INVALID_JSON": "{\"cut"}}));
    assert_eq!(calls[1]["function"], json!({"name": "h", "arguments": {"input": "text"}}));
}

#[test]
fn fuzz_request_parsers() {
    let parts = json!([
        {"type": "text", "text": "a\u{1f600}"},
        {"type": "thinking", "thinking": "b"},
        {"type": "tool_use", "id": "c", "name": "f", "input": {}},
        {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "image"}]},
        {"type": "document", "source": {"type": "content", "content": "d"}},
    ]);
    let call = json!({"id": "c", "function": {"name": "f", "arguments": "{}"}});
    let seeds = [
        json!({"messages": [{"role": "assistant", "tool_calls": [call]}], "n": 2, "stop": ["a"], "top_k": 4,
               "tool_choice": {"type": "allowed_tools", "tools": [{"name": "f"}]}, "logit_bias": {"1": 2},
               "tools": [{"function": {"name": "f"}}], "response_format": {"type": "json_object"}, "seed": 1}),
        json!({"messages": [{"role": "user", "content": parts}], "max_tokens": 9, "system": "s",
               "tools": [{"name": "f", "input_schema": {}}], "thinking": {"type": "enabled", "budget_tokens": 2}}),
        json!({"input": [{"type": "function_call", "call_id": "c", "name": "f"}, {"type": "reasoning", "summary": []}],
               "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f", "format": {}}]}],
               "reasoning": {"effort": "low"}, "text": {"format": {"type": "text"}}}),
        json!({"prompt": [[1, 2], "a"], "echo": true, "logprobs": 1, "stream_options": {"include_usage": true}}),
    ];
    let seeds = seeds.iter().map(|seed| vec![seed.to_string().into_bytes()]).collect();
    let dictionary =
        ["\\ud83d", "\"item_reference\"", "\"search_result\"", "\"role\":\"tool\",", "\"id\":\"a\",", "\u{feff}"];
    let (defaults, store) = (defaults(), ItemStore::default());
    crate::fuzz::run("requests", seeds, &dictionary, |input| {
        let body = &input[0];
        [
            ChatRequest::parse(body, &defaults).err(),
            MessagesRequest::parse(body, &defaults).err(),
            ResponsesRequest::parse(body, &defaults, &store).err(),
            CompletionRequest::parse(body, &defaults).err(),
        ]
        .map(|error| {
            assert!(matches!(error, None | Some(Error::Request(_))), "a bad body must get 400, not {error:?}");
            error.as_ref().map(crate::fuzz::kind_of_error)
        })
    });
}
