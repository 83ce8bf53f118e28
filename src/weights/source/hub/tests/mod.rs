//! The client against a stand-in for the hub on the loopback interface.

mod gguf;
#[cfg(any(feature = "cli", feature = "desktop"))]
mod management;
mod pieces;

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use pollster::block_on;
use serde_json::json;
use sha1::Sha1;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::{Hub, HubFiles};
use crate::config::CONFIG_FILE;
use crate::weights::container::index::{SHARD_LIST_FILE, WEIGHTS_FILE};
use crate::weights::testing::message;
use crate::{Checkpoint, Result};

const ID: &str = "owner/model";
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const NEWER_COMMIT: &str = "fedcba9876543210fedcba9876543210fedcba98";
const XET_HASH: &str = "ab00000000000000000000000000000000000000000000000000000000000000";

/// What the stand-in serves, how it misbehaves, and what it was asked.
#[derive(Default)]
struct State {
    files: BTreeMap<&'static str, Vec<u8>>,
    storage_url: String,
    /// A status line and headers to answer everything with.
    answer: Option<String>,
    /// Answers that each take the place of the next one about their file.
    faults: Vec<(&'static str, &'static str)>,
    /// The commit of the main branch.
    main: &'static str,
    /// It answers as a plain file server, with no lengths, hashes, redirects or error codes.
    is_plain_mirror: bool,
    /// Storage hangs up after this many bytes of each answer.
    cut: Option<usize>,
    ignores_ranges: bool,
    corrupts: bool,
    /// Each request's head, in lower case.
    requests: Vec<String>,
}

/// Like the hub, it redirects small files within itself and weights to storage on another port.
struct MockHub {
    state: Arc<Mutex<State>>,
    client: Hub,
    _cache: TempDir,
}

impl MockHub {
    fn start() -> Self {
        let state = Arc::<Mutex<State>>::default();
        let [endpoint, storage_url] = [(); 2].map(|()| {
            let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), state.clone());
            let url = format!("http://{}", listener.local_addr().unwrap());
            std::thread::spawn(move || listener.incoming().for_each(|stream| serve(stream.unwrap(), &state)));
            url
        });
        let files = [
            (CONFIG_FILE, b"{}".to_vec()),
            ("tokenizer.json", b"[]".to_vec()),
            (WEIGHTS_FILE, weights(1000)),
            ("unused.safetensors", weights(80)),
        ];
        *state.lock().unwrap() = State { files: files.into(), storage_url, main: COMMIT, ..State::default() };
        let cache = tempfile::tempdir().unwrap();
        let variable = |name: &str| match name {
            "HF_ENDPOINT" => Some(endpoint.clone().into()),
            "HF_TOKEN" => Some("secret".into()),
            "HF_HUB_CACHE" => Some(cache.path().into()),
            _ => None,
        };
        let mut client = Hub::new(variable).unwrap();
        client.settings.retry_unit = Duration::ZERO;
        Self { state, client, _cache: cache }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn open(&self, files: HubFiles) -> Result<Checkpoint> {
        self.open_as(ID, files)
    }

    fn open_as(&self, name: &str, files: HubFiles) -> Result<Checkpoint> {
        self.state().requests.clear();
        self.client.open(name, files, &mut |_| (), &|_| ())
    }

    fn asked(&self, text: &str) -> usize {
        self.state().requests.iter().filter(|request| request.contains(text)).count()
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.client.settings.cache.join("models--owner--model").join(path)
    }

    fn partial_weights(&self) -> PathBuf {
        self.cached(&format!("blobs/{:x}.incomplete", Sha256::digest(&self.state().files[WEIGHTS_FILE])))
    }

    #[track_caller]
    fn assert_fetches(&self, file: &str) {
        let checkpoint = self.open(HubFiles::All).unwrap();
        assert_eq!(block_on(checkpoint.file(file)).unwrap().unwrap(), self.state().files[file]);
    }
}

/// Returns a safetensors file of this many bytes.
fn weights(bytes: usize) -> Vec<u8> {
    let length = bytes - 72;
    let header = format!(r#"{{"a":{{"dtype":"U8","shape":[{length}],"data_offsets":[0,{length}]}}}}"#);
    let data = (0..=255).cycle().take(length);
    64_u64.to_le_bytes().into_iter().chain(format!("{header:64}").bytes()).chain(data).collect()
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let request = lines.collect::<Vec<_>>().join("\n").to_lowercase();
    let mut state = state.lock().unwrap();
    let (head, body) = match state.faults.iter().position(|(file, _)| request.contains(file)) {
        Some(index) => (state.faults.remove(index).1.to_owned(), Vec::new()),
        None => answer(&request, &state),
    };
    let sent =
        if request.starts_with("head") { 0 } else { state.cut.filter(|_| body.len() > 99).unwrap_or(usize::MAX) };
    state.requests.push(request);
    let length = if state.is_plain_mirror { String::new() } else { format!("content-length: {}\r\n", body.len()) };
    let head = format!("HTTP/1.1 {head}\r\n{length}connection: close\r\n\r\n");
    // The client may hang up first.
    stream.write_all(&[head.as_bytes(), &body[..sent.min(body.len())]].concat()).ok();
}

fn answer(request: &str, state: &State) -> (String, Vec<u8>) {
    let path = request.split(' ').nth(1).unwrap();
    if path.contains("/unknown-branch") {
        return ("404 Not Found\r\nx-error-code: RevisionNotFound".into(), Vec::new());
    }
    if path.starts_with("/api/models?") && state.answer.is_none() {
        return ("200 OK".into(), b"[]".into());
    }
    if path.starts_with("/api/models/") && state.answer.is_none() && !state.is_plain_mirror {
        let siblings = state.files.iter().map(|(file, bytes)| json!({"rfilename": file, "size": bytes.len()}));
        let info = json!({"sha": state.main, "siblings": Vec::from_iter(siblings)});
        return ("200 OK".into(), info.to_string().into());
    }
    let file = state.files.keys().copied().find(|file| path.ends_with(&format!("/{file}"))).unwrap_or_default();
    let place = path.strip_suffix(file).unwrap().trim_end_matches('/');
    let code = if state.is_plain_mirror { "" } else { "\r\nx-error-code: EntryNotFound" };
    let (None, Some(mut bytes)) = (&state.answer, state.files.get(file).cloned()) else {
        return (state.answer.clone().unwrap_or(format!("404 Not Found{code}")), Vec::new());
    };
    let commit = state.main;
    if state.is_plain_mirror {
        return (format!("200 OK\r\nx-repo-commit: {commit}\r\netag: W/\"the-same-for-all\""), bytes);
    }
    let redirect = |location: String, about: String| {
        (format!("302 Found\r\nlocation: {location}\r\nx-repo-commit: {commit}\r\n{about}"), b"moved".to_vec())
    };
    let range = request.split_once("range: bytes=").and_then(|(_, rest)| rest.lines().next()?.split_once('-'));
    if matches!(place, "/storage" | "/small") {
        bytes[0] ^= u8::from(state.corrupts);
    }
    match (place, range.filter(|_| !state.ignores_ranges)) {
        ("/storage" | "/small", Some((first, last))) => {
            let (first, last): (usize, usize) = (first.parse().unwrap(), last.parse().unwrap_or(bytes.len() - 1));
            let range = format!("bytes {first}-{last}/{}", bytes.len());
            (format!("206 Partial Content\r\ncontent-range: {range}"), bytes[first..=last].into())
        }
        ("/storage" | "/small", None) => ("200 OK".into(), bytes),
        _ if file.ends_with(".safetensors") || file.ends_with(".gguf") => {
            let about = format!("x-linked-etag: \"{:x}\"\r\nx-linked-size: {}", Sha256::digest(&bytes), bytes.len());
            redirect(format!("{}/storage/{file}", state.storage_url), format!("{about}\r\nx-xet-hash: {XET_HASH}"))
        }
        _ => {
            let hash = Sha1::new_with_prefix(format!("blob {}\0", bytes.len())).chain_update(&bytes).finalize();
            redirect(format!("/small/{file}"), format!("x-linked-etag: \"{hash:x}\""))
        }
    }
}

#[test]
fn fetches_only_what_is_needed_and_only_once() {
    let hub = MockHub::start();
    assert!(block_on(hub.open(HubFiles::Text).unwrap().tensors()).unwrap().is_none());
    assert_eq!(hub.asked("safetensors"), 0);
    hub.assert_fetches(WEIGHTS_FILE);
    assert_eq!((hub.asked("tokenizer"), hub.asked("unused")), (0, 0));
    hub.assert_fetches("tokenizer.json");
    assert_eq!(hub.asked(""), 0);

    assert_eq!(fs::read_to_string(hub.cached("refs/main")).unwrap(), COMMIT);
    assert_eq!(fs::read(hub.cached(&format!("snapshots/{COMMIT}/config.json"))).unwrap(), b"{}");
    // As `git hash-object` names those two bytes.
    assert_eq!(hub.cached("blobs/9e26dfeeb6e641a33dae4961196235bdb965b21b").is_file(), cfg!(unix));
}

#[test]
fn fetches_a_file_in_a_folder_and_no_second_form_of_the_tokenizer() {
    let hub = MockHub::start();
    hub.state().files.insert("additional_chat_templates/tool_use.jinja", b"tools".to_vec());
    hub.assert_fetches("additional_chat_templates/tool_use.jinja");
    assert_eq!((hub.asked("vocab.json"), hub.asked("merges.txt")), (0, 0));
}

#[test]
fn the_token_goes_to_the_hub_and_not_to_storage() {
    let hub = MockHub::start();
    hub.assert_fetches(WEIGHTS_FILE);
    assert_eq!(hub.asked("/storage/"), 1);
    for request in &hub.state().requests {
        assert_eq!(request.contains("authorization: bearer secret"), !request.contains("/storage/"), "{request}");
    }
}

#[test]
fn fetches_no_tower_and_no_second_copy_of_the_weights() {
    let hub = MockHub::start();
    let unwanted = ["tower.safetensors", "consolidated.safetensors", "original/model.safetensors", "metal/model.bin"];
    let list = json!({"weight_map": {
        "a": "shared.safetensors",
        "model.embed_vision.weight": "shared.safetensors",
        "model.visual.blocks.0.weight": "tower.safetensors",
        "vision_tower.ln_pre.weight": "tower.safetensors",
    }});
    hub.state().files.remove(WEIGHTS_FILE);
    hub.state().files.insert(SHARD_LIST_FILE, list.to_string().into());
    hub.state().files.extend(unwanted.into_iter().chain(["shared.safetensors"]).map(|file| (file, weights(80))));
    let tensors = block_on(hub.open(HubFiles::All).unwrap().tensors()).unwrap().unwrap();
    assert_eq!((tensors.tensors().count(), unwanted.map(|file| hub.asked(file))), (1, [0; 4]));
    hub.open(HubFiles::All).unwrap();
    assert_eq!(hub.asked(""), 0);
}

#[test]
fn fetches_the_listed_shards_if_their_names_are_plain() {
    let with_shard = |file: &str| {
        let hub = MockHub::start();
        hub.state().files.remove(WEIGHTS_FILE);
        hub.state().files.insert(SHARD_LIST_FILE, format!(r#"{{"weight_map": {{"a": "{file}"}}}}"#).into());
        hub
    };
    with_shard("unused.safetensors").assert_fetches("unused.safetensors");
    assert!(message(with_shard("gone.safetensors").open(HubFiles::All)).contains("lacks gone.safetensors"));
    assert!(message(with_shard("../unused.safetensors").open(HubFiles::All)).contains("not a plain file name"));
}

#[test]
fn shards_are_reported_as_one_download() {
    let hub = MockHub::start();
    hub.state().files.remove(WEIGHTS_FILE);
    hub.state().files.extend([("a.safetensors", weights(100)), ("b.safetensors", weights(200))]);
    hub.state().files.insert(SHARD_LIST_FILE, r#"{"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}"#.into());
    let mut reports = Vec::new();
    let mut report = |it: crate::Progress| reports.push((it.what.to_owned(), it.done, it.total));
    hub.client.open(ID, HubFiles::All, &mut report, &|_| ()).unwrap();
    reports.retain(|(what, ..)| what == "downloading the weights");
    assert!(reports.is_sorted() && reports.iter().all(|(.., total)| *total == 300), "{reports:?}");
    assert_eq!(reports.last().unwrap().1, 300);
}

#[test]
fn resumes_as_long_as_it_gets_further() {
    let hub = MockHub::start();
    hub.state().cut = Some(100);
    hub.assert_fetches(WEIGHTS_FILE);
    assert_eq!(hub.asked("/storage/"), 10);
}

#[test]
fn gives_up_when_it_gets_no_further_and_resumes_in_the_next_run() {
    let hub = MockHub::start();
    hub.state().cut = Some(300);
    hub.state().ignores_ranges = true;
    assert!(message(hub.open(HubFiles::All)).contains("cannot fetch model.safetensors of owner/model"));
    hub.state().cut = None;
    hub.state().ignores_ranges = false;
    hub.assert_fetches(WEIGHTS_FILE);
    assert_eq!((hub.asked("/storage/"), hub.asked("range: bytes=300-")), (1, 2));
}

#[test]
fn damaged_bytes_never_get_a_final_name() {
    let hub = MockHub::start();
    for (files, file) in [(HubFiles::Text, CONFIG_FILE), (HubFiles::All, WEIGHTS_FILE)] {
        hub.state().corrupts = true;
        assert!(message(hub.open(files)).contains("checksum"));
        assert!(!hub.cached(&format!("snapshots/{COMMIT}/{file}")).exists());
        hub.state().corrupts = false;
        hub.open(HubFiles::Text).unwrap();
    }
    for leftover_bytes in [500, 1000, 2000] {
        let hub = MockHub::start();
        hub.open(HubFiles::Text).unwrap();
        fs::write(hub.partial_weights(), vec![7; leftover_bytes]).unwrap();
        hub.assert_fetches(WEIGHTS_FILE);
    }
}

#[test]
fn refusals_say_what_to_do() {
    let hub = MockHub::start();
    for (answer, expected) in [
        ("403 Forbidden\r\nx-error-code: GatedRepo", "owner/model is gated"),
        ("401 Unauthorized", "no model owner/model, or it is private"),
        ("404 Not Found", "no model owner/model with a config.json"),
        ("503 Service Unavailable", "answered 503"),
        ("200 OK", "check HF_ENDPOINT"),
        ("200 OK\r\nx-repo-commit: ../elsewhere", "check HF_ENDPOINT"),
        (&format!("200 OK\r\nx-repo-commit: {COMMIT}\r\netag: \"../elsewhere\""), "check HF_ENDPOINT"),
        ("302 Found\r\nlocation: /for/ever", "check HF_ENDPOINT"),
    ] {
        hub.state().answer = Some(answer.into());
        assert!(message(hub.open(HubFiles::All)).contains(expected), "{answer}");
    }
    assert_eq!(fs::read_dir(&hub.client.settings.cache).unwrap().count(), 0);
}

#[test]
fn without_the_hub_it_uses_what_is_cached() {
    let mut hub = MockHub::start();
    hub.open(HubFiles::Text).unwrap();
    fs::remove_dir_all(hub.cached(".no_exist")).unwrap();
    hub.state().answer = Some("503 Service Unavailable".into());
    assert!(block_on(hub.open(HubFiles::Text).unwrap().config()).is_ok());

    hub.client.settings.offline = Some("HF_HUB_OFFLINE");
    assert!(block_on(hub.open(HubFiles::Text).unwrap().config()).is_ok());
    assert!(message(hub.open(HubFiles::All)).contains("HF_HUB_OFFLINE"));
    assert_eq!(hub.asked(""), 0);
}

#[test]
fn simultaneous_fetches_download_a_file_once() {
    let hub = MockHub::start();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| hub.client.open(ID, HubFiles::All, &mut |_| (), &|_| ()).unwrap());
        }
    });
    assert_eq!(hub.asked("/storage/"), 1);
    hub.assert_fetches(WEIGHTS_FILE);
}

#[test]
fn a_404_is_remembered_only_if_it_is_the_hub_s_own() {
    for file in ["tokenizer.json", WEIGHTS_FILE] {
        let hub = MockHub::start();
        hub.state().faults.push((file, "404 Not Found"));
        assert!(message(hub.open(HubFiles::All)).contains(&format!("cannot fetch {file}")));
        assert!(!hub.cached(&format!(".no_exist/{COMMIT}/{file}")).exists());
        assert!(hub.cached(&format!(".no_exist/{COMMIT}/generation_config.json")).exists());
        hub.assert_fetches(file);
    }
}

#[test]
fn a_plain_mirror_will_do() {
    let hub = MockHub::start();
    hub.state().is_plain_mirror = true;
    for file in [CONFIG_FILE, "tokenizer.json", WEIGHTS_FILE] {
        hub.assert_fetches(file);
    }
    assert!(!hub.cached(".no_exist").exists());
}

#[test]
fn a_rate_limit_is_waited_out() {
    let hub = MockHub::start();
    hub.state().faults = vec![
        (CONFIG_FILE, "429 Too Many Requests\r\nratelimit: \"resolvers\";r=0;t=2"),
        ("/storage/", "429 Too Many Requests\r\nretry-after: 1"),
    ];
    let waits = Mutex::new(Vec::new());
    hub.client.open(ID, HubFiles::All, &mut |_| (), &|left| waits.lock().unwrap().push(left.as_secs())).unwrap();
    assert_eq!(waits.into_inner().unwrap(), [3, 2, 1, 2, 1]);

    let hub = MockHub::start();
    hub.state().answer = Some("429 Too Many Requests\r\nretry-after: 3600".into());
    assert!(message(hub.open(HubFiles::All)).contains("wait 60 minutes"));
}

#[test]
fn a_cached_model_stays_at_its_commit() {
    let hub = MockHub::start();
    hub.open(HubFiles::Text).unwrap();
    // Other clients leave no note about the files that they never asked for.
    fs::remove_dir_all(hub.cached(".no_exist")).unwrap();
    hub.state().main = NEWER_COMMIT;
    hub.assert_fetches(WEIGHTS_FILE);
    assert_eq!((hub.asked("/main/"), hub.asked(NEWER_COMMIT)), (0, 0));
    assert_eq!(fs::read_to_string(hub.cached("refs/main")).unwrap(), COMMIT);

    fs::remove_file(hub.cached("refs/main")).unwrap();
    hub.assert_fetches(WEIGHTS_FILE);
    assert_eq!(fs::read_to_string(hub.cached("refs/main")).unwrap(), NEWER_COMMIT);
    assert_eq!(hub.asked("/storage/"), usize::from(!cfg!(unix)));
}

#[test]
fn another_client_s_listing_answers_for_the_optional_files() {
    let hub = MockHub::start();
    hub.open(HubFiles::All).unwrap();
    fs::remove_dir_all(hub.cached(".no_exist")).unwrap();
    fs::create_dir(hub.cached("trees")).unwrap();
    let listing = r#"{"format_version": 1, "files": {"config.json": {}, "tokenizer.json": {}}}"#;
    fs::write(hub.cached(&format!("trees/{COMMIT}.json")), listing).unwrap();
    hub.assert_fetches(WEIGHTS_FILE);
    assert_eq!(hub.asked(""), 0);
}

#[test]
fn a_truncated_file_is_named_by_its_path_and_comes_back_once_deleted() {
    let hub = MockHub::start();
    hub.open(HubFiles::All).unwrap();
    for (file, length) in [("tokenizer.json", 1), (WEIGHTS_FILE, 500)] {
        let path = hub.cached("snapshots").join(COMMIT).join(file);
        fs::File::options().write(true).open(&path).unwrap().set_len(length).unwrap();
        let message = message(hub.open(HubFiles::All));
        assert!(message.contains("truncated") && message.contains(path.to_str().unwrap()), "{message}");
        fs::remove_file(path).unwrap();
        hub.assert_fetches(file);
    }
}

#[test]
fn a_mirror_s_redirect_to_the_hub_keeps_the_token() {
    let (hub, id) = (MockHub::start(), super::names::ModelId::parse(ID).unwrap());
    let revision = super::names::Revision::main();
    let client = super::Client::new(&hub.client.settings, &id, &revision, &|_| ());
    let gets_token = |url| client.is_hub(&super::names::Origin::of(url).unwrap());
    assert!(gets_token("https://HuggingFace.co:443/a") && gets_token("https://hf.co"));
    for url in ["http://huggingface.co", "https://cdn.hf.co", "https://huggingface.co@other.test"] {
        assert!(!gets_token(url), "{url}");
    }
}

#[cfg(all(unix, any(feature = "cli", feature = "desktop")))]
#[test]
fn the_shared_blob_store_is_used_counted_and_cleared() {
    use std::os::unix::fs::PermissionsExt;

    let hub = MockHub::start();
    let cache = &hub.client.settings.cache;
    let entry = cache.join("blobs/ab").join(XET_HASH);
    fs::create_dir_all(cache.join("blobs/ab")).unwrap();
    fs::write(cache.join("blobs/.huggingface-shared-blobs"), "1\n").unwrap();
    fs::write(&entry, weights(1000)).unwrap();
    hub.assert_fetches(WEIGHTS_FILE);
    hub.client.open("owner/twin", HubFiles::All, &mut |_| (), &|_| ()).unwrap();
    assert_eq!(hub.asked("/storage/"), 0);
    let sizes = || Vec::from_iter(hub.client.cached_models().iter().map(|model| (model.bytes, model.shared_bytes)));
    assert_eq!(sizes(), [(1044, 1000); 2]);
    for lock in fs::read_dir(cache.join(".locks/models--owner--model")).unwrap() {
        assert_eq!(lock.unwrap().metadata().unwrap().permissions().mode() & 0o777, 0o664);
    }

    hub.client.delete("owner/twin").unwrap();
    assert!(entry.exists());
    assert_eq!(sizes(), [(1044, 0)]);
    hub.client.delete(ID).unwrap();
    assert!(!entry.exists());
}
