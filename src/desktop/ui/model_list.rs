//! The page on which a model is chosen, and downloads are deleted.

use std::path::{Path, PathBuf};

use eframe::egui::{Align, Color32, ComboBox, Label, Layout, ScrollArea, Sides, Ui};
use lucide_icons::Icon;

use super::hub::{self, Search};
use super::proposal::{Decision, Proposal};
use super::theme::Palette;
use super::widgets::{self, aside, bold, icon_button};
use super::{Page, View, dialogs, scrolling, words};
use crate::desktop::models::Plan;
use crate::desktop::problem::Problem;
use crate::desktop::session::{Session, gpu_label};
use crate::desktop::task::{Awaited, Task};
use crate::runtime::catalogue::{self, Entry};
use crate::runtime::fit::Fit;
use crate::runtime::size;
use crate::runtime::source::ModelSource;
use crate::runtime::store::{StoredKind, StoredModel};
use crate::{Inspection, Result};

pub struct ModelList {
    typed: String,
    typed_token: String,
    search: Option<Search>,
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
            typed_token: String::new(),
            search: None,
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
        scrolling::page(ui, ScrollArea::vertical().id_salt("models"), |ui| {
            widgets::column(ui, |ui| {
                ui.add_space(20.0);
                ui.heading("Models");
                gpu(ui, session);
                self.any_model(ui, session);
                hub::token(ui, &mut self.typed_token, session);
                if let Some(source) = self.search.as_mut().and_then(|search| search.show(ui, session)) {
                    self.propose(Ok(source), session);
                }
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
                Decision::Download(plan) => session.download(plan),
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
            let editor = ui.add(widgets::line_edit(&mut self.typed, "Words to search for, an id or a path"));
            widgets::is_submitted(ui, &editor.accessible_name("Model id or folder"))
        };
        let (is_submitted, (browses, browses_files, opens)) = widgets::sides(ui, field, |ui| {
            let browses = ui.add(widgets::button(Icon::FolderOpen, "Open a folder")).clicked();
            let browses_files = ui.add(widgets::button(Icon::File, "Open a GGUF file")).clicked();
            (browses, browses_files, ui.add_enabled(has_text, widgets::button(Icon::Search, "Look up")).clicked())
        });
        self.search.take_if(|_| self.typed.is_empty());
        if has_text && (opens || is_submitted) {
            match ModelSource::parse(&self.typed) {
                Err(_) if !self.typed.contains(['/', '\\']) => {
                    self.search = Some(Search::start(ui, self.typed.trim(), session))
                }
                source => self.propose(source, session),
            }
        }
        if browses {
            let dialog = dialogs::model_folder();
            self.folder_dialog = Some(Task::spawn(ui.ctx(), async move |_| dialog.await));
        }
        if browses_files {
            let dialog = dialogs::gguf_file();
            self.folder_dialog = Some(Task::spawn(ui.ctx(), async move |_| dialog.await));
        }
        if let Some(chosen) = self.folder_dialog.as_mut().and_then(Task::outcome).and_then(Result::transpose) {
            self.propose(chosen.and_then(|path| ModelSource::folder(&path)), session);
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
            let kind = match &kept.kind {
                StoredKind::Download => "Download".into(),
                StoredKind::UnfinishedDownload => "Partial download".into(),
                StoredKind::Copy { quant, .. } => format!("{} copy", words::format(*quant)),
                StoredKind::OtherApp(app) => format!("In {app}"),
                StoredKind::UnreadableCopy(reason) => reason.clone(),
            };
            let about = format!("{kind} · {} · {}", size::show_rounded(kept.bytes), kept.source.full_name());
            let name = format!("{} ({kind})", kept.source.name());
            card(ui, &kept.source.name(), &about, |ui| {
                if !matches!(kept.kind, StoredKind::UnreadableCopy(_)) && choose_button(ui, &name) {
                    self.proposal = Some(match kept.kind.clone() {
                        StoredKind::Copy { quant, itself } => {
                            Proposal::of_copy(kept.source.clone(), quant, itself, session)
                        }
                        _ => Proposal::new(kept.source.clone(), session),
                    });
                }
                if kept.check_deletable().is_ok() {
                    let (label, is_in_use) =
                        (format!("Delete {name}"), session.loading.is_some() || session.downloads.has(&kept.source));
                    let delete = ui.add_enabled(!is_in_use, icon_button(Icon::Trash2, &label));
                    if delete.on_disabled_hover_text("Not while it downloads, or while a model loads").clicked() {
                        self.deleting = Some(kept.clone());
                    }
                }
                if session.model.as_ref().is_some_and(|model| is_source_of(kept, &model.plan, session)) {
                    widgets::badge(ui, "Loaded", Palette::of(ui).link);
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
                marks(ui, &ModelSource::Hub(entry.id.clone()), session);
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

/// Whether `plan` is loaded from `kept`. A copy goes before its original.
fn is_source_of(kept: &StoredModel, plan: &Plan, session: &Session) -> bool {
    let providers = session.stored_models.iter().filter(|it| it.provides(&plan.source, plan.quant));
    providers.max_by_key(|it| matches!(it.kind, StoredKind::Copy { .. })) == Some(kept)
}

/// Says whether a model is loaded, on its way, or stored.
pub fn marks(ui: &mut Ui, source: &ModelSource, session: &Session) {
    let stored = || session.stored_models.iter().filter(|kept| kept.source == *source);
    let mark = if session.is_loaded(source) {
        "Loaded"
    } else if session.downloads.has(source) {
        "Downloading"
    } else if stored().any(|kept| kept.loadable().is_some()) {
        "Stored"
    } else if stored().next().is_some() {
        "Partly stored"
    } else {
        return;
    };
    widgets::badge(ui, mark, Palette::of(ui).link);
}

pub fn section(ui: &mut Ui, title: &str, note: &str) {
    ui.add_space(12.0);
    ui.horizontal(|ui| (ui.label(bold(title)), ui.label(aside(note))));
}

/// Shows one model's row. `buttons` are added from right to left.
pub fn card(ui: &mut Ui, name: &str, about: &str, buttons: impl FnOnce(&mut Ui)) {
    let text = |ui: &mut Ui| {
        ui.with_layout(Layout::top_down(Align::Min), |ui| {
            ui.spacing_mut().item_spacing.y = 4.0;
            ui.add(Label::new(bold(name)).truncate());
            ui.add(Label::new(aside(about)).truncate());
        });
    };
    widgets::card(ui).show(ui, |ui| Sides::new().height(36.0).shrink_left().show(ui, text, buttons));
}

pub fn choose_button(ui: &mut Ui, name: &str) -> bool {
    ui.button("Choose").accessible_name(format!("Choose {name}")).clicked()
}
