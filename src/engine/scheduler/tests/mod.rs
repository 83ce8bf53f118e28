//! The scheduler on a fake device.

mod device;
mod fairness;
mod growth;
mod model;
mod privacy;
mod speculation;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use device::{Device, Limits};
use model::{Chain, VOCABULARY, alone};

use super::Scheduler;
use crate::engine::batch::{ScheduledBatch, StepOutput};
use crate::engine::cache::{CacheConfig, CacheSize, Part};
use crate::engine::speculation::Speculator;
use crate::engine::{self, RequestId, Sequence};
use crate::kernels::{MAX_ROWS, MAX_SPANS, MAX_VERIFY_ROWS, PAGE_TOKENS, TOKEN_NONE, TOKEN_PLACEHOLDER};
use crate::layers::DraftMethod;
use crate::testing::Random;
use crate::{Event, Prompt, Request};

const STEPS_AHEAD: usize = 2;

/// Does what the engine does, with the fake device for a runner.
struct Simulation {
    scheduler: Scheduler,
    device: Device,
    config: CacheConfig,
    /// The memory for the cache, in which each page, slot, state and row counts as one.
    memory: usize,
    failed_resizes: usize,
    /// How often the cache was dropped so that a waiting request could run.
    dropped_caches: usize,
    /// Whether every grammar mask counts as slow.
    has_slow_masks: bool,
    /// The most steps in flight. A browser has up to four.
    steps_ahead: usize,
    in_flight: VecDeque<StepOutput>,
    /// A step that waits for masks, with its outputs.
    awaiting_masks: Option<(ScheduledBatch, Vec<u64>)>,
    requests: Vec<Request>,
    events: Vec<(RequestId, Event)>,
    /// How many events each cancelled request had by then.
    cancelled: BTreeMap<RequestId, usize>,
}

impl Simulation {
    fn new(limits: Limits) -> Self {
        Self::starting_with(limits, limits.config().initial)
    }

    fn starting_with(limits: Limits, initial: CacheSize) -> Self {
        let config = CacheConfig { initial, ..limits.config() };
        let scheduler = Scheduler::new(&config, limits.cache_manager(&config), None);
        Self {
            scheduler: Scheduler { spawn_masks: |job| job(), ..scheduler },
            device: Device::new(limits, initial),
            config,
            memory: usize::MAX,
            failed_resizes: 0,
            dropped_caches: 0,
            has_slow_masks: false,
            steps_ahead: STEPS_AHEAD,
            in_flight: VecDeque::new(),
            requests: Vec::new(),
            events: Vec::new(),
            cancelled: BTreeMap::new(),
            awaiting_masks: None,
        }
    }

    /// Turns speculation on. Without a method, drafts come from n-gram look-up.
    fn speculate(&mut self, method: Option<DraftMethod>, pinned_length: Option<usize>) {
        let (limits, is_model) = (self.device.limits, method == Some(DraftMethod::DraftModel));
        self.device.draft = is_model.then(|| Box::new(Device::new(limits, self.config.initial)));
        self.scheduler
            .speculator
            .insert(Speculator::new(method, is_model.then(|| limits.cache_manager(&self.config)), &self.config))
            .restart(pinned_length);
    }

    fn submit(&mut self, request: Request) -> RequestId {
        let (id, context) = (RequestId(self.requests.len() as u64), self.device.limits.context);
        request
            .check(engine::Limits {
                vocabulary: VOCABULARY,
                width: 1,
                needs_ids: false,
                context,
                adapters: 1,
                max_sequences: 1,
            })
            .unwrap();
        self.scheduler.add(Sequence::new(id, request.clone(), 1, context));
        self.requests.push(request);
        id
    }

    fn cancel(&mut self, id: RequestId) {
        self.scheduler.remove(id);
        self.cancelled.insert(id, self.events_of(id).len());
    }

    /// Fills the queue, and then reads back up to `finished` steps.
    fn turn(&mut self, chunk: usize, finished: usize) {
        loop {
            if let Some((batch, outputs)) = self.awaiting_masks.take_if(|_| self.in_flight.is_empty()) {
                let masks = self.scheduler.masks(&batch.sequences, &self.device.recent, &mut self.events);
                self.device.masks = masks.into_iter().map(|mask| (mask.sample, mask.allowed)).collect();
                self.in_flight.push_back(self.device.sample(batch, outputs));
            }
            let has_room = self.in_flight.len() < self.steps_ahead && self.awaiting_masks.is_none();
            let Some(batch) = has_room.then(|| self.resize_and_schedule(chunk)).flatten() else { break };
            let single_rows = batch.step.spans.iter().filter(|span| span.rows == 1).count();
            assert!(if batch.is_verify_step() {
                batch.step.spans.iter().all(|span| span.rows as usize <= MAX_VERIFY_ROWS)
            } else {
                batch.step.rows.len() - single_rows <= chunk
            });
            let is_fed = batch.step.rows.iter().any(|row| row.token == TOKEN_PLACEHOLDER);
            assert!(
                self.scheduler.stages == 1 || batch.is_verify_step() || !is_fed,
                "an earlier stage cannot know this token"
            );
            let outputs = self.device.forward(&batch);
            if batch.needs_masks() {
                self.awaiting_masks = Some((batch, outputs));
            } else {
                self.in_flight.push_back(self.device.sample(batch, outputs));
            }
        }
        let is_waiting_with_cause = !self.in_flight.is_empty() || self.scheduler.is_out_of_memory();
        assert!(self.scheduler.is_idle() || is_waiting_with_cause, "requests wait, and nothing runs");
        for output in self.in_flight.drain(..finished.min(self.in_flight.len())) {
            self.scheduler.update_from_output(output, &mut self.events);
        }
    }

    fn resize_and_schedule(&mut self, chunk: usize) -> Option<ScheduledBatch> {
        if self.has_slow_masks {
            self.scheduler.mask_patience = -1.0;
        }
        for _ in 0..100 {
            if self.resize() {
                continue;
            }
            match self.scheduler.schedule(chunk) {
                None if self.resize() => {}
                batch => return batch,
            }
        }
        panic!("the resizes do not end");
    }

    /// Makes the resize that the scheduler asks for, if any. The old pages exist beside the new ones for a while.
    fn resize(&mut self) -> bool {
        let Some(resize) = self.scheduler.next_resize() else { return false };
        let (old, new) = (self.scheduler.cache.size(), resize.size);
        assert_eq!(new.combine(self.config.limit(), usize::min), new, "the cache outgrows its limit");
        if new.is_zero() {
            assert!(self.scheduler.running.is_empty());
            self.dropped_caches += usize::from(!self.scheduler.is_idle());
        } else {
            assert_eq!(new.combine(old, usize::max), new, "a part shrinks, and loses what it holds");
        }
        let peak = units(new) + if new.pages > old.pages { old.pages } else { 0 };
        let has_succeeded = peak <= self.memory;
        if has_succeeded {
            self.device.resize(new);
        }
        self.failed_resizes += usize::from(!has_succeeded);
        self.scheduler.resized(has_succeeded);
        true
    }

    fn finish(&mut self, chunk: usize) {
        for _ in 0..100_000 {
            if self.scheduler.is_idle() {
                return;
            }
            if self.scheduler.is_out_of_memory() {
                self.scheduler.resume_growth();
            }
            self.turn(chunk, 1);
        }
        panic!("steps run, and requests do not end");
    }

    fn events_of(&self, id: RequestId) -> Vec<Event> {
        self.events.iter().filter(|(owner, _)| *owner == id).map(|(_, event)| event.clone()).collect()
    }

    fn cached_tokens(&self, id: RequestId) -> usize {
        match self.events_of(id).last() {
            Some(Event::Finished { cached_tokens, .. }) => *cached_tokens,
            _ => 0,
        }
    }

    /// Returns a request's prompt and its completion so far.
    fn text(&self, id: RequestId) -> Vec<u32> {
        let Prompt::Ids(prompt) = &self.requests[id.0 as usize].prompt else { return Vec::new() };
        let reply = self
            .events_of(id)
            .into_iter()
            .filter_map(|it| if let Event::Token { id, .. } = it { Some(id) } else { None });
        prompt.iter().copied().chain(reply).collect()
    }

    fn check_outcome(self) {
        self.check_privacy();
        let limits = self.device.limits;
        for (id, request) in (0..).map(RequestId).zip(&self.requests) {
            let (mut found, mut expected) = (self.events_of(id), alone(request, limits.context));
            if let Some(Event::Finished { cached_tokens, .. }) = found.last_mut() {
                *cached_tokens = 0;
            }
            expected.truncate(self.cancelled.get(&id).copied().unwrap_or(usize::MAX));
            assert_eq!(found, expected, "{id:?}: {request:?}");
        }
        let occupancy = self.scheduler.occupancy();
        assert_eq!([occupancy.pages_in_use, occupancy.slots_in_use], [0, 0], "pages or slots have leaked");
        let cache = &self.scheduler.cache;
        assert_eq!([cache.free_slot_count(), cache.table_rows_in_use()], [cache.size().slots, 0], "slots have leaked");
    }
}

fn units(size: CacheSize) -> usize {
    Part::ALL.into_iter().map(|part| size[part]).sum()
}

const SMALLEST_CACHE: CacheSize = CacheSize { slots: 1, states: 4, table_rows: 1, pages: 1 };

fn random_request(random: &mut Random, simulation: &Simulation) -> Request {
    let context = simulation.device.limits.context;
    let mut ids = Vec::new();
    if !simulation.requests.is_empty() && random.chance(0.7) {
        ids = simulation.text(RequestId(random.within(0..simulation.requests.len()) as u64));
        if random.chance(0.5) {
            ids.truncate(random.within(0..ids.len() + 1));
        }
    }
    let most_added = random.pick(&[2, 10, context]);
    let added = random.within(usize::from(ids.is_empty())..most_added);
    ids.extend(random.tokens(added, VOCABULARY));
    let max_tokens = random.pick(&[0, 1, 2, 9, 70, usize::MAX]);
    ids.truncate(context - usize::from(max_tokens > 0));

    let length = ids.len();
    let embeddings = Prompt::Embeddings(ids.iter().map(|id| *id as f32 + 100.0).collect());
    let mut request = Request::generate(if random.chance(0.15) { embeddings } else { Prompt::Ids(ids) }, max_tokens);
    let end_tokens = random.within(0..3);
    request.end_tokens = random.tokens(end_tokens, VOCABULARY);
    request.prompt_logits = random.chance(0.3);
    request.first_logits = if random.chance(0.5) { random.within(0..length) } else { 0 };
    if !request.prompt_logits && !request.ids().is_empty() && random.chance(0.2) {
        (request.prompt_logprobs, request.first_logits) = (true, 0);
    }
    request.logprobs = random.chance(0.3).then_some(0);
    request.bookmarks = (0..random.within(0..3)).map(|_| random.within(0..length + 3)).collect();
    request.adapter = random.chance(0.15).then_some(0);
    request.grammar = random.chance(0.15).then(|| Arc::new(Chain(length as u64)) as _);
    request.cache_salt = random.pick(&["", "", "", "", "other"]).into();
    request.cache_prompt = random.chance(0.9);
    request.sampling.seed = random.pick(&[0, 1, 1 << 30]);
    request.sampling.presence_penalty = f32::from(random.chance(0.3));
    request
}

/// What happened in a run, to show that the runs reach the cases that matter.
struct Coverage {
    had_preemption: bool,
    had_cache_hit: bool,
    /// Whether draft tokens were both accepted and rejected.
    had_mixed_drafts: bool,
    had_growth: bool,
    had_failed_growth: bool,
    had_dropped_cache: bool,
    had_release: bool,
}

fn simulate(seed: u64, recurrent: bool, windows: bool) -> Coverage {
    let mut random = Random::new(seed);
    let (sequences, context) = (random.pick(&[1, 2, 3, 6]), random.pick(&[20usize, 64, 64, 97, 97, 150, 600]));
    let least_pages = context.div_ceil(PAGE_TOKENS);
    let pages = random.pick(&[least_pages, least_pages + 1, sequences * least_pages]);
    let outputs = random.pick(&[2, 16, MAX_ROWS]);
    let limits = Limits { sequences, pages, context, outputs, recurrent, windows };
    let largest = limits.config().limit();
    let mut simulation = Simulation::starting_with(limits, random.pick(&[largest, SMALLEST_CACHE, SMALLEST_CACHE]));
    simulation.has_slow_masks = random.chance(0.3);
    simulation.steps_ahead = [STEPS_AHEAD, STEPS_AHEAD, 4][seed as usize % 3];
    let is_memory_shared = random.chance(0.5);
    let mut had_release = false;
    if outputs >= MAX_VERIFY_ROWS && random.chance(0.6) {
        let method = random.pick(&[
            None,
            Some(DraftMethod::AutoregressiveHead),
            Some(DraftMethod::Block { rows: 9, mask: 0 }),
            Some(DraftMethod::DraftModel),
        ]);
        simulation.speculate(method, random.pick(&[None, Some(2), Some(15)]));
    }
    simulation.scheduler.stages = random.pick(&[1, 1, 2, 3]);
    let chunks = [1, 3, 7, 32, 100, MAX_ROWS];
    for _ in 0..random.within(1..14) {
        if is_memory_shared {
            simulation.memory = random.within(0..2 * units(largest));
        }
        if random.chance(0.5) {
            simulation.scheduler.resume_growth();
        }
        if random.chance(0.2) {
            simulation.scheduler.age_cache();
        }
        if random.chance(0.2) {
            simulation.scheduler.release_cache();
            had_release |= simulation.scheduler.growth.is_releasing;
            simulation.turn(1, random.within(0..STEPS_AHEAD + 1));
        }
        let request = random_request(&mut random, &simulation);
        let last = simulation.submit(request);
        for _ in 0..random.pick(&[0, 0, 1, 3, 10, 60]) {
            simulation.turn(random.pick(&chunks), random.within(0..STEPS_AHEAD + 1));
        }
        if random.chance(0.2) {
            simulation.cancel(RequestId(random.within(0..last.0 as usize + 1) as u64));
        }
    }
    // This is enough for the largest cache, and leaves no room for a copy.
    simulation.memory = units(largest);
    simulation.finish(random.pick(&chunks));
    let reused = (0..simulation.requests.len()).any(|id| simulation.cached_tokens(RequestId(id as u64)) > 0);
    let Scheduler { preemptions, drafted, accepted, .. } = simulation.scheduler;
    let seen = Coverage {
        had_preemption: preemptions > 0,
        had_cache_hit: reused,
        had_mixed_drafts: (1..drafted).contains(&accepted),
        had_growth: simulation.scheduler.growth.resizes > 0,
        had_failed_growth: simulation.failed_resizes > 0,
        had_dropped_cache: simulation.dropped_caches > 0,
        had_release,
    };
    simulation.check_outcome();
    seen
}

fn simulate_many(recurrent: bool, windows: bool) {
    let outcome = |seed| {
        std::panic::catch_unwind(|| simulate(seed, recurrent, windows)).unwrap_or_else(|_| panic!("seed {seed}"))
    };
    let outcomes: Vec<Coverage> = (0..3000).map(outcome).collect();
    let runs_with = |happened: fn(&Coverage) -> bool| outcomes.iter().filter(|seen| happened(seen)).count();
    for (count, what) in [
        (runs_with(|seen| seen.had_preemption), "preemption"),
        (runs_with(|seen| seen.had_cache_hit), "reuse"),
        (runs_with(|seen| seen.had_mixed_drafts), "verify steps"),
        (runs_with(|seen| seen.had_growth), "growth"),
        (runs_with(|seen| seen.had_failed_growth), "failed growth"),
        (runs_with(|seen| seen.had_dropped_cache), "a dropped cache"),
        (runs_with(|seen| seen.had_release), "a cache that was given back"),
    ] {
        assert!(count > 100, "only {count} runs had {what}");
    }
}

#[test]
fn each_request_gets_what_it_would_get_alone() {
    simulate_many(false, false);
}

#[test]
fn each_request_gets_what_it_would_get_alone_with_recurrent_state() {
    simulate_many(true, false);
}

#[test]
fn each_request_gets_what_it_would_get_alone_with_windows() {
    simulate_many(false, true);
    simulate_many(true, true);
}

#[test]
fn a_short_prompt_and_a_running_reply_do_not_wait_for_a_long_prompt() {
    let limits = Limits { sequences: 3, pages: 200, context: 4096, outputs: 16, recurrent: true, windows: false };
    let (mut simulation, mut random) = (Simulation::new(limits), Random::new(0));
    let mut request = |length| Request::generate(Prompt::Ids(random.tokens(length, VOCABULARY)), 30);
    let [long, short] = [4000, 10].map(|length| simulation.submit(request(length)));
    for _ in 0..30 {
        simulation.turn(64, 1);
    }
    assert_eq!([long, short].map(|id| simulation.events_of(id).len()), [0, 31]);

    // A retry goes on from where the cancelled request had come to.
    simulation.cancel(long);
    let retry = simulation.submit(simulation.requests[0].clone());
    simulation.finish(64);
    assert!(simulation.cached_tokens(retry) > 29 * 64);
    simulation.check_outcome();
}

#[test]
fn a_full_house_fits_the_limits_of_a_step() {
    let limits = Limits {
        sequences: MAX_SPANS,
        pages: 2 * MAX_SPANS,
        context: 64,
        outputs: 16,
        recurrent: true,
        windows: false,
    };
    let (mut simulation, mut random) = (Simulation::new(limits), Random::new(0));
    for _ in 0..2 * MAX_SPANS {
        simulation.submit(Request::generate(Prompt::Ids(random.tokens(40, VOCABULARY)), 20));
    }
    simulation.finish(MAX_ROWS);
    simulation.check_outcome();
}

#[test]
fn a_match_ends_at_a_page_boundary_or_at_the_end_of_a_prompt_or_reply() {
    // The first request has 50 tokens with a bookmark at 40, and a reply of 5 whose last token is never run.
    for (recurrent, shared, expected) in [
        (false, 55, 54),
        (false, 52, 50),
        (false, 45, 32),
        (false, 31, 0),
        (true, 55, 54),
        (true, 52, 50),
        (true, 45, 32),
        (true, 31, 0),
    ] {
        let mut simulation =
            Simulation::new(Limits { sequences: 2, pages: 8, context: 128, outputs: 16, recurrent, windows: false });
        let prompt = Prompt::Ids(Random::new(0).tokens(50, VOCABULARY));
        let first = simulation.submit(Request { bookmarks: vec![40], ..Request::generate(prompt, 5) });
        simulation.finish(MAX_ROWS);
        let mut ids = simulation.text(first);
        let different = ids.get(shared).map_or(0, |id| (id + 1) % VOCABULARY as u32);
        ids.splice(shared.., [different; 3]);
        let second = simulation.submit(Request::generate(Prompt::Ids(ids), 5));
        simulation.finish(MAX_ROWS);
        assert_eq!(simulation.cached_tokens(second), expected, "{shared} shared, recurrent: {recurrent}");
        simulation.check_outcome();
    }
}

#[test]
fn a_sample_that_finds_no_token_ends_its_request_and_no_other() {
    let mut simulation =
        Simulation::new(Limits { sequences: 2, pages: 2, context: 32, outputs: 16, recurrent: false, windows: false });
    let [failing, _] = [1, 2].map(|id| simulation.submit(Request::generate(Prompt::Ids(vec![id]), 5)));
    let Simulation { scheduler, device, events, .. } = &mut simulation;
    let batch = scheduler.schedule(MAX_ROWS).unwrap();
    let outputs = device.forward(&batch);
    let mut output = device.sample(batch, outputs);
    output.sampled[0] = TOKEN_NONE;
    scheduler.update_from_output(output, events);
    assert!(matches!(events.remove(0), (id, Event::Failed { .. }) if id == failing));
    simulation.cancelled.insert(failing, 0);
    simulation.finish(MAX_ROWS);
    simulation.check_outcome();
}
