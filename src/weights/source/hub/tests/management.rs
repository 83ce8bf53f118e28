//! Listing, deleting and updating what is cached, the search, and the token.

use super::super::files_within;
use super::*;

impl MockHub {
    fn listed(&self) -> Vec<String> {
        let name = |id: String, is_complete| if is_complete { id } else { id + " (partial)" };
        let mut names = Vec::from_iter(self.client.cached_models().into_iter().map(|it| name(it.id, it.is_complete)));
        names.sort();
        names
    }

    /// Deletes `id`, and checks that this frees what was listed and leaves what huggingface_hub expects.
    #[track_caller]
    fn assert_deletes(&self, id: &str) {
        let bytes_on_disk = || -> u64 {
            let files = files_within(&self.client.settings.cache).into_iter().filter(|file| !file.is_symlink());
            files.map(|file| file.metadata().unwrap().len()).sum()
        };
        let model = self.client.cached_models().into_iter().find(|model| model.id == id).unwrap();
        let before = bytes_on_disk();
        self.client.delete(id).unwrap();
        assert_eq!(before - bytes_on_disk(), model.bytes - model.shared_bytes);

        assert_eq!(self.cached("").exists(), self.cached("snapshots").exists());
        assert!(files_within(&self.cached("snapshots")).iter().all(|link| link.exists()));
        for file in files_within(&self.cached("refs")) {
            assert!(self.cached("snapshots").join(fs::read_to_string(file).unwrap()).is_dir());
        }
    }

    fn publish_new_weights(&self) {
        self.state().main = NEWER_COMMIT;
        self.state().files.insert(WEIGHTS_FILE, weights(2000));
    }
}

#[test]
fn each_revision_is_listed_and_deleted_by_itself() {
    for revision in ["v2", "refs/pr/1", NEWER_COMMIT] {
        let other = format!("{ID}@{revision}");
        for [first, second] in [[ID, &other], [&other, ID]] {
            let hub = MockHub::start();
            hub.open(HubFiles::All).unwrap();
            hub.publish_new_weights();
            hub.open_as(&other, HubFiles::All).unwrap();
            assert_eq!(hub.listed(), [ID, &other]);
            hub.assert_deletes(first);
            assert_eq!(hub.listed(), [second]);
            hub.open_as(second, HubFiles::All).unwrap();
            assert_eq!(hub.asked(""), 0);
            hub.assert_deletes(second);
            assert!(!hub.cached("").exists());
        }
    }
}

#[test]
fn a_tag_on_the_main_commit_shares_all_its_files() {
    let hub = MockHub::start();
    for name in [ID, "owner/model@v1"] {
        hub.open_as(name, HubFiles::All).unwrap();
    }
    hub.assert_deletes(ID);
    assert_eq!(hub.listed(), ["owner/model@v1"]);
}

#[test]
fn an_unfinished_download_is_listed_and_deleted_unless_it_is_running() {
    let hub = MockHub::of_gguf_files();
    hub.open_as("owner/model:Q4_K_M", HubFiles::All).unwrap();
    fs::write(hub.cached("blobs/abc.incomplete"), [0; 10]).unwrap();
    fs::write(hub.cached("blobs/abc.from-99.incomplete"), [0; 10]).unwrap();
    assert_eq!(hub.listed(), ["owner/model (partial)", "owner/model:q4_k_m"]);

    let lock_path = hub.client.settings.cache.join(".locks/models--owner--model/abc.lock");
    let lock = super::super::cache::lock_file(&lock_path, 0o664).unwrap();
    assert!(message(hub.client.delete(ID)).contains("is being downloaded"));
    lock.unlock().unwrap();
    hub.assert_deletes("owner/model:q4_k_m");
    assert_eq!(hub.listed(), ["owner/model (partial)"]);
    hub.assert_deletes(ID);
    assert!(!hub.cached("").exists());
}

#[test]
fn another_program_s_files_outlast_a_gguf_model() {
    let hub = MockHub::of_gguf_files();
    hub.open_as("owner/model:Q4_K_M", HubFiles::All).unwrap();
    let foreign = hub.cached(&format!("snapshots/{COMMIT}/model.onnx"));
    fs::write(&foreign, "ONNX").unwrap();
    hub.assert_deletes("owner/model:q4_k_m");
    assert!(hub.listed().is_empty() && foreign.exists() && hub.cached("refs/main").exists());
}

#[test]
#[cfg(feature = "cli")]
fn an_update_takes_effect_once_it_is_whole() {
    let hub = MockHub::start();
    hub.open(HubFiles::All).unwrap();
    hub.publish_new_weights();
    hub.state().faults.push(("/storage/", "403 Forbidden"));
    assert!(hub.client.update(ID, &mut |_| ()).is_err());
    assert_eq!(fs::read_to_string(hub.cached("refs/main")).unwrap(), COMMIT);

    hub.client.update(ID, &mut |_| ()).unwrap();
    hub.assert_fetches(WEIGHTS_FILE);
    assert_eq!((hub.asked(""), hub.listed()), (0, vec![ID.to_owned()]));
    hub.assert_deletes(ID);
    assert!(!hub.cached("").exists());
}

#[test]
fn a_search_carries_the_saved_token_and_names_a_refusal() {
    let (mut hub, home) = (MockHub::start(), tempfile::tempdir().unwrap());
    let file = home.path().join("new/token");
    hub.client.settings.token_file = Some(file.clone());
    hub.client.set_token(" hf_new\n").unwrap();
    assert!(message(hub.client.set_token("two\nlines")).contains("not a token"));
    assert_eq!(fs::read_to_string(&file).unwrap(), "hf_new");
    #[cfg(unix)]
    assert_eq!(std::os::unix::fs::PermissionsExt::mode(&file.metadata().unwrap().permissions()) & 0o777, 0o600);

    assert_eq!(hub.client.search("/api/models?search=a").unwrap(), b"[]");
    assert_eq!(hub.asked("authorization: bearer hf_new"), 1);
    hub.state().answer = Some("403 Forbidden".into());
    assert!(message(hub.client.search("/api/models?search=a")).contains("the list of models from 127.0.0.1"));

    hub.client.set_token("").unwrap();
    assert!(!file.exists() && !hub.client.has_token());
}
