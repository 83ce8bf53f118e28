//! The cache manager: which sequence owns which part of the state on the GPU, and what a new sequence can reuse.
//!
//! It only keeps books. It hands out numbers, which the steps carry to the kernels, and never touches the GPU.
//!
//! A running sequence has a *sequence slot*, which is its row in the sampler's buffers, and up to three kinds of state:
//!
//! - Its KV cache is paged. Its *block table* lists a page for every [`PAGE_TOKENS`] positions. The pages also form the
//!   [prefix cache](prefix_cache), so a later sequence that starts alike puts the same pages in its own table.
//! - Layers with a [sliding window](sliding_window) write to rings that belong to the slot. A later sequence copies
//!   them, if they have not yet overwritten the window that it needs.
//! - Recurrent layers keep a state of fixed size in the [state pool](state_pool). Such a state cannot be rolled back,
//!   so a later sequence can start only where a snapshot was kept.
//!
//! A cache hit needs every kind of state that the model has at the same position, which [`lookup`] finds. The position
//! must also be one that gives away nothing of another client's text: [`access`] has the rules.
//!
//! State counts as cached once its step has been submitted, before the GPU has run it. That is safe because steps run
//! in order. For the same reason, a page that is freed can be given to the very next step.
//!
//! The block tables stay on the GPU, where each slot has a fixed place, and a step carries only their new entries. The
//! cache's [size](CacheSize) can change between steps: it grows, and keeps all that it holds, or is dropped whole.

mod access;
mod config;
mod lookup;
mod prefix_cache;
mod size;
mod sliding_window;
mod state_pool;

use std::collections::VecDeque;

pub use access::Namespace;
use access::{Access, ResumePoint};
pub use config::CacheConfig;
use lookup::CacheHit;
pub use lookup::CacheQuery;
use prefix_cache::Parent;
pub use prefix_cache::{PrefixCache, common_prefix_length};
use serde::{Deserialize, Serialize};
pub use size::{CacheSize, Part, Resize};
pub use sliding_window::SlidingWindowCache;
use state_pool::SnapshotKey;
pub use state_pool::{STATES_PER_SEQUENCE, StatePool, fewest_states, most_sequences};

use super::request::RequestId;
use crate::kernels::{PAGE_TOKENS, Span, Step};

/// The part of the cache that one running sequence holds.
#[derive(Debug)]
pub struct SequenceCache {
    /// The sequence slot, by which the GPU knows the sequence.
    pub slot: u32,
    /// The sequence's pages, in the order of its positions.
    pub block_table: Vec<u32>,
    /// How many positions were found in the cache or have been submitted to the GPU.
    pub num_computed_tokens: usize,
    /// Whether any position has been submitted since the sequence got this slot.
    pub has_run: bool,
    /// The sequence's row of the sampler's tables, if it has penalties or a logit bias.
    pub table_row: Option<u32>,
    /// The index among the GPU's block tables of the sequence's first page.
    table_start: u32,
    /// How many pages of the block table have been sent to the GPU.
    uploaded_pages: usize,
    id: RequestId,
    namespace: Namespace,
    prompt_length: usize,
    /// How many positions the prefix cache knows of. It lags behind while sampled tokens have not been read back.
    num_published_tokens: usize,
    /// The recurrent state after `num_computed_tokens` positions.
    state: Option<u32>,
    /// The recurrent state that the last step read. It is held so that no other sequence of that step writes it.
    previous_state: Option<u32>,
    last_snapshot: Option<SnapshotKey>,
}

impl SequenceCache {
    /// Adds the sequence's rows from `position` on to a step. Their pages must have been [uploaded](Self::upload_table).
    pub fn add_span<'a>(&self, step: &'a mut Step, position: usize, tokens: impl Iterator<Item = u32>) -> &'a mut Span {
        step.add_span(self.slot, self.table_start, position, tokens)
    }

    /// The entries of the block table that the GPU lacks, if there are any.
    pub fn new_table_entries(&self) -> Option<TableEntries> {
        let pages = &self.block_table[self.uploaded_pages..];
        if pages.is_empty() {
            None
        } else if self.uploaded_pages == 0 {
            Some(TableEntries { start: self.table_start - 1, entries: [&[self.slot], pages].concat() })
        } else {
            Some(TableEntries { start: self.table_start + self.uploaded_pages as u32, entries: pages.to_vec() })
        }
    }

    /// Sends the new entries of the block table along with the step that makes these `copies`.
    pub fn upload_table(&mut self, copies: &mut Copies) {
        copies.tables.extend(self.new_table_entries());
        self.uploaded_pages = self.block_table.len();
    }

    /// The page that holds the token just before `position`.
    fn page_before(&self, position: usize) -> u32 {
        self.block_table[(position - 1) / PAGE_TOKENS]
    }
}

/// Consecutive entries of the GPU's block tables.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableEntries {
    pub start: u32,
    pub entries: Vec<u32>,
}

/// What has to be copied before a step runs. Copies within the GPU are `[from, to]`, and are made in their order.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Copies {
    pub pages: Vec<[u32; 2]>,
    /// The sequence slots whose sliding-window rings are copied.
    pub rings: Vec<[u32; 2]>,
    pub tables: Vec<TableEntries>,
}

/// The recurrent state that a step reads for a sequence, and the one that it writes.
#[derive(Clone, Copy, Debug, Default)]
pub struct StateTransition {
    pub read: u32,
    pub written: u32,
}

/// Why a sequence gives up its slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FreeReason {
    /// It has finished, failed or been cancelled.
    Ended,
    /// It makes room for older sequences, and will run again.
    Preempted,
}

pub struct CacheManager {
    config: CacheConfig,
    size: CacheSize,
    /// The number of block tables on the GPU that come before this manager's.
    first_table: usize,
    free_table_rows: Vec<u32>,
    /// The free sequence slots. The one that was freed longest ago comes first, so that rings last as long as they can.
    free_slots: VecDeque<u32>,
    pub prefix_cache: PrefixCache,
    /// The recurrent states, if the model has recurrent layers.
    pub states: Option<StatePool>,
    /// The rings, if the model has layers with a sliding window.
    windows: Option<SlidingWindowCache>,
}

impl CacheManager {
    /// Makes an empty cache of the config's initial size.
    pub fn new(config: &CacheConfig, states: Option<StatePool>, windows: Option<SlidingWindowCache>) -> Self {
        let mut manager = Self {
            config: *config,
            size: CacheSize::default(),
            first_table: 0,
            free_table_rows: Vec::new(),
            free_slots: VecDeque::new(),
            prefix_cache: PrefixCache::default(),
            states,
            windows,
        };
        manager.resize(config.initial);
        manager
    }

    pub fn size(&self) -> CacheSize {
        self.size
    }

    /// Grows the cache. A size of zero drops all that it holds instead, and no sequence may then be running.
    pub fn resize(&mut self, size: CacheSize) {
        let old = std::mem::replace(&mut self.size, size);
        if size.is_zero() {
            self.free_slots.clear();
            self.free_table_rows.clear();
            self.prefix_cache = PrefixCache::default();
        }
        for slot in (old.slots as u32..size.slots as u32).rev() {
            self.free_slots.push_front(slot);
        }
        self.free_table_rows.extend(old.table_rows as u32..size.table_rows as u32);
        self.prefix_cache.grow_to(size.pages);
        match &mut self.states {
            Some(states) if size.is_zero() => states.reset(),
            Some(states) => states.grow_to(size.states),
            None => {}
        }
        if let Some(windows) = &mut self.windows {
            windows.resize(size.slots);
        }
    }

    /// Whether the next admission would overwrite the sliding windows that an earlier sequence has left.
    pub fn would_overwrite_rings(&self) -> bool {
        self.windows.as_ref().zip(self.free_slots.front()).is_some_and(|(windows, slot)| windows.is_filled(*slot))
    }

    pub fn table_rows_in_use(&self) -> usize {
        self.size.table_rows - self.free_table_rows.len()
    }

    pub fn empty_step(&self) -> Step {
        let longest_ring = self.windows.as_ref().map_or(0, SlidingWindowCache::longest_ring_pages);
        Step { longest_ring, ..Step::default() }
    }

    pub fn free_slot_count(&self) -> usize {
        self.free_slots.len()
    }

    /// Gives a sequence a slot and pages for `positions`, starting from its longest cached prefix. Returns `None` if
    /// there is no room. The step that follows must make the `copies`.
    pub fn allocate(&mut self, query: CacheQuery, positions: usize, copies: &mut Copies) -> Option<SequenceCache> {
        let slot = *self.free_slots.front()?;
        let lacks_table_row = query.needs_table_row && self.free_table_rows.is_empty();
        if lacks_table_row || self.states.as_ref().is_some_and(|states| !states.has_room()) {
            return None;
        }
        let hit = self.longest_hit(query, slot);
        let cached = hit.map_or(0, |hit| hit.length);
        let mut block_table = hit.map_or(Vec::new(), |hit| self.prefix_cache.block_table(hit.last_page));
        // A page that is only partly shared is copied, since the sequence will write to it.
        let partial_page = block_table.pop_if(|_| !cached.is_multiple_of(PAGE_TOKENS));
        if self.prefix_cache.available(&block_table) < positions.div_ceil(PAGE_TOKENS) - block_table.len() {
            return None;
        }

        self.free_slots.pop_front();
        for &page in &block_table {
            self.prefix_cache.share(page);
        }
        let mut sequence = SequenceCache {
            slot,
            num_published_tokens: block_table.len() * PAGE_TOKENS,
            block_table,
            num_computed_tokens: cached,
            has_run: false,
            table_row: self.free_table_rows.pop_if(|_| query.needs_table_row),
            table_start: ((self.first_table + slot as usize) * self.config.table_length() + 1) as u32,
            uploaded_pages: 0,
            id: query.id,
            namespace: query.namespace,
            prompt_length: query.prompt_length,
            state: hit.and_then(|hit| hit.state),
            previous_state: None,
            last_snapshot: None,
        };
        if let Some(states) = &mut self.states {
            states.admit(sequence.state);
        }
        // The partial page's resume points are read first, because growing may evict that page.
        let mut points = partial_page.map_or(Vec::new(), |page| self.prefix_cache.page(page).resume_points.clone());
        points.retain(|point| point.position <= cached && point.access == Access::Anyone);
        self.grow(&mut sequence, positions);
        if let Some(original) = partial_page {
            let copy = sequence.page_before(cached);
            copies.pages.push([original, copy]);
            for point in points {
                self.prefix_cache.add_resume_point(copy, point);
            }
        }
        self.assign_rings(&sequence, hit, copies);
        self.publish(&mut sequence, query.tokens);
        // The snapshot moves to the pages that are in use, which will last longer.
        self.snapshot(&mut sequence);
        Some(sequence)
    }

    fn assign_rings(&mut self, sequence: &SequenceCache, hit: Option<CacheHit>, copies: &mut Copies) {
        let Some(windows) = &mut self.windows else { return };
        let source = hit.and_then(|hit| hit.ring_slot);
        windows.assign(sequence.slot, sequence.id, sequence.namespace, source);
        if let Some(source) = source
            && source != sequence.slot
        {
            copies.rings.push([source, sequence.slot]);
        }
    }

    /// Extends the sequence's block table to `positions`. Returns false if there are too few pages.
    pub fn grow(&mut self, sequence: &mut SequenceCache, positions: usize) -> bool {
        while sequence.block_table.len() < positions.div_ceil(PAGE_TOKENS) {
            let parent = match sequence.block_table.last() {
                Some(last) => Parent::Page(*last),
                None => Parent::Root(sequence.namespace),
            };
            let Some(page) = self.prefix_cache.allocate(parent, sequence.id) else { return false };
            if let Some(states) = &mut self.states {
                states.forget_page(page);
            }
            sequence.block_table.push(page);
        }
        true
    }

    /// Accounts for a step that runs the sequence's next `rows` positions.
    pub fn advance(&mut self, sequence: &mut SequenceCache, rows: usize) -> StateTransition {
        sequence.num_computed_tokens += rows;
        sequence.has_run = true;
        self.note_written(sequence, sequence.num_computed_tokens);
        let Some(states) = &mut self.states else { return StateTransition::default() };
        if let Some(outdated) = sequence.previous_state {
            states.release(outdated);
        }
        let written = states.allocate();
        sequence.previous_state = sequence.state.replace(written);
        // At position 0 there is no state to read, and the kernels read none.
        StateTransition { read: sequence.previous_state.unwrap_or(written), written }
    }

    /// Notes that the sequence's first `positions` may be written, whether or not they will be kept.
    pub fn note_written(&mut self, sequence: &SequenceCache, positions: usize) {
        if let Some(windows) = &mut self.windows {
            windows.note_written(sequence.slot, positions);
        }
    }

    /// Makes this the cache of a draft model. Its block tables follow the target's, and two more recurrent states are
    /// set aside for each sequence, so that it can [borrow](Self::borrow_states) them.
    pub fn for_draft_model(mut self) -> Self {
        self.first_table = self.config.sequences;
        if let Some(states) = &mut self.states {
            states.per_sequence += 2;
        }
        self
    }

    /// Lends two recurrent states to steps whose results will not be kept. A sequence may borrow one pair at a time.
    pub fn borrow_states(&mut self) -> [u32; 2] {
        match &mut self.states {
            Some(states) => [states.allocate(), states.allocate()],
            None => [0; 2],
        }
    }

    pub fn return_states(&mut self, borrowed: [u32; 2]) {
        if let Some(states) = &mut self.states {
            for state in borrowed {
                states.release(state);
            }
        }
    }

    /// Keeps the sequence's recurrent state as it now is, until its room is needed.
    pub fn snapshot(&mut self, sequence: &mut SequenceCache) {
        let (Some(states), Some(state)) = (&mut self.states, sequence.state) else { return };
        let position = sequence.num_computed_tokens;
        let key = SnapshotKey { page: sequence.page_before(position), position };
        states.keep(state, key);
        // A snapshot just before the prompt's last token serves only a repeat of that prompt. The one before it serves
        // the next turn, so in a small pool that one must last longer.
        if let Some(previous) = sequence.last_snapshot.replace(key)
            && position + 1 == sequence.prompt_length
            && !position.is_multiple_of(PAGE_TOKENS)
        {
            states.touch(previous);
        }
    }

    /// Enters the submitted positions into the prefix cache, as far as `tokens` says what they hold.
    pub fn publish(&mut self, sequence: &mut SequenceCache, tokens: &[u32]) {
        let known = &tokens[..sequence.num_computed_tokens.min(tokens.len())];
        for (position, &token) in known.iter().enumerate().skip(sequence.num_published_tokens) {
            let page = sequence.block_table[position / PAGE_TOKENS];
            self.prefix_cache.append(page, token);
            if position + 1 == sequence.prompt_length {
                let point = ResumePoint { position: sequence.prompt_length, access: Access::Anyone };
                self.prefix_cache.add_resume_point(page, point);
            }
        }
        sequence.num_published_tokens = known.len();
        if let Some(windows) = &mut self.windows {
            windows.publish(sequence.slot, known);
        }
    }

    /// Takes back a sequence's slot. What it has computed stays in the prefix cache until its room is needed.
    pub fn free(&mut self, mut sequence: SequenceCache, tokens: &[u32], reason: FreeReason) {
        self.publish(&mut sequence, tokens);
        let position = sequence.num_published_tokens;
        if !position.is_multiple_of(PAGE_TOKENS) {
            let access = if position < sequence.prompt_length {
                Access::starts_with(&tokens[..sequence.prompt_length])
            } else if reason == FreeReason::Preempted {
                Access::Only(sequence.id)
            } else if position + 1 < tokens.len() {
                // The cache is behind the completion, as a draft model's often is. A last token is never run.
                Access::starts_with(&tokens[..tokens.len() - 1])
            } else {
                Access::Anyone
            };
            self.prefix_cache.add_resume_point(sequence.page_before(position), ResumePoint { position, access });
        }
        if position == sequence.num_computed_tokens {
            self.snapshot(&mut sequence);
        }
        if let Some(states) = &mut self.states {
            states.dismiss([sequence.state, sequence.previous_state]);
        }
        self.prefix_cache.release(&sequence.block_table);
        self.free_table_rows.extend(sequence.table_row);
        self.free_slots.push_back(sequence.slot);
    }

    /// Drops all that a namespace has cached. None of its sequences may be running.
    pub fn clear(&mut self, namespace: Namespace) {
        for page in self.prefix_cache.clear(namespace) {
            if let Some(states) = &mut self.states {
                states.forget_page(page);
            }
        }
        if let Some(windows) = &mut self.windows {
            windows.clear(namespace);
        }
    }
}
