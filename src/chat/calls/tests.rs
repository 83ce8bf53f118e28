use proptest::prelude::*;
use serde_json::{Value, json};

use super::{CallFormat, CallParser, Piece, Tool};
use crate::chat::testing::{pieces, seeded};

const FORMATS: [CallFormat; 6] = [
    CallFormat::HERMES,
    CallFormat::ZAYA,
    CallFormat::NEMOTRON_3,
    CallFormat::NEMOTRON_2,
    CallFormat::GLM,
    CallFormat::LLAMA,
];

/// The text, and each call's name and arguments.
type Parsed = (String, Vec<[String; 2]>);

fn parse(format: CallFormat, texts: &[impl AsRef<str>]) -> Parsed {
    let properties = json!({
        "q": {"type": "string"}, "n": {"type": "integer"}, "on": {"type": "boolean"}, "tags": {"$ref": "#/$defs/tags"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "size": {"enum": ["1", "2"]},
    });
    let parameters = json!({"properties": properties, "$defs": {"tags": {"type": "array"}}});
    let tools = [json!({"name": "f", "parameters": parameters}), json!({"function": {"name": "g"}})];
    let mut parser = CallParser::new(format, tools.iter().map(|tool| Tool::read(tool).unwrap()).collect());
    let mut found: Vec<Piece> = texts.iter().flat_map(|text| parser.push(text.as_ref(), false)).collect();
    found.extend(parser.push("", true));
    let (mut text, mut calls) = Parsed::default();
    for piece in found {
        match piece {
            Piece::Text(more) => text += &more,
            Piece::Call(name) => calls.push([name, String::new()]),
            Piece::Arguments(more) => calls.last_mut().unwrap()[1] += &more,
            Piece::CallEnd => {}
        }
    }
    (text, calls)
}

/// Also checks that a cut anywhere, or everywhere, changes nothing.
fn parse_every_way(format: CallFormat, reply: &str) -> Parsed {
    let whole = parse(format, &[reply]);
    for (cut, _) in reply.char_indices() {
        assert_eq!(parse(format, &[&reply[..cut], &reply[cut..]]), whole, "cut at {cut}");
    }
    assert_eq!(parse(format, &reply.chars().map(String::from).collect::<Vec<_>>()), whole);
    whole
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
    for (format, reply, text) in [
        (CallFormat::ZAYA, xml("zyphra_tool_call"), "Yes."),
        (CallFormat::NEMOTRON_3, xml("tool_call"), "Yes."),
        (CallFormat::GLM, pairs(""), "Yes."),
        (CallFormat::GLM, pairs("\n"), "Yes."),
        (
            CallFormat::HERMES,
            format!("Yes.\n<tool_call>\n{first}\n</tool_call>\n<tool_call>{second}</tool_call>"),
            "Yes.",
        ),
        (CallFormat::NEMOTRON_2, format!("<TOOLCALL>[{first}, {second}]</TOOLCALL>"), ""),
        (CallFormat::LLAMA, format!("{}; {second}", json!({"name": "f", "parameters": arguments})), ""),
    ] {
        let (found_text, calls) = parse_every_way(format, &reply);
        let calls: Vec<(&str, Value)> = calls.iter().map(|[name, json]| (&**name, json.parse().unwrap())).collect();
        assert_eq!((&*found_text, calls), (text, vec![("f", arguments.clone()), ("g", json!({}))]), "{reply}");
    }
}

#[test]
fn what_is_no_call_stays_text() {
    for (format, reply) in [
        (CallFormat::HERMES, "Write <tool_call> and then </tool_call>. \n"),
        (CallFormat::HERMES, "a <tool_call>{\"name\": 1}</tool_call> <tool_c"),
        (CallFormat::NEMOTRON_3, "a <tool_call> b </tool_call> c <tool_call>"),
        (CallFormat::GLM, "<tool_call>two words</tool_call>"),
        (CallFormat::LLAMA, " {\"name\": \"Ann\", \"parameters\": {}} b"),
        (CallFormat::LLAMA, "[1, 2]"),
    ] {
        assert_eq!(parse_every_way(format, reply), (reply.into(), Vec::new()));
    }
}

#[test]
fn a_call_that_breaks_off_is_not_completed() {
    for (format, reply, arguments) in [
        (CallFormat::GLM, "<tool_call>f<arg_key>q</arg_key><arg_value>rm -r /tm", r#"{"q": "rm -r /tm"#),
        (CallFormat::HERMES, r#"<tool_call>{"name": "f", "arguments": {"n": 1"#, r#"{"n": 1"#),
    ] {
        assert_eq!(parse_every_way(format, reply).1, [["f", arguments]]);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_cutting_of_any_tags_parses_alike(pieces in pieces(concat!(
        r#"(</?tool_call>|</?zyphra_tool_call>|</?TOOLCALL>|<function=f>|<parameter=[qn]>|</parameter>|</?arg_key>|"#,
        r#"</?arg_value>|\{"name": "f", "arguments": \{|[{}"\\<\[\n qf1歪]){0,16}"#,
    ))) {
        for format in FORMATS {
            prop_assert_eq!(parse(format, &pieces), parse(format, &[pieces.concat()]));
        }
    }
}
