//! `warpweft quantize`

use std::fs;

use safetensors::SafeTensors;
use serde_json::json;

use crate::support::{Scratch, number};

fn logits(scratch: &Scratch, options: &str) -> Vec<u8> {
    scratch.warpweft(&format!("logits --ids ids.json --out logits.safetensors {options}")).stdout();
    scratch.read("logits.safetensors")
}

#[test]
fn a_saved_folder_gives_the_logits_of_quantising_while_loading() {
    let scratch = Scratch::new();
    let unquantised = logits(&scratch, "--model model");
    for quant in ["q8", "q4"] {
        scratch.warpweft(&format!("quantize --model model --quant {quant} --out {quant} --shard-size 40kB")).stdout();
        assert!(scratch.path(quant).join("model.safetensors.index.json").exists());
        let saved = logits(&scratch, &format!("--model {quant}"));
        assert!(saved == logits(&scratch, &format!("--model model --quant {quant}")), "{quant}");
        assert!(saved != unquantised, "{quant}");
    }
}

#[test]
fn it_overwrites_nothing() {
    let scratch = Scratch::new();
    scratch.warpweft("quantize --model model --quant q4 --out model").fails_with(&["already exists"]);
    assert_eq!(fs::read_dir(scratch.path("model")).unwrap().count(), 2);
}

#[test]
fn a_saved_folder_keeps_its_format() {
    let scratch = Scratch::new();
    scratch.warpweft("quantize --model model --quant q4 --out saved").stdout();
    scratch
        .warpweft("run --model saved --quant q8 --ids ids.json")
        .fails_with(&["already quantised to q4", "leave out --quant"]);
}

#[test]
fn a_folder_of_format_version_1_gives_the_logits_that_it_gave_when_it_was_written() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("old")).unwrap();
    scratch.write("old/config.json", include_str!("format-1/q4/config.json"));
    scratch.write("old/model.safetensors", include_bytes!("format-1/q4/model.safetensors"));
    let values = |file: &[u8]| -> Vec<f32> {
        bytemuck::pod_collect_to_vec(SafeTensors::deserialize(file).unwrap().tensor("logits").unwrap().data())
    };
    let expected = values(include_bytes!("format-1/logits.safetensors"));
    for options in ["", "--quant q4"] {
        let found = values(&logits(&scratch, &format!("--model old --precision exact {options}")));
        assert_eq!(found.len(), expected.len());
        assert!(found.iter().zip(&expected).all(|(found, expected)| (found - expected).abs() < 1e-4), "{options}");
    }
}

/// Gives the model a tokenizer whose words are its ids, and adds two texts of 256 tokens.
fn with_texts() -> Scratch {
    let scratch = Scratch::new();
    let vocab: serde_json::Map<_, _> = (0..256).map(|id| (id.to_string(), json!(id))).collect();
    let model = json!({"type": "WordLevel", "unk_token": "0", "vocab": vocab});
    let tokenizer = json!({"pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model});
    scratch.write("model/tokenizer.json", tokenizer.to_string());
    for (name, step) in [("one.txt", 37), ("other.txt", 101)] {
        scratch.write(name, (0..256).map(|at| (at * step % 256).to_string()).collect::<Vec<_>>().join(" "));
    }
    scratch
}

#[test]
fn perplexity_tells_how_far_a_copy_is_from_its_reference() {
    let scratch = with_texts();
    let score = |options: &str| scratch.warpweft(&format!("perplexity --text one.txt --context 200 {options}"));
    let [same, q8, q4] = ["none", "q8", "q4"]
        .map(|quant| score(&format!("--model model --quant {quant} --reference model --precision exact")).json());
    assert_eq!([number(&same, "kl_divergence"), number(&same, "top_token_agreement")], [0.0, 1.0]);
    assert_eq!(q4["reference_perplexity"], same["perplexity"]);
    assert!(0.0 < number(&q8, "kl_divergence") && 10.0 * number(&q8, "kl_divergence") < number(&q4, "kl_divergence"));
    assert!(number(&q4, "top_token_agreement") < 1.0);

    score("--model model --reference absent").fails_with(&["absent", "--reference"]);
    fs::create_dir(scratch.path("wider")).unwrap();
    let config = String::from_utf8(scratch.read("model/config.json")).unwrap();
    scratch.write("wider/config.json", config.replace(r#""vocab_size": 256"#, r#""vocab_size": 300"#));
    score("--model model --reference wider").fails_with(&["not a copy of the same model", "300 tokens"]);
}

/// Returns an imatrix of the older form with one entry.
fn imatrix(name: &str, values: &[f32]) -> Vec<u8> {
    let [one, name_bytes, count] = [1, name.len(), values.len()].map(|number| (number as i32).to_le_bytes());
    [&one, &name_bytes, name.as_bytes(), &one, &count, bytemuck::cast_slice(values)].concat()
}

#[test]
fn calibration_brings_a_copy_of_the_same_size_closer_on_another_text() {
    let scratch = with_texts();
    let quantize = |options: &str| scratch.warpweft(&format!("quantize --model model --quant q4 {options}")).json();
    quantize("--out plain");
    // Each of the four layers has four matrices, and there is the head.
    assert_eq!(quantize("--out calibrated --calibrate one.txt")["calibrated_matrices"], 17);
    let [plain, calibrated] = ["plain", "calibrated"].map(|copy| {
        let options = "--text other.txt --context 256 --precision exact --reference model";
        scratch.warpweft(&format!("perplexity --model {copy} {options}")).json()
    });
    assert_eq!(calibrated["bits_per_weight"], plain["bits_per_weight"]);
    assert!(number(&calibrated, "kl_divergence") < number(&plain, "kl_divergence"), "{calibrated} {plain}");

    scratch.write("imatrix.dat", imatrix("blk.3.ffn_up.weight", &[1.0, 100.0].repeat(32)));
    assert_eq!(quantize("--out weighed --calibrate imatrix.dat")["calibrated_matrices"], 1);
    let files = ["plain", "weighed"].map(|copy| scratch.read(&format!("{copy}/model.safetensors")));
    let [plain, weighed] = files.each_ref().map(|file| SafeTensors::deserialize(file).unwrap());
    for (name, tensor) in plain.iter().filter(|(name, _)| name.ends_with(".codes")) {
        let is_measured = ["gate", "up"].iter().any(|part| name == format!("model.layers.3.mlp.{part}_proj.codes"));
        assert_eq!(tensor.data() != weighed.tensor(name).unwrap().data(), is_measured, "{name}");
    }
}

#[test]
fn a_calibration_that_cannot_serve_is_refused() {
    let scratch = with_texts();
    scratch.write("empty.txt", " \n");
    scratch.write("picture.png", b"\x89PNG\r\n\x1a\n\0\0");
    scratch.write("wider.dat", imatrix("blk.0.attn_q.weight", &[1.0; 96]));
    scratch.warpweft("quantize --model model --quant q4 --out saved").stdout();
    for (options, expected) in [
        ("--model model --quant q8 --out new --calibrate one.txt", "is for --quant q4"),
        ("--model model --quant q4 --out new --calibrate absent.txt", "absent.txt"),
        ("--model model --quant q4 --out new --calibrate empty.txt", "has no text"),
        ("--model model --quant q4 --out new --calibrate picture.png", "takes a text or a llama.cpp imatrix"),
        ("--model model --quant q4 --out new --calibrate wider.dat", "has 96 values, not 64"),
        ("--model model --quant q4 --out saved --calibrate one.txt", "already exists"),
        ("--model saved --quant q4 --out new --calibrate one.txt", "already quantised"),
    ] {
        scratch.warpweft(&format!("quantize {options}")).fails_with(&[expected]);
        assert!(!scratch.path("new").exists());
    }
}
