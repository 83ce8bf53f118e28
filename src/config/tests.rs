//! Tests of reading JSON configs.

use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::weights::{message, seeded};

fn config(text: &str) -> Config {
    Config::parse(CONFIG_FILE, text).unwrap()
}

#[test]
fn reads_what_python_writes() {
    let config = config("\u{feff}{\"limit\": [-Infinity, Infinity], \"eps\": NaN, \"note\": \"\\\" NaN\"}");
    assert_eq!(config.require::<[f32; 2]>("limit").unwrap(), [f32::NEG_INFINITY, f32::INFINITY]);
    assert_eq!(config.require::<String>("note").unwrap(), "\" NaN");
    assert!(message(config.or("eps", 1e-5)).contains("`eps`"));
}

#[test]
fn null_is_absent_to_all_but_has() {
    let config = config(r#"{"a": null, "b": false}"#);
    assert!(config.has("a") && !config.has("c"));
    assert_eq!(config.or("a", 3).unwrap(), 3);
    assert_eq!(config.size_or("a", 5).unwrap(), 5);
    assert!(config.section("a").unwrap().is_none() && config.section("b").unwrap().is_none());
    assert_eq!(message(config.size("a")), "config.json: `a` is missing");
}

#[test]
fn sizes_are_whole_and_in_range() {
    let size = |value: &str| config(&format!("{{\"n\": {value}}}")).size_or("n", 1);
    assert_eq!(size("64.0").unwrap(), 64);
    assert_eq!(size("16777216").unwrap(), 1 << 24);
    for value in ["0", "-1", "1.5", "16777217", "\"8\"", "true", "Infinity"] {
        assert!(message(size(value)).contains("`n` must be a whole number"), "{value}");
    }
}

#[test]
fn errors_name_the_file_and_the_dotted_key() {
    let inner = config(r#"{"a": {"b": {"c": "x"}}}"#).section("a").unwrap().unwrap().section("b").unwrap().unwrap();
    assert!(matches!(inner.get::<f32>("c"), Err(Error::Config { key, .. }) if key == "a.b.c"));
    assert!(message(inner.section("c")).contains("must be an object"));
    let other = Config::parse("generation_config.json", "{}").unwrap();
    assert_eq!(message(other.size("top_k")), "generation_config.json: `top_k` is missing");
}

#[test]
fn an_overlaid_key_is_named_where_it_is_written() {
    let top = config(r#"{"a": 1, "b": "x", "c": 3, "blocks": [{}, {"a": "y", "c": 4}], "odd": [{}, 2]}"#);
    let block = top.overlaid(&top.sections("blocks").unwrap().unwrap()[1]);
    assert_eq!(block.get::<Value>("c").unwrap(), Some(json!(4)));
    assert!(message(block.size("a")).contains("`blocks.1.a`") && message(block.size("b")).contains("`b`"));
    assert!(top.sections("absent").unwrap().is_none());
    assert!(message(top.sections("odd")).contains("`odd.1` must be an object"));
    assert!(message(top.sections("a")).contains("`a` is not understood"));
}

#[test]
fn refuses_other_files() {
    assert!(message(Config::parse(CONFIG_FILE, "[1]")).contains("JSON object"));
    assert!(message(Config::parse(CONFIG_FILE, "{\"a\\")).contains("not valid JSON"));
    assert!(message(Config::parse(CONFIG_FILE, "[".repeat(10_000))).contains("not valid JSON"));
    assert!(message(Config::parse(CONFIG_FILE, vec![b' '; LARGEST_FILE_BYTES + 1])).contains("limit"));
}

#[derive(Debug, serde::Deserialize)]
struct Example {
    width: Size<64, 4>,
    window: Option<Size>,
    #[serde(default)]
    bias: bool,
}

#[test]
fn a_struct_names_the_key_that_it_cannot_read() {
    assert_eq!(message(config("{}").read::<Example>()), "config.json: `width` is missing");
    for (text, key) in
        [(r#"{"width": 68}"#, "width"), (r#"{"width": 6}"#, "width"), (r#"{"width": 8, "bias": 1}"#, "bias")]
    {
        assert!(
            matches!(config(text).read::<Example>(), Err(Error::Config { key: named, .. }) if named == key),
            "{text}"
        );
    }
}

#[test]
fn a_default_stands_in_for_an_absent_key_but_not_for_null() {
    let read = |text| config(text).with_defaults(json!({"width": 8, "window": 16})).read::<Example>().unwrap();
    let (absent, null) = (read("{}"), read(r#"{"window": null, "bias": null}"#));
    assert_eq!((absent.width.get(), absent.window.map(Size::get)), (8, Some(16)));
    assert!(null.window.is_none() && !null.bias);
}

#[test]
fn an_alias_is_read_and_named_as_it_is_written() {
    let read = |text| config(text).with_aliases(&[&["width", "dim"]])?.read::<Example>();
    assert_eq!(read(r#"{"dim": 8}"#).unwrap().width.get(), 8);
    assert_eq!(read(r#"{"dim": 8, "width": 8}"#).unwrap().width.get(), 8);
    assert!(message(read(r#"{"dim": 0}"#)).contains("`dim`"));
    assert!(message(read(r#"{"dim": 8, "width": 4}"#)).contains("`width` is 4, but `dim` is 8"));
}

#[test]
fn reads_the_tagged_floats_that_transformers_writes() {
    let config =
        config(r#"{"limit": [{"__float__": "-Infinity"}, {"__float__": "Infinity"}], "eps": {"__float__": "NaN"}}"#);
    assert_eq!(config.require::<[f32; 2]>("limit").unwrap(), [f32::NEG_INFINITY, f32::INFINITY]);
    assert!(message(config.or("eps", 1e-5)).contains("`eps`"));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn strings_survive_and_reach_messages_escaped(text in r#"(NaN|Infinity|["\\\x00-\x1fé ]){0,8}"#) {
        let config = config(&json!({ "text": text }).to_string());
        prop_assert_eq!(&config.require::<String>("text").unwrap(), &text);
        prop_assert!(!config.refuse(&text, text.clone()).to_string().contains(char::is_control));
    }
}
