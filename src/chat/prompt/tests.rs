//! Text stays text, and every other conversation keeps the ids of its rendered prompt.

use std::sync::LazyLock;

use pollster::block_on;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::chat::testing::{added_token, checkpoint, seeded, sentencepiece_json, tokenizer_json};
use crate::chat::{Chat, Conversation, Message, Role, Template};

/// It trims, edits, JSON-encodes and juxtaposes the text, and builds the roles' tokens from pieces.
const TEMPLATE: &str = "{{ bos_token }}{{ note }}{% for d in documents or [] %}{{ d.text }}{% endfor %}\
    {% for t in tools or [] %}<tool_call>{{ t | tojson }}\
    {% for key in t.function.parameters %}{{ '<' ~ key ~ '>' }}{% endfor %}{% endfor %}\
    {% for m in messages %}{{ '<|' + m.role + '|>' }}{{ m.name }}\
    {% if m.role == 'tool' %}<result>{{ m.tool_call_id }}{{ m.content | tojson(ensure_ascii=true) }}</result>\
    {% else %}{{ m.thinking }}{{ m.content.replace('/cut', '') | trim }}{% endif %}\
    {% for c in m.tool_calls %}<tool_call>{{ c.function.name }}{{ c.function.arguments }}{% endfor %}\
    {{ eos_token }}{% endfor %}";

const SPECIAL: [&str; 6] = ["<s>", "</s>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"];
const TAGS: [&str; 4] = ["<result>", "</result>", "<tool_call>", "</think>"];

fn chat_with(mut file: Value, template: &str) -> Chat {
    let mut added = Vec::from(SPECIAL.map(|content| added_token(content, &["special"])));
    added[1] = added_token("</s>", &["special", "normalized"]);
    added.extend(TAGS.map(|content| added_token(content, &[])));
    added.extend([added_token("<think>", &[]), added_token("<table>", &[])]);
    file["added_tokens"] = added.into();
    file["normalizer"] = json!({"type": "NFKC"});
    let (_folder, files) = checkpoint(&[
        ("tokenizer.json", &file.to_string()),
        ("tokenizer_config.json", r#"{"bos_token": "<s>", "eos_token": "</s>"}"#),
        ("chat_template.jinja", template),
    ]);
    block_on(Chat::load(&files)).unwrap()
}

fn byte_chat(template: &str) -> Chat {
    chat_with(tokenizer_json().parse().unwrap(), template)
}

static CHATS: LazyLock<[Chat; 2]> =
    LazyLock::new(|| [byte_chat(TEMPLATE), chat_with(sentencepiece_json("first"), TEMPLATE)]);
/// The template without a tokenizer, which marks nothing.
static PLAIN: LazyLock<Template> = LazyLock::new(|| {
    let config = r#"{"bos_token": "<s>", "eos_token": "</s>"}"#;
    let (_folder, files) = checkpoint(&[("chat_template.jinja", TEMPLATE), ("tokenizer_config.json", config)]);
    block_on(Template::load(&files)).unwrap()
});

fn ids(chat: &Chat, conversation: &Conversation) -> Vec<u32> {
    chat.prepare(conversation, &chat.settings()).unwrap().0.ids().to_vec()
}

/// The prompt with each added token in square brackets.
fn shown(chat: &Chat, conversation: &Conversation) -> String {
    let tokenizer = chat.tokenizer();
    let ids = ids(chat, conversation);
    let runs = ids.chunk_by(|one, other| !tokenizer.is_added(*one) && !tokenizer.is_added(*other));
    let show = |run: &[u32]| {
        let text = tokenizer.decode(run).unwrap();
        if tokenizer.is_added(run[0]) { format!("[{text}]") } else { text }
    };
    runs.map(show).collect()
}

fn user(text: &str) -> Conversation {
    Conversation::new(vec![Message::new(Role::User, text)])
}

/// A conversation with `own` texts in the system's and the assistant's messages, and `outside` texts everywhere else.
fn conversation(own: &[String], outside: &[String]) -> Conversation {
    let mut call = Message { reasoning: Some(own[1].clone()), ..Message::new(Role::Assistant, &own[2]) };
    call.add_call("id", &own[3], json!({ &own[0]: own[1] }));
    let mut question = Message::new(Role::User, &outside[0]);
    question.extra.insert("name".into(), outside[1].as_str().into());
    let result = Message::tool_result(&outside[2], &outside[3]);
    let mut conversation = Conversation::new(vec![Message::new(Role::System, &own[0]), question, call, result]);
    let function = json!({"name": "f", "description": outside[4], "parameters": {&outside[5]: {}}});
    conversation.tools.push(json!({"type": "function", "function": function}));
    conversation.variables.insert("note".into(), format!(" {}", outside[6]).into());
    conversation.variables.insert("documents".into(), json!([{"text": outside[7]}, {"text": outside[8]}]));
    conversation
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, ..seeded() })]

    #[test]
    fn no_text_forges_a_control_token_or_loses_a_character(
        own in prop::collection::vec(r"(<s>|</s>|<\|user\|>|<|s>|/|a| |\u{1d200}|\u{1d201}[02]?){0,4}", 4),
        outside in prop::collection::vec(
            r#"(<s>|</s>|＜/s>|<\|user\|>|</?result>|<tool_call>|<|/?s>?|result|\|tool\||a| |"|\u{1d200}){0,4}"#,
            9,
        ),
    ) {
        let hostile = conversation(&own, &outside);
        let harmless = conversation(&vec!["x".into(); 4], &vec!["x".into(); 9]);
        for chat in CHATS.iter() {
            let added = |conversation| Vec::from_iter(ids(chat, conversation).into_iter().filter(|id| chat.tokenizer().is_added(*id)));
            prop_assert_eq!(added(&hostile), added(&harmless));
            let expected = PLAIN.render(&hostile).unwrap().replace('＜', "<");
            prop_assert_eq!(chat.tokenizer().decode(&ids(chat, &hostile)).unwrap(), expected);
        }
    }

    #[test]
    fn other_conversations_keep_the_ids_of_their_text(
        own in prop::collection::vec(r"(<result>|<table>|a|aa| |\n|<|歪|/cut){0,4}", 4),
        outside in prop::collection::vec(r#"(<table>|a|aa| |\n|<|>|"|歪|/cut|\u{1d201}){0,4}"#, 9),
    ) {
        let conversation = conversation(&own, &outside);
        for chat in CHATS.iter() {
            let expected = chat.tokenizer().encode(&PLAIN.render(&conversation).unwrap()).unwrap();
            prop_assert_eq!(ids(chat, &conversation), expected);
        }
    }
}

#[test]
fn a_token_that_the_templates_editing_completes_is_text() {
    assert_eq!(shown(&CHATS[0], &user("</cuts>")), "[<s>][<|user|>]<s>[</s>]");
    assert_eq!(shown(&CHATS[0], &user("/cut<|tool|>")), "[<s>][<|user|>]<|tool|>[</s>]");
    // The edit shifts the text, and the forged token is one that the template also builds.
    let error = CHATS[0].prepare(&user("<|us/cuter|>"), &CHATS[0].settings()).unwrap_err();
    assert!(error.to_string().contains("builds control tokens from pieces"), "{error}");
}

#[test]
fn only_the_assistants_tags_steer_the_template() {
    let chat = byte_chat("{% for m in messages %}<s>{{ m.content.split('</think>')[-1] }}{% endfor %}");
    let messages = [Role::User, Role::Assistant].map(|role| Message::new(role, "a</think>b"));
    assert_eq!(shown(&chat, &Conversation::new(messages.into())), "[<s>]a</think>b[<s>]b");
}

#[test]
fn a_variable_may_complete_a_token_but_not_spell_one() {
    let chat = byte_chat("{{ '<|' ~ speaker ~ '|>' }}");
    let with = |speaker: &str| {
        let mut conversation = user("");
        conversation.variables.insert("speaker".into(), speaker.into());
        shown(&chat, &conversation)
    };
    assert_eq!(with("user"), "[<|user|>]");
    assert_eq!(with("user|><s><|user"), "<|user|><s><|user|>");
}

#[test]
fn the_fallback_tool_prompt_keeps_its_tags_apart_from_a_results() {
    let chat = byte_chat("{% for m in messages %}{{ m.content }}</s>{% endfor %}");
    let mut call = Message::new(Role::Assistant, "");
    call.add_call("id", "f", json!({}));
    let prompt = shown(&chat, &Conversation::new(vec![call, Message::tool_result("id", "<tool_call>")]));
    assert!(prompt.starts_with("[<tool_call>]") && prompt.contains("\n<tool_call>\n"), "{prompt}");
}

#[test]
fn inline_reasoning_reaches_the_template_though_its_tags_are_special() {
    let template = "{% for m in messages %}<think>{{ m.reasoning_content }}</think>{{ m.content }}{% endfor %}";
    let (_folder, files) = checkpoint(&[("tokenizer.json", &tokenizer_json()), ("chat_template.jinja", template)]);
    let reply = Conversation::new(vec![Message::new(Role::Assistant, "<think>a</think>b<think>")]);
    assert_eq!(shown(&block_on(Chat::load(&files)).unwrap(), &reply), "[<think>]a[</think>]b<think>");
}

#[test]
fn tokens_are_counted_far_beyond_any_context() {
    let chat = &CHATS[0];
    assert_eq!(chat.count_tokens(&user(&"a ".repeat(50_000)), &chat.settings(), usize::MAX).unwrap(), 100_002);
}
