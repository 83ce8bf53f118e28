//! A conversation as the apps keep it.
//!
//! Its turns form a tree. Regenerating a reply or editing a question adds a sibling, so neither loses anything; what
//! is shown, and what the model sees, is the branch that ends at the current turn. Two copies of a conversation can be
//! [merged](Conversation::merge), so two tabs lose nothing either.
//!
//! Nothing here reads a clock or a file. Every time is in milliseconds since 1970, and comes from the caller.

#[cfg(feature = "markdown")]
mod export;
mod json;
mod merge;
mod messages;
#[cfg(test)]
mod tests;
mod turn;
mod version_1;

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Serialize};
#[cfg_attr(not(feature = "desktop"), allow(unused_imports))]
pub use turn::{Answer, Attachment, Ending, Question, SamplingChoice, Style, Turn};

use crate::Sampling;

const LONGEST_TITLE_CHARS: usize = 80;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Conversation {
    pub id: String,
    /// The title is empty until the first question, or until the user gives one.
    title: String,
    /// When the last question was asked.
    pub updated: i64,
    style: Style,
    /// The question that is typed and not yet sent.
    draft: Question,
    /// The turns of every branch, the oldest first. A parent is always older than its children.
    turns: Vec<Turn>,
    /// The id of the last turn that is shown.
    current: Option<String>,
    /// The id of each deleted turn, with the revision that was deleted. These keep a stale copy from bringing it back.
    #[serde(default)]
    deleted: BTreeMap<String, u32>,
    #[serde(default)]
    changed: ChangeTimes,
}

/// When each of these parts was last set. Of two copies, the later change wins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ChangeTimes {
    title: i64,
    style: i64,
    draft: i64,
    current: i64,
}

/// Moves `time` to `now`, and in any case forwards, since a clock can be set back.
fn advance(time: &mut i64, now: i64) {
    *time = now.max(time.saturating_add(1));
}

/// Returns the time that the methods of a conversation take.
#[cfg(not(target_arch = "wasm32"))]
pub fn now() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

fn random_id() -> String {
    format!("{:016x}", Sampling::random_seed())
}

impl Conversation {
    pub fn new(style: Style, now: i64) -> Self {
        let changed = ChangeTimes { style: now, ..ChangeTimes::default() };
        Self { id: random_id(), style, updated: now, changed, ..Self::default() }
    }

    /// Whether the conversation has nothing worth listing.
    pub fn is_blank(&self) -> bool {
        self.turns.is_empty() && self.draft.is_empty()
    }

    pub fn title(&self) -> &str {
        if self.title.is_empty() { "Untitled" } else { &self.title }
    }

    pub fn rename(&mut self, title: &str, now: i64) {
        let words = title.split_whitespace().flat_map(|word| [" ", word]).skip(1);
        self.title = words.flat_map(str::chars).take(LONGEST_TITLE_CHARS).collect();
        advance(&mut self.changed.title, now);
    }

    pub fn style(&self) -> &Style {
        &self.style
    }

    pub fn set_style(&mut self, style: Style, now: i64) {
        if style != self.style {
            self.style = style;
            advance(&mut self.changed.style, now);
        }
    }

    pub fn draft(&self) -> &Question {
        &self.draft
    }

    pub fn set_draft(&mut self, draft: Question, now: i64) {
        if draft != self.draft {
            self.draft = draft;
            advance(&mut self.changed.draft, now);
        }
    }

    pub fn turns(&self) -> &[Turn] {
        &self.turns
    }

    pub fn turn(&self, id: &str) -> Option<&Turn> {
        self.turns.iter().rfind(|turn| turn.id == id)
    }

    pub fn answer_mut(&mut self, id: &str) -> Option<&mut Answer> {
        self.turns.iter_mut().rfind(|turn| turn.id == id).map(|turn| &mut turn.answer)
    }

    pub fn last_turn(&self) -> Option<&Turn> {
        self.turn(self.current.as_ref()?)
    }

    /// Returns the turns that are shown, the oldest first.
    pub fn branch(&self) -> Vec<&Turn> {
        self.branch_to(self.current.as_deref())
    }

    /// Returns the turns that stand in the place of this one, itself included, the oldest first.
    pub fn versions(&self, id: &str) -> Vec<&Turn> {
        let Some(turn) = self.turn(id) else { return Vec::new() };
        self.turns.iter().filter(|other| other.parent == turn.parent).collect()
    }

    /// Switches to this turn and the latest of what followed it.
    pub fn show_version(&mut self, id: &str, now: i64) {
        if self.turn(id).is_some() {
            self.current = self.latest_after(Some(id));
            advance(&mut self.changed.current, now);
        }
    }

    /// Adds a turn with no answer yet, `instead_of` another or else at the end, and returns its id.
    pub fn ask(&mut self, question: Question, instead_of: Option<&str>, now: i64) -> String {
        if self.title.is_empty() {
            self.rename(question.first_line(), now);
        }
        let (id, parent) = (random_id(), self.parent_of_new_turn(instead_of).map(String::from));
        let mut created = self.turns.last().map_or(0, |newest| newest.created);
        advance(&mut created, now);
        self.turns.push(Turn { id: id.clone(), parent, created, revision: 0, question, answer: Answer::default() });
        self.current = Some(id.clone());
        advance(&mut self.changed.current, now);
        advance(&mut self.updated, now);
        id
    }

    /// Deletes a turn and all that followed it. If it was shown, the latest version that is left takes its place.
    pub fn delete(&mut self, id: &str, now: i64) {
        let Some(parent) = self.turn(id).map(|turn| turn.parent.clone()) else { return };
        let mut gone = HashSet::new();
        self.turns.retain(|turn| {
            let goes = turn.id == id || turn.parent.as_ref().is_some_and(|parent| gone.contains(parent));
            if goes {
                gone.insert(turn.id.clone());
                self.deleted.insert(turn.id.clone(), turn.revision);
            }
            !goes
        });
        if self.last_turn().is_none() {
            self.current = self.latest_after(parent.as_deref());
            advance(&mut self.changed.current, now);
        }
    }

    /// Deletes all that this copy holds. Only ids are left, and a merge keeps what another copy has added meanwhile.
    pub fn clear(&mut self, now: i64) {
        self.deleted.extend(self.turns.drain(..).map(|turn| (turn.id, turn.revision)));
        self.current = None;
        self.set_draft(Question::default(), now);
    }

    fn parent_of_new_turn(&self, instead_of: Option<&str>) -> Option<&str> {
        instead_of.and_then(|id| self.turn(id)).map_or(&self.current, |turn| &turn.parent).as_deref()
    }

    fn branch_to(&self, last: Option<&str>) -> Vec<&Turn> {
        let (mut wanted, mut branch) = (last, Vec::new());
        for turn in self.turns.iter().rev() {
            if wanted == Some(&turn.id) {
                wanted = turn.parent.as_deref();
                branch.push(turn);
            }
        }
        branch.reverse();
        branch
    }

    /// Follows the latest child from `start`, or from the root, and returns the id of the turn where that ends.
    fn latest_after(&self, start: Option<&str>) -> Option<String> {
        let latest_children: HashMap<_, _> = self.turns.iter().map(|it| (it.parent.as_deref(), &*it.id)).collect();
        let mut last = start;
        while let Some(child) = latest_children.get(&last) {
            last = Some(child);
        }
        last.map(String::from)
    }
}
