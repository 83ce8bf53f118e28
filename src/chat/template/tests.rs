//! The expected texts are what Jinja2 and Python's `json` give.

use pollster::block_on;
use serde_json::{Value, json};

use super::{Adaptation, Template};
use crate::Result;
use crate::chat::testing::checkpoint;
use crate::chat::{Conversation, Message, Role};

fn render_files(files: &[(&str, &str)], request: Value) -> Result<String> {
    let mut conversation = Conversation::new(vec![Message::new(Role::User, "hi")]);
    conversation.tools = request["tools"].as_array().cloned().unwrap_or_default();
    conversation.variables = request["chat_template_kwargs"].as_object().cloned().unwrap_or_default();
    block_on(Template::load(&checkpoint(files).1))?.render(&conversation)
}

fn render(source: &str) -> Result<String> {
    let value = json!({"z": [1, 2.0, 1e-7, true, null], "a": "<é🌸 'b'>\n", "e": {}});
    render_files(&[("chat_template.jinja", source)], json!({"chat_template_kwargs": {"v": value}}))
}

#[test]
fn renders_as_jinja2_does() {
    let cases = [
        ("  {% if true %}\na\n  {% endif %}\nb\n", "a\nb"),
        ("\u{feff}{% if true %}\r\na\r\n{{ 'b\r\n' }}{% endif %}\r\n", "a\nb\n"),
        ("{{ none }} {{ true }} {{ v.z[1] }} {{ v.z[2] }} {{ 1e16 | string }}", "None True 2.0 1e-07 1e+16"),
        ("{{ ['a', none, {'b': false}] }}|{{ absent }}|{{ v.a }}", "['a', None, {'b': False}]||<é🌸 'b'>\n"),
        ("{{ tools is none }} {{ documents is none }} {{ tools is iterable }}", "True True False"),
        ("{{ 'a' is sequence }} {{ v is sequence }} {{ 1 is sequence }}", "True True False"),
        ("{{ ' a,b '.strip().split(',')[-1].upper() }}", "B"),
        ("{% for n in range(9) %}{% if n == 2 %}{% break %}{% endif %}{{ n }}{% endfor %}", "01"),
        ("a {%- generation -%} generation {%- endgeneration %}\nb", "agenerationb"),
        ("{{ strftime_now('%Y') | length }}", "4"),
        (
            "{{ 'a.b.c'.rsplit('.', 1) }} {{ 'ab'.removeprefix('a') }} {{ 'a=b'.partition('=') }}",
            "['a.b', 'c'] b ('a', '=', 'b')",
        ),
        (
            "{{ 7 // 2 * -3 + 1e-1 * 10 }} {{ 'a' ~ 2 * 'b' }} {{ [1] * 2 }} {{ range(*[2])[1:] | list }}",
            "-8.0 abb [1, 1] [1]",
        ),
        ("{{ '%s-%d' % ('a', 1) ~ '%s' % v.z[0] }} {{ 7 % 4 }}", "a-11 3"),
        ("{% for a in [1]: %}{% if a: %}{{ 'x' | int }}{{ '2' | int(5) }}{% else: %}{% endif %}{% endfor %}", "02"),
        ("{{ 'a b c'.split(' ', maxsplit=1) }} {{ 'hello world foo bar' | truncate(9) }}", "['a', 'b c'] hello..."),
        ("{{ 'x' | float }} {{ ' 1.5' | float }} {{ 2 | float }} {{ none | float(3) }}", "0.0 1.5 2.0 3"),
        ("{% set a, b = 1, 2 %}{% with c = [a], d = (b,) %}{{ c }}{{ d }}{% endwith %}", "[1](2,)"),
        (
            "{% macro m(a, b=[1, 2]) -%}\n {{ a.items() | list }}{{ b }}{% endmacro %}{{ m({'k': 1}) }}",
            "[('k', 1)][1, 2]",
        ),
        ("{% for g in [{'k': 1}, {'k': 1}] | groupby('k') %}{{ g.grouper }}{{ g.list | length }}{% endfor %}", "12"),
        ("{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}", "123"),
        ("{% raw %}{% set a = 1 * 2 %}{% endraw %}{# {{ #}{{ '}}\u{1d200}' }}", "{% set a = 1 * 2 %}}}\u{1d200}"),
    ];
    for (source, expected) in cases {
        assert_eq!(render(source).unwrap(), expected, "{source}");
    }
}

#[test]
fn tojson_takes_pythons_keywords() {
    let cases = [
        ("v | tojson", r#"{"z": [1, 2.0, 1e-07, true, null], "a": "<é🌸 'b'>\n", "e": {}}"#),
        ("v.a | tojson(ensure_ascii=True)", r#""<\u00e9\ud83c\udf38 'b'>\n""#),
        ("{'b': 1, 'a': [2, 3]} | tojson(sort_keys=true, separators=(',', ':'))", r#"{"a":[2,3],"b":1}"#),
        ("{'a': [1, []], 2: {}} | tojson(indent=2)", "{\n  \"a\": [\n    1,\n    []\n  ],\n  \"2\": {}\n}"),
        ("[1, 2] | tojson(indent=none, ensure_ascii=False)", "[1, 2]"),
    ];
    for (expression, expected) in cases {
        assert_eq!(render(&format!("{{{{ {expression} }}}}")).unwrap(), expected);
    }
}

#[test]
fn failures_say_why() {
    let cases = [
        ("{% macro m() %}{{ raise_exception('No ' ~ 'way') }}{% endmacro %}{{ m() }}", "the conversation: No way"),
        ("\n{% if %}", "line 2: syntax error"),
        (" \n", "is empty"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "was stopped"),
        ("{% for a in range(99999) %}{{ 'a' * 9999999 }}{% endfor %}", "was stopped"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
        ("{{ absent | tojson }}", "no JSON form"),
    ];
    for (source, expected) in cases {
        let message = render(source).unwrap_err().to_string();
        assert!(message.contains(expected), "{source}: {message}");
    }
}

#[test]
fn the_template_is_found_wherever_it_is() {
    let files = [
        ("chat_template.jinja", "own file"),
        ("tokenizer_config.json", r#"{"chat_template": "tokenizer"}"#),
        ("chat_template.json", r#"{"chat_template": "processor"}"#),
    ];
    for (first, expected) in ["own file", "tokenizer", "processor"].into_iter().enumerate() {
        assert_eq!(render_files(&files[first..], json!({})).unwrap(), expected);
    }
    assert!(render_files(&[], json!({})).unwrap_err().to_string().contains("has no chat template"));
}

#[test]
fn tools_choose_among_named_templates() {
    let named = json!({"chat_template": [
        {"name": "tool_use", "template": "{{ tools[0].function.name }}"},
        {"name": "default", "template": "{{ messages[0].content }}"},
    ]});
    let files = [("tokenizer_config.json", &*named.to_string())];
    assert_eq!(render_files(&files, json!({})).unwrap(), "hi");
    let with_tools = json!({"tools": [{"function": {"name": "f"}}]});
    assert_eq!(render_files(&files, with_tools.clone()).unwrap(), "f");

    let files = [files[0], ("chat_template.jinja", "plain"), ("additional_chat_templates/tool_use.jinja", "tools")];
    assert_eq!(render_files(&files, json!({})).unwrap(), "plain");
    assert_eq!(render_files(&files, with_tools).unwrap(), "tools");
}

#[test]
fn special_tokens_are_variables() {
    let files = [
        ("chat_template.jinja", "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ unk_token }}"),
        ("tokenizer_config.json", r#"{"bos_token": {"content": "<s>"}, "eos_token": "</s>", "pad_token": null}"#),
        ("special_tokens_map.json", r#"{"unk_token": "<?>"}"#),
    ];
    assert_eq!(render_files(&files, json!({})).unwrap(), "<s>|</s>||<?>");

    let config = r#"{"image_token": "<i>", "add_bos_token": true, "extra_special_tokens": {"eot_token": "<e>"}}"#;
    let template = "{{ image_token }}|{{ add_bos_token }}|{{ eot_token }}";
    let files = [("chat_template.jinja", template), ("tokenizer_config.json", config)];
    assert_eq!(render_files(&files, json!({})).unwrap(), "<i>||<e>");
}

/// Each of these would overflow the stack, exhaust the memory or panic inside minijinja.
#[test]
fn no_template_brings_the_process_down() {
    let in_loop = |statement: &str| {
        format!("{{% set ns = namespace(x=[1]) %}}{{% for _ in range(99999) %}}{statement}{{% endfor %}}{{{{ ns }}}}")
    };
    let chain = |start: &str, link: &str, count: usize| format!("{{{{ {start}{} }}}}", link.repeat(count));
    let nested = |inside: &str| format!("{}{inside}{}", "[".repeat(60), "]".repeat(60));
    let cases = [
        (chain("1", " + 1", 50_000), "in a chain"),
        (chain("v", "|string", 50_000), "in a chain"),
        (chain("v", ".a", 50_000), "in a chain"),
        (chain("", "not ", 50_000), "in a chain"),
        (chain("", "1 if 0 else ", 50_000), "in a chain"),
        (chain("", &format!("{}(", "-".repeat(400)), 70), "in a chain"),
        (format!("{{% set {} %}}", "(".repeat(50_000)), "in a chain"),
        (format!("{{% if 0 %}}{}{{% endif %}}", "{% elif 0 %}".repeat(50_000)), "branches are open"),
        ("{% for a in v %}".repeat(5000), "recursion"),
        (in_loop("{% set ns.x = [ns.x] %}"), "nested more than"),
        (in_loop("{% set ns.x = {'a': (ns.x,)} %}"), "nested more than"),
        (in_loop("{% set ns.x = namespace(x=ns.x) %}"), "cannot be stored"),
        (in_loop("{% set ns.x = ns %}"), "cannot be stored"),
        (in_loop("{% set ns.x = [ns.x, ns.x] %}"), "was stopped"),
        (in_loop("{% set ns.x = ns.x + ns.x %}"), "was stopped"),
        (in_loop("{% set ns.x = ns.x ~ ns.x %}"), "was stopped"),
        (in_loop("{% set ns.x = ns.x[0:] | reverse %}"), "was stopped"),
        ("{% set a = [a] %}".repeat(5000), "nested more than"),
        (format!("{{% macro m(a) %}}{{{{ m({}) }}}}{{% endmacro %}}{{{{ m(1) }}}}", nested("a")), "nested more than"),
        (format!("{{% for a in [1] recursive %}}{{{{ loop({}) }}}}{{% endfor %}}", nested("a")), "nested more than"),
        ("{{ '' ~ [[0] * 99999999] * 99999999 }}".into(), "was stopped"),
        ("{{ '{:>99999999999}'.format(1) }}".into(), "was stopped"),
        ("{% for a in v %}{% with %}{% break %}{% endwith %}{% endfor %}".into(), "cannot leave"),
        ("{% for a in v %}{{ loop.cycle() }}{% endfor %}".into(), "at least one item"),
        ("{{ 'a' * 99999999 }}".into(), "was stopped"),
    ];
    let check = move || {
        for (source, expected) in cases {
            let message = render(&source).map(|text| text.len()).unwrap_err().to_string();
            assert!(message.contains(expected), "{source:.80}: {message}");
        }
        // The deepest templates that are allowed fit too.
        let branches = format!("{{% if 0 %}}{}{{% else %}}", "{% elif 0 %}".repeat(250));
        assert_eq!(render(&format!("{branches}{}{{% endif %}}", chain("", &("-".repeat(510) + "1"), 1))).unwrap(), "1");
        assert_eq!(render(&chain("1", "|string", 255)).unwrap(), "1");
    };
    // A browser gives WebAssembly half the stack of a native thread.
    std::thread::Builder::new().stack_size(1 << 20).spawn(check).unwrap().join().unwrap();
}

fn load(source: &str) -> Template {
    block_on(Template::load(&checkpoint(&[("chat_template.jinja", source)]).1)).unwrap()
}

/// One message for each word, whose first letter gives the role. `c12` calls the tools 1 and 2, and `t1` is a result.
fn conversation(words: &str) -> Conversation {
    let message = |word: &str| match word.split_at(1) {
        ("s", _) => Message::new(Role::System, word),
        ("u", _) => Message::new(Role::User, word),
        ("t", id) => Message::tool_result(id, word),
        ("c", ids) => ids.chars().fold(Message::new(Role::Assistant, "c"), |mut message, id| {
            message.add_call(&id.to_string(), "f", json!({"query": id}));
            message
        }),
        _ => Message::new(Role::Assistant, word.trim_start_matches('_')),
    };
    Conversation::new(words.split(' ').map(message).collect())
}

fn adapted(template: &Template, conversation: &Conversation) -> String {
    template.render_adapted(conversation, Adaptation::Messages).unwrap().text.replace("\n\n", "+")
}

/// A template that shows the messages for which `condition` holds, as `[role:content(calls)]`.
fn showing(condition: &str, otherwise: &str) -> Template {
    let calls = "{% for c in m.tool_calls %}({{ c.function.arguments.query }}){% endfor %}";
    let shown = format!("[{{{{ m.role[0] }}}}:{{{{ m.content }}}}{calls}]");
    load(&format!(
        "{{% for m in messages %}}{{% if {condition} %}}{shown}{{% else %}}{otherwise}{{% endif %}}{{% endfor %}}"
    ))
}

#[test]
fn what_a_template_would_drop_or_refuse_is_rearranged_in_place() {
    let alternates =
        "m.role == 'tool' or m.tool_calls or (m.content and m.role != (loop.previtem or {'role': 'assistant'}).role)";
    let cases = [
        ("true", "s1 s2 u1 u2 s3 c12 t1", "[s:s1][s:s2][u:u1][u:u2][s:s3][a:c(1)(2)][t:t1]"),
        ("m.role != 'system' or loop.first", "s1 s2 u1 s3 a1 s4 u2", "[s:s1+s2][u:u1+s3][a:a1][u:s4+u2]"),
        ("m.role != 'system' or loop.first", "u1 c1 t1 s1", "[u:u1][a:c(1)][t:t1][u:s1]"),
        ("m.role != 'system'", "s1 s2 u1 u2", "[u:s1+s2+u1][u:u2]"),
        ("(m.tool_calls or []) | length < 2", "u1 c12 t2 t1 u2", "[u:u1][a:c(1)][t:t1][a:(2)][t:t2][u:u2]"),
        (alternates, "u1 u2 a1 a2 u3", "[u:u1+u2][a:a1+a2][u:u3]"),
        ("m.role != 'user' or loop.first or loop.previtem.role != 'tool'", "u1 c1 t1 u2", "[u:u1][a:c(1)][t:t1+u2]"),
        ("m.role != 'assistant' or not loop.first", "a1 u1", "[u:][a:a1][u:u1]"),
        ("m.role != 'tool'", "u1 t1", "[u:u1][u:<tool_response>\nt1\n</tool_response>]"),
    ];
    for (condition, words, expected) in cases {
        for otherwise in ["{{ raise_exception('no') }}", ""] {
            assert_eq!(adapted(&showing(condition, otherwise), &conversation(words)), expected, "{condition}");
        }
    }
    let refusing = showing(alternates, "{{ raise_exception('no') }}");
    assert_eq!(adapted(&refusing, &conversation("u1 _ u2")), "[u:u1+u2]");
}

#[test]
fn a_refusal_that_no_rearranging_helps_keeps_its_message() {
    let template = showing("m.content != 'u2'", "{{ raise_exception('Not that.') }}");
    let error = template.render_adapted(&conversation("u2"), Adaptation::Messages).err().unwrap();
    assert!(error.to_string().ends_with("refused the conversation: Not that."));
}

#[test]
fn documents_that_the_template_ignores_join_the_system_message() {
    let mut conversation = conversation("s1 u1");
    conversation.variables.insert("documents".into(), json!([{"title": "T", "text": "x"}]));
    let prompt = adapted(&showing("true", ""), &conversation);
    assert!(prompt.starts_with("[s:s1+") && prompt.ends_with("title: T\ntext: x][u:u1]"), "{prompt}");
    assert_eq!(adapted(&showing("documents is defined", ""), &conversation), "[s:s1][u:u1]");
}

#[test]
fn arguments_that_are_no_object_are_shown_as_invalid() {
    let template = load("{% for c in messages[0].tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}");
    let mut message = Message::new(Role::Assistant, "");
    for arguments in [json!(r#"{"a": 1}"#), json!(" "), json!(r#"{"a"#), json!([1])] {
        message.add_call("id", "f", arguments);
    }
    let expected = r#"{"a": 1}{}{"INVALID_JSON": "{\"a"}{"INVALID_JSON": "[1]"}"#;
    assert_eq!(template.render(&Conversation::new(vec![message])).unwrap(), expected);
}

#[test]
fn the_last_message_is_continued_as_in_transformers() {
    let render = |content: &str, words: &str| {
        let ending = "{{ '>' if add_generation_prompt }}";
        let template = load(&format!("{{% for m in messages %}}{{{{ {content} }}}};{{% endfor %}}{ending}"));
        let mut conversation = Conversation { continue_final_message: true, ..conversation(words) };
        conversation.messages[1].content += " ";
        template.render(&conversation).unwrap_or_else(|error| error.to_string())
    };
    assert_eq!(render("m.content", "u1 a1"), "u1;a1 ");
    assert_eq!(render("m.content | trim", "u1 a1"), "u1;a1");
    assert!(render("m.role", "u1 a1").contains("does not show the end"));
    assert!(render("m.content", "u1 c1").contains("with tool calls"));
}

#[test]
fn reasoning_is_switched_by_whatever_the_template_knows() {
    let by_command = "{% set c = messages[0].content %}{{ c.replace('/no_think', '').replace('/think', '') }}\
                      <think>{{ '</think>' if '/no_think' in c }}";
    let cases = [
        ("{% set enable_thinking = enable_thinking | default(true) %}{{ enable_thinking }}", "False", "True"),
        ("{{ '<think>' if thinking else '</think>' }}", "</think>", "<think>"),
        (by_command, "u1<think></think>", "u1<think>"),
        ("A:<think>{{ '\n' }}", "A:<think>\n\n</think>\n\n", "A:<think>\n"),
        ("A:{{ '<think>' if messages[0].thinking }}", "A:<think>\n\n</think>\n\n", "A:"),
        ("A:", "A:", "A:"),
    ];
    for (source, off, on) in cases {
        let template = load(source);
        let render = |thinks| template.render(&Conversation { thinking: Some(thinks), ..conversation("u1") }).unwrap();
        assert_eq!([render(false), render(true)], [off, on], "{source}");
        assert_eq!(template.can_reason(), off != on);
    }
}

#[test]
fn only_code_reads_a_variable() {
    let template = load("a {# b #}{% set c = c | default(m.d ~ 'e') %}{{ f(g=1) }}");
    let read = ["a", "b", "c", "d", "e", "g", "m", "default"].into_iter().filter(|name| template.reads_variable(name));
    assert_eq!(read.collect::<Vec<_>>(), ["c", "m"]);
}

#[test]
fn a_long_agent_conversation_has_fuel_enough() {
    let template = load(
        "{% set ns = namespace(seen=[]) %}{% for m in messages %}{% set ns.seen = ns.seen + [m] %}\
         {{ m.content | trim | tojson }}{% endfor %}{{ ns.seen | length }}",
    );
    let messages = vec![Message::new(Role::User, "word ".repeat(800)); 1500];
    assert!(template.render(&Conversation::new(messages)).unwrap().ends_with("1500"));
}

#[test]
fn fuzz_template_sources() {
    let seeds = [
        "{%- for m in messages %}<s>{{ m.role ~ ': ' + m['content'] | trim }}</s>{% endfor -%}{# note #}",
        "{% macro show(x, depth=0) %}{{ x | tojson(indent=2) if x is mapping else x }}{% endmacro %}{{ show(v) }}",
        "{% set ns = namespace(n=0) %}{% for k, x in v.items() %}{% set ns.n = ns.n + loop.index * 2 %}{% endfor %}",
        "{% raw %}{{ a }}{% endraw %}{% generation %}{{ v.a.split(' ')[::-1] | join(\"\\n\") }}{% endgeneration %}",
        "{% if '<think>' in v.a and not tools %}{{ raise_exception('%s' % v.z[0]) }}{% else %}{{ [1, (2, 3)] }}{% endif %}",
    ];
    let dictionary = "{{ }} {% %} {# #} - + * ** // % ~ | ( ) [ ] { } ' \" \\ : , . = if else not in is endraw é 🌸 loop \
        range(9) |string |list |length |indent |batch |round |int .strip() .format( recursive";
    let dictionary: Vec<&str> = dictionary.split_whitespace().collect();
    let seeds = seeds.map(|source| vec![source.into()]).into();
    crate::fuzz::run("templates", seeds, &dictionary, |input| match render(&String::from_utf8_lossy(&input[0])) {
        Ok(text) => format!("2^{} bytes", (text.len() + 1).ilog2()),
        Err(error) => crate::fuzz::kind_of_error(&error),
    });
}
