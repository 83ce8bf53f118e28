//! Each bad input gets one message that names the cause, and exit code 1.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use serde_json::{Value, json};

use crate::support::{Scratch, number};

const RUN: &str = "run --model model --ids ids.json --max-tokens 1";

#[test]
fn damaged_or_foreign_weights() {
    let scratch = Scratch::new();
    let weights = scratch.read("model/model.safetensors");
    for (bytes, cause) in [(&weights[..weights.len() / 2], "truncated"), (b"GGUF\x03\0\0\0\0\0\0\0", "GGUF")] {
        scratch.write("model/model.safetensors", bytes);
        scratch.warpweft(RUN).fails_with(&["model.safetensors", cause]);
    }
}

#[test]
fn a_config_that_is_unsupported_or_does_not_match_the_weights() {
    for (key, value, cause) in [
        ("architectures", json!(["BertModel"]), "BertModel"),
        ("hidden_act", json!("mish"), "`hidden_act`"),
        ("num_key_value_heads", json!(3), "`num_key_value_heads`"),
        ("num_hidden_layers", json!(5), "`model.layers.4."),
        ("num_hidden_layers", json!(3), "`model.layers.3."),
        ("intermediate_size", json!(128), "has the shape [96, 64]"),
    ] {
        let scratch = Scratch::new();
        let mut config: Value = serde_json::from_slice(&scratch.read("model/config.json")).unwrap();
        config[key] = value;
        scratch.write("model/config.json", config.to_string());
        scratch.warpweft(RUN).fails_with(&[cause]);
    }
}

#[test]
fn ids_that_are_not_a_prompt() {
    let scratch = Scratch::new();
    for (ids, cause) in [
        ("[1, 256]", "0 to 255"),
        ("[-1]", "0 to 255"),
        ("[1.5]", "0 to 255"),
        ("[]", "empty"),
        ("{}", "JSON array"),
        ("1 2", "not valid JSON"),
    ] {
        scratch.write("ids.json", ids);
        scratch.warpweft(RUN).fails_with(&["ids.json", cause]);
        scratch.warpweft("logits --model model --ids ids.json --out out").fails_with(&["ids.json", cause]);
    }
}

#[test]
fn text_that_is_not_a_prompt() {
    let scratch = Scratch::new();
    let run = || scratch.warpweft("run --model model");
    run().fails_with(&["the prompt is empty"]);
    run().arg(" ").stdin("\n").fails_with(&["the prompt is empty"]);
    run().stdin(b"\x89PNG\0\0").fails_with(&["standard input", "not a text file"]);
    run().arg("hello").fails_with(&["no tokenizer.json"]);
}

#[test]
fn a_prompt_or_a_context_that_is_too_long() {
    let scratch = Scratch::new();
    scratch.warpweft(RUN).arg("--context=4").fails_with(&["5 tokens", "holds 4", "--context"]);
    scratch.warpweft(RUN).arg("--context=5").fails_with(&["none for a reply"]);
    scratch.warpweft(RUN).arg("--context=5000").fails_with(&["5000", "4096"]);
}

#[test]
fn a_model_too_large_for_the_device() {
    let scratch = Scratch::new();
    let run = |options: &str| scratch.warpweft(&format!("{RUN} --context 256 {options}"));
    run("--gpu-memory 1MB").fails_with(&["the model needs", "no --quant would fit"]);

    let report = scratch.warpweft("inspect --model model --context 256").json();
    let in_q4 = report["formats"].as_array().unwrap().iter().find(|format| format["quant"] == "q4").unwrap();
    let budget = format!("--gpu-memory {}", number(in_q4, "total_bytes") + 50_000.0);
    run(&budget).fails_with(&["the model needs", "--quant q4 would fit"]);
    run(&budget).arg("--quant=q4").exits(0);
}

/// The address of a stand-in for the hub that answers every request with `status`.
fn hub_that_answers(status: &'static str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            write!(stream, "HTTP/1.1 {status}\r\ncontent-length: 0\r\nconnection: close\r\n\r\n").unwrap();
        }
    });
    address
}

#[test]
fn a_gated_or_unknown_hub_id() {
    for (status, parts) in [
        ("403 Forbidden\r\nx-error-code: GatedRepo", ["owner/name is gated", "HF_TOKEN"]),
        ("401 Unauthorized", ["no model owner/name", "check the id"]),
    ] {
        let scratch = Scratch::new();
        let mut run = scratch.warpweft("run hello --model owner/name").env("HF_ENDPOINT", &hub_that_answers(status));
        for (name, value) in
            [("HF_HUB_CACHE", "cache"), ("HF_HUB_OFFLINE", "0"), ("HF_TOKEN", "made-up"), ("NO_PROXY", "127.0.0.1")]
        {
            run = run.env(name, value);
        }
        run.fails_with(&parts);
    }
}

#[test]
fn a_path_that_is_not_a_checkpoint() {
    for (model, cause) in [("./absent", "there is no folder"), (".", "no config.json"), ("ids.json", "is a file")] {
        Scratch::new().warpweft("run hello --model").arg(model).fails_with(&[cause]);
    }
}

#[test]
fn no_such_adapter() {
    let scratch = Scratch::new();
    scratch.warpweft(RUN).arg("--device=no such card").fails_with(&["no adapter matches", "choose from 0"]);
    for line in [RUN, "devices"] {
        // The programs are built without this back end.
        scratch.warpweft(line).env("WGPU_BACKEND", "gl").fails_with(&["no GPU adapter"]);
    }
}

#[test]
fn a_draft_head_that_the_checkpoint_lacks() {
    Scratch::new().warpweft(RUN).arg("--draft=mtp").fails_with(&["no MTP head", "--draft ngram"]);
}

#[test]
fn a_setting_out_of_range() {
    Scratch::new().warpweft(RUN).arg("--top-p=2").fails_with(&["top_p is 2", "from 0 to 1"]);
}

#[test]
fn bad_usage_exits_with_2() {
    for option in ["--quant=q3", "--gpu-memory=lots", "--context=0", "--no-such-option"] {
        let [stdout, stderr] = Scratch::new().warpweft(RUN).arg(option).exits(2);
        assert!(stdout.is_empty() && stderr.contains(option.split('=').next().unwrap()), "{stderr}");
    }
}
