//! Finds the longest cached prefix that a sequence may start from.

use std::cmp::Reverse;

use super::CacheManager;
use super::access::{Access, Namespace};
use super::prefix_cache::Match;
use super::state_pool::SnapshotKey;
use crate::engine::request::RequestId;
use crate::kernels::PAGE_TOKENS;

/// What the cache manager has to know of a sequence in order to admit it.
#[derive(Clone, Copy)]
pub struct CacheQuery<'a> {
    pub id: RequestId,
    pub namespace: Namespace,
    /// The prompt, followed by the completion so far.
    pub tokens: &'a [u32],
    pub prompt_length: usize,
    /// The most tokens to take from the cache. The others have to run, because their logits are needed.
    pub max_cached: usize,
    /// Whether the sequence needs a row of the sampler's tables.
    pub needs_table_row: bool,
}

/// A cached prefix, and the places that hold each kind of state at its end.
#[derive(Clone, Copy, Debug)]
pub(super) struct CacheHit {
    pub length: usize,
    pub last_page: u32,
    /// The snapshot of the recurrent state, if the model has any.
    pub state: Option<u32>,
    /// The sequence slot whose rings hold the window, if the model has sliding windows.
    pub ring_slot: Option<u32>,
}

/// A prefix whose pages are cached.
struct Candidate {
    length: usize,
    last_page: u32,
    /// Who may use the prefix, if it ends inside a page.
    access: Option<Access>,
}

impl CacheManager {
    /// Lists the whole pages of its longest cached prefix, which a sequence would share if it were admitted now.
    pub fn shared_pages(&self, query: CacheQuery) -> Vec<u32> {
        let Some(hit) = self.longest_hit(query, 0) else { return Vec::new() };
        let mut pages = self.prefix_cache.block_table(hit.last_page);
        pages.truncate(hit.length / PAGE_TOKENS);
        pages
    }

    /// `slot` is the sequence slot that the sequence will get. Its own rings are preferred, since they need no copy.
    pub(super) fn longest_hit(&self, query: CacheQuery, slot: u32) -> Option<CacheHit> {
        let rings = self.windows.as_ref().map(|windows| windows.matches(query.namespace, query.tokens));
        for Candidate { length, last_page, access } in self.candidates(query) {
            let mut hit = CacheHit { length, last_page, state: None, ring_slot: None };
            if let Some(states) = &self.states {
                hit.state = states.find(SnapshotKey { page: last_page, position: length });
                if hit.state.is_none() {
                    continue;
                }
            }
            if let Some(rings) = &rings {
                // Inside a page, the rings must be those of the request that left the resume point. Otherwise a client
                // could set a point of its own after any token, and see whether another's rings reach that far.
                let writer = self.prefix_cache.page(last_page).writer;
                let usable = rings
                    .iter()
                    .filter(|ring| ring.positions.contains(&length) && (access.is_none() || ring.writer == writer));
                hit.ring_slot = usable.map(|ring| ring.slot).max_by_key(|ring_slot| *ring_slot == slot);
                if hit.ring_slot.is_none() {
                    continue;
                }
            }
            if access.is_none_or(|access| access.admits(query.id, query.tokens)) {
                return Some(hit);
            }
        }
        None
    }

    /// Lists the page boundaries and the resume points that the query's tokens reach, the longest prefix first.
    fn candidates(&self, query: CacheQuery) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        for Match { page, start, end } in self.prefix_cache.matches(query.namespace, query.tokens) {
            if end == start + PAGE_TOKENS && end <= query.max_cached {
                candidates.push(Candidate { length: end, last_page: page, access: None });
            }
            for point in &self.prefix_cache.page(page).resume_points {
                // A request that repeats a whole prompt starts just before the point, since its last token has to run.
                let length = point.position.min(query.max_cached);
                if point.position <= end && length > start {
                    candidates.push(Candidate { length, last_page: page, access: Some(point.access) });
                }
            }
        }
        candidates.sort_by_key(|candidate| Reverse(candidate.length));
        candidates
    }
}
