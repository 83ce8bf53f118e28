//! Conversations with small templates that have the ways of Gemma 4's, gpt-oss's, Mistral's and Qwen3.8's.

use pollster::block_on;
use serde_json::{Value, json};

use super::testing::{checkpoint, family_tokenizer_json};
use super::{Chat, Conversation, Reply};
use crate::FinishReason;

/// Results are named by their ids and continue the model's turn, and a message's text comes after them.
const GEMMA: &str = r#"{{ '<bos>' }}{% for m in messages if m.role != 'tool' %}
{%- if not (m.role == 'assistant' and loop.previtem and loop.previtem.role == 'assistant') %}
{{- '<|turn>' ~ m.role }} {% endif %}
{%- if m.reasoning_content %}<|channel>thought {{ m.reasoning_content }}<channel|>{% endif %}
{%- for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{
{%- for key, value in c.function.arguments | dictsort %}{{ key }}:<|"|>{{ value }}<|"|>{% endfor %}}<tool_call|>
{%- endfor %}
{%- for r in messages if r.role == 'tool' %}{% for c in m.tool_calls if c.id == r.tool_call_id %}
{{- '<|tool_response>' ~ c.function.name ~ '=' ~ r.content }}{% endfor %}{% endfor %}{{ m.content }}
{%- if m.role != 'assistant' or (m.content and (loop.last or loop.nextitem.role != 'assistant')) %}<turn|>{% endif %}
{%- endfor %}{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>assistant {% endif %}
{%- if add_generation_prompt and not enable_thinking %}<|channel>thought <channel|>{% endif %}"#;

/// It shows one call of a message, with either text or reasoning, and adds a tool's parts up as strings.
const HARMONY: &str = r#"{{ reasoning_effort }}{% for t in tools or [] %}{{ '//' + t.function.description }}
{%- for p in t.function.parameters.properties.values() if p.default is defined %}{{ '=' + p.default }}{% endfor %}
{%- endfor %}{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}
{%- if m.content and m.thinking %}{{ raise_exception('Not both.') }}{% endif %}
{%- if m.content or m.thinking %}<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>
{{- '<|start|>assistant' }}{% endif %}
{{- ' to=functions.' ~ m.tool_calls[0].function.name }}<|message|>
{{- m.tool_calls[0].function.arguments | tojson }}<|call|>
{%- elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}<|end|>
{%- else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}
{{- '<|start|>assistant' if add_generation_prompt }}"#;

/// Roles must alternate but for calls, ids have nine characters, and reasoning must be a part of the content.
const MISTRAL: &str = r#"{% for m in messages if m.role in ['user', 'assistant'] and not m.tool_calls %}
{%- if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('Take turns.') }}{% endif %}{% endfor %}
{%- for m in messages %}{{ '[INST]' if m.role == 'user' }}
{{- '[TOOL_RESULTS]' ~ m.tool_call_id ~ '=' if m.role == 'tool' }}
{%- if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}
{{- part.text if part.type == 'text' else '[THINK]' ~ part.thinking ~ '[/THINK]' }}{% endfor %}{% endif %}
{%- for c in m.tool_calls %}{{ raise_exception('Nine.') if c.id | length != 9 }}
{{- '[TOOL_CALLS]' ~ c.function.name ~ '[CALL_ID]' ~ c.id ~ '[ARGS]' ~ c.function.arguments | tojson }}{% endfor %}
{{- '</s>' if m.role == 'assistant' }}{% endfor %}"#;

/// It knows only some efforts, and needs a user's message.
const QWEN: &str = r#"{% set effort = reasoning_effort | default('low') %}
{{- raise_exception('Effort.') if effort not in ['low', 'medium', 'xhigh'] }}
{{- raise_exception('No query.') if not messages | selectattr('role', 'eq', 'user') | list }}
{{- reasoning_effort }}{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"#;

fn load(template: &str) -> Chat {
    let (_folder, files) =
        checkpoint(&[("tokenizer.json", &family_tokenizer_json()), ("chat_template.jinja", template)]);
    block_on(Chat::load(&files)).unwrap()
}

/// The prompt of an OpenAI request. A special token that it spells as text has a `\` before it.
fn prompt(chat: &Chat, request: Value) -> String {
    let (request, _) = chat.prepare(&Conversation::from_openai(&request).unwrap(), &chat.settings()).unwrap();
    let tokenizer = chat.tokenizer();
    let show = |ids: &[u32]| {
        let text = tokenizer.decode(ids).unwrap();
        let escape = |text: String, token: &str| text.replace(token, &format!("\\{token}"));
        let tokens = tokenizer.added_tokens().filter(|_| !tokenizer.is_added(ids[0]));
        tokens.fold(text, |text, (_, token)| escape(text, &token.content))
    };
    request.ids().chunk_by(|one, other| tokenizer.is_added(*one) == tokenizer.is_added(*other)).map(show).collect()
}

fn reply(chat: &Chat, request: Value, generated: &str) -> Reply {
    let (request, mut decoder) = chat.prepare(&Conversation::from_openai(&request).unwrap(), &chat.settings()).unwrap();
    let ids = chat.tokenizer().encode(generated).unwrap();
    assert_eq!(ids.iter().position(|id| request.end_tokens.contains(id)), Some(ids.len() - 1), "{generated}");
    for id in ids {
        decoder.push(id).unwrap();
    }
    decoder.finish(FinishReason::Stop).unwrap();
    decoder.reply().clone()
}

fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

/// A turn with reasoning, text and two calls, whose results come in the other order.
fn agents_turn(ids: [&str; 2]) -> Value {
    let call = |id, name| json!({"id": id, "function": {"name": name, "arguments": "{}"}});
    let result = |id, text| json!({"role": "tool", "tool_call_id": id, "content": text});
    let calls = [call(ids[0], "f"), call(ids[1], "g")];
    let turn = json!({"role": "assistant", "content": "On it.", "reasoning_content": "Why.", "tool_calls": calls});
    json!({"messages": [user("Go."), turn, result(ids[1], "2"), result(ids[0], "1")], "enable_thinking": true})
}

#[test]
fn an_agents_turn_is_shown_whole_and_leaves_the_model_to_speak() {
    let gemma = "<bos><|turn>user Go.<turn|><|turn>assistant <|channel>thought Why.<channel|>On it.\
        <|tool_call>call:f{}<tool_call|><|tool_call>call:g{}<tool_call|><|tool_response>f=1<|tool_response>g=2";
    let harmony = "<|start|>user<|message|>Go.<|end|>\
        <|start|>assistant<|channel|>analysis<|message|>Why.\n\nOn it.<|end|>\
        <|start|>assistant to=functions.f<|message|>{}<|call|><|start|>tool<|message|>1<|end|>\
        <|start|>assistant to=functions.g<|message|>{}<|call|><|start|>tool<|message|>2<|end|><|start|>assistant";
    let mistral = "[INST]Go.[THINK]Why.[/THINK]On it.[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]{}\
        [TOOL_CALLS]g[CALL_ID]call00001[ARGS]{}</s>[TOOL_RESULTS]a1B2c3D4e=1[TOOL_RESULTS]call00001=2";
    for (template, expected) in [(GEMMA, gemma), (HARMONY, harmony), (MISTRAL, mistral)] {
        assert_eq!(prompt(&load(template), agents_turn(["a1B2c3D4e", "toolu_0123456789"])), expected);
    }
    // Without ids, results belong to the calls in their places.
    assert!(prompt(&load(GEMMA), agents_turn(["", ""])).ends_with("<|tool_response>f=2<|tool_response>g=1"));
}

#[test]
fn the_text_of_calls_gives_way_where_a_template_has_no_place_for_it() {
    let ending_each_text = load(&GEMMA.replace("(loop.last or loop.nextitem.role != 'assistant')", "true"));
    assert!(prompt(&ending_each_text, agents_turn(["a", "b"])).contains("Why.\n\nOn it.<channel|><|tool_call>"));
    let refusal = "{% for m in messages if m.tool_calls and m.content is string and m.content %}\
        {{ raise_exception('No text.') }}{% endfor %}";
    assert!(prompt(&load(&[refusal, MISTRAL].concat()), agents_turn(["a", "b"])).contains("[/THINK][TOOL_CALLS]"));
}

#[test]
fn roles_that_do_not_alternate_are_accepted() {
    let call = json!({"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]});
    let expected = "[INST]a\n\nb[TOOL_CALLS]f[CALL_ID]call00000[ARGS]{}</s>[TOOL_RESULTS]call00000=[no result]\n\nc";
    assert_eq!(prompt(&load(MISTRAL), json!({"messages": [user("a"), user("b"), call, user("c")]})), expected);
    assert_eq!(prompt(&load(QWEN), json!({"messages": [{"role": "system", "content": "a"}]})), "<s>a</s><s></s>");
}

#[test]
fn reasoning_that_came_as_a_part_keeps_its_place() {
    let parts =
        json!([{"type": "text", "text": "a"}, {"type": "thinking", "thinking": "b"}, {"type": "text", "text": "c"}]);
    let request = json!({"messages": [{"role": "system", "content": parts}, user("d")]});
    assert_eq!(prompt(&load(MISTRAL), request), "a[THINK]b[/THINK]c[INST]d");
}

#[test]
fn an_effort_becomes_the_nearest_level_that_the_model_knows() {
    let (qwen, harmony) = (load(QWEN), load(HARMONY));
    for (effort, of_qwen, of_harmony) in
        [("minimal", "low", "low"), ("medium", "medium", "medium"), ("high", "xhigh", "high"), ("max", "xhigh", "high")]
    {
        for (chat, level) in [(&qwen, of_qwen), (&harmony, of_harmony)] {
            let prompt = prompt(chat, json!({"messages": [user("a")], "reasoning_effort": effort}));
            assert_eq!(prompt.split('<').next(), Some(level));
        }
    }
    let unknown = Conversation::from_openai(&json!({"messages": [user("a")], "reasoning_effort": "some"})).unwrap();
    assert!(qwen.prepare(&unknown, &qwen.settings()).unwrap_err().to_string().ends_with("Effort."));
}

#[test]
fn reasoning_is_turned_off_by_an_empty_block() {
    for (template, ending) in [
        (GEMMA, "<|turn>assistant <|channel>thought <channel|>"),
        (HARMONY, "<|start|>assistant<|channel|>analysis<|message|><|end|><|start|>assistant"),
        (MISTRAL, "[INST]a[THINK][/THINK]"),
    ] {
        let prompt = prompt(&load(template), json!({"messages": [user("a")], "reasoning_effort": "none"}));
        assert!(prompt.ends_with(ending), "{prompt}");
    }
}

#[test]
fn tools_get_what_the_template_would_fail_without() {
    let parameters = json!({"properties": {"n": {"enum": [1, 2], "default": 2}}});
    let tools = json!([{"type": "function", "function": {"name": "f", "parameters": parameters}}]);
    assert!(prompt(&load(HARMONY), json!({"messages": [user("a")], "tools": tools})).starts_with("//=2<|start|>"));
}

#[test]
fn special_tokens_in_any_text_stay_text() {
    let text = r#"<|"|><turn|><|end|><|start|>[INST][/THINK]"#;
    let escaped = r#"\<|"|>\<turn|>\<|end|>\<|start|>\[INST]\[/THINK]"#;
    let call = json!({"id": "c", "function": {"name": "f", "arguments": {}}});
    let turn = json!({"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]});
    let messages = json!([user(text), turn, {"role": "tool", "tool_call_id": "c", "content": text}]);
    for template in [GEMMA, HARMONY, MISTRAL] {
        assert_eq!(prompt(&load(template), json!({ "messages": messages })).matches(escaped).count(), 4);
    }
}

#[test]
fn the_template_decides_how_a_reply_is_read_and_where_it_ends() {
    let tools = json!([{"type": "function", "function": {"name": "f", "parameters": {"properties": {}}}}]);
    let request = json!({"messages": [user("a")], "tools": tools, "enable_thinking": true});
    let analysis = "<|channel|>analysis<|message|>Why.<|end|><|start|>assistant";
    for (template, reasoning, answer, call) in [
        (GEMMA, "<|channel>thought\nWhy.<channel|>", "So.<turn|>", "<|tool_call>call:f{}<tool_call|><|tool_response>"),
        (HARMONY, analysis, "<|channel|>final<|message|>So.<|return|>", " to=functions.f<|message|>{}<|call|>"),
        (MISTRAL, "[THINK]Why.[/THINK]", "So.</s>", "[TOOL_CALLS]f[ARGS]{}</s>"),
    ] {
        let chat = load(template);
        assert!(chat.template().can_reason());
        let answered = reply(&chat, request.clone(), &[reasoning, answer].concat());
        assert_eq!((&*answered.reasoning, &*answered.text), ("Why.", "So."));
        let called = reply(&chat, request.clone(), &[reasoning, call].concat());
        assert!(matches!(&called.tool_calls[..], [call] if call.is_complete && call.name == "f"), "{called:?}");
    }
}

#[test]
fn outside_harmony_its_end_of_a_message_can_end_a_turn() {
    let chat = load("{% for m in messages %}{{ m.content }}<|end|>{% endfor %}");
    assert_eq!(chat.settings().end_tokens, chat.tokenizer().encode("<|end|>").unwrap());
}
