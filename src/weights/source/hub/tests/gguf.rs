//! Revisions, and repositories of GGUF files.

use super::*;
use crate::Error;
use crate::weights::GgufWriter;

const WHOLE: &str = "model-q4_k_m.gguf";
const PARTS: [&str; 2] = ["q8_0/model-q8_0-00001-of-00002.gguf", "q8_0/model-q8_0-00002-of-00002.gguf"];

impl MockHub {
    /// Starts a repository of two GGUF models and a projector, with the config that some such repositories have.
    pub(super) fn of_gguf_files() -> Self {
        let (hub, [first, second]) = (Self::start(), GgufWriter::llama().split());
        let models = [(WHOLE, GgufWriter::llama().bytes()), (PARTS[0], first), (PARTS[1], second)];
        hub.state().files =
            models.into_iter().chain([("mmproj-f16.gguf", vec![0; 9]), (CONFIG_FILE, b"{}".into())]).collect();
        hub
    }

    fn has(&self, file: &str) -> bool {
        self.cached(&format!("snapshots/{COMMIT}/{file}")).exists()
    }
}

fn tensor_count(checkpoint: Result<Checkpoint>) -> usize {
    block_on(checkpoint.unwrap().tensors()).unwrap().unwrap().tensors().count()
}

#[test]
fn fetches_only_the_parts_of_the_chosen_model_and_only_once() {
    let mut hub = MockHub::of_gguf_files();
    assert_eq!(tensor_count(hub.open_as("owner/model:Q8_0", HubFiles::Text)), 11);
    assert!(hub.asked("range: bytes=") > 0 && !hub.cached("blobs").exists());

    assert_eq!(tensor_count(hub.open_as("owner/model:Q8_0", HubFiles::All)), 11);
    assert_eq!([PARTS[0], PARTS[1], WHOLE, "mmproj-f16.gguf"].map(|file| hub.has(file)), [true, true, false, false]);
    assert_eq!(hub.asked("/api/"), 0);
    assert_eq!(hub.open_as("owner/model:Q8_0", HubFiles::All).unwrap().name(), "owner/model:Q8_0");
    assert_eq!(hub.asked("http"), 0);

    hub.client.settings.offline = Some("HF_HUB_OFFLINE");
    assert_eq!(tensor_count(hub.open_as("owner/model", HubFiles::All)), 11);
    assert!(message(hub.open_as("owner/model:Q4_K_M", HubFiles::Text)).contains("HF_HUB_OFFLINE is set"));
}

#[test]
fn lists_several_models_with_their_sizes_and_opens_an_only_one() {
    for has_config in [true, false] {
        let hub = MockHub::of_gguf_files();
        hub.state().files.retain(|file, _| has_config || *file != CONFIG_FILE);
        let sizes = [WHOLE, PARTS[0], PARTS[1]].map(|file| hub.state().files[file].len() as u64);
        for (name, files) in [(ID, HubFiles::Text), (ID, HubFiles::All), ("owner/model:Q6_K", HubFiles::All)] {
            let Err(Error::SeveralModels(several)) = hub.open_as(name, files) else { panic!("{name} opened") };
            let choices = Vec::from_iter(several.choices.iter().map(|choice| (&*choice.name, choice.bytes)));
            assert_eq!(choices, [("owner/model:q4_k_m", sizes[0]), ("owner/model:q8_0", sizes[1] + sizes[2])]);
            assert_eq!(hub.asked(".gguf"), 0);
        }
    }
    let hub = MockHub::of_gguf_files();
    hub.state().files.retain(|file, _| !PARTS.contains(file));
    assert_eq!(tensor_count(hub.open(HubFiles::All)), 11);
    assert_eq!(tensor_count(hub.open(HubFiles::All)), 11);
    assert_eq!(hub.asked("http"), 0);
}

#[test]
fn a_missing_part_is_named_before_anything_is_downloaded() {
    let hub = MockHub::of_gguf_files();
    hub.state().files.remove(PARTS[1]);
    assert!(message(hub.open_as("owner/model:Q8_0", HubFiles::All)).contains(&format!("lacks {}", PARTS[1])));
    assert!(!hub.has(PARTS[0]));
    assert!(message(MockHub::start().open_as("owner/model:Q8_0", HubFiles::All)).contains("has no GGUF files"));
}

#[test]
fn the_address_of_a_file_needs_no_listing() {
    let hub = MockHub::of_gguf_files();
    hub.state().is_plain_mirror = true;
    let address = format!("{}/owner/model/blob/main/{}", hub.client.settings.endpoint, PARTS[1]);
    assert_eq!(tensor_count(hub.open_as(&address, HubFiles::All)), 11);
}

#[test]
fn a_revision_has_a_ref_of_its_own_and_a_commit_needs_none() {
    let hub = MockHub::start();
    hub.open_as("owner/model@refs/pr/1", HubFiles::All).unwrap();
    assert_eq!(hub.asked("/resolve/refs%2fpr%2f1/config.json"), 1);
    assert_eq!(fs::read_to_string(hub.cached("refs/refs/pr/1")).unwrap(), COMMIT);
    assert!(!hub.cached("refs/main").exists());
    hub.open_as(&format!("owner/model@{COMMIT}"), HubFiles::All).unwrap();
    assert_eq!(hub.asked("http"), 0);
    for name in ["owner/model@unknown-branch", "owner/model@unknown-branch:Q8_0"] {
        assert!(message(hub.open_as(name, HubFiles::All)).contains("has no branch, tag or commit `unknown-branch`"));
    }
}

#[test]
#[cfg(any(feature = "cli", feature = "desktop"))]
fn each_cached_model_is_listed_and_deleted_by_itself() {
    let hub = MockHub::of_gguf_files();
    let listed = || Vec::from_iter(hub.client.cached_models().into_iter().map(|model| model.id));
    for tag in ["Q4_K_M", "Q8_0"] {
        hub.open_as(&format!("{ID}:{tag}"), HubFiles::All).unwrap();
    }
    assert_eq!(listed(), ["owner/model:q4_k_m", "owner/model:q8_0"]);
    hub.client.delete("owner/model:q8_0").unwrap();
    assert_eq!(listed(), ["owner/model:q4_k_m"]);
    assert_eq!(fs::read_dir(hub.cached("blobs")).unwrap().count(), 1);
    hub.client.delete("owner/model:q4_k_m").unwrap();
    assert!(!hub.cached("").exists());
}
