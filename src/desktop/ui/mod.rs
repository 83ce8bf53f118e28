//! The window. It keeps only what is being looked at or typed; all else is the [`Session`]'s.

mod composer;
mod dialogs;
mod fonts;
mod hub;
mod input_method;
mod logo;
mod markdown;
mod model_list;
mod proposal;
mod scrolling;
mod settings;
mod sidebar;
mod status;
mod theme;
mod transcript;
mod widgets;
mod words;

use eframe::egui::{
    CentralPanel, Context, Frame, Id, Key, KeyboardShortcut, Margin, Modifiers, Panel, Ui, UiBuilder, ViewportCommand,
};
use input_method::InputMethod;
pub use logo::logo;
use model_list::ModelList;
use sidebar::Sidebar;
use theme::Palette;
use transcript::Transcript;

use super::session::Session;
use crate::runtime::conversation::Conversation;

const NEW_CHAT: KeyboardShortcut = KeyboardShortcut::new(Modifiers::COMMAND, Key::N);

pub struct Window {
    view: View,
    input_method: InputMethod,
    sidebar: Sidebar,
    models: ModelList,
    transcript: Transcript,
    closing: Closing,
}

#[derive(PartialEq)]
enum Closing {
    No,
    Asking,
    Confirmed,
}

/// The state that any part of the window may change.
struct View {
    page: Page,
    shows_settings: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Page {
    Chat,
    Models,
}

impl Window {
    pub fn new(context: &Context, session: &Session) -> Self {
        fonts::install(context);
        theme::install(context);
        context.set_zoom_factor(session.preferences.zoom.clamp(0.2, 5.0));
        let is_first_run = session.preferences.last_model.is_none() && session.history.list().is_empty();
        Self {
            view: View { page: if is_first_run { Page::Models } else { Page::Chat }, shows_settings: false },
            input_method: InputMethod::default(),
            sidebar: Sidebar::default(),
            models: ModelList::new(session),
            transcript: Transcript::default(),
            closing: Closing::No,
        }
    }

    pub fn show(&mut self, ui: &mut Ui, session: &mut Session) {
        theme::apply(ui.ctx(), session.preferences.theme);
        ui.input_mut(|input| self.input_method.withhold_keys(&mut input.events));
        self.take_input(ui, session);
        session.preferences.zoom = ui.zoom_factor();

        let (palette, view) = (Palette::of(ui), &mut self.view);
        let side = Frame::new().fill(palette.side).inner_margin(12);
        let page = Frame::new().fill(palette.page);
        Panel::left("sidebar").frame(side).default_size(230.0).size_range(170.0..=360.0).show(ui, |ui| {
            self.sidebar.show(ui, session, view);
        });
        Panel::top("bar").frame(page.inner_margin(Margin::symmetric(12, 8))).show(ui, |ui| {
            status::bar(ui, session, view);
        });
        if view.shows_settings {
            Panel::right("settings").frame(side).resizable(false).exact_size(270.0).show(ui, |ui| {
                settings::show(ui, session);
            });
        }
        CentralPanel::default().frame(page).show(ui, |ui| {
            status::notices(ui, session);
            // With an id of its own, a field keeps the focus when a notice appears above it.
            ui.scope_builder(UiBuilder::new().scope_id(Id::unique("page")), |ui| match view.page {
                Page::Models => self.models.show(ui, session, view),
                Page::Chat => {
                    let composer = Panel::bottom("composer").frame(page).resizable(false).show_separator_line(false);
                    composer.show(ui, |ui| widgets::column(ui, |ui| composer::show(ui, session)));
                    self.transcript.show(ui, session, view);
                }
            });
        });
        session.save();
        self.guard_closing(ui, session);
    }

    /// Asks before the window closes over changes that could not be saved.
    fn guard_closing(&mut self, ui: &Ui, session: &Session) {
        let is_requested = ui.input(|input| input.viewport().close_requested());
        if is_requested && self.closing != Closing::Confirmed && session.save_failure().is_some() {
            ui.send_viewport_cmd(ViewportCommand::CancelClose);
            self.closing = Closing::Asking;
        }
        if self.closing == Closing::Asking {
            let consequence = "The latest changes could not be saved, and would be lost.";
            match widgets::confirm(ui.ctx(), "Close the window?", consequence, "Close anyway") {
                Some(true) => {
                    ui.send_viewport_cmd(ViewportCommand::Close);
                    self.closing = Closing::Confirmed;
                }
                Some(false) => self.closing = Closing::No,
                None => {}
            }
        }
    }

    fn take_input(&mut self, ui: &Ui, session: &mut Session) {
        if ui.input_mut(|input| input.consume_shortcut(&NEW_CHAT)) {
            self.view.new_chat(session);
        }
        if !widgets::is_covered(ui)
            && ui.input(|input| input.key_pressed(Key::Escape))
            && !self.transcript.cancel_edit()
        {
            session.stop();
        }
        let dropped: Vec<_> = ui.input(|input| input.raw.dropped_files.iter().map(|it| it.path().to_owned()).collect());
        match &dropped[..] {
            [] => {}
            [folder] if folder.is_dir() || folder.extension().is_some_and(|it| it.eq_ignore_ascii_case("gguf")) => {
                self.models.open_folder(folder, session);
                self.view.page = Page::Models;
            }
            [file] if file.extension().is_some_and(|it| it == "json") && Conversation::read(file).is_ok() => {
                session.import(std::future::ready(Ok(Some(file.clone()))));
                self.view.page = Page::Chat;
            }
            _ => {
                session.attach(async { Ok(dropped) });
                self.view.page = Page::Chat;
            }
        }
    }
}

impl View {
    fn new_chat(&mut self, session: &mut Session) {
        session.history.open_new(&session.preferences.style);
        self.page = Page::Chat;
    }

    fn open_models(&mut self, session: &mut Session) {
        session.refresh_stored_models();
        self.page = Page::Models;
    }
}
