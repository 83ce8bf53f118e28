//! Qwen's sliding windows, switched on in a fixture of four layers whose reference has none.

use serde_json::{Value, json};

use super::fixture::*;
use crate::Engine;
use crate::testing::changed_config;

const WINDOW: usize = 16;

fn load_with(fixture: &Fixture, mut changes: Value) -> Engine {
    changes["use_sliding_window"] = true.into();
    let folder = tempfile::tempdir().unwrap();
    let config = changed_config(fixture.folder.join("config.json"), &changes);
    std::fs::write(folder.path().join("config.json"), config).unwrap();
    std::fs::copy(fixture.folder.join("model.safetensors"), folder.path().join("model.safetensors")).unwrap();
    load(&pollster::block_on(crate::Checkpoint::open(folder.path())).unwrap(), &exact())
}

#[test]
fn a_window_first_shows_at_the_position_that_it_cannot_hold() {
    let fixture = Fixture::named("qwen2");
    let mut engine = load_with(&fixture, json!({"sliding_window": WINDOW}));
    let whole = logits(&mut engine, &fixture.ids, usize::MAX);
    assert_eq!(errors(&whole, &fixture.logits).iter().position(|error| *error > EXACT), Some(WINDOW));
    assert_same_logits(&logits(&mut engine, &fixture.ids, 1), &whole, "token by token");
}

#[test]
fn both_spellings_choose_the_same_layers() {
    let fixture = Fixture::named("qwen2");
    let run = |changes| logits(&mut load_with(&fixture, changes), &fixture.ids[..40], usize::MAX);
    let (full, sliding) = ("full_attention", "sliding_attention");
    let listed = run(json!({"max_window_layers": 0, "layer_types": [full, full, full, sliding]}));
    assert_same_logits(&listed, &run(json!({"max_window_layers": 3})), "the last layer");
    assert!(errors(&listed, &fixture.logits[..40])[39] > EXACT);
    fixture.assert_matches(&run(json!({"max_window_layers": 4})), "no layer has a window");
    fixture.assert_matches(&run(json!({"sliding_window": null})), "the window has no size");
}

#[test]
fn a_token_reaches_no_further_than_the_windows_of_all_layers() {
    let fixture = Fixture::named("qwen2");
    let mut engine = load_with(&fixture, json!({"sliding_window": WINDOW, "max_window_layers": 0}));
    let mut changed = fixture.ids.clone();
    changed[0] ^= 1;
    let [one, other] = [&fixture.ids, &changed].map(|ids| logits(&mut engine, ids, usize::MAX));
    let reach = 4 * (WINDOW - 1);
    assert!(errors(&one, &other)[WINDOW] > EXACT);
    assert_same_logits(&one[reach + 1..], &other[reach + 1..], "out of reach");
}
