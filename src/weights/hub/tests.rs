//! The client against a stand-in for the hub on the loopback interface.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use pollster::block_on;
use sha1::Sha1;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::super::testing::message;
use super::*;

const ID: &str = "owner/model";
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// What the stand-in serves, how it misbehaves, and what it was asked.
#[derive(Default)]
struct State {
    files: BTreeMap<&'static str, Vec<u8>>,
    storage_url: String,
    /// A status line and headers to answer everything with.
    answer: Option<String>,
    /// Storage hangs up after this many bytes of each answer.
    cut: Option<usize>,
    ignores_ranges: bool,
    corrupts: bool,
    /// Each request's head, in lower case.
    requests: Vec<String>,
}

/// Like the hub, it redirects small files within itself and weights to storage on another port.
struct Hub {
    state: Arc<Mutex<State>>,
    settings: Settings,
    _cache: TempDir,
}

impl Hub {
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
            (WEIGHTS_FILE, (0..=255).cycle().take(1000).collect()),
            ("unused.safetensors", vec![1]),
        ];
        *state.lock().unwrap() = State { files: files.into(), storage_url, ..State::default() };
        let cache = tempfile::tempdir().unwrap();
        let settings = Settings {
            endpoint,
            token: Some("secret".into()),
            cache: cache.path().into(),
            offline: false,
            timeout: Duration::from_secs(60),
            retry_pause: Duration::ZERO,
        };
        Self { state, settings, _cache: cache }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn open(&self, files: HubFiles) -> Result<Checkpoint> {
        self.state().requests.clear();
        open(&self.settings, ID, files, &mut |_| ())
    }

    fn asked(&self, text: &str) -> usize {
        self.state().requests.iter().filter(|request| request.contains(text)).count()
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.settings.cache.join("models--owner--model").join(path)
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

fn serve(mut stream: TcpStream, state: &Mutex<State>) {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let request = lines.collect::<Vec<_>>().join("\n").to_lowercase();
    let mut state = state.lock().unwrap();
    let (head, body) = answer(&request, &state);
    let sent =
        if request.starts_with("head") { 0 } else { state.cut.filter(|_| body.len() > 99).unwrap_or(usize::MAX) };
    state.requests.push(request);
    let head = format!("HTTP/1.1 {head}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n", body.len());
    // The client may hang up first.
    stream.write_all(&[head.as_bytes(), &body[..sent.min(body.len())]].concat()).ok();
}

fn answer(request: &str, state: &State) -> (String, Vec<u8>) {
    let (place, file) = request.split(' ').nth(1).unwrap().rsplit_once('/').unwrap();
    let (None, Some(mut bytes)) = (&state.answer, state.files.get(file).cloned()) else {
        return (state.answer.clone().unwrap_or("404 Not Found".into()), Vec::new());
    };
    let redirect = |location: String, about: String| {
        (format!("302 Found\r\nlocation: {location}\r\nx-repo-commit: {COMMIT}\r\n{about}"), b"moved".to_vec())
    };
    let first = request.split_once("range: bytes=").and_then(|(_, range)| range.split('-').next()?.parse().ok());
    match (place, first.filter(|_| !state.ignores_ranges)) {
        ("/storage" | "/small", Some(first)) => {
            let range = format!("bytes {first}-{}/{}", bytes.len() - 1, bytes.len());
            (format!("206 Partial Content\r\ncontent-range: {range}"), bytes.split_off(first))
        }
        ("/storage" | "/small", None) => {
            bytes[0] ^= u8::from(state.corrupts);
            ("200 OK".into(), bytes)
        }
        _ if file.ends_with(".safetensors") => {
            let about = format!("x-linked-etag: \"{:x}\"\r\nx-linked-size: {}", Sha256::digest(&bytes), bytes.len());
            redirect(format!("{}/storage/{file}", state.storage_url), about)
        }
        _ => {
            let hash = Sha1::new_with_prefix(format!("blob {}\0", bytes.len())).chain_update(&bytes).finalize();
            redirect(format!("/small/{file}"), format!("x-linked-etag: \"{hash:x}\""))
        }
    }
}

#[test]
fn fetches_only_what_is_needed_and_only_once() {
    let hub = Hub::start();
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
fn the_token_goes_to_the_hub_and_not_to_storage() {
    let hub = Hub::start();
    hub.assert_fetches(WEIGHTS_FILE);
    assert_eq!(hub.asked("/storage/"), 1);
    for request in &hub.state().requests {
        assert_eq!(request.contains("authorization: bearer secret"), !request.contains("/storage/"), "{request}");
    }
}

#[test]
fn fetches_the_listed_shards_if_their_names_are_plain() {
    let with_shard = |file: &str| {
        let hub = Hub::start();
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
    let hub = Hub::start();
    hub.state().files.remove(WEIGHTS_FILE);
    hub.state().files.extend([("a.safetensors", vec![1; 30]), ("b.safetensors", vec![2; 70])]);
    hub.state().files.insert(SHARD_LIST_FILE, r#"{"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}"#.into());
    let mut reports = Vec::new();
    open(&hub.settings, ID, HubFiles::All, &mut |it| reports.push((it.what.to_owned(), it.done, it.total))).unwrap();
    reports.retain(|(what, ..)| what == "downloading the weights");
    assert!(reports.is_sorted() && reports.iter().all(|(.., total)| *total == 100), "{reports:?}");
    assert_eq!(reports.last().unwrap().1, 100);
}

#[test]
fn resumes_as_long_as_it_gets_further() {
    let hub = Hub::start();
    hub.state().cut = Some(100);
    hub.assert_fetches(WEIGHTS_FILE);
    assert_eq!(hub.asked("/storage/"), 10);
}

#[test]
fn gives_up_when_it_gets_no_further_and_resumes_in_the_next_run() {
    let hub = Hub::start();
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
    let hub = Hub::start();
    for (files, file) in [(HubFiles::Text, CONFIG_FILE), (HubFiles::All, WEIGHTS_FILE)] {
        hub.state().corrupts = true;
        assert!(message(hub.open(files)).contains("checksum"));
        assert!(!hub.cached(&format!("snapshots/{COMMIT}/{file}")).exists());
        hub.state().corrupts = false;
        hub.open(HubFiles::Text).unwrap();
    }
    for leftover_bytes in [500, 1000, 2000] {
        let hub = Hub::start();
        hub.open(HubFiles::Text).unwrap();
        fs::write(hub.partial_weights(), vec![7; leftover_bytes]).unwrap();
        hub.assert_fetches(WEIGHTS_FILE);
    }
}

#[test]
fn refusals_say_what_to_do() {
    let hub = Hub::start();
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
    assert_eq!(fs::read_dir(&hub.settings.cache).unwrap().count(), 0);
}

#[test]
fn without_the_hub_it_uses_what_is_cached() {
    let mut hub = Hub::start();
    hub.open(HubFiles::Text).unwrap();
    fs::remove_dir_all(hub.cached(".no_exist")).unwrap();
    hub.state().answer = Some("503 Service Unavailable".into());
    assert!(block_on(hub.open(HubFiles::Text).unwrap().config()).is_ok());

    hub.settings.offline = true;
    assert!(block_on(hub.open(HubFiles::Text).unwrap().config()).is_ok());
    assert!(message(hub.open(HubFiles::All)).contains("HF_HUB_OFFLINE"));
    assert_eq!(hub.asked(""), 0);
}

#[test]
fn simultaneous_fetches_download_a_file_once() {
    let hub = Hub::start();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| open(&hub.settings, ID, HubFiles::All, &mut |_| ()).unwrap());
        }
    });
    assert_eq!(hub.asked("/storage/"), 1);
    hub.assert_fetches(WEIGHTS_FILE);
}
