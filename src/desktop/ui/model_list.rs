//! The page on which a model is chosen, and downloads are deleted.

use std::path::{Path, PathBuf};

use eframe::egui::{Align, Color32, ComboBox, Label, Layout, ScrollArea, Sides, Ui};
use lucide_icons::Icon;

use super::proposal::{Decision, Proposal};
use super::theme::Palette;
use super::widgets::{self, aside, bold, icon_button};
use super::{Page, View, dialogs, words};
use crate::desktop::models::{StoredKind, StoredModel};
use crate::desktop::problem::Problem;
use crate::desktop::session::{Session, gpu_label};
use crate::desktop::task::{Awaited, Task};
use crate::runtime::catalogue::{self, Entry};
use crate::runtime::fit::Fit;
use crate::runtime::size;
use crate::runtime::source::ModelSource;
use crate::{Inspection, Result};

pub struct ModelList {
    typed: String,
    catalogue: Vec<(&'static Entry, Awaited<Inspection>)>,
    folder_dialog: Option<Task<Option<PathBuf>>>,
    proposal: Option<Proposal>,
    deleting: Option<StoredModel>,
}

impl ModelList {
    pub fn new(session: &Session) -> Self {
        let catalogue =
            catalogue::entries().iter().map(|entry| (entry, session.preview(ModelSource::Hub(entry.id.clone()))));
        Self {
            typed: String::new(),
            catalogue: catalogue.collect(),
            folder_dialog: None,
            proposal: None,
            deleting: None,
        }
    }

    pub fn open_folder(&mut self, folder: &Path, session: &mut Session) {
        self.propose(ModelSource::folder(folder), session);
    }

    pub fn show(&mut self, ui: &mut Ui, session: &mut Session, view: &mut View) {
        ScrollArea::vertical().id_salt("models").auto_shrink(false).show(ui, |ui| {
            widgets::column(ui, |ui| {
                ui.add_space(20.0);
                ui.heading("Models");
                gpu(ui, session);
                self.any_model(ui, session);
                self.stored_models(ui, session);
                self.catalogue(ui, session);
                ui.add_space(20.0);
            });
        });
        if let Some(decision) = self.proposal.as_mut().and_then(|proposal| proposal.show(ui.ctx(), session)) {
            self.proposal = None;
            match decision {
                Decision::Load(plan) => {
                    session.load(plan);
                    view.page = Page::Chat;
                }
                Decision::Open(source) => self.proposal = Some(Proposal::new(source, session)),
                Decision::Cancel => session.refresh_stored_models(),
            }
        }
        self.confirm_deletion(ui, session);
    }

    fn propose(&mut self, source: Result<ModelSource>, session: &mut Session) {
        match source {
            Ok(source) => self.proposal = Some(Proposal::new(source, session)),
            Err(error) => session.report(error),
        }
    }

    fn any_model(&mut self, ui: &mut Ui, session: &mut Session) {
        let has_text = !self.typed.trim().is_empty();
        let field = |ui: &mut Ui| {
            let editor = ui.add(widgets::line_edit(&mut self.typed, "A Hugging Face id, or a path"));
            widgets::is_submitted(ui, &editor.accessible_name("Model id or folder"))
        };
        let (is_submitted, (browses, browses_files, opens)) = widgets::sides(ui, field, |ui| {
            let browses = ui.add(widgets::button(Icon::FolderOpen, "Open a folder")).clicked();
            let browses_files = ui.add(widgets::button(Icon::File, "Open a GGUF file")).clicked();
            (browses, browses_files, ui.add_enabled(has_text, widgets::button(Icon::Search, "Look up")).clicked())
        });
        if has_text && (opens || is_submitted) {
            self.propose(ModelSource::parse(&self.typed), session);
        }
        if browses {
            let dialog = dialogs::model_folder();
            self.folder_dialog = Some(Task::spawn(ui.ctx(), async move |_| Ok(dialog.await)));
        }
        if browses_files {
            let dialog = dialogs::gguf_file();
            self.folder_dialog = Some(Task::spawn(ui.ctx(), async move |_| Ok(dialog.await)));
        }
        if let Some(Ok(Some(folder))) = self.folder_dialog.as_mut().and_then(Task::outcome) {
            self.open_folder(&folder, session);
        }
    }

    fn stored_models(&mut self, ui: &mut Ui, session: &Session) {
        if !session.stored_models.is_empty() {
            section(
                ui,
                "On this computer",
                &size::show_rounded(session.stored_models.iter().map(|kept| kept.bytes).sum()),
            );
        }
        for kept in &session.stored_models {
            let (kind, source) = match &kept.kind {
                StoredKind::Download => ("Download".into(), Some(&kept.source)),
                StoredKind::UnfinishedDownload => ("Partial download".into(), Some(&kept.source)),
                StoredKind::Copy { quant, itself } => (format!("{} copy", words::format(*quant)), Some(itself)),
                StoredKind::UnreadableCopy(reason) => (reason.clone(), None),
            };
            let about = format!("{kind} · {} · {}", size::show_rounded(kept.bytes), kept.source.location());
            let name = format!("{} ({kind})", kept.source.name());
            card(ui, &kept.source.name(), &about, |ui| {
                if let Some(source) = source
                    && choose_button(ui, &name)
                {
                    self.proposal = Some(Proposal::new(source.clone(), session));
                }
                let label = format!("Delete {name}");
                let delete = ui.add_enabled(session.loading.is_none(), icon_button(Icon::Trash2, &label));
                if delete.on_disabled_hover_text("Not while a model is loading").clicked() {
                    self.deleting = Some(kept.clone());
                }
            });
        }
    }

    fn catalogue(&mut self, ui: &mut Ui, session: &Session) {
        section(ui, "Catalogue", "from Hugging Face");
        for (entry, inspection) in &mut self.catalogue {
            let about = format!("{} · {}", size::show_rounded(entry.download_bytes), entry.about);
            card(ui, &entry.name, &about, |ui| {
                if choose_button(ui, &entry.name) {
                    self.proposal = Some(Proposal::new(ModelSource::Hub(entry.id.clone()), session));
                }
                if let (Some(Ok(model)), Some(_)) = (inspection.get(), session.gpu()) {
                    let (verdict, colour) = verdict(model, session.budget(), Palette::of(ui));
                    widgets::badge(ui, &verdict, colour);
                }
            });
        }
    }

    fn confirm_deletion(&mut self, ui: &Ui, session: &mut Session) {
        let Some(kept) = &self.deleting else { return };
        let consequence = match kept.kind {
            StoredKind::Download | StoredKind::UnfinishedDownload => {
                "Other programs that use the Hugging Face cache lose it too. Quantised copies stay, and still load."
            }
            _ => "It can be made again from the original.",
        };
        let question = format!("Delete {} of {}?", size::show_rounded(kept.bytes), kept.source.name());
        if let Some(deletes) = widgets::confirm(ui.ctx(), &question, consequence, "Delete for good")
            && let Some(kept) = self.deleting.take().filter(|_| deletes)
        {
            session.delete(kept);
        }
    }
}

fn gpu(ui: &mut Ui, session: &mut Session) {
    let Some(gpus) = &session.gpus else {
        ui.weak("Looking for a GPU…");
        return;
    };
    let Some(current) = session.gpu() else {
        let advice = "Install your GPU's driver (on Linux, its Vulkan driver), then start warpweft again.";
        widgets::problem(ui, &Problem { cause: "No GPU was found, so no model can be loaded.".into(), advice }, false);
        return;
    };
    let mut chosen = None;
    ui.horizontal_wrapped(|ui| {
        let picker = ComboBox::from_id_salt("gpu").selected_text(&current.name).show_ui(ui, |ui| {
            for gpu in gpus {
                if ui.selectable_label(gpu.index == current.index, gpu_label(gpu)).clicked() {
                    chosen = Some(gpu_label(gpu));
                }
            }
        });
        picker.response.accessible_name("GPU");
        ui.weak(
            session
                .budget()
                .map_or("Its free memory is unknown".into(), |it| format!("{} free", size::show_rounded(it))),
        );
        if current.software {
            widgets::badge(ui, "Runs on the CPU, slowly", Palette::of(ui).warning);
        }
    });
    if chosen.is_some() {
        session.preferences.gpu = chosen;
    }
}

fn verdict(model: &Inspection, budget: Option<u64>, palette: &Palette) -> (String, Color32) {
    let Some(choice) = Fit::new(model, budget).proposal else { return ("Too large for this GPU".into(), palette.bad) };
    match model.plans.iter().find(|plan| plan.quant == choice.quant) {
        Some(memory) if budget.is_none() => {
            (format!("Needs {}", size::show_rounded(memory.total_bytes(choice.context))), palette.weak)
        }
        _ => (format!("Fits at {}", words::format(choice.quant)), palette.good),
    }
}

fn section(ui: &mut Ui, title: &str, note: &str) {
    ui.add_space(12.0);
    ui.horizontal(|ui| (ui.label(bold(title)), ui.label(aside(note))));
}

/// Shows one model's row. `buttons` are added from right to left.
fn card(ui: &mut Ui, name: &str, about: &str, buttons: impl FnOnce(&mut Ui)) {
    let text = |ui: &mut Ui| {
        ui.with_layout(Layout::top_down(Align::Min), |ui| {
            ui.spacing_mut().item_spacing.y = 4.0;
            ui.add(Label::new(bold(name)).truncate());
            ui.add(Label::new(aside(about)).truncate());
        });
    };
    widgets::card(ui).show(ui, |ui| Sides::new().height(36.0).shrink_left().show(ui, text, buttons));
}

fn choose_button(ui: &mut Ui, name: &str) -> bool {
    ui.button("Choose").accessible_name(format!("Choose {name}")).clicked()
}
