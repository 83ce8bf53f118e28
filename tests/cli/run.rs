//! `warpweft run`

use serde_json::json;

use crate::support::{SMOLLM2_135M, Scratch, number};

#[test]
fn piped_text_joins_the_prompt_and_the_fast_kernels_answer() {
    let scratch = Scratch::new();
    let answer = scratch
        .warpweft("run --temperature 0 --max-tokens 12")
        .with_model(SMOLLM2_135M)
        .arg("What is the capital of this country?");
    assert_eq!(answer.stdin("France\r\n").stdout(), "The capital of France is Paris.\n");
}

#[test]
fn a_raw_prompt_is_continued_up_to_a_stop_string() {
    let scratch = Scratch::new();
    let run = scratch.warpweft("run --raw --max-tokens 12 --stop never --stop ,").with_model(SMOLLM2_135M);
    let reply = run.arg("one, two, three, four,").json();
    assert_eq!((&reply["text"], &reply["finish_reason"]), (&json!(" five"), &json!("stop")));
}

#[test]
fn json_has_every_field_and_the_ids_that_are_streamed() {
    let scratch = Scratch::new();
    let run = || scratch.warpweft("run --model model --ids ids.json --max-tokens 6 --ignore-eos");
    let reply = run().json();
    let ids: Vec<String> = reply["ids"].as_array().unwrap().iter().map(ToString::to_string).collect();
    assert_eq!((ids.len(), run().stdout()), (6, ids.join(" ") + "\n"));
    let fixed = json!({"text": "", "reasoning": "", "prompt_tokens": 5, "finish_reason": "length", "drafted": 0, "accepted": 0});
    for (key, value) in fixed.as_object().unwrap() {
        assert_eq!(&reply[key], value, "{key}");
    }
    assert!(number(&reply, "prefill_tps") > 0.0 && number(&reply, "decode_tps") > 0.0);
}

#[test]
fn lavapipe_replies_alike_with_subgroups_of_4_8_and_16() {
    let scratch = Scratch::new();
    let run = || scratch.warpweft("run --model model --ids ids.json --max-tokens 3 --ignore-eos").fully_compiled();
    let [four, eight, sixteen] = ["128", "256", "512"].map(|bits| run().env("LP_NATIVE_VECTOR_WIDTH", bits).stdout());
    assert_eq!([&four, &sixteen], [&eight; 2]);
}

#[test]
fn a_seed_decides_the_sample() {
    let scratch = Scratch::new();
    let line = "run --model model --ids ids.json --max-tokens 16 --ignore-eos --temperature 3 --seed";
    let [first, again, other] = ["1", "1", "2"].map(|seed| scratch.warpweft(line).arg(seed).stdout());
    assert_eq!(first, again);
    assert_ne!(first, other);
}

#[test]
fn an_end_token_ends_the_reply_unless_it_is_ignored() {
    let scratch = Scratch::new();
    let run = || scratch.warpweft("run --model model --ids ids.json --max-tokens 4");
    let ids = run().arg("--ignore-eos").json()["ids"].clone();
    scratch.write("model/generation_config.json", json!({"eos_token_id": [ids[0]]}).to_string());
    let reply = run().json();
    assert_eq!((&reply["ids"], &reply["finish_reason"]), (&json!([ids[0]]), &json!("stop")));
    assert_eq!(run().arg("--ignore-eos").json()["ids"], ids);
}

#[test]
fn a_full_context_ends_the_reply_with_a_warning() {
    let [stdout, stderr] =
        Scratch::new().warpweft("run --model model --ids ids.json --context 8 --ignore-eos").exits(0);
    assert_eq!(stdout.split(' ').count(), 3);
    assert!(stderr.contains("warning: the reply was cut short"), "{stderr}");
}

#[test]
fn a_first_argument_that_names_a_model_is_no_prompt() {
    let scratch = Scratch::new();
    let settings = "--ids ids.json --max-tokens 2";
    let [by_place, by_option] = ["model", "--model model"].map(|it| scratch.warpweft(&format!("run {it} {settings}")));
    assert_eq!(by_place.stdout(), by_option.stdout());
    scratch.warpweft("run owner/absent").env("HF_HUB_OFFLINE", "1").stdin("Hi").fails_with(&["owner/absent"]);
}

#[test]
fn piped_text_is_read_in_any_encoding() {
    let scratch = Scratch::new();
    let run = || scratch.warpweft("run --raw --max-tokens 1").with_model(SMOLLM2_135M);
    let utf16 = Vec::from_iter("\u{feff}Café,£5\r\n".encode_utf16().flat_map(u16::to_le_bytes));
    let [clean, windows, wide] = ["Café,£5\n".into(), b"Caf\xe9,\xa35\r\n".to_vec(), utf16].map(|bytes| {
        let reply = run().stdin(bytes).json();
        [reply["prompt_tokens"].clone(), reply["ids"].clone()]
    });
    assert_eq!([&windows, &wide], [&clean; 2]);
}
