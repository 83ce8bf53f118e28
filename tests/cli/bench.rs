//! `warpweft-bench`. Its figures are checked for being there, never for their size.

use crate::support::{Scratch, number};

const FIGURES: [&str; 7] =
    ["prefill_tps", "decode_tps", "dispatches_per_token", "bytes_per_token", "copy_bytes_per_s", "gpu_bytes", "load_s"];

#[test]
fn json_has_every_field_for_a_checkpoint_and_for_random_weights() {
    for source in ["--model model", "--config model/config.json --layers 2 --quant q4 --batch 2 --depth 8"] {
        let report = Scratch::new().bench(&format!("{source} --prompt 16 --generate 4 --repeat 1")).json();
        assert!(report["adapter"].as_str().is_some_and(|name| !name.is_empty()), "{report}");
        for key in FIGURES {
            assert!(number(&report, key) > 0.0, "{key} in {report}");
        }
    }
}

#[test]
fn each_batch_size_gets_a_result() {
    let output = Scratch::new().bench("--model model --batch 3,1 --prompt 0 --generate 2 --repeat 1 --json").stdout();
    let reports = serde_json::Deserializer::from_str(&output).into_iter::<serde_json::Value>();
    let batches: Vec<f64> = reports.map(|report| number(&report.unwrap(), "batch")).collect();
    assert_eq!(batches, [3.0, 1.0]);
}

#[test]
fn a_missing_config_fails_with() {
    Scratch::new().bench("--config absent.json").fails_with(&["absent.json"]);
}

#[test]
fn rounds_are_timed_with_a_draft_of_random_weights() {
    let line = "--config model/config.json --draft model/config.json --prompt 0 --generate 8 --verify 4 --repeat 1";
    let report = Scratch::new().bench(line).json();
    assert!(["verify_step_s", "round_s", "acceptance"].iter().all(|key| number(&report, key) > 0.0), "{report}");
}
