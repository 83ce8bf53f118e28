//! Turns the reasoning effort that a client asks for into the nearest level that the model knows.

use crate::chat::Conversation;

/// The template variable that holds the level.
pub const EFFORT: &str = "reasoning_effort";

/// The levels that clients send, from the least to the most.
pub const LEVELS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// The levels that a model knows. The default has none, and changes no effort.
#[derive(Debug, Default)]
pub struct EffortLevels(pub Vec<&'static str>);

impl EffortLevels {
    /// Replaces a level that the model does not know. A word that is no level at all is left for the template to judge.
    pub fn fit(&self, conversation: &mut Conversation) {
        let rank = |level: &str| LEVELS.iter().position(|known| *known == level);
        let Some(effort) = conversation.variables.get_mut(EFFORT) else { return };
        let Some(wanted) = effort.as_str().and_then(rank) else { return };
        // Any level but `none` asks for some reasoning. Of two that are equally near, the higher one counts.
        let known = self.0.iter().rev().filter_map(|level| rank(level)).filter(|rank| *rank > 0 || wanted == 0);
        if let Some(nearest) = known.min_by_key(|rank| rank.abs_diff(wanted)) {
            *effort = LEVELS[nearest].into();
        }
    }
}
