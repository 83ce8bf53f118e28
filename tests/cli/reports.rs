//! `devices`, `check`, `inspect` and `prompt`, which load no checkpoint's weights.

use crate::support::{Scratch, number};

#[test]
fn the_first_device_listed_is_the_one_chosen() {
    let scratch = Scratch::new();
    let devices = scratch.warpweft("devices").json();
    let name = devices["devices"][0]["name"].as_str().unwrap();
    assert!(scratch.warpweft("devices").stdout().starts_with(&format!("0: {name}\n")));
    let [_, stderr] = scratch.warpweft("run --model model --ids ids.json --max-tokens 1").exits(0);
    assert!(stderr.contains(&format!("adapter: {name}")), "{stderr}");
}

#[test]
fn inspect_counts_parameters_and_cache() {
    let scratch = Scratch::new();
    let report = scratch.warpweft("inspect --model model --precision exact").json();
    std::fs::remove_file(scratch.path("model/model.safetensors")).unwrap();
    assert_eq!(scratch.warpweft("inspect --model model --precision exact").json()["formats"], report["formats"]);
    scratch.warpweft("run --model model --ids ids.json").fails_with(&["model.safetensors"]);
    assert_eq!((report["family"].as_str(), number(&report, "parameters")), (Some("Llama"), 188_992.0));
    // Layers × (K and V) × KV heads × head size × bytes.
    assert_eq!(report["cache_bytes_per_token"], 4 * 2 * 2 * 32 * 4);
}

#[test]
fn inspect_says_that_a_model_fits_only_if_it_loads() {
    let scratch = Scratch::new();
    let report = scratch.warpweft("inspect --model model").json();
    let fixed_bytes = number(&report, "scratch_bytes") + number(&report["formats"][0], "weight_bytes");
    // The cache is made of whole pages, and a context that is not given has a least size.
    for (room_in_tokens, context, fits) in
        [(100, "", false), (300, "", true), (100, "--context 64", true), (100, "--context 99", false)]
    {
        let budget = fixed_bytes + f64::from(room_in_tokens) * number(&report, "cache_bytes_per_token");
        let options = format!("--model model --gpu-memory {budget} {context}");
        assert_eq!(scratch.warpweft(&format!("inspect {options}")).json()["fits"], fits, "{options}");
        let run = scratch.warpweft(&format!("run --ids ids.json --ignore-eos {options}"));
        run.exits(if fits { 0 } else { 1 });
    }
}

#[test]
fn prompt_needs_only_a_template_and_adds_no_newline() {
    let scratch = Scratch::new();
    scratch.write("request.json", r#"{"messages": [{"role": "user", "content": "é"}]}"#);
    let prompt = || scratch.warpweft("prompt --model . --request request.json");
    prompt().fails_with(&["no chat template"]);
    scratch.write("chat_template.jinja", "[{{ messages[0].content }}]");
    assert_eq!(prompt().stdout(), "[é]");
    scratch.write("chat_template.jinja", "{{ raise_exception('A system message must come first') }}");
    prompt().fails_with(&["A system message must come first"]);
}

#[test]
fn inspect_shows_which_layers_and_experts_go_where() {
    let scratch = Scratch::new();
    std::fs::remove_file(scratch.path("model/model.safetensors")).unwrap();
    scratch.write("model/config.json", include_str!("../../models/nemotron-3-nano-30b-a3b.json"));
    let inspect = |options: &str| scratch.warpweft(&format!("inspect --model model --quant q4 {options}")).json();

    let alone = &inspect("--gpu-memory 11GB")["placement"][0];
    assert!(
        (10e9..11e9).contains(&number(alone, "gpu_weight_bytes")) && number(alone, "host_expert_bytes") > 6e9,
        "{alone}"
    );
    let split = &inspect("--gpu-memory 11GB --device 0,0")["placement"];
    assert_eq!([&split[1]["first_layer"], &split[0]["host_expert_bytes"]], [&split[0]["layers"], &0.into()]);
    assert_eq!(number(&split[0], "layers") + number(&split[1], "layers"), 52.0);
    assert!(inspect("--gpu-memory 1GB")["refusal"].as_str().unwrap().contains("of experts in host memory"));
}

#[test]
fn check_passes_and_names_the_device_and_every_case() {
    let scratch = Scratch::new();
    let report = scratch.warpweft("check").json();
    assert_eq!(report["adapter"], scratch.warpweft("devices").json()["devices"][0]["name"]);
    assert_eq!(report["passed"], true, "{report}");
    let names: Vec<_> = report["checks"].as_array().unwrap().iter().map(|check| &check["name"]).collect();
    assert!(["q4 weights", "sampling", "ZAYA"].iter().all(|name| names.iter().any(|it| it == name)), "{names:?}");
    scratch.warpweft("check --device no-such-gpu").fails_with(&["no adapter matches"]);
}

#[test]
fn completions_and_the_catalogue_need_no_model() {
    let scratch = Scratch::new();
    assert!(scratch.warpweft("completions bash").stdout().contains("--keep-alive"));
    assert_eq!(scratch.warpweft("list --catalogue").json()["models"][0]["name"], "smollm2-135m");
}
