//! Small parts that the pages share.

use eframe::egui::{
    Align, Button, Color32, Context, Event, Frame, Id, Key, KeyboardShortcut, Label, Layout, Margin, Modal, Modifiers,
    Popup, Rect, Response, RichText, Role, Sense, Sides, Stroke, TextEdit, TextStyle, Ui, UiBuilder, Widget,
    WidgetInfo, lerp, pos2, vec2,
};
use lucide_icons::Icon;

use super::theme::{DANGER, Palette, RADIUS};
use super::{fonts, words};
use crate::desktop::problem::Problem;

/// Lines of text are no longer than this, in points.
const COLUMN_WIDTH: f32 = 760.0;
const COLUMN_MARGIN: f32 = 20.0;
const COPIED_SECONDS: f64 = 1.5;

pub fn icon(icon: Icon) -> RichText {
    RichText::new(icon.unicode()).family(fonts::icons()).size(15.0)
}

pub fn bold(text: impl Into<String>) -> RichText {
    RichText::new(text).family(fonts::bold())
}

pub fn aside(text: impl Into<String>) -> RichText {
    RichText::new(text).small().weak()
}

/// Returns a button of only an icon. `name` is its tooltip.
pub fn icon_button(symbol: Icon, name: &str) -> impl Widget {
    move |ui: &mut Ui| {
        let padding = std::mem::replace(&mut ui.spacing_mut().button_padding, vec2(5.0, 4.0));
        let response = ui.add(Button::new(icon(symbol).weak()).frame_when_inactive(false));
        ui.spacing_mut().button_padding = padding;
        response.accessible_name(name).on_hover_text(name)
    }
}

pub fn button(symbol: Icon, name: &str) -> impl Widget {
    move |ui: &mut Ui| ui.add(Button::new((icon(symbol), name)).gap(6.0)).accessible_name(name)
}

/// Returns a highlighted button, for the action that the user most likely wants.
pub fn main_button(name: &str) -> impl Widget {
    move |ui: &mut Ui| filled_button(ui, name, Palette::of(ui).accent)
}

fn filled_button(ui: &mut Ui, name: &str, fill: Color32) -> Response {
    ui.add(Button::new(bold(name).color(Color32::WHITE)).fill(fill).stroke(Stroke::new(1.0, fill)))
}

/// Shows a button that copies `text`, and turns into a tick for a moment afterwards.
pub fn copy_button(ui: &mut Ui, name: &str, text: &str) {
    let (id, now) = (ui.next_auto_id().with("copied"), ui.input(|input| input.time));
    let shows_tick = ui.data(|data| data.get_temp::<f64>(id)).is_some_and(|copied| now < copied + COPIED_SECONDS);
    if ui.add(icon_button(if shows_tick { Icon::Check } else { Icon::Copy }, name)).clicked() {
        ui.copy_text(text.into());
        ui.data_mut(|data| data.insert_temp(id, now));
    }
    if shows_tick {
        ui.request_repaint_after_secs(0.2);
    }
}

pub fn switch<'a>(is_on: &'a mut bool, name: &'a str) -> impl Widget + 'a {
    move |ui: &mut Ui| {
        let (rect, mut response) = ui.allocate_exact_size(vec2(32.0, 18.0), Sense::click());
        if response.clicked() {
            *is_on = !*is_on;
            response.mark_changed();
        }
        response.widget_info(|| WidgetInfo::selected(Role::Switch, ui.is_enabled(), *is_on, name));
        let (palette, position) = (Palette::of(ui), ui.animate_bool_responsive(response.id, *is_on));
        let (radius, track) = (rect.height() / 2.0, palette.weak.gamma_multiply(0.5));
        ui.painter().rect_filled(rect, radius, track.lerp_to_gamma(palette.accent, position));
        let knob = pos2(lerp(rect.left() + radius..=rect.right() - radius, position), rect.center().y);
        ui.painter().circle_filled(knob, radius - if response.has_focus() { 4.0 } else { 2.0 }, Color32::WHITE);
        response
    }
}

pub fn line_edit<'a>(text: &'a mut String, hint: &'static str) -> TextEdit<'a> {
    TextEdit::singleline(text).hint_text(hint).margin(Margin::symmetric(8, 5)).desired_width(f32::INFINITY)
}

/// Returns an editor in which Shift+Enter starts a line, which leaves Enter to [`is_submitted`].
pub fn message_edit<'a>(text: &'a mut String, hint: &'static str) -> TextEdit<'a> {
    let editor = TextEdit::multiline(text).return_key(KeyboardShortcut::new(Modifiers::SHIFT, Key::Enter));
    editor.hint_text(hint).frame(Frame::NONE).desired_rows(1).desired_width(f32::INFINITY)
}

pub fn is_submitted(ui: &Ui, editor: &Response) -> bool {
    let is_enter = |event: &Event| match event {
        Event::Key { key: Key::Enter, pressed: true, modifiers, .. } => !modifiers.shift,
        _ => false,
    };
    (editor.has_focus() || editor.lost_focus()) && ui.input(|input| input.events.iter().any(is_enter))
}

/// Centres its contents at a width that is easy to read.
pub fn column<R>(ui: &mut Ui, contents: impl FnOnce(&mut Ui) -> R) -> R {
    let space = ui.available_rect_before_wrap();
    let width = COLUMN_WIDTH.min(space.width() - 2.0 * COLUMN_MARGIN).max(0.0);
    let rect = Rect::from_min_size(pos2(space.center().x - width / 2.0, space.top()), vec2(width, space.height()));
    ui.scope_builder(UiBuilder::new().max_rect(rect).layout(Layout::top_down(Align::Min)), contents).inner
}

/// Lays out one line, in which `left` gets the width that `right` leaves. `right` adds its widgets from right to left.
pub fn sides<L, R>(ui: &mut Ui, left: impl FnOnce(&mut Ui) -> L, right: impl FnOnce(&mut Ui) -> R) -> (L, R) {
    Sides::new().shrink_left().truncate().show(ui, left, right)
}

pub fn card(ui: &Ui) -> Frame {
    Frame::new().stroke(Stroke::new(1.0, Palette::of(ui).line)).corner_radius(RADIUS).inner_margin(12)
}

pub fn badge(ui: &mut Ui, text: &str, colour: Color32) {
    let galley = ui.painter().layout_no_wrap(text.into(), TextStyle::Small.resolve(ui.style()), colour);
    let (rect, response) = ui.allocate_exact_size(galley.size() + vec2(16.0, 6.0), Sense::hover());
    response.widget_info(|| WidgetInfo::labeled(Role::Label, true, text));
    ui.painter().rect_filled(rect, rect.height() / 2.0, colour.gamma_multiply(0.14));
    ui.painter().galley(rect.center() - galley.size() / 2.0, galley, colour);
}

/// Shows a problem, and says whether the user dismissed it.
pub fn problem(ui: &mut Ui, problem: &Problem, is_dismissible: bool) -> bool {
    let colour = Palette::of(ui).bad;
    let frame = card(ui).fill(colour.gamma_multiply(0.08)).stroke(Stroke::new(1.0, colour.gamma_multiply(0.4)));
    let contents = |ui: &mut Ui| {
        ui.label(icon(Icon::CircleAlert).color(colour));
        ui.vertical(|ui| {
            ui.set_width(ui.available_width() - if is_dismissible { 36.0 } else { 0.0 });
            ui.spacing_mut().item_spacing.y = 4.0;
            announce(&ui.add(Label::new(words::sentence(&problem.cause)).wrap()));
            if !problem.advice.is_empty() {
                ui.add(Label::new(RichText::new(problem.advice).weak()).wrap());
            }
        });
        is_dismissible && ui.add(icon_button(Icon::X, "Dismiss")).clicked()
    };
    frame.show(ui, |ui| ui.horizontal_top(contents).inner).inner
}

/// Shows a dialog over the window. It also says whether a click beside it or Escape has asked to close it.
pub fn dialog<R>(context: &Context, name: &str, width: f32, contents: impl FnOnce(&mut Ui) -> R) -> (R, bool) {
    let frame = Frame::popup(&context.global_style()).inner_margin(20).corner_radius(12);
    let shown = Modal::new(Id::unique(name)).frame(frame).show(context, |ui| {
        ui.set_width(width);
        contents(ui)
    });
    let should_close = shown.should_close();
    (shown.inner, should_close)
}

/// Asks whether to go on with something that cannot be undone, and gives the answer once there is one.
pub fn confirm(context: &Context, question: &str, consequence: &str, action: &str) -> Option<bool> {
    let (answer, is_closed) = dialog(context, question, 380.0, |ui| {
        ui.label(bold(question).size(16.0));
        ui.weak(consequence);
        ui.add_space(8.0);
        let buttons = |ui: &mut Ui| (filled_button(ui, action, DANGER).clicked(), ui.button("Cancel").clicked());
        let ((), (goes_on, cancels)) = sides(ui, |_| {}, buttons);
        (goes_on || cancels).then_some(goes_on)
    });
    answer.or(is_closed.then_some(false))
}

/// Has a screen reader say a label when it appears or changes.
pub fn announce(label: &Response) {
    label.ctx.accesskit_node_builder(label.id, |node| node.set_live(eframe::egui::accesskit::Live::Polite));
}

/// Whether a dialog or a menu is open.
pub fn is_covered(ui: &Ui) -> bool {
    ui.memory(|memory| memory.top_modal_layer().is_some()) || Popup::is_any_open(ui.ctx())
}
