use std::fs;

use pollster::block_on;
use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::weights::{GgufWriter, message};

const FIXTURE: &str = "tests/fixtures/llama";

/// A home folder with a hub cache, and no network.
struct Home(TempDir);

impl Home {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    /// Leaves `owner/small` in the cache, at a commit of this one digit.
    fn download(&self, digit: &str) {
        let commit = digit.repeat(40);
        for file in ["config.json", "model.safetensors"] {
            let contents = fs::read(Path::new(FIXTURE).join(file)).unwrap();
            self.write(&format!("hub/models--owner--small/snapshots/{commit}/{file}"), contents);
        }
        self.write("hub/models--owner--small/refs/main", commit);
    }

    fn store(&self) -> Store {
        let variable = |name: &str| match name {
            "HF_HOME" => Some(self.0.path().into()),
            "HF_HUB_OFFLINE" => Some("1".into()),
            _ => None,
        };
        let other_apps = OtherApps::new(Some(self.0.path()), Some(self.path("ollama").into()));
        Store::new(Hub::new(variable).unwrap(), &self.path("copies")).with_other_apps(other_apps)
    }
}

fn names(store: &Store) -> Vec<String> {
    store.list().unwrap().into_iter().map(|model| model.name).collect()
}

fn hub(id: &str) -> Option<ModelSource> {
    Some(ModelSource::Hub(id.into()))
}

/// Fetches a q8 copy, and says whether it had to be made.
fn quantises(store: &Store, source: &ModelSource) -> bool {
    let mut has_reported = false;
    block_on(store.fetch(source, Quant::Q8, true, &mut |_| has_reported = true, &|_| {})).unwrap();
    has_reported
}

#[test]
fn every_kind_of_name_is_resolved() {
    let home = Home::new();
    home.download("0");
    let store = home.store();
    for (name, id) in [
        ("qwen3-0.6b", "Qwen/Qwen3-0.6B"),
        ("Qwen3:0.6B", "Qwen/Qwen3-0.6B"),
        ("SmolLM2-135M-Instruct@v1", "HuggingFaceTB/SmolLM2-135M-Instruct@v1"),
        ("https://huggingface.co/a/b/blob/dev/m.gguf", "a/b@dev:m.gguf"),
        ("a/b@main", "a/b"),
        ("Small", "owner/small"),
    ] {
        assert_eq!(store.resolve(name), hub(id), "{name}");
    }
    for name in ["qwen3", "qwen3-06b", "./absent", "owner/small+q8", ""] {
        assert_eq!(store.resolve(name), None, "{name}");
    }
}

#[test]
fn a_copy_follows_its_download_s_commit_and_outlasts_it() {
    let (home, source) = (Home::new(), hub("owner/small").unwrap());
    let store = home.store();
    home.download("0");
    assert!(quantises(&store, &source) && !quantises(&store, &source));
    home.download("1");
    assert!(quantises(&store, &source));
    assert_eq!(names(&store), ["owner/small", "owner/small+q8"]);

    let list = store.list().unwrap();
    assert_eq!(store.resolve("small+q8").as_ref(), list[1].loadable());
    store.delete(&list[0]).unwrap();
    assert!(!quantises(&store, &source));
    assert_eq!(store.resolve("owner/small+q8").as_ref(), list[1].loadable());
    store.delete(&list[1]).unwrap();
    assert_eq!(fs::read_dir(home.path("copies")).unwrap().count(), 0);
}

#[test]
fn a_copy_of_the_first_release_is_used() {
    let home = Home::new();
    home.download("0");
    // The folder's name starts with the SHA-256 of `owner/small`.
    let folder = "copies/6c4109716676fb79-q4";
    let origin = json!({"version": 1, "source": {"hub": "owner/small"}, "quant": "q4", "fingerprint": null});
    home.write(&format!("{folder}/origin.json"), origin.to_string());
    for file in ["config.json", "model.safetensors"] {
        home.write(&format!("{folder}/small-q4/{file}"), fs::read(format!("tests/cli/format-1/q4/{file}")).unwrap());
    }
    let copy = block_on(home.store().open_copy(&hub("owner/small").unwrap(), Quant::Q4)).unwrap().unwrap();
    assert_eq!(copy.name(), "owner/small+q4");
    block_on(crate::inspect(&copy, &crate::EngineOptions::default())).unwrap();
}

#[test]
fn listing_clears_a_crash_s_draft_and_not_one_in_use() {
    let home = Home::new();
    home.write("copies/.draft-crashed/part", "x");
    let (store, source) = (home.store(), ModelSource::Folder(FIXTURE.into()));
    let mut list_meanwhile = |_: Progress| assert!(names(&home.store()).is_empty());
    block_on(store.fetch(&source, Quant::Q8, true, &mut list_meanwhile, &|_| {})).unwrap();
    assert_eq!(fs::read_dir(home.path("copies")).unwrap().count(), 1);
    assert!(store.resolve(&format!("{FIXTURE}+q8")).is_some());
}

#[test]
fn other_apps_models_are_listed_and_opened_but_never_deleted() {
    let (home, gguf) = (Home::new(), GgufWriter::llama().bytes());
    let layer = |kind: &str, digest: &str| json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": digest});
    let weights = layer("model", "sha256:ab12");
    home.write("ollama/blobs/sha256-ab12", &gguf);
    for (path, layers) in [
        ("registry.ollama.ai/library/tiny/latest", json!([layer("template", "sha256:00"), weights])),
        ("registry.ollama.ai/user/tiny/1b", json!([weights])),
        ("hf.co/owner/tiny/Q8_0", json!([weights])),
        ("registry.ollama.ai/library/adapted/latest", json!([weights, layer("adapter", "sha256:ab12")])),
        ("registry.ollama.ai/library/unfinished/latest", json!([layer("model", "sha256:ff")])),
        ("registry.ollama.ai/library/cloud/latest", json!(null)),
    ] {
        home.write(&format!("ollama/manifests/{path}"), json!({"layers": layers}).to_string());
    }
    home.write(".lmstudio-home-pointer", format!("{}\n", home.path("moved").display()));
    home.write("moved/settings.json", json!({"downloadsFolder": home.path("disk")}).to_string());
    for file in ["disk/pub/one/m-F32.gguf", "disk/pub/one/mmproj-F16.gguf", ".cache/lm-studio/models/pub/two/m.gguf"] {
        home.write(file, &gguf);
    }
    home.write("disk/pub/one/m-Q8_0-00001-of-00002.gguf", "");

    let store = home.store();
    let expected =
        ["hf.co/owner/tiny:Q8_0", "lm-studio/pub/one:F32", "lm-studio/pub/two:m.gguf", "tiny:latest", "user/tiny:1b"];
    assert_eq!(names(&store), expected);
    for model in store.list().unwrap() {
        assert_eq!((model.bytes, store.resolve(&model.name).as_ref()), (gguf.len() as u64, Some(&model.source)));
        assert!(block_on(store.open(&model.source, HubFiles::All, &mut |_| {}, &|_| {})).unwrap().is_gguf());
        assert!(message(store.delete(&model)).contains("delete it there") && model.path.is_file());
    }
    assert_eq!(store.resolve("Tiny").unwrap().name(), "tiny:latest");
    assert_eq!(store.resolve("user/tiny"), hub("user/tiny"));
}
