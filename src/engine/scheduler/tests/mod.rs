//! The scheduler on a fake device.

mod device;
mod fairness;
mod model;
mod privacy;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use device::{Device, Limits};
use model::{Chain, VOCABULARY, alone};

use super::Scheduler;
use crate::engine::batch::{ScheduledBatch, StepOutput};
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
        Self {
            scheduler: Scheduler::new(limits.cache_manager(), limits.outputs, None),
            device: Device::new(limits),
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
        self.device.draft = is_model.then(|| Box::new(Device::new(limits)));
        self.scheduler
            .speculator
            .insert(Speculator::new(method, is_model.then(|| limits.cache_manager()), limits.context))
            .restart(pinned_length);
    }

    fn submit(&mut self, request: Request) -> RequestId {
        let (id, context) = (RequestId(self.requests.len() as u64), self.device.limits.context);
        request
            .check(engine::Limits { vocabulary: VOCABULARY, width: 1, context, adapters: 1, max_sequences: 1 })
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
            let has_room = self.in_flight.len() < STEPS_AHEAD && self.awaiting_masks.is_none();
            let Some(batch) = has_room.then(|| self.scheduler.schedule(chunk)).flatten() else { break };
            let single_rows = batch.step.spans.iter().filter(|span| span.rows == 1).count();
            assert!(if batch.is_verify_step() {
                batch.step.rows.len() <= MAX_VERIFY_ROWS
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
        assert!(self.scheduler.is_idle() || !self.in_flight.is_empty(), "requests wait, and nothing runs");
        for output in self.in_flight.drain(..finished.min(self.in_flight.len())) {
            self.scheduler.update_from_output(output, &mut self.events);
        }
    }

    fn finish(&mut self, chunk: usize) {
        for _ in 0..100_000 {
            if self.scheduler.is_idle() {
                return;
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
        assert_eq!(self.scheduler.cache.free_slot_count(), limits.sequences, "sequence slots have leaked");
    }
}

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
}

fn simulate(seed: u64, recurrent: bool, windows: bool) -> Coverage {
    let mut random = Random::new(seed);
    let (sequences, context) = (random.pick(&[1, 2, 3, 6]), random.pick(&[20usize, 64, 64, 97, 97, 150, 600]));
    let least_pages = context.div_ceil(PAGE_TOKENS);
    let pages = random.pick(&[least_pages, least_pages + 1, sequences * least_pages]);
    let outputs = random.pick(&[2, 16, MAX_ROWS]);
    let mut simulation = Simulation::new(Limits { sequences, pages, context, outputs, recurrent, windows });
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
        let request = random_request(&mut random, &simulation);
        let last = simulation.submit(request);
        for _ in 0..random.pick(&[0, 0, 1, 3, 10, 60]) {
            simulation.turn(random.pick(&chunks), random.within(0..STEPS_AHEAD + 1));
        }
        if random.chance(0.2) {
            simulation.cancel(RequestId(random.within(0..last.0 as usize + 1) as u64));
        }
    }
    simulation.finish(random.pick(&chunks));
    let reused = (0..simulation.requests.len()).any(|id| simulation.cached_tokens(RequestId(id as u64)) > 0);
    let Scheduler { preemptions, drafted, accepted, .. } = simulation.scheduler;
    let seen = Coverage {
        had_preemption: preemptions > 0,
        had_cache_hit: reused,
        had_mixed_drafts: (1..drafted).contains(&accepted),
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
