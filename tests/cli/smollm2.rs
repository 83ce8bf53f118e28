//! Real models against transformers in float32. `smollm2/README.md` says where the references come from.

use serde_json::Value;

use crate::support::{SMOLLM2_135M, Scratch, number};

/// Of SmolLM2-135M on `text.txt`.
const REFERENCE_PERPLEXITY: f64 = 26.34632;
/// The same with every matrix in llama.cpp's Q4_0.
const Q4_0_PERPLEXITY: f64 = 36.35578;
/// Four windows of 512, each but for its first token.
const SCORED_TOKENS: usize = 2044;

/// The cases take the options in turn.
fn gives_the_reference_replies(model: &str, options: &[&str]) {
    let mut cases: Vec<Value> = serde_json::from_str(include_str!("smollm2/greedy.json")).unwrap();
    cases.retain(|case| case["model"] == model);
    assert!(!cases.is_empty());
    let scratch = Scratch::new();
    for (case, options) in cases.into_iter().zip(options.iter().cycle()) {
        let name = &case["name"];
        scratch.write("request.json", case["request"].to_string());
        let prompt = scratch.warpweft("prompt --request request.json").with_model(model).json();
        assert_eq!((&prompt["text"], &prompt["ids"]), (&case["prompt"], &case["prompt_ids"]), "{name}");

        scratch.write("ids.json", case["prompt_ids"].to_string());
        let run = scratch
            .warpweft(&format!("run --precision exact --temperature 0 --max-tokens 40 {options}"))
            .with_model(model);
        let messages = case["request"]["messages"].as_array().unwrap();
        let texts: Vec<&str> = messages.iter().map(|message| message["content"].as_str().unwrap()).collect();
        let reply = match texts[..] {
            [user] => run.arg(user),
            [system, user] => run.arg("--system").arg(system).arg(user),
            // Earlier turns cannot be given as arguments.
            _ => run.arg("--ids=ids.json"),
        }
        .json();
        assert_eq!(reply["prompt_tokens"], case["prompt_ids"].as_array().unwrap().len(), "{name}");
        for key in ["ids", "text", "finish_reason"] {
            assert_eq!(reply[key], case[key], "{key} of {name}");
        }
        let [drafted, accepted] = ["drafted", "accepted"].map(|key| number(&reply, key));
        assert_eq!(0.0 < accepted && accepted < drafted, options.contains("--draft"), "{name}: {reply}");
    }
}

#[test]
fn greedy_replies_of_135m_match() {
    gives_the_reference_replies(SMOLLM2_135M, &[""]);
}

#[test]
fn greedy_replies_of_360m_match_with_135m_as_its_draft_and_without() {
    gives_the_reference_replies("HuggingFaceTB/SmolLM2-360M-Instruct", &[&format!("--draft {SMOLLM2_135M}"), ""]);
}

/// The perplexity and the bits a weight.
fn score(quant: &str) -> (f64, f64) {
    let scratch = Scratch::new();
    scratch.write("text.txt", include_str!("smollm2/text.txt"));
    let report =
        scratch.warpweft(&format!("perplexity --text text.txt --quant {quant}")).with_model(SMOLLM2_135M).json();
    println!("{quant}: {report}");
    assert_eq!(report["tokens"], SCORED_TOKENS);
    (number(&report, "perplexity"), number(&report, "bits_per_weight"))
}

#[test]
#[ignore = "slow: scripts/test --all runs it"]
fn perplexity_as_stored_is_within_3_per_mille() {
    let (perplexity, _) = score("none");
    assert!((perplexity / REFERENCE_PERPLEXITY - 1.0).abs() <= 0.003, "{perplexity}");
}

#[test]
#[ignore = "slow: scripts/test --all runs it"]
fn perplexity_in_q8_is_within_1_per_cent() {
    let (perplexity, bits) = score("q8");
    assert!((perplexity / REFERENCE_PERPLEXITY - 1.0).abs() <= 0.01, "{perplexity}");
    assert!((8.0..=8.6).contains(&bits), "{bits} bits");
}

#[test]
#[ignore = "slow: scripts/test --all runs it"]
fn perplexity_in_q4_is_no_worse_than_q4_0() {
    let (perplexity, bits) = score("q4");
    assert!((REFERENCE_PERPLEXITY..=Q4_0_PERPLEXITY).contains(&perplexity), "{perplexity}");
    assert!((4.0..=5.3).contains(&bits), "{bits} bits");
}
