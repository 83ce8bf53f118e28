//! The prefix cache tells a client nothing of another's text that it did not already know, and still serves agents.

use super::*;
use crate::engine::cache::common_prefix_length;

/// The four combinations of recurrent state and sliding windows.
fn all_kinds_of_model(sequences: usize, pages: usize) -> impl Iterator<Item = Limits> {
    let kinds = [(false, false), (true, false), (false, true), (true, true)].into_iter();
    kinds.map(move |(recurrent, windows)| Limits { sequences, pages, context: 256, outputs: 16, recurrent, windows })
}

fn generate(ids: &[u32], max_tokens: usize) -> Request {
    Request::generate(Prompt::Ids(ids.to_vec()), max_tokens)
}

/// The first `length` tokens of `text`, followed by some that differ from the next one.
fn branch(text: &[u32], length: usize) -> Vec<u32> {
    let different = text.get(length).map_or(0, |id| (id + 1) % VOCABULARY as u32);
    [&text[..length], &[different; 3]].concat()
}

impl Simulation {
    /// Runs a request to its end, and returns how many of its tokens were cached.
    fn run(&mut self, request: Request) -> usize {
        let id = self.submit(request);
        while !matches!(self.events_of(id).last(), Some(Event::Finished { .. })) {
            self.turn(MAX_ROWS, 1);
        }
        self.cached_tokens(id)
    }

    /// Checks that each reported match is explained by another request in the same namespace: as whole pages that they
    /// share, or by a whole prompt, or prompt and reply, that the request starts with.
    pub(super) fn check_privacy(&self) {
        let all = || (0..).map(RequestId).zip(&self.requests);
        let texts: Vec<Vec<u32>> = all().map(|(id, _)| self.text(id)).collect();
        for (id, request) in all() {
            let cached = self.cached_tokens(id);
            let explains = |(other_id, other): (RequestId, &Request)| {
                let is_shared = other_id != id
                    && request.cache_prompt
                    && other.cache_prompt
                    && (&other.cache_salt, other.adapter) == (&request.cache_salt, request.adapter);
                let text = &texts[other_id.0 as usize];
                let common = common_prefix_length(request.ids(), text);
                let prompt_length = other.ids().len();
                // The last token of a reply need not have been run.
                let has_whole_reply = common + 1 >= text.len();
                let continues = common >= prompt_length && (cached <= prompt_length || has_whole_reply);
                is_shared && cached <= common && (cached.is_multiple_of(PAGE_TOKENS) || continues)
            };
            assert!(cached == 0 || all().any(explains), "{id:?} was told of {cached} cached tokens");
        }
    }
}

#[test]
fn a_right_guess_at_the_next_token_looks_like_a_wrong_one() {
    let secret = Random::new(0).tokens(60, VOCABULARY);
    for limits in all_kinds_of_model(2, 40) {
        for known in [5, 32, 40, 58] {
            let observe = |guess: u32| {
                let mut simulation = Simulation::new(limits);
                // The other client is still running, so its rings outlast those of the guesses.
                simulation.submit(Request { bookmarks: (1..60).collect(), ..generate(&secret, 150) });
                for _ in 0..6 {
                    simulation.turn(MAX_ROWS, 1);
                }
                let guessed = [&secret[..known], &[guess]].concat();
                let extended = branch(&secret, known + 1).split_off(known + 1);
                let extended = [&guessed[..], &extended].concat();
                let first = simulation.run(generate(&guessed, 0));
                // This takes the slot of the first guess, and overwrites its rings.
                simulation.run(generate(&[secret[0] ^ 1], 0));
                [first, simulation.run(generate(&extended, 0))]
            };
            let wrong = (secret[known] + 1) % VOCABULARY as u32;
            assert_eq!(observe(secret[known]), observe(wrong), "{limits:?}, {known} tokens known");
        }
    }
}

#[test]
fn a_cancelled_prefill_continues_inside_a_page_only_for_the_whole_prompt() {
    let prompt = Random::new(0).tokens(200, VOCABULARY);
    for limits in all_kinds_of_model(2, 40) {
        let mut simulation = Simulation::new(limits);
        let cancelled = simulation.submit(generate(&prompt, 1));
        simulation.turn(20, 1);
        simulation.cancel(cancelled);
        assert_eq!(simulation.run(generate(&branch(&prompt, 45), 1)), if limits.recurrent { 0 } else { 32 });
        assert_eq!(simulation.run(generate(&prompt, 1)), 40, "{limits:?}");
        simulation.check_outcome();
    }
}

#[test]
fn requests_share_and_wait_for_each_other_only_under_one_salt() {
    let prompt = Random::new(0).tokens(100, VOCABULARY);
    let salted = |salt: &str| Request { cache_salt: salt.into(), ..generate(&prompt, 20) };
    for limits in all_kinds_of_model(3, 40) {
        let mut simulation = Simulation::new(limits);
        let requests = ["a", "b", "a"].map(|salt| simulation.submit(Request { bookmarks: vec![98], ..salted(salt) }));
        simulation.turn(8, 1);
        let running: Vec<RequestId> = simulation.scheduler.running.iter().map(|it| it.sequence.id).collect();
        assert_eq!(running, requests[..2]);
        simulation.finish(8);
        assert_eq!(requests.map(|id| simulation.cached_tokens(id) / PAGE_TOKENS), [0, 0, 3], "{limits:?}");
        simulation.check_outcome();
    }
}

#[test]
fn a_salt_takes_no_memory_once_its_pages_are_evicted() {
    let mut simulation = Simulation::new(all_kinds_of_model(1, 8).next().unwrap());
    for salt in 0..100 {
        assert_eq!(simulation.run(Request { cache_salt: salt.to_string(), ..generate(&[1, 2, 3], 1) }), 0);
    }
    assert_eq!(simulation.scheduler.cache.prefix_cache.namespace_count(), 8);
}

#[test]
fn a_request_without_cache_prompt_reads_nothing_leaves_nothing_and_survives_preemption() {
    let prompt = Random::new(0).tokens(100, VOCABULARY);
    let private = |max_tokens| Request { cache_prompt: false, ..generate(&prompt, max_tokens) };
    for limits in all_kinds_of_model(2, 9) {
        let mut simulation = Simulation::new(limits);
        simulation.submit(private(60));
        simulation.submit(private(60));
        simulation.finish(MAX_ROWS);
        let occupancy = simulation.scheduler.occupancy();
        assert!(occupancy.preemptions > 0);
        assert_eq!([occupancy.snapshots, simulation.scheduler.cache.prefix_cache.namespace_count()], [0, 0]);

        assert_eq!(simulation.run(generate(&prompt, 1)), 0);
        assert_eq!(simulation.run(Request { prompt: Prompt::Ids(branch(&prompt, 100)), ..private(1) }), 0);
        assert_eq!(simulation.run(generate(&branch(&prompt, 100), 1)), 100);
        simulation.check_outcome();
    }
}

#[test]
fn the_next_turn_hits_the_cache_where_the_template_rewrites_the_end_of_the_prompt() {
    let prompt = Random::new(0).tokens(150, VOCABULARY);
    // With one slot, a recurrent model has room for only two snapshots.
    for limits in all_kinds_of_model(1, 40) {
        for kept in [145, 149] {
            let mut simulation = Simulation::new(limits);
            simulation.run(Request { bookmarks: vec![40, kept], ..generate(&prompt, 10) });
            assert_eq!(simulation.run(generate(&branch(&prompt, kept), 10)), 128, "{limits:?}, {kept} kept");
        }
    }
}

#[test]
fn a_second_conversation_finds_the_whole_pages_of_the_system_prompt() {
    let prompt = Random::new(0).tokens(150, VOCABULARY);
    for limits in all_kinds_of_model(2, 40) {
        let mut simulation = Simulation::new(limits);
        simulation.run(Request { bookmarks: vec![110, 145], ..generate(&prompt, 10) });
        assert_eq!(simulation.run(generate(&branch(&prompt, 110), 10)), 96, "{limits:?}");
    }
}
