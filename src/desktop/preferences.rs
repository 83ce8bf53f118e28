//! The settings that outlast a run.

use serde::{Deserialize, Serialize};

use super::models::Plan;
use super::storage::versioned::Versioned;
use crate::runtime::conversation::Style;
use crate::runtime::source::ModelSource;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Preferences {
    pub theme: Theme,
    /// The chosen GPU's name and back end. If that GPU is absent, the best one is used.
    pub gpu: Option<String>,
    /// The API's port; 0 takes any free one.
    pub port: u16,
    /// Whether the API is switched on. It follows from one model to the next.
    pub serves: bool,
    /// The size of everything in the window, as a factor.
    pub zoom: f32,
    pub last_model: Option<Plan>,
    /// The format and the context that were last chosen for each model.
    pub plans: Vec<Plan>,
    /// A new conversation starts with this style, which is the one that was last set in any.
    pub style: Style,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Theme {
    System,
    Light,
    Dark,
}

impl Default for Preferences {
    fn default() -> Self {
        Self {
            theme: Theme::System,
            gpu: None,
            port: 8080,
            serves: false,
            zoom: 1.0,
            last_model: None,
            plans: Vec::new(),
            style: Style::default(),
        }
    }
}

impl Preferences {
    pub fn remember(&mut self, plan: &Plan) {
        self.plans.retain(|earlier| earlier.source != plan.source);
        self.plans.push(plan.clone());
        self.last_model = Some(plan.clone());
    }

    pub fn plan_for(&self, source: &ModelSource) -> Option<&Plan> {
        self.plans.iter().chain(&self.last_model).find(|plan| plan.source == *source)
    }
}

impl Versioned for Preferences {
    /// Version 1 lacks `serves`, `zoom` and `plans`.
    const VERSION: u64 = 2;
}
