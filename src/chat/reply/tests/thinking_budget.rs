//! The thinking budget, against a model that follows a script wherever its mask allows.

use serde_json::json;

use super::{END_TOKEN, TOKENIZER, Turn, calls_of, write_call};
use crate::FinishReason;
use crate::chat::calls::CallFormat;
use crate::chat::reply::{Reply, ReplyStart};
use crate::chat::testing::reasoning_tags;

const THINK_CLOSE_TOKEN: u32 = 259;

fn with_budget(start: ReplyStart, tokens: usize) -> Turn {
    let mut turn = Turn { start, ..Turn::new(CallFormat::HERMES) };
    turn.settings.thinking_budget = Some(tokens);
    turn
}

/// The model says `reasoning` for as long as it may, and then the closing tag and `answer`.
fn generate(turn: &Turn, reasoning: &str, answer: &str) -> Reply {
    let mut matcher = turn.constraint().grammar(&TOKENIZER).unwrap().unwrap().start();
    let mut decoder = turn.decoder();
    let mut promised_tokens = 0;
    let mut say = |token: u32| {
        // Speculation goes on with a fork, which must know all that its origin does.
        matcher = matcher.fork();
        let mask = matcher.mask().unwrap();
        let is_allowed = mask.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1);
        promised_tokens = matcher.free_tokens().max(promised_tokens);
        assert!(promised_tokens == 0 || mask.iter().all(|word| *word == u32::MAX));
        promised_tokens = promised_tokens.saturating_sub(1);
        if is_allowed && token != END_TOKEN {
            matcher.accept(token).unwrap();
            decoder.push(token).unwrap();
        }
        (is_allowed, mask.iter().map(|word| word.count_ones()).sum::<u32>())
    };
    if let Some((_, choices)) = TOKENIZER.encode(reasoning).unwrap().into_iter().map(&mut say).find(|(ok, _)| !ok) {
        assert_eq!(choices, 1);
    }
    let rest = [reasoning_tags(turn.format).close, answer].concat();
    for token in TOKENIZER.encode(&rest).unwrap().into_iter().chain([END_TOKEN]) {
        assert!(say(token).0, "token {token} is not allowed");
    }
    decoder.finish(FinishReason::Stop).unwrap();
    decoder.reply().clone()
}

#[test]
fn the_reasoning_is_closed_after_its_budget() {
    for (start, budget, script, reasoning) in [
        (ReplyStart::MayReason, 3, "<think>abcdef", "abc"),
        (ReplyStart::MayReason, 0, "<think>abcdef", ""),
        (ReplyStart::MayReason, 7, "<think>abcdef", "abcdef"),
        (ReplyStart::InReasoning, 3, "abcdef", "abc"),
        (ReplyStart::InReasoning, 0, "abcdef", ""),
        (ReplyStart::ContinuedReasoning, 2, " abcdef", " a"),
        (ReplyStart::InReasoning, 2, "a歪b", "a歪"),
        (ReplyStart::InReasoning, 14, "<tool_call> is a tag", "<tool_call> is"),
    ] {
        let reply = generate(&with_budget(start, budget), script, "A long answer.");
        assert_eq!((&*reply.reasoning, &*reply.text), (reasoning, "A long answer."));
    }
}

#[test]
fn each_family_is_closed_with_its_own_tags() {
    let call = write_call(CallFormat::HARMONY, "g", &json!({}));
    for (format, answer, text, calls) in [
        (CallFormat::GEMMA_4, "So.", "So.", json!([])),
        (CallFormat::MISTRAL, "So.", "So.", json!([])),
        (CallFormat::HARMONY, "<|start|>assistant<|channel|>final<|message|>So.", "So.", json!([])),
        (CallFormat::HARMONY, &format!("<|start|>assistant{call}"), "", json!([{"g": {}}])),
    ] {
        // With a budget of 7, the model's own closing tag is the last token that it may choose.
        for (budget, reasoning) in [(3, "abc"), (7, "abcdef")] {
            let turn = Turn { format, ..with_budget(ReplyStart::MayReason, budget) };
            let reply = generate(&turn, &[reasoning_tags(format).open, "abcdef"].concat(), answer);
            assert_eq!((&*reply.reasoning, &*reply.text, &calls_of(&reply)), (reasoning, text, &calls));
        }
    }
}

#[test]
fn the_closing_tag_is_not_forced_into_an_argument() {
    let arguments = json!({"q": "a".repeat(40)});
    let call = write_call(CallFormat::HERMES, "f", &arguments);
    let reply = generate(&with_budget(ReplyStart::InReasoning, 50), &format!("So {call} and more"), "");
    assert_eq!((&*reply.reasoning, calls_of(&reply)), ("So", json!([{ "f": arguments }])));
}

#[test]
fn a_budget_that_cannot_be_spent_needs_no_grammar() {
    let mut turn = with_budget(ReplyStart::InReasoning, 10);
    turn.settings.max_tokens = Some(10);
    assert!(turn.constraint().grammar(&TOKENIZER).unwrap().is_none());
}

#[test]
fn only_the_tokens_at_the_end_of_the_budget_wait_for_a_mask() {
    let grammar = with_budget(ReplyStart::InReasoning, 10).constraint().grammar(&TOKENIZER).unwrap().unwrap();
    let mut matcher = grammar.start();
    matcher.accept(u32::from(b'a')).unwrap();
    assert_eq!(matcher.free_tokens(), 9);
    matcher.accept(THINK_CLOSE_TOKEN).unwrap();
    assert_eq!(matcher.free_tokens(), usize::MAX);
}

#[cfg(feature = "grammar")]
#[test]
fn a_schema_holds_after_the_forced_tag() {
    let mut turn = with_budget(ReplyStart::MayReason, 3);
    turn.settings.schema = Some(json!({"enum": ["yes"]}));
    let reply = generate(&turn, "<think>abcdef", "\n\n\"yes\"");
    assert_eq!((&*reply.reasoning, &*reply.text), ("abc", "\"yes\""));
}
