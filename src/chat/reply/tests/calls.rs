//! Calls in every format, and the slips that models make in them.

use serde_json::{Value, json};

use super::{FORMATS, Turn, calls_of, write_call};
use crate::FinishReason;
use crate::chat::ReplyEvent;
use crate::chat::calls::{CallFormat, Tool};

/// Checks the calls of each reply, and that none of it is left as text.
#[track_caller]
fn assert_calls(format: CallFormat, cases: &[(&str, Value)]) {
    for (text, calls) in cases {
        let reply = Turn::new(format).decode(text);
        assert_eq!((&calls_of(&reply), &*reply.text), (calls, ""), "{text}\n{reply:?}");
    }
}

/// Checks what the `arguments` of a JSON call of `f` are read as.
#[track_caller]
fn assert_json_arguments(cases: &[(&str, Value)]) {
    for (arguments, expected) in cases {
        let text = format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>");
        assert_calls(CallFormat::HERMES, &[(&text, json!([{ "f": expected }]))]);
    }
}

#[test]
fn every_family_gives_the_same_typed_calls() {
    let arguments =
        json!({"q": " 10 \"歪\"\n} ", "n": 10, "on": true, "tags": [1, {"a": "}"}], "note": "7", "size": "2"});
    let bare = [
        ("q", " 10 \"歪\"\n} "),
        ("n", "10"),
        ("on", "True"),
        ("tags", r#"[1, {"a": "}"}]"#),
        ("note", "7"),
        ("size", "2"),
    ];
    let written = |write: &dyn Fn(&str, &str) -> String| bare.map(|(key, value)| write(key, value)).concat();
    let xml = written(&|key, value| format!("<parameter={key}>\n{value}\n</parameter>\n"));
    let xml = |tag| {
        format!(
            "Yes.\n\n<{tag}>\n<function=f>\n{xml}</function>\n</{tag}>\n<{tag}>\n<function=g>\n</function>\n</{tag}>\n"
        )
    };
    let pairs = |gap| {
        let pairs = written(&|key, value| format!("<arg_key>{key}</arg_key>{gap}<arg_value>{value}</arg_value>{gap}"));
        format!("Yes.{gap}<tool_call>f{gap}{pairs}</tool_call>{gap}<tool_call>g{gap}</tool_call>")
    };
    let (first, second) = (json!({"name": "f", "arguments": arguments}), json!({"arguments": {}, "name": "g"}));
    let hermes = format!("Yes.\n<tool_call>\n{first}\n</tool_call>\n<tool_call>{second}</tool_call>");
    for (format, text, answer) in [
        (CallFormat::ZAYA, xml("zyphra_tool_call"), "Yes."),
        (CallFormat::NEMOTRON_3, xml("tool_call"), "Yes."),
        (CallFormat::GLM, pairs(""), "Yes."),
        (CallFormat::GLM, pairs("\n"), "Yes."),
        (CallFormat::HERMES, hermes, "Yes."),
        (CallFormat::NEMOTRON_2, format!("<TOOLCALL>[{first}, {second}]</TOOLCALL>"), ""),
    ] {
        let reply = Turn::new(format).decode(&text);
        assert_eq!((&*reply.text, calls_of(&reply)), (answer, json!([{"f": arguments}, {"g": {}}])), "{text}");
    }
}

#[test]
fn a_reply_has_one_call_if_the_template_or_the_request_takes_only_one() {
    let two_calls = r#"{"name": "f", "parameters": {"n": 1}}; {"name": "g", "parameters": {}}"#;
    assert_calls(CallFormat::LLAMA, &[(two_calls, json!([{"f": {"n": 1}}]))]);
    for format in FORMATS {
        let mut turn = Turn { ending: FinishReason::Length, ..Turn::new(format) };
        turn.settings.parallel_calls = false;
        let reply = turn.decode(&write_call(format, "f", &json!({"n": 1})).repeat(2));
        assert_eq!((calls_of(&reply), reply.finish_reason), (json!([{"f": {"n": 1}}]), Some(FinishReason::Stop)));
    }
}

#[test]
fn what_is_no_call_stays_text() {
    for (format, text) in [
        (CallFormat::HERMES, "Write <tool_call> and then </tool_call>. \n"),
        (CallFormat::HERMES, "a <tool_call>{\"name\": 1}</tool_call> <tool_c"),
        (CallFormat::HERMES, r#"{"name": "Ann", "arguments": {}}"#),
        (CallFormat::HERMES, r#"{"name": "f", "description": "Finds", "parameters": {}}"#),
        (CallFormat::HERMES, r#"{"name": "f", "arguments": {}} is how to call it."#),
        (CallFormat::HERMES, r#"Call it so: {"name": "f", "arguments": {}}"#),
        (CallFormat::HERMES, "```python\nf()\n```"),
        (CallFormat::NEMOTRON_3, "a <tool_call> b </tool_call> c <tool_call>"),
        (CallFormat::NEMOTRON_3, "The tag <function=f> starts a call, and <function=x></function> is none."),
        (CallFormat::GLM, "<tool_call>two words</tool_call>"),
        (CallFormat::GLM, "<tool_call>...,</tool_call>"),
        (CallFormat::LLAMA, " {\"name\": \"Ann\", \"parameters\": {}} b"),
        (CallFormat::LLAMA, "[1, 2]"),
    ] {
        for ending in [FinishReason::Stop, FinishReason::Length] {
            let reply = Turn { ending, ..Turn::new(format) }.decode(text);
            assert_eq!((&*reply.text, calls_of(&reply)), (text, json!([])));
        }
    }
}

#[test]
fn a_call_that_breaks_off_is_not_completed() {
    for (format, text, arguments) in [
        (CallFormat::GLM, "<tool_call>f<arg_key>q</arg_key><arg_value>rm -r /tm", r#"{"q": "rm -r /tm"#),
        (CallFormat::GLM, "<tool_call>f<arg_key>n</arg_key><arg_value>1", r#"{"n": "1"#),
        (CallFormat::HERMES, r#"<tool_call>{"name": "f", "arguments": {"n": 1"#, r#"{"n": 1"#),
        (CallFormat::HERMES, r#"<tool_call>{"name": "f", "arguments": {"q": "a""#, r#"{"q": "a""#),
    ] {
        for ending in [FinishReason::Stop, FinishReason::Length] {
            let reply = Turn { ending, ..Turn::new(format) }.decode(text);
            assert_eq!((calls_of(&reply), &*reply.tool_calls[0].arguments), (json!([{"f": null}]), arguments));
        }
    }
}

#[test]
fn slips_in_json_arguments_are_repaired() {
    assert_json_arguments(&[
        ("{\"q\": \"a\n\tb\"}", json!({"q": "a\n\tb"})),
        (r#"{"q": "\d+\. \u12 \u00e9 it\'s"}"#, json!({"q": r"\d+\. \u12 é it\'s"})),
        (r#"{"q": "print("a", "b") or "c"", "n": 1}"#, json!({"q": r#"print("a", "b") or "c""#, "n": 1})),
        (r#"{"tags": [1, 2, ], "n": 1,}"#, json!({"tags": [1, 2], "n": 1})),
        (r#"{"n": 1 "q": "a" "on": true}"#, json!({"n": 1, "q": "a", "on": true})),
        (r#"{'q': 'it\'s "a"', on: True, 'note': None}"#, json!({"q": "it's \"a\"", "on": true, "note": null})),
        (r#""{\"n\": 1}""#, json!({"n": 1})),
        (r#""""#, json!({})),
        ("null", json!({})),
        (r#"{"n": 1, "n": 2}"#, json!({"n": 2})),
        (r#"{"n": 1}, "q": "a", "id": 7"#, json!({"n": 1, "q": "a"})),
        (r#"{"q": "</tool_call> <tool_call>{}"}"#, json!({"q": "</tool_call> <tool_call>{}"})),
    ]);
}

#[test]
fn json_with_more_than_one_reading_is_not_completed() {
    let malformed = [
        r#"{"q": "a" oops}"#,
        r#"{"q": "a"oops, "path": "b"}"#,
        r#"{"q": "x = {"a": "b", "c": "d"}"}"#,
        r#"{"q": "a}"#,
        r#"{"tags": ["a"oops, "b"]}"#,
        r#"{"n": 1 + 2}"#,
        r#"{"n": }"#,
        r#""{\"n\": 1""#,
        "[1]",
        r#"{"n": 1}, "arguments": {"n": 2}"#,
    ];
    assert_json_arguments(&malformed.map(|arguments| (arguments, Value::Null)));

    let text = r#"<tool_call>{"name": "f", "arguments": {"q": "a" oops}}</tool_call><tool_call>{"name": "g"}"#;
    let reply = Turn::new(CallFormat::HERMES).decode(text);
    assert_eq!(calls_of(&reply), json!([{"f": null}, {"g": {}}]));
    assert_eq!(reply.tool_calls[0].arguments, r#"{"q": "a" oops}}"#);
}

#[test]
fn slips_around_json_arguments_are_repaired() {
    let texts = [
        r#"<tool_call>{"arguments": {"n": 1}, "name": "f"}</tool_call>"#,
        r#"<tool_call>{"name": "f", "parameters": {"n": 1}}</tool_call>"#,
        r#"<tool_call>{"name": "f", "n": 1}</tool_call>"#,
        r#"<tool_call>{"type": "function", "function": {"name": "f", "arguments": {"n": 1}}}</tool_call>"#,
        r#"<tool_call>{{"name": "f", "arguments": {"n": 1}}}</tool_call>"#,
        r#"<tool_call>{'name': 'f', 'arguments': {'n': 1}}</tool_call>"#,
        r#"<tool_call>{"name": "f", "arguments": {"n": 1}}"#,
        r#"<tool_call>{"name": "f", "arguments": {"n": 1}"#,
        r#"<tool_call>{"name": "f", "arguments": {"n": 1}</tool_call>"#,
        r#"<tool_call>{"name": "f", "arguments": {"n": 1</tool_call>"#,
        r#"<tool_call>{"name": "f", "arguments": {"n": 1}}}</tool_call></tool_call>"#,
        "<tool_call>\n```json\n{\"name\": \"f\", \"arguments\": {\"n\": 1}}\n```\n</tool_call>",
        r#"<tool_call><function=f>{"n": 1}</function></tool_call>"#,
        "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>",
    ];
    for format in [CallFormat::HERMES, CallFormat::NEMOTRON_3, CallFormat::GLM] {
        assert_calls(format, &texts.map(|text| (text, json!([{"f": {"n": 1}}]))));
    }
}

#[test]
fn a_reply_that_is_only_a_call_needs_no_tags() {
    let texts = [
        r#"{"name": "f", "arguments": {"n": 1}}"#,
        r#" [{"parameters": {"n": 1}, "name": "f"}]"#,
        "```json\n{\n  \"name\": \"f\",\n  \"arguments\": {\"n\": 1}\n}\n```\n",
        "<think>So.</think>\n\n<tools>\n{\"name\": \"f\", \"arguments\": {\"n\": 1}}\n</tools>",
    ];
    for format in FORMATS {
        assert_calls(format, &texts.map(|text| (text, json!([{"f": {"n": 1}}]))));
    }
}

#[test]
fn slips_in_xml_calls_are_repaired() {
    let both = json!([{"f": {"path": "a", "n": 3}}]);
    let one = json!([{"f": {"path": "a"}}]);
    let two = json!([{"f": {"path": "a"}}, {"f": {"path": "b"}}]);
    let cases = [
        ("<parameter=path>\na\n<parameter=n>\n3\n</parameter>\n</function>\n</tool_call>", both.clone()),
        ("<parameter=path>a</parameter><parameter name=\"n\">3</parameter></function></tool_call>", both),
        ("<parameter=path>\na\n</parameter>\n</function>\n<function=f>\n<parameter=path>\nb\n</function>", two),
        ("<parameter=path>\na\n<parameter=x>\n3\n</function>", json!([{"f": {"path": "a", "x": 3}}])),
        ("<parameter=path>\na\n</function>\n</tool_call>", one.clone()),
        ("<parameter=path>\na\n</parameter>\n</function>", one.clone()),
        ("<parameter=path>\na\n</parameter>\n</tool_call>", one.clone()),
        ("<parameter=path>\n</parameter>\n</function>", json!([{"f": {"path": ""}}])),
        ("<parameter=path>\na\n</parameter>\n", json!([{"f": null}])),
    ];
    for (rest, calls) in cases {
        for opening in ["<tool_call>\n<function=f>\n", "<function=f>\n"] {
            assert_calls(CallFormat::NEMOTRON_3, &[(&[opening, rest].concat(), calls.clone())]);
        }
    }
}

#[test]
fn slips_in_calls_of_pairs_are_repaired() {
    let both = json!([{"h": {"q": "a", "n": 3}}]);
    let cases = [
        ("<arg_key>q</arg_key>a</arg_value><arg_key>n<arg_value>3</arg_value></tool_call>", both.clone()),
        ("<arg_key>q</arg_key><arg_value>a<arg_key>n</arg_key><arg_value>3</tool_call>", both.clone()),
        ("<arg_key>q</arg_key><arg_value>a</arg_value><arg_key>n</arg_key><arg_value>3</arg_value>", both.clone()),
        ("\n{\"q\": \"a\", \"n\": 3}\n</tool_call>", both),
        ("<arg_key>q</arg_key><arg_value>a</arg_value>", json!([{"h": null}])),
    ];
    for (rest, calls) in cases {
        assert_calls(CallFormat::GLM, &[(&["<tool_call>h", rest].concat(), calls)]);
    }
}

#[test]
fn a_value_keeps_every_character() {
    for format in FORMATS {
        let example = format!("Write this:\n{}\nand wait.", write_call(format, "other", &json!({"x": "1", "y": "2"})));
        let values = [
            r#"tag = "</parameter>" + rest"#,
            r#"tag = "</arg_value>" + rest"#,
            r#"end = "</parameter></function>", "</arg_value></tool_call>""#,
            "a\n</parameter>\nb\n</function>\n</tool_call>\nc",
            "use <parameter=n> or <arg_key>n</arg_key> here",
            "</think>",
            "\n\n  indented\t\n\n",
            "\"quoted\"",
            "007",
            "",
            &example,
        ];
        for value in values {
            let arguments = json!({"q": value, "note": value, "n": 1});
            assert_calls(format, &[(&write_call(format, "f", &arguments), json!([{ "f": arguments }]))]);
        }
    }
}

#[test]
fn a_bare_value_gets_the_type_that_its_schema_allows() {
    for (key, text, json) in [
        ("n", " 123456789012345678901234567890 ", "123456789012345678901234567890"),
        ("n", "many", r#""many""#),
        ("on", "FALSE", "false"),
        ("tags", "['a', None]", r#"["a", null]"#),
        ("note", "None", "null"),
        ("note", "null ", r#""null ""#),
        ("undeclared", "1.10", "1.10"),
        ("undeclared", "'a'", r#""'a'""#),
    ] {
        let reply = Turn::new(CallFormat::GLM).decode(&write_call(CallFormat::GLM, "f", &json!({ key: text })));
        assert_eq!(reply.tool_calls[0].arguments, format!(r#"{{"{key}": {json}}}"#));
    }
}

#[test]
fn a_stop_string_ends_only_plain_text() {
    for format in FORMATS {
        let arguments = json!({"q": "a STOP\n\nb"});
        let text = format!("<think>STOP\n\nso</think>\n\n{}", write_call(format, "f", &arguments));
        let reply = Turn::new(format).stopping_at(&["STOP", "\n\n"]).decode(&text);
        assert_eq!((&*reply.reasoning, calls_of(&reply)), ("STOP\n\nso", json!([{ "f": arguments }])));
        assert_eq!(reply.stop_string, None);

        let reply = Turn::new(format).stopping_at(&["STOP"]).decode(&format!("Yes. STOP {text}"));
        assert_eq!((&*reply.text, calls_of(&reply), reply.stop_string), ("Yes. ", json!([]), Some("STOP".into())));
    }
}

#[test]
fn text_and_arguments_are_streamed() {
    for format in FORMATS {
        for key in ["q", "note"] {
            let call = write_call(format, "f", &json!({ key: "a long text" }));
            let events = Turn::new(format).decoder().push_text(call.split(" text").next().unwrap(), None);
            assert!(matches!(&events[..], [ReplyEvent::Call(_), ReplyEvent::Arguments(it)] if it.ends_with("a long")));
        }
        for text in ["Yes", r#"{"city": "Par"#, r#"{"name": "Ann", "a"#, "```python"] {
            assert_eq!(Turn::new(format).decoder().push_text(text, None), [ReplyEvent::Text(text.into())]);
        }
    }
}

#[test]
fn tools_past_a_limit_are_refused() {
    let tool = |parameters: Value| json!({"name": "f", "parameters": parameters});
    let nested = (0..100).fold(json!({}), |inner, _| json!({ "items": inner }));
    for (tools, expected) in [
        (vec![tool(json!({})); 4097], "`tools` are 4097; the limit is 4096"),
        (vec![tool(json!({"description": "a".repeat(1 << 20)})); 8], "the limit is 8 MiB"),
        (vec![tool(nested)], "the limit is 100 levels"),
        (vec![tool(json!({})), json!({"name": "a<b"})], "`tools[1]` must have a name"),
    ] {
        let message = Tool::read_all(&tools).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
