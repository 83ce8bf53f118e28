//! The parts of the models' page that are about the hub: the results of a search, and the token.

use eframe::egui::{CollapsingHeader, Ui};

use super::model_list::{card, choose_button, marks, section};
use super::widgets::{self, aside};
use super::words;
use crate::desktop::session::Session;
use crate::desktop::task::Awaited;
use crate::runtime::search::Found;
use crate::runtime::source::ModelSource;

const MOST_RESULTS: usize = 20;

pub struct Search {
    words: String,
    found: Awaited<Vec<Found>>,
}

impl Search {
    pub fn start(ui: &Ui, words: &str, session: &Session) -> Self {
        let (store, query) = (session.store.clone(), words.to_owned());
        Self { words: words.into(), found: Awaited::spawn(ui.ctx(), async move || store.search(&query)) }
    }

    /// Returns the model that the user has chosen.
    pub fn show(&mut self, ui: &mut Ui, session: &Session) -> Option<ModelSource> {
        section(ui, "On Hugging Face", &format!("models for “{}” that can be run here", self.words));
        let mut chosen = None;
        match self.found.get() {
            None => drop(ui.weak("Searching…")),
            Some(Err(error)) => drop(widgets::problem(ui, &error.into(), false)),
            Some(Ok(found)) if found.is_empty() => {
                widgets::announce(&ui.weak("No model of a supported family has that name."))
            }
            Some(Ok(found)) => {
                for model in found.iter().take(MOST_RESULTS) {
                    let source = ModelSource::Hub(model.id.clone());
                    card(ui, &model.id, &about(model), |ui| {
                        if choose_button(ui, &model.id) {
                            chosen = Some(source.clone());
                        }
                        marks(ui, &source, session);
                    });
                }
            }
        }
        chosen
    }
}

fn about(model: &Found) -> String {
    words::dotted([
        model.parameters.map(|count| format!("{:.1} billion parameters", count as f64 / 1e9)),
        model.is_gguf.then(|| "GGUF".into()),
        Some(words::count(model.downloads as usize, "download")),
        model.is_gated.then(|| "needs a token".into()),
    ])
}

/// Lets the user give a token, or take it back. `typed` is the token as typed so far.
pub fn token(ui: &mut Ui, typed: &mut String, session: &mut Session) {
    let has_token = session.store.has_token();
    let heading = if has_token { "Hugging Face token: set" } else { "Hugging Face token, for gated models" };
    CollapsingHeader::new(aside(heading)).id_salt("token").show(ui, |ui| {
        let has_text = !typed.trim().is_empty();
        let field = |ui: &mut Ui| {
            let editor = ui.add(widgets::line_edit(typed, "hf_…").password(true));
            widgets::is_submitted(ui, &editor.accessible_name("Token"))
        };
        let (is_submitted, (saves, forgets)) = widgets::sides(ui, field, |ui| {
            let forgets = has_token && ui.button("Forget the token").clicked();
            (ui.add_enabled(has_text, widgets::main_button("Save the token")).clicked(), forgets)
        });
        ui.label(aside(
            "It is saved in Hugging Face's own token file, which other programs share, and sent only to the hub.",
        ));
        if forgets || saves || (is_submitted && has_text) {
            let token = std::mem::take(typed);
            session.store.set_token(if forgets { "" } else { &token }).unwrap_or_else(|error| session.report(error));
        }
    });
}
