//! Finds the model that a request names among those that the operator offers. A name is never opened or fetched.

use std::sync::Arc;

use axum::http::StatusCode;

use super::Server;
use crate::embedding::Task;
use crate::printable::printable;
use crate::protocol::ApiError;
use crate::runtime::pool::Offer;
use crate::{Error, Result};

/// A model, or one of its LoRA adapters.
#[derive(Clone)]
pub struct Choice {
    pub offer: Arc<Offer>,
    pub adapter: Option<usize>,
}

impl Choice {
    pub fn name(&self) -> &str {
        self.adapter.map_or(&self.offer.name, |index| &self.offer.adapters[index])
    }

    fn check_task(self, wanted: Option<Task>) -> Result<Self> {
        let what = |task| match task {
            Task::Generate => "generates text",
            Task::Embed => "makes embeddings",
            Task::Rerank => "reranks documents",
        };
        let own = self.offer.description.task;
        let Some(wanted) = wanted.filter(|wanted| *wanted != own) else { return Ok(self) };
        let (name, own, wanted) = (printable(self.name()), what(own), what(wanted));
        Err(Error::invalid_param("model", format!("must be one that {wanted}, and {name} {own}")))
    }
}

impl Server {
    /// Lists the models, each followed by its LoRA adapters. This may block, as may the next two.
    pub(super) fn choices(&self, look_again: bool) -> Vec<Choice> {
        let with_adapters = |offer: Arc<Offer>| {
            let adapters = [None].into_iter().chain((0..offer.adapters.len()).map(Some));
            adapters.map(move |adapter| Choice { offer: offer.clone(), adapter })
        };
        self.pool.loader().offers(look_again).into_iter().flat_map(with_adapters).collect()
    }

    pub(super) fn find(&self, name: &str) -> Result<Choice, ApiError> {
        let among = |choices: &[Choice]| {
            let has_alias =
                |choice: &&Choice| choice.adapter.is_none() && choice.offer.aliases.iter().any(|it| it == name);
            // Ollama's clients add this tag to a name that has none, or leave it out.
            let untagged = |name: &str| name.strip_suffix(":latest").unwrap_or(name).to_lowercase();
            let exact = choices.iter().find(|choice| choice.name() == name).or_else(|| choices.iter().find(has_alias));
            exact.or_else(|| choices.iter().find(|choice| untagged(choice.name()) == untagged(name))).cloned()
        };
        if let Some(choice) = among(&self.choices(false)) {
            return Ok(choice);
        }
        let choices = self.choices(true);
        among(&choices).ok_or_else(|| {
            let message = format!("there is no model {:?}, only {}", printable(name), listed(&choices));
            ApiError::new(StatusCode::NOT_FOUND, message).with_code("model_not_found")
        })
    }

    /// Returns what answers for a request's `model`. It may be left out if only one model has the `task`.
    pub(super) fn choose(&self, requested: Option<&str>, task: Option<Task>) -> Result<Choice, ApiError> {
        let mut choices = self.choices(false);
        if let ([only], true) = (&choices[..], self.options.has_one_model) {
            return Ok(only.clone().check_task(task)?);
        }
        if let Some(name) = requested.filter(|name| !name.is_empty()) {
            return Ok(self.find(name)?.check_task(task)?);
        }
        choices.retain(|choice| choice.adapter.is_none() && choice.clone().check_task(task).is_ok());
        match &choices[..] {
            [only] => Ok(only.clone()),
            _ => {
                Err(Error::invalid_param("model", format!("is missing; the models for this are {}", listed(&choices)))
                    .into())
            }
        }
    }
}

fn listed(choices: &[Choice]) -> String {
    printable(format_args!("{:?}", Vec::from_iter(choices.iter().map(Choice::name))))
}
