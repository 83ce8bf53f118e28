//! The dialog that proposes a format and a context, before any weights are fetched.

use eframe::egui::{Button, Context, Event, Key, Label, RadioButton, RichText, ScrollArea, Slider, Ui};

use super::theme::Palette;
use super::widgets::{self, aside, bold};
use super::words;
use crate::desktop::models::Plan;
use crate::desktop::problem::Problem;
use crate::desktop::session::Session;
use crate::desktop::task::Awaited;
use crate::engine::SMALLEST_DEFAULT_CONTEXT;
use crate::runtime::fit::{Choice, Fit, Format};
use crate::runtime::gguf_choice::propose_file;
use crate::runtime::size;
use crate::runtime::source::ModelSource;
use crate::{Error, Inspection, ModelChoice, Quant};

pub struct Proposal {
    source: ModelSource,
    inspection: Awaited<Inspection>,
    /// The user's choice, which starts as what was proposed.
    plan: Option<Plan>,
    /// The format of the quantised copy that was chosen in the place of the original.
    copy: Option<Quant>,
}

pub enum Decision {
    Load(Plan),
    /// The model is to be fetched, and loaded some other time.
    Download(Plan),
    /// The user has picked one of several GGUF models, which needs a proposal of its own.
    Open(ModelSource),
    Cancel,
}

impl Proposal {
    pub fn new(source: ModelSource, session: &Session) -> Self {
        Self { inspection: session.preview(source.clone()), source, plan: None, copy: None }
    }

    /// Proposes the copy of `source` in the format `quant`, which is the model `itself`.
    pub fn of_copy(source: ModelSource, quant: Quant, itself: ModelSource, session: &Session) -> Self {
        Self { source, copy: Some(quant), ..Self::new(itself, session) }
    }

    pub fn show(&mut self, context: &Context, session: &Session) -> Option<Decision> {
        let (decision, is_closed) = widgets::dialog(context, "proposal", 480.0, |ui| {
            ui.add(Label::new(bold(self.source.name()).size(18.0)).truncate());
            ui.add(Label::new(aside(self.source.location())).truncate());
            if let Some(Err(Error::SeveralModels(models))) = self.inspection.get().filter(|_| session.gpus.is_some()) {
                return choose_file(ui, &models.choices, &self.source, session);
            }
            let plan = self.contents(ui, session).map(|plan| Plan { quant: self.copy.unwrap_or(plan.quant), ..plan });
            let has_files = plan.as_ref().is_none_or(|plan| session.has_files(&plan.source, plan.quant));
            ui.add_space(8.0);
            let buttons = |ui: &mut Ui| {
                let load = widgets::main_button(if has_files { "Load" } else { "Download and load" });
                let load = ui.add_enabled(plan.is_some(), load);
                if ui.memory(|memory| memory.focused().is_none()) && plan.is_some() {
                    load.request_focus();
                }
                (load.clicked(), !has_files && ui.button("Download only").clicked(), ui.button("Cancel").clicked())
            };
            let ((), (loads, downloads, cancels)) = widgets::sides(ui, |_| {}, buttons);
            // Enter may still be held from the button that opened the dialog.
            if ui.input(|input| {
                input.events.iter().any(|it| matches!(it, Event::Key { key: Key::Enter, repeat: true, .. }))
            }) {
                return None;
            }
            let decide = if downloads { Decision::Download } else { Decision::Load };
            plan.filter(|_| loads || downloads).map(decide).or(cancels.then_some(Decision::Cancel))
        });
        decision.or(is_closed.then_some(Decision::Cancel))
    }

    /// Gives the plan as it stands, if it can be loaded.
    fn contents(&mut self, ui: &mut Ui, session: &Session) -> Option<Plan> {
        let model = match self.inspection.get().filter(|_| session.gpus.is_some()) {
            None => {
                ui.weak("Reading the model's description…");
                return None;
            }
            Some(outcome) => outcome.as_ref().map_err(|error| widgets::problem(ui, &error.into(), false)).ok()?,
        };
        let fit = Fit::new(model, session.budget());
        let (Some(Choice { quant, context }), Some(_)) = (fit.proposal, session.gpu()) else {
            widgets::problem(ui, &refusal(&fit, session), false);
            return None;
        };
        let plan = self.plan.get_or_insert_with(|| {
            let proposed = Plan { source: self.source.clone(), quant, context, keeps_copy: true };
            let Some(earlier) = session.preferences.plan_for(&self.source) else { return proposed };
            let still_fits = fit.formats.iter().any(|it| it.memory.quant == earlier.quant && it.longest_context > 0);
            Plan { quant: if still_fits { earlier.quant } else { quant }, ..earlier.clone() }
        });

        ui.add_space(4.0);
        if let Some(copy) = self.copy {
            ui.label(bold(format!("{} copy", words::format(copy))));
        } else {
            ui.label(bold("Format"));
            fit.formats.iter().for_each(|format| format_row(ui, format, plan, format.memory.quant == quant));
        }
        let format = fit.formats.iter().find(|format| format.memory.quant == plan.quant)?;
        ui.add_space(4.0);
        context_slider(ui, &mut plan.context, format.longest_context);
        if plan.quant != Quant::None {
            ui.checkbox(
                &mut plan.keeps_copy,
                format!("Keep the quantised copy ({})", size::show_rounded(format.memory.weight_bytes)),
            )
            .on_hover_text("It loads quickly, and the original can then be deleted");
        }
        ui.separator();
        costs(ui, model, format, &Plan { quant: self.copy.unwrap_or(plan.quant), ..plan.clone() }, session);
        Some(plan.clone())
    }
}

/// Lists the GGUF models that `source` has.
fn choose_file(ui: &mut Ui, choices: &[ModelChoice], source: &ModelSource, session: &Session) -> Option<Decision> {
    let (proposed, palette) = (propose_file(choices, session.budget()), Palette::of(ui));
    let mut decision = None;
    ui.add_space(4.0);
    ui.label(bold("File"));
    ScrollArea::vertical().max_height(320.0).show(ui, |ui| {
        for choice in choices {
            let (chosen, label) = match source {
                ModelSource::Hub(_) => (ModelSource::Hub(choice.name.clone()), choice.name.rsplit(':').next()),
                ModelSource::Folder(_) => {
                    (ModelSource::Folder(choice.name.clone()), choice.name.rsplit(['/', '\\']).next())
                }
            };
            let button =
                |ui: &mut Ui| ui.add_enabled(choice.is_supported, Button::new(label.unwrap_or_default())).clicked();
            let (is_clicked, ()) = widgets::sides(ui, button, |ui| {
                ui.weak(size::show_rounded(choice.bytes));
                if proposed == Some(choice) {
                    widgets::badge(ui, "Proposed", palette.good);
                } else if !choice.is_supported {
                    widgets::badge(ui, "Not supported", palette.weak);
                } else if session.budget().is_some_and(|budget| choice.bytes > budget) {
                    widgets::badge(ui, "Too large", palette.bad);
                }
            });
            if is_clicked {
                decision = Some(Decision::Open(chosen));
            }
        }
    });
    ui.add_space(8.0);
    let ((), cancels) = widgets::sides(ui, |_| {}, |ui| ui.button("Cancel").clicked());
    decision.or(cancels.then_some(Decision::Cancel))
}

fn refusal(fit: &Fit, session: &Session) -> Problem {
    let (Some(budget), Some(_)) = (session.budget(), session.gpu()) else {
        return Problem { cause: "No GPU was found.".into(), advice: "Install its driver, then start warpweft again." };
    };
    let least = fit.formats.last().map_or(0, |format| format.memory.total_bytes(SMALLEST_DEFAULT_CONTEXT));
    Problem {
        cause: format!(
            "It needs over {}, and the GPU has {} free.",
            size::show_rounded(least),
            size::show_rounded(budget)
        ),
        advice: "Choose a smaller model or another GPU, or close other programs and start warpweft again.",
    }
}

fn format_row(ui: &mut Ui, format: &Format, plan: &mut Plan, is_proposed: bool) {
    let (fits, palette) = (format.longest_context > 0, Palette::of(ui));
    let radio = |ui: &mut Ui| {
        if ui
            .add_enabled(fits, RadioButton::new(plan.quant == format.memory.quant, words::format(format.memory.quant)))
            .clicked()
        {
            plan.quant = format.memory.quant;
        }
        ui.label(aside(match format.memory.quant {
            Quant::None => "the weights as they are",
            Quant::Q8 => "answers almost as the original",
            Quant::Q4 => "smallest and fastest; a little less exact",
        }));
    };
    widgets::sides(ui, radio, |ui| {
        ui.weak(size::show_rounded(format.memory.weight_bytes));
        if is_proposed {
            widgets::badge(ui, "Proposed", palette.good);
        } else if !fits {
            widgets::badge(ui, "Too large", palette.bad);
        }
    });
}

fn context_slider(ui: &mut Ui, context: &mut usize, longest: usize) {
    let label = ui.label(bold("Context")).on_hover_text("How much of a conversation the model can see at once");
    ui.spacing_mut().slider_width = ui.available_width() - 130.0;
    let range = SMALLEST_DEFAULT_CONTEXT.min(longest)..=longest;
    *context = longest.min(*context);
    ui.add(Slider::new(context, range).logarithmic(true).suffix(" tokens")).labelled_by(label.id);
}

fn costs(ui: &mut Ui, model: &Inspection, format: &Format, plan: &Plan, session: &Session) {
    let needed = size::show_rounded(format.memory.total_bytes(plan.context));
    ui.label(match session.budget() {
        Some(budget) => format!("Takes about {needed} of the GPU's {}.", size::show_rounded(budget)),
        None => format!("Takes about {needed}. The GPU does not say how much it has."),
    });
    let entry = plan.source.entry();
    if !session.has_files(&plan.source, plan.quant) {
        let stored = model.weight_bytes.first().map_or(0, |(_, bytes)| *bytes);
        ui.label(format!(
            "Downloads about {}.",
            size::show_rounded(entry.map_or(stored, |entry| entry.download_bytes))
        ));
    }
    if entry.is_some_and(|entry| !entry.tried) {
        let caveat = "This family is tested on small checkpoints; these released weights have not been run yet.";
        ui.label(RichText::new(caveat).small().color(Palette::of(ui).warning));
    }
}
