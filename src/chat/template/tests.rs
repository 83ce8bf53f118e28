//! The expected texts are what Jinja2 and Python's `json` give.

use pollster::block_on;
use serde_json::{Value, json};

use super::Template;
use crate::Result;
use crate::chat::Conversation;
use crate::chat::testing::checkpoint;

fn render_files(files: &[(&str, &str)], mut request: Value) -> Result<String> {
    request["messages"] = json!([{"role": "user", "content": "hi"}]);
    block_on(Template::load(&checkpoint(files).1))?.render(&Conversation::from_openai(&request)?)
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
    assert_eq!(render_files(&files, json!({"tools": [{"function": {"name": "f"}}]})).unwrap(), "f");
}

#[test]
fn special_tokens_are_variables() {
    let files = [
        ("chat_template.jinja", "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ unk_token }}"),
        ("tokenizer_config.json", r#"{"bos_token": {"content": "<s>"}, "eos_token": "</s>", "pad_token": null}"#),
        ("special_tokens_map.json", r#"{"unk_token": "<?>"}"#),
    ];
    assert_eq!(render_files(&files, json!({})).unwrap(), "<s>|</s>||<?>");
}
