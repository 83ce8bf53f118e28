//! Joins two copies of a conversation that have changed apart, as in two tabs.

use std::collections::{HashMap, HashSet};

use super::{Answer, Conversation, Ending, Turn};

impl Conversation {
    /// Takes in what `other` has and this copy lacks. Copies that have merged with one another have the same turns,
    /// whatever the order of the merges.
    ///
    /// A deletion removes only the turns that its copy had. If the other copy has continued from one of them, the
    /// new turns stay, and so do those that lead to them.
    pub fn merge(&mut self, other: &Self) {
        if other.changed.title > self.changed.title {
            (self.title, self.changed.title) = (other.title.clone(), other.changed.title);
        }
        if other.changed.style > self.changed.style {
            (self.style, self.changed.style) = (other.style.clone(), other.changed.style);
        }
        if other.changed.draft > self.changed.draft {
            (self.draft, self.changed.draft) = (other.draft.clone(), other.changed.draft);
        }
        if other.changed.current > self.changed.current {
            (self.current, self.changed.current) = (other.current.clone(), other.changed.current);
        }
        self.updated = self.updated.max(other.updated);
        for (id, revision) in &other.deleted {
            let known = self.deleted.entry(id.clone()).or_default();
            *known = (*known).max(*revision);
        }
        self.add_turns(&other.turns);
        self.apply_deletions();
        // The shown branch always runs to its end, so that the next question does not hide a turn.
        self.current = self.latest_after(self.last_turn().map(|turn| &*turn.id));
    }

    /// Takes in a copy that the user has asked for, as by opening a file. Its turns return even if they were deleted.
    pub fn restore(&mut self, other: &Self) {
        let mut other = Self { deleted: Default::default(), ..other.clone() };
        for turn in &mut other.turns {
            let deleted = self.deleted.get(&turn.id);
            turn.revision = deleted.map_or(0, |revision| revision.saturating_add(1)).max(turn.revision);
        }
        self.merge(&other);
    }

    fn add_turns(&mut self, turns: &[Turn]) {
        let places: HashMap<_, _> = self.turns.iter().enumerate().map(|(place, it)| (it.id.clone(), place)).collect();
        for theirs in turns {
            let Some(place) = places.get(&theirs.id) else {
                self.turns.push(theirs.clone());
                continue;
            };
            let ours = &mut self.turns[*place];
            ours.revision = ours.revision.max(theirs.revision);
            if progress(&theirs.answer) > progress(&ours.answer) {
                ours.answer = theirs.answer.clone();
            }
        }
        self.turns.sort_by(|a, b| (a.created, &a.id).cmp(&(b.created, &b.id)));
    }

    fn apply_deletions(&mut self) {
        let (mut kept, mut needed_parents) = (Vec::new(), HashSet::new());
        for mut turn in std::mem::take(&mut self.turns).into_iter().rev() {
            if let Some(deleted) = self.deleted.get(&turn.id).filter(|deleted| **deleted >= turn.revision) {
                if !needed_parents.contains(&turn.id) {
                    continue;
                }
                turn.revision = deleted.saturating_add(1);
            }
            needed_parents.extend(turn.parent.clone());
            kept.push(turn);
        }
        // Two files may disagree about a turn's parent or its age. Such a turn becomes a root rather than be hidden.
        let mut earlier = HashSet::new();
        for mut turn in kept.into_iter().rev() {
            turn.parent.take_if(|parent| !earlier.contains(parent));
            earlier.insert(turn.id.clone());
            self.turns.push(turn);
        }
    }
}

/// Orders the states of one answer. Only one tab writes it, and it only grows.
fn progress(answer: &Answer) -> (usize, bool, usize) {
    (answer.reasoning.len() + answer.text.len(), answer.ending != Ending::Unfinished, answer.tokens)
}
