//! The grammars of Gemma 4, Harmony and Mistral.

use serde_json::{Value, json};

use super::{Case, END, TOKENIZER, chain_of, object_of, tool};
use crate::FinishReason;
use crate::chat::calls::CallFormat;
use crate::chat::reply::ReplyStart;
use crate::chat::testing::reasoning_tags;
use crate::chat::{Reply, ToolChoice};
use crate::testing::Random;

const FINAL: &str = "<|channel|>final<|message|>";

/// A block of reasoning, up to where the answer starts.
fn reasoning(format: CallFormat) -> String {
    let tags = reasoning_tags(format);
    [tags.open, "So {", tags.empty_ending].concat()
}

fn answer(format: CallFormat, text: &str) -> String {
    [if format == CallFormat::HARMONY { FINAL } else { "" }, text].concat()
}

fn forced(format: CallFormat, parameters: Value) -> Case {
    Case::with_tools(format, vec![tool(parameters, true)], ToolChoice::Required)
}

#[test]
fn a_schema_holds_after_each_familys_reasoning() {
    for format in [CallFormat::GEMMA_4, CallFormat::HARMONY, CallFormat::MISTRAL] {
        let case = |start| Case { start, format, ..Case::with_schema(json!({"items": {"type": "integer"}})) };
        let (right, wrong) = (answer(format, "[1, 2]"), answer(format, "[true]"));
        let reasoning = reasoning(format);
        assert!(case(ReplyStart::MayReason).allows(&right));
        assert!(case(ReplyStart::MayReason).allows(&format!("{reasoning}{right}")));
        assert!(!case(ReplyStart::MayReason).allows(&format!("{reasoning}{wrong}")));
        assert!(!case(ReplyStart::NoReasoning).allows(&format!("{reasoning}{right}")));
        let rest = &reasoning[reasoning_tags(format).open.len()..];
        assert!(case(ReplyStart::InReasoning).allows(&format!("{rest}{right}")));
    }
}

#[test]
fn calls_follow_their_format_and_their_schema() {
    let properties = json!({"unit": {"enum": ["cm", "in"]}, "n": {"$ref": "#/$defs/n"}});
    let parameters = json!({"properties": properties, "required": ["n"], "$defs": {"n": {"type": "integer"}}});
    let (spaced, compact) = (r#"{"unit": "cm", "n": 12}"#, r#"{"unit":"cm","n":12}"#);
    for (format, call) in [
        (CallFormat::GEMMA_4, r#"<|tool_call>call:f{n:12,unit:<|"|>cm<|"|>}<tool_call|>"#.into()),
        (CallFormat::MISTRAL, format!("[TOOL_CALLS]f[ARGS]{spaced}")),
        (CallFormat::MISTRAL, format!("[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{spaced}")),
        (CallFormat::MISTRAL_LIST, format!(r#"[TOOL_CALLS] [{{"name": "f", "arguments": {spaced}}}]"#)),
        (CallFormat::HARMONY, format!("<|channel|>commentary to=functions.f <|constrain|>json<|message|>{compact}")),
        (CallFormat::HARMONY, format!(" to=functions.f<|channel|>commentary json<|message|>{spaced}")),
    ] {
        for choice in [ToolChoice::Required, ToolChoice::Auto] {
            let must_call = choice == ToolChoice::Required;
            let tools = vec![tool(parameters.clone(), !must_call)];
            let case = Case { start: ReplyStart::MayReason, ..Case::with_tools(format, tools, choice) };
            let text = match format {
                CallFormat::HARMONY => "<|channel|>commentary<|message|>On it.<|end|><|start|>assistant",
                _ => "On it.",
            };
            for before in [String::new(), reasoning(format)] {
                assert!(case.allows(&format!("{before}{call}")), "{before}{call}");
                assert_eq!(case.allows(&format!("{before}{text}{call}")), !must_call, "{before}{text}{call}");
                assert_eq!(case.allows(&format!("{before}{}", answer(format, "No."))), !must_call, "{call}");
                assert_eq!(case.allows(&format!("{before}{call}{call}")), format != CallFormat::HARMONY, "{call}");
                for (right, wrong) in [("12", "1.5"), ("cm", "km")] {
                    assert!(!case.allows(&format!("{before}{}", call.replace(right, wrong))), "{call} with {wrong}");
                }
            }
        }
    }
}

#[test]
fn gemmas_notation_is_held_to_every_keyword() {
    let object = json!({"type": "object", "properties": {"b": {}, "A": {}, "c": {}}, "required": ["b"]});
    let (free, word) = (json!({"type": "string"}), json!({"const": "cm"}));
    // In these values, `'` stands for Gemma's quote.
    for (schema, right, wrong) in [
        (free.clone(), &["''", "'a\n\"<|}'"][..], &["'a''", "1", "\"a\""][..]),
        (json!({"type": "string", "minLength": 2, "maxLength": 3}), &["'歪b'", "'abc'"], &["'a'", "'abcd'"]),
        (json!({"type": "string", "pattern": "^a+$"}), &["\"aa\""], &["\"b\"", "'b'"]),
        (json!({"type": ["integer", "null"], "minimum": 5}), &["5", "12", "null"], &["4", "5.5", "true"]),
        (json!({"type": "number"}), &["-0.5", "1e-07"], &["01", "'1'"]),
        (json!({"anyOf": [word, free, {"type": "boolean"}]}), &["'cm'", "'cat'", "false"], &["null"]),
        (json!({"type": "integer", "enum": [1, 12, "a"]}), &["1", "12"], &["2", "'a'"]),
        (json!({"const": {"a b": ["c"], "d:e": 1}}), &["{a b:['c'],'d:e':1}"], &["{}"]),
        (json!({"type": "array", "items": word, "maxItems": 2}), &["[]", "['cm','cm']"], &["['cm','cm','cm']", "[1]"]),
        (json!({"type": "array", "minItems": 2}), &["[1,{a:['b']}]", "[[],2,3]"], &["[]", "[1]"]),
        (object, &["{b:1}", "{A:1,b:2,c:3}"], &["{}", "{A:1,c:3}", "{b:1,A:1}", "{b:1,}"]),
        (json!({"type": "object", "additionalProperties": word}), &["{}", "{a:'cm',b c:'cm'}"], &["{a:1}"]),
        (json!({"type": "array", "items": {"$ref": "#/properties/a"}}), &["[[],[[]]]"], &["[1]"]),
        (json!({"allOf": [{"required": ["b"]}, {"type": "object"}]}), &["{\"b\": 1}"], &["{}"]),
    ] {
        let case = forced(CallFormat::GEMMA_4, json!({"properties": {"a": schema}, "required": ["a"]}));
        for value in right.iter().chain(wrong) {
            let call = format!("<|tool_call>call:f{{a:{}}}<tool_call|>", value.replace('\'', "<|\"|>"));
            assert_eq!(case.allows(&call), right.contains(value), "{schema}: {value}");
        }
    }
}

#[test]
fn gemmas_notation_takes_a_schema_at_a_limit_and_refuses_what_json_does() {
    for (schema, arguments) in [
        (object_of(1000, &json!({"type": "integer"})), "{p0:1,p998:2}"),
        (chain_of(2000, |next| object_of(1, &next)), "{p0:{p0:{}}}"),
    ] {
        assert!(forced(CallFormat::GEMMA_4, schema).allows(&format!("<|tool_call>call:f{arguments}<tool_call|>")));
    }
    for (schema, expected) in [(json!({"uniqueItems": true}), "uniqueItems"), (json!({"type": "text"}), "text")] {
        assert!(forced(CallFormat::GEMMA_4, object_of(1, &schema)).refusal().contains(expected));
    }
}

/// The reply of a model that picks any allowed token, with a liking for the tags and the punctuation that end things.
fn random_reply(case: &Case, random: &mut Random) -> Reply {
    let (mut matcher, constraint) = (case.grammar().unwrap().start(), case.constraint());
    let mut decoder = constraint.decoder(&TOKENIZER, &[]).unwrap();
    while !decoder.is_done() {
        let mask = matcher.mask().unwrap();
        let allowed =
            Vec::from_iter((0..32 * mask.len() as u32).filter(|id| mask[*id as usize / 32] >> (id % 32) & 1 == 1));
        let is_liked = |id: &&u32| u8::try_from(**id).ok().is_none_or(|byte| b"\"]},:".contains(&byte));
        let liked = Vec::from_iter(allowed.iter().filter(is_liked).copied());
        let choices = if !liked.is_empty() && random.chance(0.6) { &liked } else { &allowed };
        let id = random.pick(choices);
        if id == END {
            decoder.finish(FinishReason::Stop).unwrap();
        } else {
            matcher.accept(id).unwrap();
            decoder.push(id).unwrap();
        }
    }
    decoder.reply().clone()
}

#[test]
fn whatever_the_grammar_allows_is_read_as_calls_that_follow_the_schema() {
    let properties = json!({
        "q": {"type": "string", "maxLength": 9}, "n": {"type": "integer", "minimum": 1, "maximum": 9},
        "tags": {"type": "array", "items": {"type": ["string", "boolean"]}, "maxItems": 3},
        "a:b": {"enum": ["x"]}, "more": {"type": "object", "additionalProperties": {"type": "null"}},
    });
    let parameters = json!({"properties": properties, "required": ["n", "q"], "additionalProperties": false});
    let mut random = Random::new(1);
    for format in [CallFormat::GEMMA_4, CallFormat::HARMONY, CallFormat::MISTRAL, CallFormat::MISTRAL_LIST] {
        let mut case = Case { start: ReplyStart::MayReason, ..forced(format, parameters.clone()) };
        for budget in [None, Some(4)].repeat(12) {
            case.settings.thinking_budget = budget;
            let reply = random_reply(&case, &mut random);
            assert!(!reply.tool_calls.is_empty() && reply.text.is_empty(), "{:?}", TOKENIZER.decode(&reply.ids));
            for call in &reply.tool_calls {
                let arguments: Value = call.arguments.parse().unwrap_or_default();
                let is_valid = (1..=9).any(|n| arguments["n"] == n)
                    && arguments["q"].as_str().is_some_and(|text| text.chars().count() <= 9)
                    && arguments.as_object().unwrap().keys().all(|key| properties.get(key).is_some());
                assert!(call.is_complete && is_valid, "{call:?} in {:?}", TOKENIZER.decode(&reply.ids));
            }
        }
    }
}
