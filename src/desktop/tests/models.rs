//! Choosing, keeping and deleting models.

use std::fs;
use std::sync::mpsc;

use eframe::egui::Context;
use pollster::block_on;
use proptest::prelude::*;

use super::super::models::Plan;
use super::super::problem::Problem;
use super::super::task::Task;
use super::desk::Desk;
use crate::chat::testing::seeded;
use crate::runtime::source::ModelSource;
use crate::runtime::store::{Store, StoredKind};
use crate::weights::GgufWriter;
use crate::{Error, Quant};

fn plan(desk: &Desk) -> Plan {
    Plan { source: ModelSource::folder(&desk.path("tiny")).unwrap(), quant: Quant::Q4, context: 256, keeps_copy: true }
}

fn store(desk: &Desk) -> Store {
    fs::create_dir_all(desk.path("copies")).unwrap();
    Store::new(desk.hub(), &desk.path("copies"))
}

#[test]
fn the_quantised_copy_loads_once_the_download_is_deleted() {
    let desk = Desk::new();
    let (download, mut app) = (desk.download(), desk.start());
    app.click("Choose small (Download)");
    app.click("4-bit");
    app.load();
    assert!(app.shows("4-bit · 4,096 tokens"));

    app.click("Unload the model");
    app.click("Models");
    app.wait_for("4-bit copy");
    app.click("Delete small (Download)");
    app.click("Cancel");
    assert!(download.exists());
    app.click("Delete small (Download)");
    app.click("Delete for good");
    app.wait_until("deleted it", |app| !app.shows("small (Download)"));
    assert!(!download.exists());
    app.click("Load small");
    app.wait_until_loaded();

    app.click("Choose small (4-bit copy)");
    app.wait_for("Takes about");
    app.press(eframe::egui::Key::Enter);
    app.wait_until_loaded();
    assert_eq!(app.session().model.as_ref().unwrap().plan.source.name(), "small");
    app.click("Models");
    app.wait_for("Loaded");

    app.click("Unload the model");
    app.click("Delete small (4-bit copy)");
    app.click("Delete for good");
    app.wait_until("deleted it", |app| !app.shows("Load small"));
    assert_eq!(fs::read_dir(desk.path("data/models")).unwrap().count(), 0);
}

#[test]
fn a_model_s_context_is_remembered_and_a_success_clears_the_problems() {
    let desk = Desk::new();
    let mut app = desk.start();
    app.session().preferences.remember(&Plan { context: 300, quant: Quant::None, ..plan(&desk) });
    app.session().preferences.remember(&Plan { source: ModelSource::Hub("other/model".into()), ..plan(&desk) });
    app.session().report(Error::request("an earlier failure"));
    app.look_up(desk.path("tiny").to_str().unwrap());
    app.load();
    assert!(app.shows("300 tokens") && !app.shows("earlier failure"));
}

#[test]
fn a_folder_of_gguf_files_lists_them_and_loads_the_chosen_one() {
    let desk = Desk::new();
    let file = GgufWriter::llama().with(serde_json::json!({
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "▁", "a"],
        "tokenizer.ggml.token_type": [2, 3, 3, 1, 1],
        "tokenizer.ggml.scores": [0, 0, 0, 0, 0],
        "tokenizer.chat_template": "{% for message in messages %}{{ message.content }}</s>{% endfor %}",
    }));
    fs::create_dir(desk.path("files")).unwrap();
    fs::write(desk.path("files/m-F32.gguf"), file.bytes()).unwrap();
    fs::write(desk.path("files/m-Q2_K.gguf"), "").unwrap();
    let mut app = desk.start();
    app.drop_file(desk.path("files"));
    app.wait_for("Not supported");
    app.click("m-F32.gguf");
    app.load();
    assert_eq!(app.session().model.as_ref().unwrap().plan.source.name(), "m-F32.gguf");
}

#[test]
fn what_does_not_fit_or_cannot_be_had_says_what_to_do() {
    let desk = Desk::new();
    let mut app = desk.start();
    app.wait_for("Fits at 8-bit");
    app.click("Choose Sarvam 105B");
    app.wait_for("and the GPU has 2.0 GB free");
    app.click("Cancel");

    // The catalogue's proposal needs no network; the download does.
    app.click("Choose SmolLM2 135M");
    app.wait_for("Downloads about 269");
    app.click("Download and load");
    app.wait_for("Check the id and the connection");

    fs::remove_file(desk.path("tiny/chat_template.jinja")).unwrap();
    app.drop_file(desk.path("tiny"));
    app.wait_for("chat template");
}

#[test]
fn a_copy_is_made_again_only_when_its_original_has_changed() {
    let desk = Desk::new();
    let (store, plan) = (store(&desk), plan(&desk));
    let quantises = || {
        let mut has_reported = false;
        block_on(store.fetch(&plan.source, plan.quant, true, &mut |_| has_reported = true, &|_| {}))
            .map(|_| has_reported)
    };
    assert!(quantises().unwrap() && !quantises().unwrap());
    fs::write(desk.path("tiny/chat_template.jinja"), "new").unwrap();
    assert!(quantises().unwrap());
    fs::remove_dir_all(desk.path("tiny")).unwrap();
    assert!(!quantises().unwrap());

    let [copy] = &fs::read_dir(desk.path("copies")).unwrap().flatten().collect::<Vec<_>>()[..] else { panic!() };
    fs::write(copy.path().join("origin.json"), r#"{"version": 2}"#).unwrap();
    assert!(quantises().unwrap_err().to_string().contains("update warpweft"));
}

#[test]
fn an_unfinished_download_is_listed_and_another_program_s_format_is_not() {
    let desk = Desk::new();
    let snapshot = desk.download().join("snapshots").join("0".repeat(40));
    let kinds = || store(&desk).list().unwrap().into_iter().map(|kept| kept.kind).collect::<Vec<_>>();
    assert_eq!(kinds(), [StoredKind::Download]);
    fs::remove_file(snapshot.join("model.safetensors")).unwrap();
    assert_eq!(kinds(), [StoredKind::UnfinishedDownload]);
    fs::write(snapshot.join("model.onnx"), "ONNX").unwrap();
    assert_eq!(kinds(), []);
}

#[test]
fn a_cancelled_conversion_leaves_nothing_behind() {
    let desk = Desk::new();
    let (store, plan) = (store(&desk), plan(&desk));
    let ((reached, is_under_way), (resume, resumed)) = (mpsc::channel(), mpsc::channel());
    let task = Task::spawn(&Context::default(), async move |reporter| {
        let mut progress = |_: crate::Progress| {
            reached.send(()).unwrap();
            resumed.recv().unwrap_or_default();
            reporter.update(());
        };
        store.fetch(&plan.source, plan.quant, true, &mut progress, &|_| {}).await
    });
    is_under_way.recv().unwrap();
    assert_eq!(fs::read_dir(desk.path("copies")).unwrap().count(), 1);
    drop(task);
    resume.send(()).unwrap();
    // The thread ends with no further progress.
    assert!(is_under_way.recv().is_err());
    assert_eq!(fs::read_dir(desk.path("copies")).unwrap().count(), 0);
}

#[test]
fn a_model_may_be_given_as_people_paste_it() {
    let hub = ModelSource::Hub("owner/name".into());
    for text in [" owner/name\n", "https://huggingface.co/owner/name/tree/main", "https://huggingface.co/owner/name?a"]
    {
        assert_eq!(ModelSource::parse(text).unwrap(), hub);
    }
    assert_eq!(ModelSource::parse("\"tests/fixtures/llama/\"").unwrap().name(), "llama");
    assert!(ModelSource::parse("/no/such/folder").unwrap_err().to_string().contains("there is no folder"));
}

#[test]
fn advice_is_for_the_window_and_not_for_the_command_line() {
    let memory = Problem::from(Error::OutOfMemory("the model needs 2 GB".into()));
    assert!(memory.cause == "the model needs 2 GB" && memory.advice.contains("smaller format"));
    assert!(Problem::from(Error::io("a")(std::io::ErrorKind::StorageFull.into())).advice.contains("Free some space"));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn only_owner_and_name_are_sent_to_the_hub(text in r#"[aé./~ "\\:]{0,6}"#) {
        if let Ok(ModelSource::Hub(id)) = ModelSource::parse(&text) {
            prop_assert!(id.split('/').count() == 2 && !id.starts_with(['/', '.', '~']));
        }
    }
}
