//! `warpweft quantize`

use std::fs;

use crate::support::Scratch;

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
