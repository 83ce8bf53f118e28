//! The settings that outlast a run.

use serde::{Deserialize, Serialize};

use super::conversation::Style;
use super::models::Plan;
use super::storage::versioned::Versioned;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Preferences {
    pub theme: Theme,
    /// The chosen GPU's name and back end. If that GPU is absent, the best one is used.
    pub gpu: Option<String>,
    /// The API's port; 0 takes any free one.
    pub port: u16,
    pub last_model: Option<Plan>,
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
        Self { theme: Theme::System, gpu: None, port: 8080, last_model: None, style: Style::default() }
    }
}

impl Versioned for Preferences {
    const VERSION: u64 = 1;
}
