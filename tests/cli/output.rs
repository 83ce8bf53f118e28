//! What reaches files, pipes and terminals.

use std::fs;

use serde_json::json;

use crate::support::Scratch;

const LOGITS: &str = "logits --model model --ids ids.json --out";

#[test]
fn logits_never_replace_an_input() {
    let scratch = Scratch::new();
    for out in ["model/model.safetensors", "model/../model/config.json", "ids.json"] {
        let before = scratch.read(out);
        scratch.warpweft(LOGITS).arg(out).fails_with(&["give another --out"]);
        assert!(scratch.read(out) == before);
    }
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("model/model.safetensors", scratch.path("link")).unwrap();
        scratch.warpweft(LOGITS).arg("link").fails_with(&["give another --out"]);
    }
}

#[test]
fn logits_replace_earlier_ones_only_when_they_are_whole() {
    let scratch = Scratch::new();
    let logits = || scratch.warpweft(LOGITS).arg("model/logits.safetensors");
    logits().exits(0);
    let before = scratch.read("model/logits.safetensors");
    logits().arg("--gpu-memory=1kB").fails_with(&["the model needs"]);
    assert!(scratch.read("model/logits.safetensors") == before);
    assert_eq!(fs::read_dir(scratch.path("model")).unwrap().count(), 3);
}

#[test]
fn a_pipe_gets_the_exact_text() {
    let scratch = Scratch::new();
    // Every token is a word with a carriage return and a form feed.
    let vocab: serde_json::Map<_, _> = (0..256).map(|id| (format!("{id}\r\n\u{c}"), json!(id))).collect();
    let model = json!({"type": "WordLevel", "unk_token": "0\r\n\u{c}", "vocab": vocab});
    scratch.write("model/tokenizer.json", json!({"decoder": {"type": "Fuse"}, "model": model}).to_string());
    let text = scratch.warpweft("run --model model --ids ids.json --max-tokens 2 --ignore-eos").stdout();
    assert_eq!(text.matches("\r\n\u{c}").count(), 2, "{text:?}");
}

#[test]
fn a_usage_error_passes_no_control_character_on() {
    let scratch = Scratch::new();
    for call in [scratch.warpweft("run"), scratch.bench("")] {
        let [_, stderr] = call.arg("--quant=\u{1b}]0;a\u{7}\u{9b}\r").env("CLICOLOR_FORCE", "1").exits(2);
        assert!(stderr.contains("--quant") && !stderr.contains(['\u{1b}', '\u{7}', '\u{9b}', '\r']), "{stderr:?}");
    }
}

#[cfg(unix)]
#[test]
fn an_interrupt_leaves_no_draft() {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    let scratch = Scratch::new();
    fs::create_dir(scratch.path("place")).unwrap();
    // The draft is made before the model is loaded, which leaves time for the signal.
    let mut child = scratch.warpweft("logits --model model --ids ids.json --out place/out").spawn();
    while fs::read_dir(scratch.path("place")).unwrap().count() == 0 {
        assert!(child.try_wait().unwrap().is_none_or(|status| status.success()));
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    assert!(Command::new("sh").arg("-c").arg(format!("kill -INT {}", child.id())).status().unwrap().success());
    let was_interrupted = child.wait().unwrap().signal() == Some(2);
    let left: Vec<_> = fs::read_dir(scratch.path("place")).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    // On a busy machine the command may have finished first.
    assert!((left.is_empty() && was_interrupted) || left == ["out"], "{left:?}");
}
