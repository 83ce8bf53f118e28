//! The pages of the KV cache, kept as a prefix tree: a page's parent holds the tokens before its own.
//!
//! Sequences that start alike share whole pages. A page that no sequence uses stays in the tree until its room is
//! needed, and the least recently used page is evicted first.

use std::collections::{BTreeMap, HashMap};

use super::access::{Namespace, ResumePoint};
use crate::engine::request::RequestId;
use crate::kernels::{PAGE_TOKENS, TOKEN_NONE};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Parent {
    /// The parent of a sequence's first page. Each namespace has a tree of its own.
    Root(Namespace),
    Page(u32),
}

#[derive(Clone, Debug)]
pub struct Page {
    parent: Parent,
    /// The request that allocated the page. No other request writes to it.
    pub writer: RequestId,
    /// The tokens whose keys and values have been submitted to the GPU, as far as the host knows them.
    tokens: Vec<u32>,
    /// The positions among those tokens at which a match may end without covering the whole page.
    pub resume_points: Vec<ResumePoint>,
    /// The number of running sequences that have the page in their block table.
    users: u32,
    /// The page's key in [`PrefixCache::evictable`].
    released_at: u64,
}

/// A page that holds the positions `start..end` of a sequence, and whose ancestors hold all positions before those.
#[derive(Clone, Copy, Debug)]
pub struct Match {
    pub page: u32,
    pub start: usize,
    pub end: usize,
}

#[derive(Default)]
pub struct PrefixCache {
    /// The pages that hold anything, by their numbers.
    pages: HashMap<u32, Page>,
    children: HashMap<Parent, Vec<u32>>,
    empty: Vec<u32>,
    /// The pages without users, least recently used first. A sequence releases its last page first, so the first page
    /// here has no children.
    evictable: BTreeMap<u64, u32>,
    clock: u64,
    /// What the clock read at the last call of [`Self::age`].
    aged_at: u64,
    /// The pages that were released by this time are stale: they are not worth more memory.
    stale_until: u64,
}

/// The length of the common prefix of two sequences. Positions that were given as embeddings match nothing.
pub fn common_prefix_length(one: &[u32], other: &[u32]) -> usize {
    one.iter().zip(other).take_while(|(one, other)| one == other && **one != TOKEN_NONE).count()
}

impl PrefixCache {
    /// Adds empty pages, up to `count` in all.
    pub fn grow_to(&mut self, count: usize) {
        self.empty.extend((self.count() as u32..count as u32).rev());
    }

    /// Makes the pages stale that nothing has used since the last call.
    pub fn age(&mut self) {
        self.stale_until = std::mem::replace(&mut self.aged_at, self.clock);
    }

    /// How many of `wanted` new pages would take the place of a page that is not stale, or find no place at all, once
    /// those of `shared` are in use.
    pub fn shortfall(&self, wanted: usize, shared: &[u32]) -> usize {
        if wanted <= self.empty.len() {
            return 0;
        }
        let is_stale = |page: &Page| page.users == 0 && page.released_at <= self.stale_until;
        let wanted = wanted + shared.iter().filter(|page| is_stale(self.page(**page))).count();
        let stale = self.evictable.range(..=self.stale_until).take(wanted).count();
        wanted.saturating_sub(self.empty.len() + stale)
    }

    pub fn count(&self) -> usize {
        self.pages.len() + self.empty.len()
    }

    pub fn page(&self, number: u32) -> &Page {
        &self.pages[&number]
    }

    fn page_mut(&mut self, number: u32) -> &mut Page {
        self.pages.get_mut(&number).expect("a page in a block table is allocated")
    }

    /// How many more pages could be allocated once those of `shared` are in use.
    pub fn available(&self, shared: &[u32]) -> usize {
        let taken = shared.iter().filter(|page| self.page(**page).users == 0).count();
        self.empty.len() + self.evictable.len() - taken
    }

    /// Finds the pages that hold a prefix of `tokens`. Sequences that ran side by side may have cached the same tokens
    /// twice, so several pages can match one position.
    pub fn matches(&self, namespace: Namespace, tokens: &[u32]) -> Vec<Match> {
        let mut found = Vec::new();
        let mut parents = vec![(Parent::Root(namespace), 0)];
        while let Some((parent, start)) = parents.pop() {
            for &page in self.children.get(&parent).into_iter().flatten() {
                let matched = common_prefix_length(&self.page(page).tokens, &tokens[start..]);
                if matched > 0 {
                    found.push(Match { page, start, end: start + matched });
                }
                if matched == PAGE_TOKENS {
                    parents.push((Parent::Page(page), start + PAGE_TOKENS));
                }
            }
        }
        found
    }

    /// The block table of a sequence that ends in the page `last`.
    pub fn block_table(&self, last: u32) -> Vec<u32> {
        let mut table = vec![last];
        while let Parent::Page(parent) = self.page(table[table.len() - 1]).parent {
            table.push(parent);
        }
        table.reverse();
        table
    }

    /// Adds a user to a page, which protects it from eviction.
    pub fn share(&mut self, number: u32) {
        let Page { users, released_at, .. } = *self.page(number);
        if users == 0 {
            self.evictable.remove(&released_at);
        }
        self.page_mut(number).users += 1;
    }

    /// Takes an empty page, or else evicts the least recently used one.
    pub fn allocate(&mut self, parent: Parent, writer: RequestId) -> Option<u32> {
        if self.empty.is_empty() {
            let (_, oldest) = self.evictable.pop_first()?;
            self.discard(oldest);
        }
        let number = self.empty.pop()?;
        self.children.entry(parent).or_default().push(number);
        let page = Page { parent, writer, tokens: Vec::new(), resume_points: Vec::new(), users: 1, released_at: 0 };
        self.pages.insert(number, page);
        Some(number)
    }

    /// Records the token at the page's next position.
    pub fn append(&mut self, page: u32, token: u32) {
        self.page_mut(page).tokens.push(token);
    }

    pub fn add_resume_point(&mut self, page: u32, point: ResumePoint) {
        let points = &mut self.page_mut(page).resume_points;
        if !points.contains(&point) {
            points.push(point);
        }
    }

    /// Removes a sequence as a user of the pages in its block table.
    pub fn release(&mut self, block_table: &[u32]) {
        for &number in block_table.iter().rev() {
            self.clock += 1;
            let now = self.clock;
            let page = self.page_mut(number);
            page.users -= 1;
            if page.tokens.is_empty() {
                self.discard(number);
            } else if page.users == 0 {
                page.released_at = now;
                self.evictable.insert(now, number);
            }
        }
    }

    /// Empties all pages of a namespace in which no sequence is running, and returns their numbers.
    pub fn clear(&mut self, namespace: Namespace) -> Vec<u32> {
        let mut cleared = Vec::new();
        let mut parents = vec![Parent::Root(namespace)];
        while let Some(parent) = parents.pop() {
            for number in self.children.get(&parent).cloned().unwrap_or_default() {
                let released_at = self.page(number).released_at;
                self.evictable.remove(&released_at);
                self.discard(number);
                cleared.push(number);
                parents.push(Parent::Page(number));
            }
        }
        cleared
    }

    fn discard(&mut self, number: u32) {
        let parent = self.page(number).parent;
        let siblings = self.children.entry(parent).or_default();
        siblings.retain(|sibling| *sibling != number);
        if siblings.is_empty() {
            self.children.remove(&parent);
        }
        self.pages.remove(&number);
        self.empty.push(number);
    }

    /// The number of namespaces that take any memory.
    #[cfg(test)]
    pub fn namespace_count(&self) -> usize {
        self.children.keys().filter(|parent| matches!(parent, Parent::Root(_))).count()
    }
}
