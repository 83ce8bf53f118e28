//! The desktop app. Public only so that its binary can reach it: not part of the library's API.
//!
//! A [`Session`] holds what the app knows and does, and [`ui`] draws it. Whatever may be slow is a [`task::Task`] on a
//! thread of its own, so the window only ever looks at results.

mod args;
mod history;
mod models;
mod preferences;
mod problem;
mod reply;
mod session;
mod storage;
mod task;
#[cfg(test)]
mod tests;
mod ui;

use std::process::ExitCode;

use args::Args;
use eframe::egui::{Context, Ui, ViewportBuilder};
use models::GpuLease;
use session::Session;
use storage::DataFolder;

use crate::runtime::store::{OtherApps, Store};
use crate::runtime::terminal::{init_logger, note};
use crate::weights::Hub;
use crate::{Error, Result};

const NAME: &str = "warpweft";

/// Runs the `warpweft-desktop` program.
pub fn main() -> ExitCode {
    let args = Args::parse_or_exit();
    init_logger();
    let Err(error) = run(args) else { return ExitCode::SUCCESS };
    note(format_args!("error: {error}"));
    // Whoever started it from an icon does not see stderr.
    let dialog = rfd::MessageDialog::new().set_level(rfd::MessageLevel::Error).set_title(NAME);
    dialog.set_description(error.to_string()).show();
    ExitCode::FAILURE
}

fn run(args: Args) -> Result<()> {
    let folder = args.data.map_or_else(crate::runtime::store::data_folder, Ok)?;
    let (folder, gpu) = (DataFolder::open(&folder)?, GpuLease::new());
    let store = Store::new(Hub::from_environment()?, &folder.models).with_other_apps(OtherApps::from_environment());

    let viewport = ViewportBuilder::default()
        .with_app_id("warpweft-desktop")
        .with_icon(ui::logo())
        .with_inner_size([1180.0, 800.0])
        .with_min_inner_size([820.0, 480.0]);
    let shown = eframe::run_native(
        NAME,
        eframe::NativeOptions { viewport, ..Default::default() },
        Box::new(|creation| {
            let window = &creation.egui_ctx;
            Ok(Box::new(App::new(window, Session::start(window, folder, store, gpu.clone(), args.gpu_memory))))
        }),
    );
    // A driver may crash if the process exits under it.
    drop(pollster::block_on(gpu.take()));
    shown.map_err(|cause| Error::Device(format!("cannot open a window, which needs a display with OpenGL: {cause}")))
}

struct App {
    session: Session,
    window: ui::Window,
}

impl App {
    fn new(context: &Context, session: Session) -> Self {
        Self { window: ui::Window::new(context, &session), session }
    }
}

impl eframe::App for App {
    /// eframe calls this while the window is hidden too.
    fn logic(&mut self, _: &Context, _: &mut eframe::Frame) {
        self.session.advance();
    }

    fn ui(&mut self, ui: &mut Ui, _: &mut eframe::Frame) {
        self.window.show(ui, &mut self.session);
    }
}
