//! The policy against a simulated pool, whose work ends in any order.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use proptest::prelude::*;

use super::policy::{Action, Policy, Ticket};
use crate::protocol::ollama::KeepAlive;
use crate::weights::seeded;

const MINUTE: Duration = Duration::from_secs(60);

/// A model's name is its index in `sizes`.
struct Simulation {
    policy: Policy,
    sizes: Vec<u64>,
    max_loaded: usize,
    now: Instant,
    /// The plans, loads and unloads that have not ended.
    work: Vec<Action>,
    /// The models that hold memory, each with whether it can answer.
    memory: BTreeMap<String, bool>,
    waiting: BTreeMap<Ticket, String>,
    running: BTreeMap<Ticket, String>,
}

impl Simulation {
    fn new(sizes: &[u64], budget: u64, max_loaded: usize) -> Self {
        let mut policy = Policy::new(max_loaded);
        policy.budget = budget;
        let (work, memory, waiting, running) = Default::default();
        Self { policy, sizes: sizes.into(), max_loaded, now: Instant::now(), work, memory, waiting, running }
    }

    fn size(&self, name: &str) -> u64 {
        self.sizes[name.parse::<usize>().unwrap()]
    }

    /// Lets some time pass, carries the policy's actions out, and checks what must always hold.
    fn advance(&mut self, time: Duration) {
        self.now += time + Duration::from_millis(1);
        for action in self.policy.advance(self.now) {
            match &action {
                Action::Admit(ticket, name) => {
                    assert!(self.memory[name], "{name} cannot answer");
                    self.running.insert(*ticket, self.waiting.remove(ticket).unwrap());
                    continue;
                }
                Action::Discard => continue,
                Action::Plan(_) => {}
                Action::Load(name) => assert_eq!(self.memory.insert(name.clone(), false), None),
                Action::Unload(name) => {
                    assert!(!self.running.values().any(|model| model == name), "{name} is in mid-reply");
                    assert_eq!(self.memory.insert(name.clone(), false), Some(true));
                }
            }
            self.work.push(action);
        }
        assert!(self.memory.keys().map(|name| self.size(name)).sum::<u64>() <= self.policy.budget);
        assert!(self.memory.len() <= self.max_loaded);
    }

    fn ask(&mut self, model: usize, keep_alive: Option<KeepAlive>) -> Ticket {
        let name = (model % self.sizes.len()).to_string();
        let ticket = self.policy.request(&name, keep_alive);
        self.waiting.insert(ticket, name);
        self.advance(Duration::ZERO);
        ticket
    }

    fn finish(&mut self, ticket: Ticket) {
        self.waiting.remove(&ticket);
        self.running.remove(&ticket);
        self.policy.finish(ticket, self.now);
        self.advance(Duration::ZERO);
    }

    fn end_work(&mut self, index: usize, succeeds: bool) {
        match self.work.remove(index) {
            Action::Unload(name) => {
                self.memory.remove(&name);
                self.policy.unloaded(&name);
            }
            Action::Plan(name) | Action::Load(name) if !succeeds => {
                self.memory.remove(&name);
                for ticket in self.policy.failed() {
                    assert_eq!(self.waiting.remove(&ticket).as_ref(), Some(&name));
                }
            }
            Action::Plan(name) => self.policy.planned(self.size(&name)),
            Action::Load(name) => {
                self.memory.insert(name, true);
                self.policy.loaded(KeepAlive::For(MINUTE), self.now);
            }
            other => panic!("{other:?} is no work"),
        }
        self.advance(Duration::ZERO);
    }

    fn end_all_work(&mut self) {
        while !self.work.is_empty() {
            self.end_work(0, true);
        }
    }

    fn answer(&mut self, model: usize, keep_alive: Option<KeepAlive>) {
        let ticket = self.ask(model, keep_alive);
        self.end_all_work();
        assert!(self.running.contains_key(&ticket));
        self.finish(ticket);
        self.end_all_work();
    }

    fn loaded(&self) -> Vec<&str> {
        self.memory.keys().map(String::as_str).collect()
    }
}

#[test]
fn the_least_recently_used_idle_model_makes_way() {
    let mut pool = Simulation::new(&[4, 4, 4], 9, 9);
    for model in [0, 1, 0, 2] {
        pool.answer(model, None);
    }
    assert_eq!(pool.loaded(), ["0", "2"]);
    pool.ask(0, None);
    pool.answer(2, None);
    pool.answer(1, None);
    assert_eq!(pool.loaded(), ["0", "1"]);
}

#[test]
fn a_small_model_stays_if_a_large_one_has_to_go_anyway() {
    let mut pool = Simulation::new(&[1, 8, 8], 9, 9);
    for model in [0, 1, 2] {
        pool.answer(model, None);
    }
    assert_eq!(pool.loaded(), ["0", "2"]);
}

#[test]
fn the_last_keep_alive_counts_from_the_end_of_a_request() {
    let mut pool = Simulation::new(&[1, 1, 1], 9, 9);
    pool.answer(0, Some(KeepAlive::Forever));
    pool.answer(0, None);
    pool.answer(1, Some(KeepAlive::NONE));
    let long = pool.ask(2, None);
    pool.end_all_work();
    pool.advance(9 * MINUTE);
    pool.finish(long);
    for (time, loaded) in [(MINUTE / 2, &["0", "2"][..]), (MINUTE / 2, &["0"])] {
        pool.advance(time);
        pool.end_all_work();
        assert_eq!(pool.loaded(), loaded);
    }
    assert_eq!(pool.policy.next_expiry(pool.now), None);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn limits_hold_no_reply_is_cut_nobody_starves_and_all_memory_comes_back(
        sizes in prop::collection::vec(1..=10_u64, 1..6),
        max_loaded in 1..5_usize,
        steps in prop::collection::vec((0..8, 0..60_usize), 0..120),
    ) {
        let mut pool = Simulation::new(&sizes, 10, max_loaded);
        for (kind, choice) in steps {
            let tickets: Vec<Ticket> = pool.waiting.keys().chain(pool.running.keys()).copied().collect();
            match kind {
                0 | 1 => _ = pool.ask(choice, (choice % 7 == 0).then_some(KeepAlive::NONE)),
                2 | 3 if !tickets.is_empty() => pool.finish(tickets[choice % tickets.len()]),
                4..=6 if !pool.work.is_empty() => pool.end_work(choice % pool.work.len(), choice % 9 != 0),
                _ => pool.advance(Duration::from_secs(choice as u64)),
            }
        }

        // Every loaded model gets a new request before its last ones end, and yet those that waited are all answered.
        let last = pool.waiting.keys().next_back().copied().unwrap_or(0);
        for _ in 0..4 * sizes.len() {
            let earlier: Vec<Ticket> = pool.running.keys().copied().collect();
            for name in pool.memory.clone().keys() {
                pool.ask(name.parse().unwrap(), None);
            }
            earlier.into_iter().for_each(|ticket| pool.finish(ticket));
            pool.end_all_work();
        }
        prop_assert!(pool.waiting.keys().all(|ticket| *ticket > last));

        while let Some(ticket) = pool.running.keys().next().copied() {
            pool.finish(ticket);
            pool.end_all_work();
        }
        pool.advance(MINUTE);
        pool.end_all_work();
        prop_assert!(pool.waiting.is_empty() && pool.memory.is_empty() && pool.policy.is_empty());
    }
}
