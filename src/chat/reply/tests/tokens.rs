//! What the decoder makes of tokens, special ones above all.

use serde_json::json;

use super::{FORMATS, TOKENIZER, Turn, calls_of, write_call};
use crate::FinishReason;
use crate::chat::calls::CallFormat;
use crate::chat::{ReplyDecoder, ReplyEvent};

fn events(decoder: &mut ReplyDecoder, generated: &str) -> Vec<ReplyEvent> {
    let ids = TOKENIZER.encode(generated).unwrap();
    let mut events: Vec<_> = ids.into_iter().flat_map(|id| decoder.push(id).unwrap()).collect();
    events.extend(decoder.finish(FinishReason::Length).unwrap());
    events
}

fn turn(stop: &[&str]) -> ReplyDecoder {
    Turn::new(CallFormat::HERMES).stopping_at(stop).decoder()
}

fn text(text: &str) -> ReplyEvent {
    ReplyEvent::Text(text.into())
}

#[test]
fn special_tokens_are_dropped_but_for_the_think_tags() {
    let expected = [ReplyEvent::Reasoning("歪".into()), text("a"), ReplyEvent::Done(FinishReason::Length)];
    assert_eq!(events(&mut turn(&[]), "<think>歪</think><s>a</s>"), expected);
}

#[test]
fn a_special_token_inside_an_argument_is_kept() {
    let arguments = json!({"q": "<s>a<think><s>"});
    for format in FORMATS {
        let mut decoder = Turn::new(format).decoder();
        events(&mut decoder, &format!("<s>{}\n<s>", write_call(format, "f", &arguments)));
        assert_eq!((calls_of(decoder.reply()), &*decoder.reply().text), (json!([{ "f": arguments }]), ""));
    }
}

#[test]
fn nothing_of_a_stop_string_or_after_it_comes_out() {
    let expected = [text("a"), ReplyEvent::Done(FinishReason::Stop)];
    assert_eq!(events(&mut turn(&["b歪"]), "ab歪c"), expected);
    assert_eq!(events(&mut turn(&["<s>"]), "a<s>c"), expected);
    assert_eq!(events(&mut turn(&["bc"]), "ab"), [text("a"), text("b"), ReplyEvent::Done(FinishReason::Length)]);
}

#[test]
fn a_continuation_keeps_the_think_tags() {
    let settings = Turn::new(CallFormat::HERMES).settings;
    let mut decoder = ReplyDecoder::for_continuation(Some(&TOKENIZER), &[97], &settings).unwrap();
    assert_eq!(events(&mut decoder, "<think>a"), [text("<think>"), text("a"), ReplyEvent::Done(FinishReason::Length)]);
}
