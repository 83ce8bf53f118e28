//! What changes from one step to the next, as the kernels read it. `shaders/lib/step.wgsl` has the same structs.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

/// The most rows of one step.
pub const MAX_ROWS: usize = 512;
/// The most sequences of one step.
pub const MAX_SPANS: usize = 128;
/// The most rows of a round: a step that verifies proposals. More would cost far more than one row does.
pub const MAX_ROUND_ROWS: usize = 16;
/// Positions in one page of the cache.
pub const PAGE_TOKENS: usize = 32;

/// The pages in which a sequence keeps a layer with this window: the positions that the longest step sees, wherever in a
/// page they start.
pub const fn ring_pages(window: u32) -> u32 {
    (window - 1).saturating_add(MAX_ROWS as u32).div_ceil(PAGE_TOKENS as u32) + 1
}

/// In place of a token: take the one that was drawn or proposed for this position, which the host may not have seen.
pub const TOKEN_FED: u32 = u32::MAX;
/// In place of a token: the row's embedding has been written by the host; or a draw found no finite logit.
pub const TOKEN_NONE: u32 = u32::MAX - 1;

/// One position of one sequence.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize, Deserialize)]
pub struct Row {
    pub token: u32,
    pub position: u32,
    /// Its index in [`Step::spans`].
    pub span: u32,
    /// Where its sequence's pages start in [`Step::pages`].
    pub page_list: u32,
}

/// The consecutive rows of one sequence.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize, Deserialize)]
pub struct Span {
    pub first_row: u32,
    pub rows: u32,
    /// That of its first row.
    pub position: u32,
    pub page_list: u32,
    /// The sequence's place among those that the GPU knows.
    pub seat: u32,
    /// The slot of fixed state to start from. At position 0 it holds nothing, and must not be read.
    pub state_in: u32,
    /// The slot to leave the state in; never one that the step reads.
    pub state_out: u32,
    /// Counted from 1; 0 for none.
    pub adapter: u32,
    /// The last position that its rows see, in a draft's plan that is not causal.
    pub horizon: u32,
}

/// One token to sample. The settings are those of `Sampling`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Draw {
    /// Its index in [`Step::outputs`].
    pub output: u32,
    /// Where its scores are kept: its own index or, for a proposal, [`MAX_ROUND_ROWS`] past the draw that verifies it.
    pub slot: u32,
    pub seat: u32,
    /// That of the token.
    pub position: u32,
    /// How many of the positions just before it have proposals, which penalties have not counted yet.
    pub proposals_before: u32,
    pub seed: [u32; 2],
    pub temperature: f32,
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub flags: u32,
}

impl Draw {
    /// The seat has a bias for each logit.
    pub const BIASED: u32 = 1;
    /// The draw has a mask of the tokens that it may take.
    pub const MASKED: u32 = 2;
    /// It is a draft's.
    pub const PROPOSES: u32 = 4;
    /// It counts only if all proposals before it are accepted.
    pub const VERIFIES: u32 = 8;
    /// It makes or verifies a proposal that is left to chance, so its probabilities are needed.
    pub const WEIGHED: u32 = 16;
}

/// A ragged batch. Only what layers read of it is serialised.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Step {
    pub rows: Vec<Row>,
    pub spans: Vec<Span>,
    /// The rows that need logits.
    #[serde(skip)]
    pub outputs: Vec<u32>,
    #[serde(skip)]
    pub draws: Vec<Draw>,
    /// The most pages of a ring, which are those of the context. With 0, layers with windows are paged like others.
    pub longest_ring: u32,
    /// For each sequence: its seat, which only rings need, and then its pages in the order of its positions.
    pub pages: Vec<u32>,
}

/// What the grids of a plan follow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub rows: u32,
    pub spans: u32,
    pub longest_span: u32,
    /// The pages of the longest sequence.
    pub most_pages: u32,
}

impl Extent {
    /// For plans that know nothing of sequences.
    pub fn of_rows(rows: usize) -> Self {
        Self { rows: rows as u32, ..Self::default() }
    }
}

impl Step {
    /// Adds a sequence's rows, one for each token from `position` on. Its other settings are the caller's to fill in.
    pub fn add_span(
        &mut self,
        seat: u32,
        pages: &[u32],
        position: usize,
        tokens: impl Iterator<Item = u32>,
    ) -> &mut Span {
        self.pages.push(seat);
        let [first_row, span, page_list] = [self.rows.len(), self.spans.len(), self.pages.len()].map(|it| it as u32);
        let position = position as u32;
        self.rows.extend(tokens.zip(position..).map(|(token, position)| Row { token, position, span, page_list }));
        let rows = self.rows.len() as u32 - first_row;
        self.pages.extend(&pages[..((position + rows) as usize).div_ceil(PAGE_TOKENS)]);
        self.spans.push_mut(Span { first_row, rows, position, page_list, seat, ..Span::zeroed() })
    }

    /// The size of a step whose sequences list so many pages in all.
    pub fn bytes(pages: usize) -> u64 {
        (size_of_val(&Self::default().words()[..]) + 4 * (MAX_SPANS + pages)) as u64
    }

    pub fn is_adapted(&self) -> bool {
        self.spans.iter().any(|span| span.adapter > 0)
    }

    pub fn extent(&self) -> Extent {
        let longest = |length: fn(&Span) -> u32| self.spans.iter().map(length).max().unwrap_or(0);
        Extent {
            rows: self.rows.len() as u32,
            spans: self.spans.len() as u32,
            longest_span: longest(|span| span.rows),
            most_pages: longest(|span| span.position + span.rows).div_ceil(PAGE_TOKENS as u32),
        }
    }

    /// Every list but the last has a fixed place, so that a kernel finds its entry with one load.
    pub fn words(&self) -> Vec<u32> {
        fn append<T: Pod>(words: &mut Vec<u32>, items: &[T], capacity: usize) {
            words.extend_from_slice(bytemuck::cast_slice(items));
            words.resize(words.len() + (capacity - items.len()) * size_of::<T>() / 4, 0);
        }
        let mut words = Vec::new();
        append(&mut words, &self.rows, MAX_ROWS);
        append(&mut words, &self.spans, MAX_SPANS);
        append(&mut words, &self.outputs, MAX_ROWS);
        append(&mut words, &self.draws, MAX_SPANS);
        words.extend([self.rows.len() as u32, self.outputs.len() as u32, self.longest_ring]);
        words.extend_from_slice(&self.pages);
        words
    }
}
