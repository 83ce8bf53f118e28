//! The scheduler on a fake device, whose model is a hash of all that a real one would read.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use super::{Results, Scheduler, Work};
use crate::engine::seats::{SEAT_SLOTS, Seats};
use crate::engine::{self, Grammar, Matcher, Pages, RequestId, Rings, Sequence, Slots};
use crate::kernels::{Draw, MAX_ROWS, MAX_SPANS, PAGE_TOKENS, Span, Step, TOKEN_FED, TOKEN_NONE};
use crate::testing::Random;
use crate::{Event, FinishReason, Logprobs, Prompt, Request, Result};

/// Small, so that prompts agree by chance and end tokens come up.
const VOCABULARY: usize = 23;
const STEPS_AHEAD: usize = 2;
const WINDOW: usize = 9;
const RING: usize = WINDOW + MAX_ROWS;

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A position's stream, which is also what it caches, from its token and the streams before it.
fn stream(token: u32, adapter: u32, earlier: &[u64]) -> u64 {
    hash((token, adapter, earlier.iter().fold(0u64, |sum, stream| sum.rotate_left(7) ^ stream)))
}

fn logits(stream: u64) -> Vec<f32> {
    vec![(stream >> 40) as f32]
}

fn logprobs(stream: u64, token: u32) -> Logprobs {
    Logprobs { chosen: (hash((stream, token)) >> 40) as f32, likeliest: Vec::new() }
}

/// Allows one token, which follows from all before it.
#[derive(Clone, Copy, Debug)]
struct Chain(u64);

impl Grammar for Chain {
    fn start(&self) -> Box<dyn Matcher> {
        Box::new(*self)
    }
}

impl Matcher for Chain {
    fn mask(&mut self) -> Result<Vec<u32>> {
        Ok(vec![1 << (self.0 % VOCABULARY as u64)])
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        self.0 = hash((self.0, token));
        Ok(())
    }
}

/// A prompt and its reply so far.
type History = (Vec<u32>, Vec<u32>);

fn token(stream: u64, seed: u64, position: usize, penalised: Option<&History>) -> u32 {
    (hash((stream, seed, position, penalised)) % VOCABULARY as u64) as u32
}

/// What a request gets with the model to itself. An embedding is one value, which acts as a token.
fn alone(request: &Request, context: usize) -> Vec<Event> {
    let (inputs, prompt): History = match &request.prompt {
        Prompt::Ids(ids) => (ids.clone(), ids.clone()),
        Prompt::Embeddings(values) => (values.iter().map(|it| *it as u32).collect(), vec![TOKEN_NONE; values.len()]),
    };
    let (mut streams, mut events, mut history) = (Vec::new(), Vec::new(), (prompt, Vec::new()));
    let adapter = request.adapter.map_or(0, |index| index as u32 + 1);
    for (position, input) in inputs.iter().enumerate() {
        streams.push(stream(*input, adapter, &streams));
        if request.prompt_logits && position >= request.first_logits {
            events.push(Event::Logits { position, logits: logits(streams[position]) });
        }
        if let Some(next) = inputs.get(position + 1).filter(|_| request.prompt_logprobs) {
            events.push(Event::PromptLogprobs { position: position + 1, logprobs: logprobs(streams[position], *next) });
        }
    }
    let (mut reason, mut matcher) = (FinishReason::Length, request.grammar.as_ref().map(|grammar| grammar.start()));
    while history.1.len() < request.max_tokens && streams.len() < context && reason == FinishReason::Length {
        let (penalised, last) = (request.sampling.has_penalties().then_some(&history), streams[streams.len() - 1]);
        let forced = matcher.as_mut().map(|matcher| matcher.mask().unwrap()[0].ilog2());
        let id = forced.unwrap_or(token(last, request.sampling.seed, streams.len(), penalised));
        matcher.iter_mut().for_each(|matcher| matcher.accept(id).unwrap());
        events.push(Event::Token { id, logprobs: request.logprobs.map(|_| logprobs(last, id)) });
        history.1.push(id);
        streams.push(stream(id, adapter, &streams));
        reason = if request.end_tokens.contains(&id) { FinishReason::Stop } else { reason };
    }
    events.push(Event::Finished { reason, cached_tokens: 0 });
    events
}

#[derive(Clone, Copy, Debug)]
struct Limits {
    seats: usize,
    pages: usize,
    context: usize,
    outputs: usize,
    fixed_state: bool,
    rings: bool,
}

struct Device {
    limits: Limits,
    pages: Vec<[u64; PAGE_TOKENS]>,
    /// The stream of the last position that went into each slot of fixed state.
    slots: Vec<u64>,
    /// For each seat, the latest streams.
    rings: Vec<[u64; RING]>,
    masks: Vec<u32>,
    last_tokens: Vec<u32>,
    histories: Vec<History>,
}

impl Device {
    fn new(limits: Limits) -> Self {
        Self {
            limits,
            pages: vec![[0; PAGE_TOKENS]; limits.pages],
            slots: vec![0; limits.seats * SEAT_SLOTS],
            rings: vec![[0; RING]; limits.seats],
            masks: vec![1; limits.seats],
            last_tokens: vec![0; limits.seats],
            histories: vec![History::default(); limits.seats],
        }
    }

    /// Gives the streams of the step's outputs.
    fn forward(&mut self, work: &Work) -> Vec<u64> {
        let step = &work.step;
        self.check_limits(step);
        work.copies.pages.iter().for_each(|[from, to]| self.pages[*to as usize] = self.pages[*from as usize]);
        work.copies.rings.iter().for_each(|[from, to]| self.rings[*to as usize] = self.rings[*from as usize]);
        for seating in &work.seatings {
            seating.history.iter().for_each(|it| self.histories[seating.seat as usize] = it.clone().into());
        }
        let embeddings: BTreeMap<usize, &f32> =
            work.embeddings.iter().flat_map(|(first_row, values)| (*first_row..).zip(values)).collect();
        let streams: Vec<u64> = step.spans.iter().flat_map(|span| self.run_span(step, span, &embeddings)).collect();
        step.outputs.iter().map(|row| streams[*row as usize]).collect()
    }

    fn conclude(&mut self, work: Work, outputs: Vec<u64>) -> Results {
        let drawn = work.step.draws.iter().map(|draw| {
            let history = &mut self.histories[draw.seat as usize];
            let seed = u64::from(draw.seed[0]) | u64::from(draw.seed[1]) << 32;
            let penalised = draw.presence_penalty != 0.0;
            let id = token(outputs[draw.output as usize], seed, draw.position as usize, penalised.then_some(history));
            let id = if draw.flags & Draw::MASKED != 0 { self.masks[draw.seat as usize].ilog2() } else { id };
            history.1.extend(penalised.then_some(id));
            self.last_tokens[draw.seat as usize] = id;
            id
        });
        let drawn = drawn.collect();
        let answers = work.inquiries.iter().map(|it| {
            let token = if it.token == TOKEN_FED { self.last_tokens[it.seat as usize] } else { it.token };
            logprobs(outputs[it.output as usize], token)
        });
        Results {
            drawn,
            logprobs: answers.collect(),
            logits: outputs.iter().copied().map(logits).collect(),
            claims: work.claims,
        }
    }

    fn run_span(&mut self, step: &Step, span: &Span, embeddings: &BTreeMap<usize, &f32>) -> Vec<u64> {
        let page = |position: usize| step.pages[span.page_list as usize + position / PAGE_TOKENS] as usize;
        let start = span.position as usize;
        let mut streams: Vec<u64> = (0..start).map(|at| self.pages[page(at)][at % PAGE_TOKENS]).collect();
        if self.limits.fixed_state && start > 0 {
            assert_eq!(self.slots[span.state_in as usize], streams[start - 1], "the slot has another position's state");
        }
        let ring = &mut self.rings[span.seat as usize];
        let mut window = start.saturating_sub(WINDOW)..start;
        assert!(!self.limits.rings || window.all(|at| ring[at % RING] == streams[at]), "the ring has lost its window");
        for (index, position) in (span.first_row as usize..).zip(start..start + span.rows as usize) {
            let row = step.rows[index];
            assert_eq!((row.position as usize, row.page_list), (position, span.page_list));
            let token = match row.token {
                TOKEN_FED => self.last_tokens[step.spans[row.span as usize].seat as usize],
                TOKEN_NONE => *embeddings[&index] as u32,
                token => token,
            };
            streams.push(stream(token, span.adapter, &streams));
            ring[position % RING] = streams[position];
            self.pages[page(position)][position % PAGE_TOKENS] = streams[position];
        }
        self.slots[span.state_out as usize] = streams[streams.len() - 1];
        streams.split_off(start)
    }

    fn check_limits(&self, step: &Step) {
        let all_differ = |numbers: Vec<u32>| numbers.iter().collect::<BTreeSet<_>>().len() == numbers.len();
        assert!(step.rows.len() <= MAX_ROWS && step.outputs.len() <= self.limits.outputs);
        assert!(step.spans.iter().all(|span| span.rows > 0));
        assert!(step.spans.iter().all(|span| (span.position + span.rows) as usize <= self.limits.context));
        let pages_of = |span: &Span| {
            let pages =
                &step.pages[span.page_list as usize..][..((span.position + span.rows) as usize).div_ceil(PAGE_TOKENS)];
            pages.split_at(span.position as usize / PAGE_TOKENS)
        };
        let read = step.spans.iter().flat_map(|span| pages_of(span).0).collect::<BTreeSet<_>>();
        let written = step.spans.iter().flat_map(|span| pages_of(span).1);
        assert!(all_differ(written.chain(read).copied().collect()), "a page is written that another sequence uses");
        assert!(all_differ(step.spans.iter().map(|span| span.seat).collect()), "a seat has two owners");
        let read =
            step.spans.iter().filter(|span| span.position > 0).map(|span| span.state_in).collect::<BTreeSet<_>>();
        assert!(
            !self.limits.fixed_state || all_differ(step.spans.iter().map(|span| span.state_out).chain(read).collect())
        );
        assert!(all_differ(step.draws.iter().map(|draw| draw.output).collect()), "a draw overwrites its logits");
    }
}

/// Does what the engine does, with the fake device for a runner.
struct Simulation {
    scheduler: Scheduler,
    device: Device,
    in_flight: VecDeque<Results>,
    /// A step that waits for masks, with its outputs.
    unsampled: Option<(Work, Vec<u64>)>,
    requests: Vec<Request>,
    events: Vec<(RequestId, Event)>,
    /// How many events each cancelled request had by then.
    cancelled: BTreeMap<RequestId, usize>,
}

impl Simulation {
    fn new(limits: Limits) -> Self {
        let slots = limits.fixed_state.then(|| Slots::new(limits.seats * SEAT_SLOTS));
        let rings = limits.rings.then(|| Rings::new(limits.seats, RING, limits.context));
        Self {
            scheduler: Scheduler::new(Seats::new(limits.seats, Pages::new(limits.pages), slots, rings), limits.outputs),
            device: Device::new(limits),
            in_flight: VecDeque::new(),
            requests: Vec::new(),
            events: Vec::new(),
            cancelled: BTreeMap::new(),
            unsampled: None,
        }
    }

    fn submit(&mut self, request: Request) -> RequestId {
        let (id, context) = (RequestId(self.requests.len() as u64), self.device.limits.context);
        request.check(engine::Limits { vocabulary: VOCABULARY, width: 1, context, adapters: 1 }).unwrap();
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
            if let Some((work, outputs)) = self.unsampled.take_if(|_| self.in_flight.is_empty()) {
                for (seat, mask) in self.scheduler.masks(&work.claims, &mut self.events) {
                    self.device.masks[seat as usize] = mask[0];
                }
                self.in_flight.push_back(self.device.conclude(work, outputs));
            }
            let has_room = self.in_flight.len() < STEPS_AHEAD && self.unsampled.is_none();
            let Some(work) = has_room.then(|| self.scheduler.schedule(chunk)).flatten() else { break };
            let single_rows = work.step.spans.iter().filter(|span| span.rows == 1).count();
            assert!(work.step.rows.len() - single_rows <= chunk);
            let outputs = self.device.forward(&work);
            match work.step.draws.iter().any(|draw| draw.flags & Draw::MASKED != 0) {
                true => self.unsampled = Some((work, outputs)),
                false => self.in_flight.push_back(self.device.conclude(work, outputs)),
            }
        }
        assert!(self.scheduler.is_idle() || !self.in_flight.is_empty(), "requests wait, and nothing runs");
        for results in self.in_flight.drain(..finished.min(self.in_flight.len())) {
            self.scheduler.account(results, &mut self.events);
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

    /// A request's ids and its reply so far.
    fn text(&self, id: RequestId) -> Vec<u32> {
        let Prompt::Ids(prompt) = &self.requests[id.0 as usize].prompt else { return Vec::new() };
        let reply = self
            .events_of(id)
            .into_iter()
            .filter_map(|it| if let Event::Token { id, .. } = it { Some(id) } else { None });
        prompt.iter().copied().chain(reply).collect()
    }

    fn check_outcome(mut self) {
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
        let seats = std::iter::from_fn(|| self.scheduler.seats.take(0, &[], 0, &mut Default::default()));
        assert_eq!(seats.count(), limits.seats, "seats have leaked");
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
    request.sampling.seed = random.pick(&[0, 1, 1 << 40]);
    request.sampling.presence_penalty = f32::from(random.chance(0.3));
    request
}

/// Whether any request was preempted, and whether any found its start cached.
fn simulate(seed: u64, fixed_state: bool, rings: bool) -> [bool; 2] {
    let mut random = Random::new(seed);
    let (seats, context) = (random.pick(&[1, 2, 3, 6]), random.pick(&[20usize, 64, 64, 97, 97, 150, 600]));
    let least_pages = context.div_ceil(PAGE_TOKENS);
    let pages = random.pick(&[least_pages, least_pages + 1, seats * least_pages]);
    let outputs = random.pick(&[2, 16, MAX_ROWS]);
    let mut simulation = Simulation::new(Limits { seats, pages, context, outputs, fixed_state, rings });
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
    let seen = [simulation.scheduler.preemptions > 0, reused];
    simulation.check_outcome();
    seen
}

fn simulate_many(fixed_state: bool, rings: bool) {
    let outcome = |seed| {
        std::panic::catch_unwind(|| simulate(seed, fixed_state, rings)).unwrap_or_else(|_| panic!("seed {seed}"))
    };
    let outcomes: Vec<[bool; 2]> = (0..3000).map(outcome).collect();
    for (index, what) in ["preemption", "reuse"].into_iter().enumerate() {
        let count = outcomes.iter().filter(|seen| seen[index]).count();
        assert!(count > 100, "only {count} runs had {what}");
    }
}

#[test]
fn each_request_gets_what_it_would_get_alone() {
    simulate_many(false, false);
}

#[test]
fn each_request_gets_what_it_would_get_alone_with_fixed_state() {
    simulate_many(true, false);
}

#[test]
fn each_request_gets_what_it_would_get_alone_with_windows() {
    simulate_many(false, true);
    simulate_many(true, true);
}

#[test]
fn a_short_prompt_and_a_running_reply_do_not_wait_for_a_long_prompt() {
    let limits = Limits { seats: 3, pages: 200, context: 4096, outputs: 16, fixed_state: true, rings: false };
    let (mut simulation, mut random) = (Simulation::new(limits), Random::new(0));
    let mut request = |length| Request::generate(Prompt::Ids(random.tokens(length, VOCABULARY)), 30);
    let [long, short] = [4000, 10].map(|length| simulation.submit(request(length)));
    (0..30).for_each(|_| simulation.turn(64, 1));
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
    let limits =
        Limits { seats: MAX_SPANS, pages: 2 * MAX_SPANS, context: 64, outputs: 16, fixed_state: true, rings: false };
    let (mut simulation, mut random) = (Simulation::new(limits), Random::new(0));
    for _ in 0..2 * MAX_SPANS {
        simulation.submit(Request::generate(Prompt::Ids(random.tokens(40, VOCABULARY)), 20));
    }
    simulation.finish(MAX_ROWS);
    simulation.check_outcome();
}

#[test]
fn fixed_state_resumes_only_at_a_bookmark_or_the_end_of_a_prompt_or_reply() {
    // The first request has 50 tokens with a bookmark at 40, and a reply of 5 whose last token is never run.
    for (fixed_state, shared, expected) in [
        (false, 55, 54),
        (false, 45, 45),
        (false, 39, 39),
        (true, 55, 54),
        (true, 52, 50),
        (true, 45, 40),
        (true, 39, 0),
    ] {
        let mut simulation =
            Simulation::new(Limits { seats: 2, pages: 8, context: 128, outputs: 16, fixed_state, rings: false });
        let prompt = Prompt::Ids(Random::new(0).tokens(50, VOCABULARY));
        let first = simulation.submit(Request { bookmarks: vec![40], ..Request::generate(prompt, 5) });
        simulation.finish(MAX_ROWS);
        let mut ids = simulation.text(first);
        let different = ids.get(shared).map_or(0, |id| (id + 1) % VOCABULARY as u32);
        ids.splice(shared.., [different; 3]);
        let second = simulation.submit(Request::generate(Prompt::Ids(ids), 5));
        simulation.finish(MAX_ROWS);
        assert_eq!(simulation.cached_tokens(second), expected, "{shared} shared, fixed state: {fixed_state}");
        simulation.check_outcome();
    }
}

#[test]
fn a_draw_that_finds_no_token_ends_its_request_and_no_other() {
    let mut simulation =
        Simulation::new(Limits { seats: 2, pages: 2, context: 32, outputs: 16, fixed_state: false, rings: false });
    let [failing, _] = [1, 2].map(|id| simulation.submit(Request::generate(Prompt::Ids(vec![id]), 5)));
    let Simulation { scheduler, device, events, .. } = &mut simulation;
    let work = scheduler.schedule(MAX_ROWS).unwrap();
    let outputs = device.forward(&work);
    let mut results = device.conclude(work, outputs);
    results.drawn[0] = TOKEN_NONE;
    scheduler.account(results, events);
    assert!(matches!(events.remove(0), (id, Event::Failed { .. }) if id == failing));
    simulation.cancelled.insert(failing, 0);
    simulation.finish(MAX_ROWS);
    simulation.check_outcome();
}
