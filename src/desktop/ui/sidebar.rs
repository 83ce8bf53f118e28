//! The list of conversations, and the way to the models.

use eframe::egui::{Atom, Button, Frame, Panel, Popup, Rect, Response, ScrollArea, Stroke, Ui, UiBuilder, vec2};
use lucide_icons::Icon;

use super::theme::Palette;
use super::widgets::{self, aside, icon, icon_button};
use super::{Page, View, dialogs};
use crate::desktop::history::ConversationId;
use crate::desktop::preferences::Theme;
use crate::desktop::session::Session;
use crate::runtime::conversation::{Conversation, now};

const ROW_HEIGHT: f32 = 32.0;

#[derive(Default)]
pub struct Sidebar {
    search: String,
    /// The conversation that is being renamed, and the title as typed so far.
    renaming: Option<(ConversationId, String)>,
    /// The conversation whose deletion the user is asked to confirm, and its title.
    deleting: Option<(ConversationId, String)>,
}

#[derive(Clone, Copy)]
enum Action {
    Open,
    Rename,
    ExportMarkdown,
    ExportJson,
    Copy,
    Delete,
}

impl Sidebar {
    pub fn show(&mut self, ui: &mut Ui, session: &mut Session, view: &mut View) {
        ui.spacing_mut().item_spacing.y = 2.0;
        if row(ui, Some(Icon::SquarePen), "New chat", false).clicked() {
            view.new_chat(session);
        }
        if row(ui, Some(Icon::Box), "Models", view.page == Page::Models).clicked() {
            view.open_models(session);
        }
        if row(ui, Some(Icon::Import), "Import a chat", false).clicked() {
            session.import(dialogs::conversation_file());
            view.page = Page::Chat;
        }
        ui.add_space(10.0);
        ui.add(widgets::line_edit(&mut self.search, "Search chats")).accessible_name("Search chats");
        ui.add_space(10.0);
        let footer = Panel::bottom("theme").frame(Frame::NONE).resizable(false).show_separator_line(false);
        footer.show(ui, |ui| theme_buttons(ui, &mut session.preferences.theme));

        if let Some((id, action)) = self.list(ui, session, view.page) {
            self.act(ui, session, view, id, action);
        }
        self.rename(ui, session);
        if let Some((id, title)) = &self.deleting
            && let Some(deletes) = widgets::confirm(ui.ctx(), "Delete this conversation?", title, "Delete for good")
        {
            if deletes {
                session.history.delete(id, &session.preferences.style);
            }
            self.deleting = None;
        }
    }

    fn list(&self, ui: &mut Ui, session: &Session, page: Page) -> Option<(ConversationId, Action)> {
        let (mut list, wanted) = (session.history.list(), self.search.trim().to_lowercase());
        list.retain(|(_, conversation)| wanted.is_empty() || mentions(conversation, &wanted));
        if list.is_empty() {
            ui.label(aside(if wanted.is_empty() { "Your chats will be listed here." } else { "No chat has that." }));
        }
        let mut chosen = None;
        ScrollArea::vertical().auto_shrink(false).show_rows(ui, ROW_HEIGHT, list.len(), |ui, rows| {
            super::scrolling::keeping_focus_in_view(ui, |ui| {
                for (id, conversation) in &list[rows] {
                    let is_open = page == Page::Chat && *id == session.history.open_id();
                    if let Some(action) = ui.push_id(id, |ui| entry(ui, conversation.title(), is_open)).inner {
                        chosen = Some((id.to_path_buf(), action));
                    }
                }
            });
        });
        chosen
    }

    fn act(&mut self, ui: &Ui, session: &mut Session, view: &mut View, id: ConversationId, action: Action) {
        let Some(conversation) = session.history.get(&id) else { return };
        match action {
            Action::Open => {
                session.history.open(&id);
                view.page = Page::Chat;
            }
            Action::Rename => self.renaming = Some((id, conversation.title().into())),
            Action::ExportMarkdown => {
                session.export(conversation.to_markdown(), dialogs::export_file(conversation.title(), "md"))
            }
            Action::ExportJson => {
                session.export(conversation.to_json(), dialogs::export_file(conversation.title(), "json"))
            }
            Action::Copy => ui.copy_text(conversation.to_markdown()),
            Action::Delete => self.deleting = Some((id, conversation.title().into())),
        }
    }

    fn rename(&mut self, ui: &Ui, session: &mut Session) {
        let Some((id, title)) = &mut self.renaming else { return };
        let (is_accepted, is_closed) = widgets::dialog(ui.ctx(), "rename", 380.0, |ui| {
            ui.label(widgets::bold("Rename this conversation").size(16.0));
            let editor = ui.add(widgets::line_edit(title, "Title"));
            let is_submitted = widgets::is_submitted(ui, &editor);
            if ui.memory(|memory| memory.focused().is_none()) {
                editor.request_focus();
            }
            widgets::sides(ui, |_| {}, |ui| ui.add(widgets::main_button("Save")).clicked()).1 || is_submitted
        });
        if is_accepted && let Some(conversation) = session.history.edit(id) {
            conversation.rename(title, now());
        }
        if is_accepted || is_closed {
            self.renaming = None;
        }
    }
}

/// Whether the title or a message contains `wanted`, which is in lower case.
fn mentions(conversation: &Conversation, wanted: &str) -> bool {
    let texts = conversation.turns().iter().flat_map(|turn| [&*turn.question.text, &turn.answer.text]);
    [conversation.title()].into_iter().chain(texts).any(|text| text.to_lowercase().contains(wanted))
}

fn entry(ui: &mut Ui, title: &str, is_open: bool) -> Option<Action> {
    let response = row(ui, None, title, is_open);
    let mut chosen = response.clicked().then_some(Action::Open);
    let mut menu = |ui: &mut Ui| {
        for (symbol, name, action) in [
            (Icon::Pencil, "Rename", Action::Rename),
            (Icon::Download, "Export as Markdown", Action::ExportMarkdown),
            (Icon::FileDown, "Export as JSON", Action::ExportJson),
            (Icon::Copy, "Copy as Markdown", Action::Copy),
            (Icon::Trash2, "Delete", Action::Delete),
        ] {
            if ui.add(widgets::button(symbol, name)).clicked() {
                chosen = Some(action);
                ui.close();
            }
        }
    };
    response.context_menu(&mut menu);
    let menu_id = response.id.with("menu");
    if is_open || ui.rect_contains_pointer(response.rect) || Popup::is_id_open(ui.ctx(), menu_id) {
        let place = Rect::from_center_size(response.rect.right_center() - vec2(16.0, 0.0), vec2(26.0, 26.0));
        let more = ui.new_child(UiBuilder::new().max_rect(place)).add(icon_button(Icon::Ellipsis, "More"));
        Popup::menu(&more).id(menu_id).show(menu);
    }
    chosen
}

fn row(ui: &mut Ui, symbol: Option<Icon>, text: &str, is_selected: bool) -> Response {
    let button = match symbol {
        Some(symbol) => Button::new((icon(symbol), text, Atom::grow())),
        // The spaces keep the text clear of the menu's button.
        None => Button::new((text, Atom::grow(), "  ")),
    };
    let button = if is_selected { button.fill(Palette::of(ui).hovered) } else { button.frame_when_inactive(false) };
    let button = button.stroke(Stroke::NONE).gap(8.0).truncate().min_size(vec2(ui.available_width(), ROW_HEIGHT));
    ui.add(button).accessible_name(text)
}

fn theme_buttons(ui: &mut Ui, chosen: &mut Theme) {
    ui.horizontal(|ui| {
        ui.spacing_mut().item_spacing.x = 2.0;
        for (theme, symbol, name) in [
            (Theme::System, Icon::Monitor, "As the system"),
            (Theme::Light, Icon::Sun, "Light"),
            (Theme::Dark, Icon::Moon, "Dark"),
        ] {
            let button = Button::new(icon(symbol).weak()).frame_when_inactive(*chosen == theme);
            if ui.add(button).accessible_name(name).on_hover_text(name).clicked() {
                *chosen = theme;
            }
        }
    });
}
