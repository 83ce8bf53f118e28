//! A device that runs the fake model, and checks that no step reads what is not there or writes what is not its own.

use std::collections::{BTreeMap, BTreeSet};

use super::model::*;
use crate::engine::batch::{DraftStep, ScheduledBatch, StepOutput};
use crate::engine::cache::{
    CacheConfig, CacheManager, CacheSize, Copies, SlidingWindowCache, StatePool, fewest_states,
};
use crate::engine::speculation::verify_rows;
use crate::kernels::{
    MAX_ROWS, MAX_SPANS, PAGE_TOKENS, SampleParams, Sampler, Span, Step, TOKEN_NONE, TOKEN_PLACEHOLDER,
};

const WINDOW: usize = 9;
const RING: usize = WINDOW + MAX_ROWS;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub sequences: usize,
    pub pages: usize,
    pub context: usize,
    pub outputs: usize,
    pub recurrent: bool,
    pub windows: bool,
}

impl Limits {
    /// The config of a cache that starts at its largest size.
    pub fn config(self) -> CacheConfig {
        let Self { sequences, pages, context, outputs, .. } = self;
        let states = fewest_states(sequences);
        let initial = CacheSize { slots: sequences, states, table_rows: sequences, pages };
        CacheConfig { context, pages, sequences, states, outputs, verify_rows: outputs.min(MAX_SPANS), initial }
    }

    pub fn cache_manager(self, config: &CacheConfig) -> CacheManager {
        let windows = self.windows.then(|| SlidingWindowCache::new(RING, self.context));
        CacheManager::new(config, self.recurrent.then(StatePool::new), windows)
    }
}

pub struct Device {
    pub limits: Limits,
    /// The device on which a draft model runs.
    pub draft: Option<Box<Self>>,
    /// The hidden state from which the draft made this step's first draft token, by sequence slot.
    draft_hidden_states: BTreeMap<u32, u64>,
    tables: Vec<u32>,
    score_rows: usize,
    pages: Vec<[u64; PAGE_TOKENS]>,
    /// The hidden state of the last position that went into each recurrent state.
    states: Vec<u64>,
    /// The latest hidden states of each sequence slot.
    rings: Vec<[u64; RING]>,
    /// The grammar's mask for each of the next step's samples.
    pub masks: BTreeMap<u32, Vec<u32>>,
    pub recent: Vec<u32>,
    histories: Vec<History>,
}

impl Device {
    pub fn new(limits: Limits, size: CacheSize) -> Self {
        let mut device = Self {
            limits,
            tables: vec![u32::MAX; 2 * limits.sequences * limits.config().table_length()],
            pages: Vec::new(),
            states: Vec::new(),
            rings: Vec::new(),
            score_rows: 0,
            draft: None,
            draft_hidden_states: BTreeMap::new(),
            masks: BTreeMap::new(),
            recent: vec![0; Sampler::recent_index(limits.sequences as u32, 0)],
            histories: Vec::new(),
        };
        device.resize(size);
        device
    }

    /// Keeps what is within both sizes. A step that reaches past the size panics.
    pub fn resize(&mut self, size: CacheSize) {
        self.pages.resize(size.pages, [0; PAGE_TOKENS]);
        // Without recurrent layers, every span names state 0.
        self.states.resize(size.states.max(usize::from(!self.limits.recurrent)), 0);
        self.rings.resize(size.slots, [0; RING]);
        self.score_rows = size.slots.max(2 * verify_rows(size.slots));
        self.histories.resize(size.table_rows, History::default());
        if let Some(draft) = &mut self.draft {
            draft.resize(size);
        }
    }

    fn write_tables(&mut self, copies: &Copies) {
        for update in &copies.tables {
            self.tables[update.start as usize..][..update.entries.len()].copy_from_slice(&update.entries);
        }
    }

    /// The pages of a span's sequence, up to the span's end.
    fn block_table(&self, span: &Span) -> Vec<u32> {
        self.tables[span.block_table as usize..][..((span.position + span.rows) as usize).div_ceil(PAGE_TOKENS)]
            .to_vec()
    }

    /// Returns the hidden states of the step's outputs.
    pub fn forward(&mut self, batch: &ScheduledBatch) -> Vec<u64> {
        self.draft_hidden_states.clear();
        for step in &batch.draft_steps {
            self.propose(step);
        }
        for token in &batch.host_tokens {
            self.recent[Sampler::recent_index(token.slot, token.position)] = token.token;
        }
        for sampler_init in &batch.sampler_inits {
            if let Some(history) = &sampler_init.history {
                self.histories[sampler_init.table_row as usize] =
                    History { prompt: history.prompt.clone(), completion: history.completion.clone() };
            }
        }
        let embeddings = batch.embeddings.iter().map(|(row, values)| (*row, &values[0])).collect();
        let outputs = self.run(&batch.step, &batch.copies, &embeddings);
        for span in batch.step.spans.iter().filter(|span| span.adapter == 0) {
            let drafted = self.draft_hidden_states.get(&span.sequence_slot);
            assert!(
                drafted.is_none_or(|hidden_state| *hidden_state == outputs[span.first_row as usize]),
                "the draft read another text"
            );
        }
        outputs
    }

    pub fn sample(&mut self, batch: ScheduledBatch, outputs: Vec<u64>) -> StepOutput {
        let mut sampled: Vec<u32> = Vec::new();
        for (index, params) in (0..).zip(&batch.step.samples) {
            let place = Sampler::recent_index(params.sequence_slot, params.position as usize);
            let id = match self.masks.remove(&index) {
                _ if params.drafts_before > 0 && sampled.last() != Some(&self.draft_token_before(params)) => {
                    TOKEN_PLACEHOLDER
                }
                Some(mask) => mask.first().map_or(TOKEN_NONE, |word| word.ilog2()),
                None => self.token(params, outputs[params.output as usize]),
            };
            sampled.push(id);
            if id != TOKEN_PLACEHOLDER {
                if params.presence_penalty != 0.0 {
                    self.histories[params.table_row as usize].completion.push(id);
                }
                if !batch.is_verify_step() {
                    self.recent[place] = id;
                }
            }
        }
        if batch.is_verify_step() {
            for span in &batch.step.spans {
                self.roll_back(span, &sampled, &outputs);
            }
        }
        let answers = batch.logprob_requests.iter().map(|it| {
            logprobs(
                outputs[it.output as usize],
                if it.token == TOKEN_PLACEHOLDER { sampled[it.sample as usize] } else { it.token },
            )
        });
        StepOutput {
            logprobs: answers.collect(),
            logits: outputs.iter().copied().map(logits).collect(),
            sequences: batch.sequences,
            shape: batch.shape,
            seconds: Some(1.0 + 0.1 * batch.step.rows.len() as f64),
            sampled,
        }
    }

    fn draft_token_before(&self, params: &SampleParams) -> u32 {
        self.recent[Sampler::recent_index(params.sequence_slot, params.position as usize - 1)]
    }

    fn token(&self, params: &SampleParams, hidden_state: u64) -> u32 {
        let penalised = (params.presence_penalty != 0.0).then(|| &self.histories[params.table_row as usize]);
        token(hidden_state, params.seed[0].into(), params.position as usize, penalised)
    }

    fn roll_back(&mut self, span: &Span, sampled: &[u32], outputs: &[u64]) {
        let rows = (span.first_row..span.first_row + span.rows).map(|row| row as usize);
        for (row, position) in
            rows.zip(span.position as usize + 1..).take_while(|(row, _)| sampled[*row] != TOKEN_PLACEHOLDER)
        {
            self.recent[Sampler::recent_index(span.sequence_slot, position)] = sampled[row];
            self.states[span.state_out as usize] = outputs[row];
        }
    }

    /// The draft is the model itself, but errs now and then.
    fn propose(&mut self, DraftStep { step, copies }: &DraftStep) {
        if self.draft.is_none() {
            self.write_tables(copies);
        }
        assert!(step.rows.len() <= MAX_ROWS && step.samples.iter().all(|it| (it.score_row as usize) < self.score_rows));
        let outputs = self.draft.as_mut().map(|draft| {
            draft.recent.clone_from(&self.recent);
            draft.run(step, copies, &BTreeMap::new())
        });
        for params in &step.samples {
            let hidden_state =
                outputs.as_ref().map_or_else(|| self.peek(step, params), |outputs| outputs[params.output as usize]);
            self.draft_hidden_states.entry(params.sequence_slot).or_insert(hidden_state);
            let token = if hidden_state.is_multiple_of(4) { 0 } else { self.token(params, hidden_state) };
            self.recent[Sampler::recent_index(params.sequence_slot, params.position as usize)] = token;
        }
    }

    /// Acts as a draft head: it reads the target's pages before the last token, and spoils the later positions.
    fn peek(&mut self, step: &Step, params: &SampleParams) -> u64 {
        let span = step.spans[step.rows[step.outputs[params.output as usize] as usize].span as usize];
        let table = self.tables[span.block_table as usize..].to_vec();
        let page = |position: usize| table[position / PAGE_TOKENS] as usize;
        let (anchor, end) =
            ((params.position - params.drafts_before - 1) as usize, (span.position + span.rows) as usize);
        assert!(end <= self.limits.context);
        for position in anchor..end {
            (
                self.pages[page(position)][position % PAGE_TOKENS],
                self.rings[span.sequence_slot as usize][position % RING],
            ) = (0, 0);
        }
        let mut hidden_states: Vec<u64> = (0..anchor).map(|at| self.pages[page(at)][at % PAGE_TOKENS]).collect();
        for position in anchor..params.position as usize {
            hidden_states.push(hidden_state(
                self.recent[Sampler::recent_index(span.sequence_slot, position)],
                0,
                &hidden_states,
            ));
        }
        hidden_states[hidden_states.len() - 1]
    }

    fn run(&mut self, step: &Step, copies: &Copies, embeddings: &BTreeMap<usize, &f32>) -> Vec<u64> {
        self.write_tables(copies);
        self.check_limits(step);
        for &[from, to] in &copies.pages {
            self.pages[to as usize] = self.pages[from as usize];
        }
        for &[from, to] in &copies.rings {
            self.rings[to as usize] = self.rings[from as usize];
        }
        let hidden_states: Vec<u64> =
            step.spans.iter().flat_map(|span| self.run_span(step, span, embeddings)).collect();
        step.outputs.iter().map(|row| hidden_states[*row as usize]).collect()
    }

    fn run_span(&mut self, step: &Step, span: &Span, embeddings: &BTreeMap<usize, &f32>) -> Vec<u64> {
        let table = self.block_table(span);
        let page = |position: usize| table[position / PAGE_TOKENS] as usize;
        let start = span.position as usize;
        let mut hidden_states: Vec<u64> = (0..start).map(|at| self.pages[page(at)][at % PAGE_TOKENS]).collect();
        if self.limits.recurrent && start > 0 {
            assert_eq!(
                self.states[span.state_in as usize],
                hidden_states[start - 1],
                "the recurrent state is another position's"
            );
        }
        let ring = &mut self.rings[self.tables[span.block_table as usize - 1] as usize];
        let mut window = start.saturating_sub(WINDOW)..start;
        assert!(
            !self.limits.windows || window.all(|at| ring[at % RING] == hidden_states[at]),
            "the ring has lost its window"
        );
        for (index, position) in (span.first_row as usize..).zip(start..start + span.rows as usize) {
            let row = step.rows[index];
            assert_eq!((row.position as usize, row.block_table), (position, span.block_table));
            let token = match row.token {
                TOKEN_PLACEHOLDER => {
                    self.recent[Sampler::recent_index(step.spans[row.span as usize].sequence_slot, position)]
                }
                TOKEN_NONE => *embeddings[&index] as u32,
                token => token,
            };
            hidden_states.push(hidden_state(token, span.adapter, &hidden_states));
            ring[position % RING] = hidden_states[position];
            self.pages[page(position)][position % PAGE_TOKENS] = hidden_states[position];
        }
        self.states[span.state_out as usize] = hidden_states[hidden_states.len() - 1];
        hidden_states.split_off(start)
    }

    fn check_limits(&self, step: &Step) {
        let all_differ = |numbers: Vec<u32>| numbers.iter().collect::<BTreeSet<_>>().len() == numbers.len();
        assert!(step.rows.len() <= MAX_ROWS && step.outputs.len() <= self.limits.outputs);
        assert!(
            step.samples.len() <= MAX_SPANS && step.samples.iter().all(|it| (it.score_row as usize) < self.score_rows)
        );
        assert!(step.spans.iter().all(|span| span.rows > 0));
        assert!(step.spans.iter().all(|span| (span.position + span.rows) as usize <= self.limits.context));
        let pages_of = |span: &Span| {
            let mut read = self.block_table(span);
            let written = read.split_off(span.position as usize / PAGE_TOKENS);
            (read, written)
        };
        let read = step.spans.iter().flat_map(|span| pages_of(span).0).collect::<BTreeSet<_>>();
        let written = step.spans.iter().flat_map(|span| pages_of(span).1);
        assert!(all_differ(written.chain(read).collect()), "a page is written that another sequence uses");
        assert!(
            all_differ(step.spans.iter().map(|span| span.sequence_slot).collect()),
            "a sequence slot has two owners"
        );
        let read =
            step.spans.iter().filter(|span| span.position > 0).map(|span| span.state_in).collect::<BTreeSet<_>>();
        assert!(
            !self.limits.recurrent || all_differ(step.spans.iter().map(|span| span.state_out).chain(read).collect())
        );
        assert!(
            all_differ(step.samples.iter().map(|params| params.output).collect()),
            "a sample overwrites its logits"
        );
    }
}
