//! A computer to run the app on: a data folder, a hub cache with no network, and a model.

use std::fs;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use eframe::egui::{DroppedFile, Key};
use egui_kittest::Harness;
use egui_kittest::kittest::{NodeT, Queryable};
use tempfile::TempDir;

use super::super::App;
use super::super::models::GpuLease;
use super::super::session::Session;
use super::super::storage::DataFolder;
use crate::chat::testing::tokenizer_json;
use crate::runtime::conversation::{Answer, Conversation, SamplingChoice, Style, now};
use crate::runtime::store::Store;
use crate::weights::Hub;

/// Only so that a hang ends.
const PATIENCE: Duration = Duration::from_secs(120);
/// What a test's replies are limited to.
pub const REPLY_TOKENS: usize = 6;

pub(super) struct Desk {
    root: TempDir,
    pub gpu_memory: Option<u64>,
    /// The address of a stand-in for the hub. Without one, there is no network.
    pub endpoint: Option<String>,
}

pub(super) struct Running {
    harness: Harness<'static, Option<App>>,
    /// Dropped after the app.
    _gpu: GpuReturn,
}

/// Waits for the model to leave the GPU, as the program does before it exits.
struct GpuReturn(GpuLease);

impl Desk {
    pub fn new() -> Self {
        let desk = Self { root: TempDir::new().unwrap(), gpu_memory: Some(2_000_000_000), endpoint: None };
        write_model(&desk.path("tiny"));
        desk
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// As if the model had been downloaded as `owner/small`. Gives its folder in the cache.
    pub fn download(&self) -> PathBuf {
        let (folder, commit) = (self.path("hub/models--owner--small"), "0".repeat(40));
        write_model(&folder.join("snapshots").join(&commit));
        fs::create_dir(folder.join("refs")).unwrap();
        fs::write(folder.join("refs/main"), commit).unwrap();
        folder
    }

    pub fn hub(&self) -> Hub {
        let variable = |name: &str| match name {
            "HF_HOME" => Some(self.root.path().into()),
            "HF_HUB_OFFLINE" => self.endpoint.is_none().then(|| "1".into()),
            "HF_ENDPOINT" => self.endpoint.as_ref().map(Into::into),
            _ => None,
        };
        Hub::new(variable).unwrap()
    }

    pub fn start(&self) -> Running {
        let show = |ui: &mut eframe::egui::Ui, app: &mut Option<App>| {
            if let Some(App { session, window }) = app {
                session.advance();
                window.show(ui, session);
            }
        };
        // The model writes random bytes.
        let mut harness =
            Harness::builder().with_size([1180.0, 1400.0]).allow_missing_glyphs().build_ui_state(show, None);
        let (folder, lease) = (DataFolder::open(&self.path("data")).unwrap(), GpuLease::new());
        let store = Store::new(self.hub(), &folder.models);
        let session = Session::start(&harness.ctx, folder, store, lease.clone(), self.gpu_memory);
        *harness.state_mut() = Some(App::new(&harness.ctx, session));
        harness.run_steps(2);
        Running { harness, _gpu: GpuReturn(lease) }
    }

    /// With the model loaded, for short replies that are the same every time.
    pub fn start_loaded(&self) -> Running {
        let mut app = self.start();
        app.look_up(self.path("tiny").to_str().unwrap());
        app.load();
        app.restyle(|style| {
            style.max_tokens = Some(REPLY_TOKENS);
            style.sampling = Some(SamplingChoice { temperature: 0.0, ..SamplingChoice::GENERAL });
        });
        app
    }
}

/// The Llama fixture, with a token for each byte and none that ends a reply.
fn write_model(folder: &Path) {
    let fixture = Path::new("tests/fixtures/llama");
    let config = fs::read_to_string(fixture.join("config.json")).unwrap().replace("\"eos_token_id\": 2,", "");
    let template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant: ";
    fs::create_dir_all(folder).unwrap();
    fs::copy(fixture.join("model.safetensors"), folder.join("model.safetensors")).unwrap();
    for (name, text) in
        [("config.json", &*config), ("tokenizer.json", &tokenizer_json()), ("chat_template.jinja", template)]
    {
        fs::write(folder.join(name), text).unwrap();
    }
}

impl Running {
    pub fn session(&mut self) -> &mut Session {
        &mut self.harness.state_mut().as_mut().unwrap().session
    }

    pub fn conversation(&mut self) -> &Conversation {
        self.session().history.current()
    }

    pub fn restyle(&mut self, change: impl FnOnce(&mut Style)) {
        let mut style = self.conversation().style().clone();
        change(&mut style);
        self.session().history.edit_current().set_style(style, now());
    }

    /// Where the last label with these words is.
    pub fn place_of(&self, words: &str) -> eframe::egui::Rect {
        self.get_all_by_label_contains(words).last().unwrap().rect()
    }

    pub fn answer(&mut self) -> Answer {
        self.conversation().last_turn().unwrap().answer.clone()
    }

    #[track_caller]
    pub fn wait_until(&mut self, what: &str, is_so: impl Fn(&mut Self) -> bool) {
        let start = Instant::now();
        loop {
            self.step();
            if is_so(self) {
                return self.check_accessibility();
            }
            assert!(start.elapsed() < PATIENCE, "never {what}; the problems are {:?}", self.session().problems);
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    pub fn shows(&self, words: &str) -> bool {
        self.query_all_by_label_contains(words).next().is_some()
    }

    #[track_caller]
    pub fn wait_for(&mut self, words: &str) {
        self.wait_until(&format!("showed {words:?}"), |app| app.shows(words));
    }

    /// The last widget of this name, once it is there and enabled.
    #[track_caller]
    pub fn click(&mut self, name: &str) {
        let is_enabled = |app: &mut Self| app.query_all_by_label(name).any(|it| !it.accesskit_node().is_disabled());
        self.wait_until(&format!("offered {name:?}"), is_enabled);
        self.get_all_by_label(name).last().unwrap().click_accesskit();
        self.run_steps(3);
    }

    pub fn type_in(&mut self, field: &str, text: &str) {
        self.get_by_label(field).focus();
        self.step();
        self.get_by_label(field).type_text(text);
        self.step();
    }

    pub fn press(&mut self, key: Key) {
        self.key_press(key);
        self.run_steps(3);
    }

    pub fn look_up(&mut self, model: &str) {
        self.type_in("Model id or folder", model);
        self.click("Look up");
    }

    /// Accepts the proposal that is open.
    pub fn load(&mut self) {
        self.click("Load");
        self.wait_until_loaded();
    }

    pub fn wait_until_loaded(&mut self) {
        self.wait_until("loaded", |app| app.session().loading.is_none());
        assert!(self.session().model.is_some(), "{:?}", self.session().problems);
        self.run_steps(2);
    }

    pub fn ask(&mut self, question: &str) -> Answer {
        self.type_in("Message", question);
        self.press(Key::Enter);
        self.wait_for_answer()
    }

    pub fn wait_for_answer(&mut self) -> Answer {
        self.wait_until("answered", |app| app.session().reply.is_none());
        self.run_steps(2);
        self.answer()
    }

    pub fn drop_file(&mut self, path: PathBuf) {
        self.input_mut().dropped_files.push(std::sync::Arc::new(Dropped(path)));
        self.step();
    }
}

#[derive(Debug)]
struct Dropped(PathBuf);

impl DroppedFile for Dropped {
    fn path(&self) -> &Path {
        &self.0
    }

    fn bytes(&self) -> Result<Vec<u8>, String> {
        fs::read(&self.0).map_err(|cause| cause.to_string())
    }
}

impl Deref for Running {
    type Target = Harness<'static, Option<App>>;

    fn deref(&self) -> &Self::Target {
        &self.harness
    }
}

impl DerefMut for Running {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.harness
    }
}

impl Drop for GpuReturn {
    fn drop(&mut self) {
        drop(pollster::block_on(self.0.take()));
    }
}
