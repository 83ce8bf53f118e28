//! The open conversation's turns.

use std::collections::HashMap;

use eframe::egui::{Align, CollapsingHeader, Frame, Key, Label, Layout, Margin, Rect, RichText, ScrollArea, Ui, vec2};
use lucide_icons::Icon;

use super::scrolling::Follower;
use super::theme::Palette;
use super::widgets::{self, aside, bold, icon, icon_button};
use super::{View, composer, markdown, words};
use crate::desktop::history::ConversationId;
use crate::desktop::models::Loaded;
use crate::desktop::problem::Problem;
use crate::desktop::session::Session;
use crate::runtime::conversation::{Answer, Conversation, Ending, Question, Turn, now};

#[derive(Default)]
pub struct Transcript {
    /// The conversation that the other fields are about.
    conversation: ConversationId,
    /// A turn, and its question as edited so far.
    editing: Option<(String, Question)>,
    /// The turn whose deletion the user is asked to confirm.
    deleting: Option<String>,
    /// The heights of the turns when they were last drawn at `width`. Turns out of sight are not laid out again.
    heights: HashMap<String, f32>,
    width: f32,
    /// The number of turns in the last frame. When it changes, the view goes to the end.
    turn_count: usize,
    follower: Follower,
    /// The Tab key can reach only what is laid out, so for this many more frames all turns are.
    complete_frames: u8,
}

enum Action {
    Edit(String, Question),
    CancelEdit,
    /// Makes another version of a turn, with this question.
    Ask(String, Question),
    ShowVersion(String),
    Delete(String),
}

/// One turn, with what its buttons need to know.
struct TurnView<'a> {
    conversation: &'a Conversation,
    turn: &'a Turn,
    is_under_way: bool,
    can_ask: bool,
}

impl Transcript {
    pub fn show(&mut self, ui: &mut Ui, session: &mut Session, view: &mut View) {
        if self.conversation != *session.history.open_id() {
            *self = Self { conversation: session.history.open_id().clone(), ..Self::default() };
        }
        if session.history.current().turns().is_empty() {
            return welcome(ui, session, view);
        }
        let (area, mut follower) =
            (ScrollArea::vertical().id_salt(&self.conversation), std::mem::take(&mut self.follower));
        let turn_count = session.history.current().turns().len();
        if std::mem::replace(&mut self.turn_count, turn_count) < turn_count {
            follower.go_to_end();
        }
        let action = follower.show(ui, area, |ui| widgets::column(ui, |ui| self.turns(ui, session)));
        self.follower = follower;
        match action {
            Some(Action::Edit(turn, question)) => self.editing = Some((turn, question)),
            Some(Action::CancelEdit) => self.editing = None,
            Some(Action::Ask(turn, question)) => {
                self.editing = None;
                session.ask(question, Some(&turn));
            }
            Some(Action::ShowVersion(turn)) => session.history.edit_current().show_version(&turn, now()),
            Some(Action::Delete(turn)) => self.deleting = Some(turn),
            None => {}
        }
        self.confirm_deletion(ui, session);
    }

    /// Says whether a message was being edited.
    pub fn cancel_edit(&mut self) -> bool {
        self.editing.take().is_some()
    }

    fn confirm_deletion(&mut self, ui: &Ui, session: &mut Session) {
        let Some(turn) = &self.deleting else { return };
        let consequence = "Its reply and all that followed go with it.";
        match widgets::confirm(ui.ctx(), "Delete this message?", consequence, "Delete for good") {
            Some(true) => {
                session.history.edit_current().delete(turn, now());
                *self = Self::default();
            }
            Some(false) => self.deleting = None,
            None => {}
        }
    }

    fn turns(&mut self, ui: &mut Ui, session: &mut Session) -> Option<Action> {
        if self.width != ui.available_width() {
            self.width = ui.available_width();
            self.heights.clear();
        }
        let (under_way, can_ask) = (session.turn_under_way().map(String::from), session.why_not_ask().is_none());
        self.complete_frames =
            if ui.input(|input| input.key_pressed(Key::Tab)) { 3 } else { self.complete_frames.saturating_sub(1) };
        let has_screen_reader = ui.ctx().accesskit_node_builder(ui.scope_id(), |_| ()).is_some();
        let (conversation, mut action) = (session.history.current(), None);
        let dropped = conversation.last_turn().map_or(0, |turn| turn.answer.dropped_turns);
        ui.add_space(20.0);
        let mut seen_turns = 0;
        for turn in conversation.branch() {
            seen_turns += usize::from(!turn.answer.is_refusal());
            if dropped > 0 && seen_turns == dropped + 1 && !turn.answer.is_refusal() {
                context_start_marker(ui, dropped);
            }
            let view = TurnView { conversation, turn, is_under_way: under_way.as_ref() == Some(&turn.id), can_ask };
            let place = |height: &f32| Rect::from_min_size(ui.cursor().min, vec2(self.width, *height));
            let may_skip = !view.is_under_way && !has_screen_reader && self.complete_frames == 0;
            let hidden = self.heights.get(&turn.id).map(place).filter(|it| may_skip && !ui.is_rect_visible(*it));
            let edited = self.editing.as_mut().filter(|(edited, _)| *edited == turn.id).map(|(_, question)| question);
            let drawn = ui.push_id(&turn.id, |ui| match hidden {
                Some(place) => ui.set_min_size(place.size()),
                None => action = view.show(ui, edited, session.model.as_mut()).or(action.take()),
            });
            self.heights.insert(turn.id.clone(), drawn.response.rect.height());
        }
        action
    }
}

impl TurnView<'_> {
    fn show(&self, ui: &mut Ui, edited: Option<&mut Question>, model: Option<&mut Loaded>) -> Option<Action> {
        let action = match edited {
            Some(question) => self.editor(ui, question, model),
            None => self.question(ui, model),
        };
        self.answer(ui);
        let action = if self.is_under_way { action } else { self.footer(ui).or(action) };
        ui.add_space(12.0);
        action
    }

    fn question(&self, ui: &mut Ui, mut model: Option<&mut Loaded>) -> Option<Action> {
        let question = &self.turn.question;
        ui.with_layout(Layout::top_down(Align::Max), |ui| {
            for file in &question.files {
                composer::chip(ui, file, model.as_deref_mut(), false);
            }
        });
        // The user's own text is shown as it was typed.
        let text = markdown::plain(ui, question.text.trim_end(), 0.8 * ui.available_width());
        let row = |ui: &mut Ui| {
            if !question.text.trim_end().is_empty() {
                let bubble = Frame::new().fill(Palette::of(ui).raised).corner_radius(14);
                bubble.inner_margin(Margin::symmetric(14, 8)).show(ui, |ui| text.show(ui));
            }
            ui.add(icon_button(Icon::Pencil, "Edit and resend"))
                .clicked()
                .then(|| Action::Edit(self.turn.id.clone(), question.clone()))
        };
        ui.allocate_ui_with_layout(vec2(ui.available_width(), 0.0), Layout::right_to_left(Align::Min), row).inner
    }

    fn editor(&self, ui: &mut Ui, question: &mut Question, mut model: Option<&mut Loaded>) -> Option<Action> {
        let contents = |ui: &mut Ui| {
            question.files.retain(|file| !composer::chip(ui, file, model.as_deref_mut(), true));
            let editor = ui.add(widgets::message_edit(&mut question.text, "Your message")).accessible_name("Edit");
            // It takes the focus when it first appears.
            if ui.ctx().viewport(|viewport| !viewport.prev_pass.widgets.contains(editor.id)) {
                editor.request_focus();
            }
            let can_resend = self.can_ask && !question.is_empty();
            let is_submitted = widgets::is_submitted(ui, &editor) && can_resend;
            let note = |ui: &mut Ui| ui.label(aside("What followed is kept, as an earlier version."));
            let (_, (resends, cancels)) = widgets::sides(ui, note, |ui| {
                (ui.add_enabled(can_resend, widgets::main_button("Resend")).clicked(), ui.button("Cancel").clicked())
            });
            let resend = (resends || is_submitted).then(|| Action::Ask(self.turn.id.clone(), question.clone()));
            resend.or(cancels.then_some(Action::CancelEdit))
        };
        widgets::card(ui).show(ui, contents).inner
    }

    fn answer(&self, ui: &mut Ui) {
        let (answer, palette) = (&self.turn.answer, Palette::of(ui));
        ui.label(bold(&answer.model).small().weak());
        if !answer.reasoning.is_empty() {
            let is_reasoning = self.is_under_way && answer.text.is_empty();
            let heading = RichText::new(if is_reasoning { "Reasoning…" } else { "Reasoning" }).weak();
            CollapsingHeader::new(heading).id_salt("reasoning").show(ui, |ui| {
                markdown::show(ui, &answer.reasoning, palette.weak);
            });
        }
        markdown::show(ui, &answer.text, palette.text);
        match (&answer.ending, answer.remark()) {
            _ if self.is_under_way => {
                ui.label(aside(progress(answer)));
            }
            (Ending::Failed(cause), _) => {
                let advice = "The conversation is kept. Edit the message or regenerate the reply.";
                widgets::problem(ui, &Problem { cause: cause.clone(), advice }, false);
            }
            (_, Some(remark)) => {
                widgets::announce(&ui.label(RichText::new(remark).small().color(palette.warning)));
            }
            (_, None) => {}
        }
    }

    fn footer(&self, ui: &mut Ui) -> Option<Action> {
        let turn = self.turn;
        let row = |ui: &mut Ui| {
            ui.spacing_mut().item_spacing.x = 2.0;
            let switch = self.versions(ui);
            widgets::copy_button(ui, "Copy the reply", &turn.answer.text);
            let regenerates = ui.add_enabled(self.can_ask, icon_button(Icon::RefreshCw, "Regenerate")).clicked();
            let delete = ui
                .add(icon_button(Icon::Trash2, "Delete the message"))
                .clicked()
                .then_some(Action::Delete(self.turn.id.clone()));
            ui.add_space(6.0);
            ui.add(Label::new(aside(figures(&turn.answer))).truncate());
            switch.or(delete).or(regenerates.then(|| Action::Ask(self.turn.id.clone(), turn.question.clone())))
        };
        ui.horizontal(row).inner
    }

    fn versions(&self, ui: &mut Ui) -> Option<Action> {
        let versions = self.conversation.versions(&self.turn.id);
        let position = versions.iter().position(|it| it.id == self.turn.id).filter(|_| versions.len() > 1)?;
        let arrow = |ui: &mut Ui, symbol, name, target: Option<usize>| {
            let target = target.and_then(|position| versions.get(position));
            let is_clicked = ui.add_enabled(target.is_some(), icon_button(symbol, name)).clicked();
            target.filter(|_| is_clicked).map(|turn| Action::ShowVersion(turn.id.clone()))
        };
        let earlier = arrow(ui, Icon::ChevronLeft, "Earlier version", position.checked_sub(1));
        ui.label(aside(format!("{} / {}", position + 1, versions.len())));
        arrow(ui, Icon::ChevronRight, "Later version", Some(position + 1)).or(earlier)
    }
}

fn progress(answer: &Answer) -> String {
    if answer.tokens == 0 { "Reading…".into() } else { figures(answer) }
}

fn figures(answer: &Answer) -> String {
    let some = |count: usize| Some(count).filter(|count| *count > 0);
    let cached = answer.cached_tokens.and_then(some);
    words::dotted([
        some(answer.dropped_turns).map(|turns| format!("{} left out", words::count(turns, "old turn"))),
        answer.tokens_per_second.map(|speed| format!("{speed:.1} tokens/s")),
        some(answer.tokens).map(|tokens| words::count(tokens, "token")),
        cached
            .map(|it| format!("{} of the prompt's {} cached", words::number(it), words::number(answer.prompt_tokens))),
    ])
}

/// Marks where the model's view of the conversation begins.
fn context_start_marker(ui: &mut Ui, dropped_turns: usize) {
    let text =
        format!("To fit the context, the model no longer sees what is above ({})", words::count(dropped_turns, "turn"));
    ui.separator();
    ui.vertical_centered(|ui| ui.label(RichText::new(text).small().color(Palette::of(ui).warning)));
    ui.add_space(8.0);
}

fn welcome(ui: &mut Ui, session: &mut Session, view: &mut View) {
    ui.add_space(0.3 * ui.available_height());
    ui.vertical_centered(|ui| {
        ui.label(icon(Icon::MessagesSquare).size(36.0).weak());
        ui.heading("What is on your mind?");
        ui.weak("The model runs on this computer, and what you write stays here.");
        if session.model.is_none() && session.loading.is_none() && ui.button("Browse models").clicked() {
            view.open_models(session);
        }
    });
}
