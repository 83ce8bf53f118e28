//! A device that runs the fake model, and checks that no step reads what is not there or writes what is not its own.

use std::collections::{BTreeMap, BTreeSet};

use super::model::*;
use crate::engine::batch::{DraftStep, ScheduledBatch, StepOutput};
use crate::engine::cache::{CacheManager, Copies, STATES_PER_SEQUENCE};
use crate::engine::cache::{PrefixCache, SlidingWindowCache, StatePool};
use crate::kernels::{Draw, MAX_ROWS, PAGE_TOKENS, Sampler, Span, Step, TOKEN_FED, TOKEN_NONE};

const WINDOW: usize = 9;
const RING: usize = WINDOW + MAX_ROWS;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub seats: usize,
    pub pages: usize,
    pub context: usize,
    pub outputs: usize,
    pub fixed_state: bool,
    pub rings: bool,
}

impl Limits {
    pub fn seats(self) -> CacheManager {
        let slots = self.fixed_state.then(|| StatePool::new(self.seats * STATES_PER_SEQUENCE));
        CacheManager::new(
            self.seats,
            PrefixCache::new(self.pages),
            slots,
            self.rings.then(|| SlidingWindowCache::new(self.seats, RING, self.context)),
        )
    }
}

pub struct Device {
    pub limits: Limits,
    /// Where a draft that is a whole model runs.
    pub draft: Option<Box<Self>>,
    /// For each seat, the stream from which that draft made this step's first proposal.
    draft_streams: BTreeMap<u32, u64>,
    pages: Vec<[u64; PAGE_TOKENS]>,
    /// The stream of the last position that went into each slot of fixed state.
    slots: Vec<u64>,
    /// For each seat, the latest streams.
    rings: Vec<[u64; RING]>,
    /// For each draw.
    pub masks: BTreeMap<u32, Vec<u32>>,
    pub recent: Vec<u32>,
    histories: Vec<History>,
}

impl Device {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            pages: vec![[0; PAGE_TOKENS]; limits.pages],
            slots: vec![0; limits.seats * STATES_PER_SEQUENCE],
            rings: vec![[0; RING]; limits.seats],
            draft: None,
            draft_streams: BTreeMap::new(),
            masks: BTreeMap::new(),
            recent: vec![0; Sampler::recent_index(limits.seats as u32, 0)],
            histories: vec![History::default(); limits.seats],
        }
    }

    /// Gives the streams of the step's outputs.
    pub fn forward(&mut self, batch: &ScheduledBatch) -> Vec<u64> {
        self.draft_streams.clear();
        batch.draft_steps.iter().for_each(|step| self.propose(step));
        batch.host_tokens.iter().for_each(|host_tokens| {
            self.recent[Sampler::recent_index(host_tokens.slot, host_tokens.position)] = host_tokens.token
        });
        for sampler_init in &batch.sampler_inits {
            if let Some(history) = &sampler_init.history {
                self.histories[sampler_init.slot as usize] = (history.prompt.clone(), history.completion.clone());
            }
        }
        let embeddings = batch.embeddings.iter().map(|(row, values)| (*row, &values[0])).collect();
        let outputs = self.run(&batch.step, &batch.copies, &embeddings);
        for span in batch.step.spans.iter().filter(|span| span.adapter == 0) {
            let drafted = self.draft_streams.get(&span.seat);
            assert!(
                drafted.is_none_or(|stream| *stream == outputs[span.first_row as usize]),
                "the draft read another text"
            );
        }
        outputs
    }

    pub fn conclude(&mut self, batch: ScheduledBatch, outputs: Vec<u64>) -> StepOutput {
        let mut drawn: Vec<u32> = Vec::new();
        for (index, draw) in (0..).zip(&batch.step.draws) {
            let place = Sampler::recent_index(draw.seat, draw.position as usize);
            let id = match self.masks.remove(&index) {
                _ if draw.proposals_before > 0 && drawn.last() != Some(&self.proposed_before(draw)) => TOKEN_FED,
                Some(mask) => mask.first().map_or(TOKEN_NONE, |word| word.ilog2()),
                None => self.token(draw, outputs[draw.output as usize]),
            };
            drawn.push(id);
            if id != TOKEN_FED {
                self.histories[draw.seat as usize].1.extend((draw.presence_penalty != 0.0).then_some(id));
                self.recent[place] = if batch.is_verify_step() { self.recent[place] } else { id };
            }
        }
        if batch.is_verify_step() {
            batch.step.spans.iter().for_each(|span| self.rewind(span, &drawn, &outputs));
        }
        let answers = batch.logprob_requests.iter().map(|it| {
            logprobs(
                outputs[it.output as usize],
                if it.token == TOKEN_FED { drawn[it.draw as usize] } else { it.token },
            )
        });
        StepOutput {
            logprobs: answers.collect(),
            logits: outputs.iter().copied().map(logits).collect(),
            sequences: batch.sequences,
            shape: batch.shape,
            seconds: Some(1.0 + 0.1 * batch.step.rows.len() as f64),
            sampled: drawn,
        }
    }

    fn proposed_before(&self, draw: &Draw) -> u32 {
        self.recent[Sampler::recent_index(draw.seat, draw.position as usize - 1)]
    }

    fn token(&self, draw: &Draw, stream: u64) -> u32 {
        let penalised = (draw.presence_penalty != 0.0).then_some(&self.histories[draw.seat as usize]);
        token(stream, draw.seed[0].into(), draw.position as usize, penalised)
    }

    fn rewind(&mut self, span: &Span, drawn: &[u32], outputs: &[u64]) {
        let rows = (span.first_row..span.first_row + span.rows).map(|row| row as usize);
        for (row, position) in rows.zip(span.position as usize + 1..).take_while(|(row, _)| drawn[*row] != TOKEN_FED) {
            self.recent[Sampler::recent_index(span.seat, position)] = drawn[row];
            self.slots[span.state_out as usize] = outputs[row];
        }
    }

    /// The draft is the model itself, but errs now and then.
    fn propose(&mut self, DraftStep { step, copies }: &DraftStep) {
        let outputs = self.draft.as_mut().map(|draft| {
            draft.recent.clone_from(&self.recent);
            draft.run(step, copies, &BTreeMap::new())
        });
        for draw in &step.draws {
            let stream =
                outputs.as_ref().map_or_else(|| self.peek(step, draw), |outputs| outputs[draw.output as usize]);
            self.draft_streams.entry(draw.seat).or_insert(stream);
            let token = if stream.is_multiple_of(4) { 0 } else { self.token(draw, stream) };
            self.recent[Sampler::recent_index(draw.seat, draw.position as usize)] = token;
        }
    }

    /// As a draft with its cache in the target's pages: reads those before the last token, and spoils the later ones.
    fn peek(&mut self, step: &Step, draw: &Draw) -> u64 {
        let span = step.spans[step.rows[step.outputs[draw.output as usize] as usize].span as usize];
        let page = |position: usize| step.pages[span.page_list as usize + position / PAGE_TOKENS] as usize;
        let (anchor, end) =
            ((draw.position - draw.proposals_before - 1) as usize, (span.position + span.rows) as usize);
        assert!(end <= self.limits.context);
        for position in anchor..end {
            (self.pages[page(position)][position % PAGE_TOKENS], self.rings[span.seat as usize][position % RING]) =
                (0, 0);
        }
        let mut streams: Vec<u64> = (0..anchor).map(|at| self.pages[page(at)][at % PAGE_TOKENS]).collect();
        for position in anchor..draw.position as usize {
            streams.push(stream(self.recent[Sampler::recent_index(span.seat, position)], 0, &streams));
        }
        streams[streams.len() - 1]
    }

    fn run(&mut self, step: &Step, copies: &Copies, embeddings: &BTreeMap<usize, &f32>) -> Vec<u64> {
        self.check_limits(step);
        copies.pages.iter().for_each(|[from, to]| self.pages[*to as usize] = self.pages[*from as usize]);
        copies.rings.iter().for_each(|[from, to]| self.rings[*to as usize] = self.rings[*from as usize]);
        let streams: Vec<u64> = step.spans.iter().flat_map(|span| self.run_span(step, span, embeddings)).collect();
        step.outputs.iter().map(|row| streams[*row as usize]).collect()
    }

    fn run_span(&mut self, step: &Step, span: &Span, embeddings: &BTreeMap<usize, &f32>) -> Vec<u64> {
        let page = |position: usize| step.pages[span.page_list as usize + position / PAGE_TOKENS] as usize;
        let start = span.position as usize;
        let mut streams: Vec<u64> = (0..start).map(|at| self.pages[page(at)][at % PAGE_TOKENS]).collect();
        if self.limits.fixed_state && start > 0 {
            assert_eq!(self.slots[span.state_in as usize], streams[start - 1], "the slot has another position's state");
        }
        let ring = &mut self.rings[step.pages[span.page_list as usize - 1] as usize];
        let mut window = start.saturating_sub(WINDOW)..start;
        assert!(!self.limits.rings || window.all(|at| ring[at % RING] == streams[at]), "the ring has lost its window");
        for (index, position) in (span.first_row as usize..).zip(start..start + span.rows as usize) {
            let row = step.rows[index];
            assert_eq!((row.position as usize, row.page_list), (position, span.page_list));
            let token = match row.token {
                TOKEN_FED => self.recent[Sampler::recent_index(step.spans[row.span as usize].seat, position)],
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
