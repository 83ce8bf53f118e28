//! The box in which the next question is written.

use eframe::egui::text_selection::LabelSelectionState;
use eframe::egui::{Button, Frame, Id, Margin, ProgressBar, RichText, ScrollArea, Sense, Stroke, Ui};
use lucide_icons::Icon;

use super::theme::{Palette, RADIUS};
use super::widgets::{self, aside, icon, icon_button};
use super::{dialogs, words};
use crate::desktop::models::Loaded;
use crate::desktop::session::Session;
use crate::runtime::conversation::{Attachment, Question, now};
use crate::runtime::size;

const TALLEST_EDITOR: f32 = 200.0;

enum Click {
    Attach,
    Send,
    Stop,
}

pub fn show(ui: &mut Ui, session: &mut Session) {
    let (palette, is_target) = (Palette::of(ui), ui.input(|input| !input.raw.hovered_files.is_empty()));
    let outline = Stroke::new(1.0, if is_target { palette.link } else { palette.line });
    let frame = Frame::new().fill(palette.side).stroke(outline).corner_radius(14).inner_margin(12);
    let frame = frame.outer_margin(Margin { bottom: 16, ..Margin::ZERO });
    let click = frame.show(ui, |ui| {
        let mut draft = session.history.current().draft().clone();
        if !draft.files.is_empty() {
            ui.horizontal_wrapped(|ui| draft.files.retain(|file| !chip(ui, file, session.model.as_mut(), true)));
        }
        let is_submitted = editor(ui, &mut draft, is_target);
        if draft != *session.history.current().draft() {
            session.history.edit_current().set_draft(draft, now());
        }
        buttons(ui, session).or(is_submitted.then_some(Click::Send))
    });
    match click.inner {
        Some(Click::Attach) => session.attach(dialogs::files_to_attach()),
        Some(Click::Send) => session.send_draft(),
        Some(Click::Stop) => session.stop(),
        None => {}
    }
}

/// Shows the editor, and says whether Enter was pressed in it.
fn editor(ui: &mut Ui, draft: &mut Question, is_target: bool) -> bool {
    let hint =
        if is_target { "Drop the file to attach it" } else { "Write a message, or drop in a text file or a PDF" };
    let editor = widgets::message_edit(&mut draft.text, hint).id(Id::unique("draft"));
    let area = ScrollArea::vertical().max_height(TALLEST_EDITOR).min_scrolled_height(TALLEST_EDITOR);
    let editor = area.show(ui, |ui| ui.add(editor)).inner.accessible_name("Message");
    // Typing goes here unless something else wants it. It does not take the focus from text that is being selected.
    let is_selecting = ui.plugin::<LabelSelectionState>().lock().has_selection();
    if ui.memory(|memory| memory.focused().is_none()) && !widgets::is_covered(ui) && !is_selecting {
        editor.request_focus();
    }
    widgets::is_submitted(ui, &editor)
}

fn buttons(ui: &mut Ui, session: &mut Session) -> Option<Click> {
    let (obstacle, has_draft) = (session.why_not_send(), !session.history.current().draft().is_empty());
    let attach = |ui: &mut Ui| ui.add(icon_button(Icon::Paperclip, "Attach a file")).clicked();
    let (attaches, click) = widgets::sides(ui, attach, |ui| {
        let click = if session.reply.is_some() {
            ui.add(widgets::button(Icon::Square, "Stop")).clicked().then_some(Click::Stop)
        } else {
            let can_send = obstacle.is_none() && has_draft;
            ui.add_enabled(can_send, widgets::main_button("Send")).clicked().then_some(Click::Send)
        };
        match (obstacle, &session.model) {
            (Some(reason), _) if has_draft => {
                widgets::announce(&ui.label(aside(reason).color(Palette::of(ui).warning)))
            }
            (_, Some(model)) => context_used(ui, session, model),
            (reason, None) => drop(ui.label(aside(reason.unwrap_or_default()))),
        }
        click
    });
    click.or(attaches.then_some(Click::Attach))
}

fn context_used(ui: &mut Ui, session: &Session, model: &Loaded) {
    let used = session.history.current().last_turn().map_or(0, |turn| turn.answer.context_used());
    let (palette, share) = (Palette::of(ui), used as f32 / model.context as f32);
    ui.label(aside(format!("Context: {} of {}", words::number(used), words::number(model.context))));
    let colour = if share > 0.75 { palette.warning } else { palette.accent };
    ui.visuals_mut().extreme_bg_color = palette.hovered;
    ui.add(ProgressBar::new(share).desired_width(56.0).desired_height(4.0).fill(colour))
        .accessible_name("Context used");
}

/// Shows an attached file, with its tokens if there is a model to count them, and says whether it was removed.
pub fn chip(ui: &mut Ui, file: &Attachment, model: Option<&mut Loaded>, is_removable: bool) -> bool {
    let palette = Palette::of(ui);
    let size = match model.map(|model| (model.tokens_in(ui.ctx(), &file.text), model.context)) {
        Some((Some(tokens), context)) if tokens >= context => {
            RichText::new(format!("{}, more than the context", words::count(tokens, "token")))
                .small()
                .color(palette.bad)
        }
        Some((Some(tokens), _)) => aside(words::count(tokens, "token")),
        _ => aside(size::show_rounded(file.text.len() as u64)),
    };
    let cross = if is_removable { icon(Icon::X).weak() } else { RichText::default() };
    let name = format!("{}{}, {}", if is_removable { "Remove " } else { "" }, file.name, size.text());
    let chip = Button::new((icon(Icon::FileText), &file.name, size, cross)).gap(6.0).fill(palette.page);
    let sense = if is_removable { Sense::click() } else { Sense::hover() };
    ui.add(chip.corner_radius(RADIUS).sense(sense)).accessible_name(name).clicked()
}
