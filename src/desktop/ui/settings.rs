//! The panel of settings: the open conversation's style, and the API's port.

use std::ops::RangeInclusive;

use eframe::egui::emath::Numeric;
use eframe::egui::{Button, DragValue, Margin, ScrollArea, Slider, SliderClamping, TextEdit, Ui};

use super::widgets::{self, aside, bold};
use crate::desktop::models::Loaded;
use crate::desktop::session::Session;
use crate::runtime::conversation::{SamplingChoice, Style, now};

const FIRST_REPLY_LIMIT: usize = 1024;

pub fn show(ui: &mut Ui, session: &mut Session) {
    ScrollArea::vertical()
        .auto_shrink(false)
        .show(ui, |ui| super::scrolling::keeping_focus_in_view(ui, |ui| contents(ui, session)));
}

fn contents(ui: &mut Ui, session: &mut Session) {
    let mut style = session.history.current().style().clone();
    system_prompt(ui, &mut style);
    ui.separator();
    sampling(ui, &mut style, session.model.as_ref().map_or(SamplingChoice::GENERAL, Loaded::recommended_sampling));
    ui.separator();
    length(ui, &mut style);
    if style != *session.history.current().style() {
        session.preferences.style = style.clone();
        session.history.edit_current().set_style(style, now());
    }
    ui.separator();
    port(ui, session);
}

fn system_prompt(ui: &mut Ui, style: &mut Style) {
    let heading = ui.label(bold("System prompt"));
    let editor = TextEdit::multiline(&mut style.system_prompt).hint_text("How should the model behave?");
    ui.add(editor.margin(Margin::same(8)).desired_rows(5).desired_width(f32::INFINITY)).labelled_by(heading.id);
}

fn sampling(ui: &mut Ui, style: &mut Style, recommended: SamplingChoice) {
    let reset = |ui: &mut Ui| {
        let reset = ui.add_enabled(style.sampling.is_some(), Button::new("Reset").small());
        reset.on_hover_text("Use what the model recommends").clicked()
    };
    if widgets::sides(ui, |ui| ui.label(bold("Sampling")), reset).1 {
        style.sampling = None;
    }
    let before = style.sampling.unwrap_or(recommended);
    let mut choice = before;
    slider(
        ui,
        "Temperature",
        "Higher is more varied; 0 always takes the likeliest",
        &mut choice.temperature,
        0.0..=2.0,
    );
    slider(ui, "Top-k", "Keeps this many of the likeliest tokens; 0 keeps all", &mut choice.top_k, 0..=200);
    slider(ui, "Top-p", "Keeps the likeliest tokens up to this probability", &mut choice.top_p, 0.0..=1.0);
    slider(ui, "Min-p", "Drops tokens under this share of the likeliest", &mut choice.min_p, 0.0..=1.0);
    slider(ui, "Repetition penalty", "Above 1, repeats are less likely", &mut choice.repetition_penalty, 1.0..=2.0);
    if choice != before {
        style.sampling = Some(choice);
    }
}

fn slider<N: Numeric>(ui: &mut Ui, name: &str, meaning: &str, value: &mut N, range: RangeInclusive<N>) {
    ui.scope(|ui| {
        let spacing = ui.spacing_mut();
        (spacing.item_spacing.y, spacing.interact_size.y, spacing.button_padding.y) = (2.0, 16.0, 2.0);
        let number = DragValue::new(value).range(range.clone()).clamp_existing_to_range(false);
        let number = if N::INTEGRAL { number } else { number.speed(0.01).fixed_decimals(2) };
        let label = |ui: &mut Ui| ui.label(name).on_hover_text(meaning);
        let (label, number) = widgets::sides(ui, label, |ui| ui.add(number));
        number.labelled_by(label.id);
        ui.spacing_mut().slider_width = ui.available_width();
        ui.add(Slider::new(value, range).clamping(SliderClamping::Edits).show_value(false)).labelled_by(label.id);
    });
}

fn length(ui: &mut Ui, style: &mut Style) {
    ui.checkbox(&mut style.reasons, "Reason before answering").on_hover_text("For models that can turn it off");
    ui.horizontal(|ui| {
        let mut is_limited = style.max_tokens.is_some();
        ui.checkbox(&mut is_limited, "Limit replies");
        style.max_tokens = is_limited.then(|| style.max_tokens.unwrap_or(FIRST_REPLY_LIMIT));
        if let Some(tokens) = &mut style.max_tokens {
            ui.add(DragValue::new(tokens).range(1..=1_000_000).suffix(" tokens")).accessible_name("Longest reply");
        }
    });
}

fn port(ui: &mut Ui, session: &mut Session) {
    let number = DragValue::new(&mut session.preferences.port).speed(0);
    let (label, number) =
        widgets::sides(ui, |ui| ui.label(bold("API port")), |ui| ui.add_enabled(!session.preferences.serves, number));
    number.labelled_by(label.id).on_disabled_hover_text("Switch the API off to change it");
    ui.label(aside("Only programs on this computer can reach the API."));
}
