//! The top of the window: the loaded model, the API's switch, and whatever is under way or has gone wrong.

use eframe::egui::{Button, ProgressBar, ScrollArea, Ui};
use lucide_icons::Icon;

use super::theme::Palette;
use super::widgets::{self, aside, bold, icon, icon_button};
use super::{View, words};
use crate::desktop::models::Loading;
use crate::desktop::problem::Problem;
use crate::desktop::session::Session;

pub fn bar(ui: &mut Ui, session: &mut Session, view: &mut View) {
    let mut serves = session.preferences.serves;
    let api = session.model.as_ref().and_then(|model| model.api.as_ref());
    let address = api.map(|api| format!("http://{}/v1", api.address));
    let (click, ()) = widgets::sides(
        ui,
        |ui| model(ui, session),
        |ui| {
            view.shows_settings ^= ui.add(icon_button(Icon::SlidersHorizontal, "Settings")).clicked();
            ui.add(widgets::switch(&mut serves, "Serve the API")).on_hover_text(
                "Lets programs on this computer use the loaded model, by the OpenAI, Anthropic and Ollama APIs",
            );
            match &address {
                Some(address) => {
                    widgets::copy_button(ui, "Copy the address", address);
                    ui.label(aside(address));
                }
                None => {
                    ui.label(aside(if serves { "API waits for a model" } else { "API" }));
                }
            }
        },
    );
    match click {
        Some(Click::Choose) => view.open_models(session),
        Some(Click::Unload) => session.unload(),
        Some(Click::LoadAgain) => session.load_last_model(),
        None => {}
    }
    if serves != session.preferences.serves {
        session.serve(serves);
    }
}

enum Click {
    Choose,
    Unload,
    LoadAgain,
}

fn model(ui: &mut Ui, session: &Session) -> Option<Click> {
    let name = session.model.as_ref().map_or("Choose a model".into(), |model| model.plan.source.name());
    let picker = Button::new((icon(Icon::Box), bold(&name), icon(Icon::ChevronDown).weak())).gap(6.0);
    let mut click = None;
    if ui.add(picker).accessible_name(name).clicked() {
        click = Some(Click::Choose);
    }
    if let Some(model) = &session.model {
        if ui.add(icon_button(Icon::Power, "Unload the model")).clicked() {
            click = Some(Click::Unload);
        }
        ui.label(aside(words::plan(&model.plan)));
    } else if let Some(plan) = session.last_model() {
        let name = format!("Load {}", plan.source.name());
        if ui.add(widgets::main_button(&name)).clicked() {
            click = Some(Click::LoadAgain);
        }
    }
    click
}

/// Shows the load that is under way and the problems, above whichever page is open.
pub fn notices(ui: &mut Ui, session: &mut Session) {
    let unsaved = session.save_failure().map(|Problem { cause, advice }| Problem {
        cause: format!("cannot save {cause}. Nothing is lost while this window is open, and it keeps trying."),
        advice,
    });
    let engine_failure = session.model.as_ref().and_then(|model| model.generator.worker.failure()).map(|cause| {
        ui.request_repaint_after_secs(0.5);
        Problem { cause, advice: "The conversation is kept. Regenerate the reply once this notice has gone." }
    });
    let lasting: Vec<_> = unsaved.into_iter().chain(engine_failure).collect();
    if lasting.is_empty()
        && session.problems.is_empty()
        && session.loading.is_none()
        && session.downloads.running.is_empty()
    {
        return;
    }
    ui.add_space(12.0);
    ScrollArea::vertical().id_salt("notices").max_height(ui.available_height() / 2.0).show(ui, |ui| {
        widgets::column(ui, |ui| {
            if session.loading.as_ref().is_some_and(|loading| progress(ui, loading)) {
                session.cancel_loading();
            }
            downloads(ui, session);
            for problem in &lasting {
                widgets::problem(ui, problem, false);
            }
            session.problems.retain(|problem| !widgets::problem(ui, problem, true));
        });
    });
}

fn downloads(ui: &mut Ui, session: &mut Session) {
    let mut cancelled = Vec::new();
    for download in &session.downloads.running {
        cancelled.extend(progress(ui, download).then(|| download.plan.source.clone()));
    }
    for source in session.downloads.waiting.iter().map(|plan| &plan.source) {
        let name = |ui: &mut Ui| (ui.label(bold(source.name())), ui.weak("Waits for its turn to download"));
        let cancel = |ui: &mut Ui| ui.button("Cancel").accessible_name(format!("Cancel {}", source.name())).clicked();
        cancelled
            .extend(widgets::card(ui).show(ui, |ui| widgets::sides(ui, name, cancel).1).inner.then(|| source.clone()));
    }
    for source in cancelled {
        session.downloads.cancel(&source);
        session.refresh_stored_models();
    }
}

/// Shows a load's progress, and says whether the user cancelled it.
fn progress(ui: &mut Ui, loading: &Loading) -> bool {
    let meter = loading.meter.as_ref().filter(|meter| meter.done < meter.total);
    let contents = |ui: &mut Ui| {
        let task = |ui: &mut Ui| {
            ui.label(bold(loading.plan.source.name()));
            ui.weak(match loading.rate_limit {
                Some(wait) => format!("Waiting {} s for the hub's rate limit", wait.as_secs()),
                None => words::sentence(meter.map_or(loading.activity(), |meter| &meter.what)),
            });
        };
        let ((), is_cancelled) = widgets::sides(ui, task, |ui| {
            let is_cancelled = ui.button("Cancel").clicked();
            ui.label(aside(meter.map(words::progress).unwrap_or_default()));
            is_cancelled
        });
        let fraction = loading.meter.as_ref().map_or(0.0, |meter| meter.fraction());
        ui.add(ProgressBar::new(fraction).desired_height(6.0).fill(Palette::of(ui).accent)).accessible_name("Progress");
        is_cancelled
    };
    widgets::card(ui).show(ui, contents).inner
}
