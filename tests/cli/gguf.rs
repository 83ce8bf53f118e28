//! GGUF files as the model.

use crate::support::{Scratch, number};

fn with_llama_gguf() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("m-Q8_0.gguf", include_bytes!("../gguf/llama.gguf"));
    scratch
}

#[test]
fn a_file_without_a_tokenizer_takes_token_ids() {
    let scratch = with_llama_gguf();
    let run = |model: &str| {
        scratch
            .warpweft("run --ids ids.json --precision exact --temperature 0 --max-tokens 3 --model")
            .arg(model)
            .json()
    };
    assert_eq!(run("m-Q8_0.gguf")["ids"], run("model")["ids"]);
    scratch.warpweft("run hello --model m-Q8_0.gguf").fails_with(&["takes only token ids"]);
    assert_eq!(number(&scratch.warpweft("inspect --gpu-memory 1GB --model .").json(), "layers"), 4.0);
}

#[test]
fn a_folder_of_several_files_lists_them_and_proposes_one_that_fits() {
    let scratch = with_llama_gguf();
    scratch.write("m-Q4_K_M.gguf", [0; 200_000]);
    scratch.write("m-Q2_K.gguf", [0; 100_000]);
    let [_, said] = scratch.warpweft("inspect --gpu-memory 400kB --model .").exits(1);
    for part in ["0.38 MB", "m-Q8_0.gguf", "m-Q2_K.gguf (not supported)", "m-Q4_K_M.gguf would fit the GPU's 400.00 kB"]
    {
        assert!(said.contains(part), "no {part:?} in {said}");
    }
}

#[test]
fn what_cannot_be_done_with_a_gguf_file() {
    let scratch = with_llama_gguf();
    scratch.write("cut.gguf", &scratch.read("m-Q8_0.gguf")[..100_000]);
    for (line, cause) in [
        ("inspect --model cut.gguf", "cut.gguf is truncated"),
        ("inspect --model absent.gguf", "no folder or file"),
        ("inspect --model model --lora m-Q8_0.gguf", "only PEFT's folders"),
        ("logits --ids ids.json --model m-Q8_0.gguf --out ./m-Q8_0.gguf", "one of the model's files"),
    ] {
        scratch.warpweft(line).fails_with(&[cause]);
    }
}
