//! Seeded property tests of the reply parsers.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::{FORMATS, NAMED_FORMATS, Turn, calls_of, write_call};
use crate::FinishReason;
use crate::chat::calls::{Body, CallFormat};
use crate::chat::testing::{pieces, seeded};

/// Texts with every tag on its own. Runs of tags that end a call are left out, since they are ambiguous.
const VALUE: &str = concat!(
    r#"([a-c0-9 \n\t\r"'\\{}\[\],:<>/歪🌸\x00]|null|True|"#,
    r"(</parameter>|</function>|</?tool_call>|</?think>|</?arg_value>|</arg_key>|<parameter=x>)[a-z]){0,12}",
);

fn any_json() -> impl Strategy<Value = Value> {
    let scalar = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<i16>().prop_map(|number| Value::from(f64::from(number) / 8.0)),
        VALUE.prop_map(Value::from),
    ];
    scalar.prop_recursive(3, 12, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec((VALUE, inner), 0..3).prop_map(Value::from_iter),
        ]
    })
}

fn any_arguments() -> impl Strategy<Value = Value> {
    (VALUE, VALUE, any::<i64>(), any::<bool>(), prop::collection::vec(any_json(), 0..3))
        .prop_map(|(q, path, n, on, tags)| json!({"q": q, "n": n, "tags": tags, "on": on, "path": path}))
}

/// `is_cut` says whether the token limit ends the reply.
fn assert_cuts_change_nothing(format: CallFormat, is_cut: bool, pieces: &[String]) {
    let ending = if is_cut { FinishReason::Length } else { FinishReason::Stop };
    let turn = Turn { ending, ..Turn::new(format).stopping_at(&["1\n"]) };
    assert_eq!(turn.decode_pieces(pieces.iter().map(|it| &**it)), turn.decode_pieces([&*pieces.concat()]));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_cutting_of_any_tags_parses_alike(is_cut: bool, pieces in pieces(concat!(
        r#"(</?tool_call>|</?zyphra_tool_call>|</?TOOLCALL>|<function=f>|<parameter=[qn]>|</parameter>|</?arg_key>|"#,
        r#"</?arg_value>|</function>|</?think>|```|\{"name": "f", "arguments": \{|"q": "|[{}"\\<\[\n ,qf1歪]){0,16}"#,
    ))) {
        for format in FORMATS {
            assert_cuts_change_nothing(format, is_cut, &pieces);
        }
    }

    #[test]
    fn every_cutting_of_gemmas_tags_parses_alike(is_cut: bool, pieces in pieces(concat!(
        r#"(<\|channel>(thought\n)?|<channel\|>|<\|tool_call>(call:[fgx]\{)?|<tool_call\|>|<\|"\|>|q:<\|"\|>|n:|"#,
        r#"[{}"\\<|\[\]\n ,:q1歪]){0,16}"#,
    ))) {
        assert_cuts_change_nothing(CallFormat::GEMMA_4, is_cut, &pieces);
    }

    #[test]
    fn every_cutting_of_harmonys_tags_parses_alike(is_cut: bool, pieces in pieces(concat!(
        r#"(<\|channel\|>(analysis|commentary|final)?(<\|message\|>)?|<\|end\|>(<\|start\|>assistant)?|"#,
        r#"<\|message\|>\{?| to=(functions\.)?[fgx]|<\|constrain\|>|json|"q": "|[{}"<|\n ,q1歪]){0,16}"#,
    ))) {
        assert_cuts_change_nothing(CallFormat::HARMONY, is_cut, &pieces);
    }

    #[test]
    fn every_cutting_of_mistrals_tags_parses_alike(is_cut: bool, pieces in pieces(concat!(
        r#"(\[/?THINK\]|\[TOOL_CALLS\]([fgx]\[ARGS\]\{?)?|\[CALL_ID\]|\[ARGS\]|\[\{"name": "f", "arguments": \{|"#,
        r#""q": "|[{}"\\\[\]\n ,fT1歪]){0,16}"#,
    ))) {
        assert_cuts_change_nothing(CallFormat::MISTRAL, is_cut, &pieces);
        assert_cuts_change_nothing(CallFormat::MISTRAL_LIST, is_cut, &pieces);
    }

    #[test]
    fn any_arguments_come_back_in_every_format(arguments in any_arguments()) {
        for format in FORMATS.into_iter().chain(NAMED_FORMATS) {
            let reply = Turn::new(format).decode_pieces(write_call(format, "f", &arguments).split_inclusive(|_| true));
            prop_assert_eq!(calls_of(&reply), json!([{ "f": arguments }]), "{:?}", format);
        }
    }

    #[test]
    fn valid_json_is_passed_on_as_it_was_written(value in any_json()) {
        let arguments = format!("{:#}", json!({ "a": value }));
        let text = format!(r#"<tool_call>{{"name": "f", "arguments": {arguments}}}"#);
        prop_assert_eq!(&Turn::new(CallFormat::HERMES).decode_pieces([&*text]).tool_calls[0].arguments, &arguments);
    }

    #[test]
    fn a_call_that_is_cut_short_is_never_complete(arguments in any_arguments(), cut: prop::sample::Index) {
        for format in FORMATS.into_iter().chain(NAMED_FORMATS) {
            let text = write_call(format, "f", &arguments);
            let text = &text[..text.floor_char_boundary(cut.index(text.len()))];
            // Tagged formats have no way to tell the end token after a tag from the end of a call.
            let may_stop = !matches!(format.body, Body::Tagged(_)) || !text.trim_end().ends_with(['>', 'f']);
            for ending in [FinishReason::Length].into_iter().chain(may_stop.then_some(FinishReason::Stop)) {
                for call in (Turn { ending, ..Turn::new(format) }).decode_pieces([text]).tool_calls {
                    let parsed = call.arguments.parse::<Value>().ok();
                    prop_assert_eq!(parsed.as_ref(), call.is_complete.then_some(&arguments), "{}", text);
                }
            }
        }
    }
}
