//! No sequence of edits, regenerations, stops, deletions and reloads in two tabs loses a finished turn.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use proptest::sample::Index;

use super::*;
use crate::chat::testing::seeded;

#[derive(Clone, Debug)]
enum Step {
    Send,
    Edit(Index),
    Regenerate(Index),
    ShowVersion(Index),
    Token,
    End(Ending),
    Delete(Index),
    Clear,
    /// The tab hears of the other's change.
    Refresh,
    Reload,
}

fn steps() -> impl Strategy<Value = Step> {
    prop_oneof![
        4 => Just(Step::Send),
        2 => any::<Index>().prop_map(Step::Edit),
        2 => any::<Index>().prop_map(Step::Regenerate),
        2 => any::<Index>().prop_map(Step::ShowVersion),
        4 => Just(Step::Token),
        6 => prop_oneof![Just(Ending::Complete), Just(Ending::Stopped), Just(Ending::Refused)].prop_map(Step::End),
        2 => any::<Index>().prop_map(Step::Delete),
        1 => Just(Step::Clear),
        1 => Just(Step::Refresh),
        2 => Just(Step::Reload),
    ]
}

struct Tab {
    conversation: Conversation,
    replying_to: Option<String>,
}

/// The stored record, and what the user may expect to find in it.
struct World {
    stored: String,
    finished: BTreeMap<String, (Question, Answer)>,
    /// The turns that a tab deleted while it had them.
    deleted: BTreeSet<String>,
}

impl World {
    fn read(&self) -> Conversation {
        Conversation::from_json(&self.stored).unwrap()
    }

    fn take(&mut self, step: Step, tab: &mut Tab, now: i64) {
        let Tab { conversation, replying_to } = tab;
        let before: Vec<_> = conversation.turns().to_vec();
        let pick = |index: Index| (!before.is_empty()).then(|| index.get(&before));
        let typed = question(&format!("asked at {now}"));
        match step {
            Step::Send => *replying_to = Some(conversation.ask(typed, None, now)),
            Step::Edit(index) => *replying_to = pick(index).map(|old| conversation.ask(typed, Some(&old.id), now)),
            Step::Regenerate(index) => {
                *replying_to = pick(index).map(|old| conversation.ask(old.question.clone(), Some(&old.id), now));
            }
            Step::ShowVersion(index) => conversation.show_version(pick(index).map_or("", |turn| &turn.id), now),
            Step::Token => {
                if let Some(answer) = replying_to.as_ref().and_then(|id| conversation.answer_mut(id)) {
                    answer.text += &now.to_string();
                }
            }
            Step::End(ending) => {
                let Some(id) = replying_to.take().filter(|id| conversation.turn(id).is_some()) else { return };
                conversation.answer_mut(&id).unwrap().ending = ending;
                let Turn { question, answer, .. } = conversation.turn(&id).unwrap().clone();
                self.finished.insert(id, (question, answer));
            }
            Step::Delete(index) => conversation.delete(pick(index).map_or("", |turn| &turn.id), now),
            Step::Clear => conversation.clear(now),
            Step::Refresh => return conversation.merge(&self.read()),
            Step::Reload => return *tab = Tab { conversation: self.read(), replying_to: None },
        }
        self.deleted.extend(before.into_iter().map(|turn| turn.id).filter(|id| conversation.turn(id).is_none()));
        conversation.merge(&self.read());
        self.stored = conversation.to_json();
    }
}

proptest! {
    #![proptest_config(seeded())]

    /// The clock jumps back and forth, and the tabs often read the same time.
    #[test]
    fn no_finished_turn_is_lost(script in prop::collection::vec((0..2_usize, steps(), 0..20_i64), 0..40)) {
        let start = Conversation::new(Style::default(), 0);
        let mut world = World { stored: start.to_json(), finished: BTreeMap::new(), deleted: BTreeSet::new() };
        let mut tabs = [(); 2].map(|()| Tab { conversation: start.clone(), replying_to: None });
        for (tab, step, now) in script {
            let is_deletion = matches!(step, Step::Delete(_) | Step::Clear);
            let deleted_before = world.deleted.len();
            world.take(step, &mut tabs[tab], now);
            prop_assert!(is_deletion || world.deleted.len() == deleted_before);
            let stored = world.read();
            for (id, (question, answer)) in world.finished.iter().filter(|(id, _)| !world.deleted.contains(*id)) {
                prop_assert_eq!(stored.turn(id).map(|it| (&it.question, &it.answer)), Some((question, answer)));
            }
        }

        let [Tab { conversation: mut left, .. }, Tab { conversation: mut right, .. }] = tabs;
        let left_alone = left.clone();
        left.merge(&right);
        right.merge(&left_alone);
        prop_assert_eq!(left.turns(), right.turns());
        for turn in right.turns() {
            left.show_version(&turn.id, 0);
            prop_assert!(left.branch().contains(&turn));
        }
    }
}
