//! The pages of the cache, as a tree: a page's parent holds the tokens before its own.
//!
//! Sequences that start alike share whole pages. A page that nobody uses stays in the tree until its room is needed.

use std::collections::{BTreeMap, HashMap};

use crate::kernels::{PAGE_TOKENS, TOKEN_NONE};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Parent {
    /// Of a first page. What is cached depends on the adapter, so each has a tree of its own.
    Root {
        adapter: u32,
    },
    Page(u32),
}

#[derive(Clone, Debug)]
struct Page {
    parent: Parent,
    /// Those that are known and have been submitted.
    tokens: Vec<u32>,
    users: u32,
    /// Its key in [`Pages::unused`].
    released_at: u64,
}

/// A page whose first `tokens` are those of a sequence from position `start` on, as are all tokens before them.
#[derive(Clone, Copy, Debug)]
pub struct Match {
    pub page: u32,
    pub start: usize,
    pub tokens: usize,
}

pub struct PrefixCache {
    pages: Vec<Page>,
    children: HashMap<Parent, Vec<u32>>,
    empty: Vec<u32>,
    /// The longest unused first. A sequence lets go of its last page first, so that one has no children.
    unused: BTreeMap<u64, u32>,
    clock: u64,
}

/// How many tokens two sequences start with. Embeddings match nothing.
pub fn common_start(one: &[u32], other: &[u32]) -> usize {
    one.iter().zip(other).take_while(|(one, other)| one == other && **one != TOKEN_NONE).count()
}

impl PrefixCache {
    pub fn new(count: usize) -> Self {
        let page = Page { parent: Parent::Root { adapter: 0 }, tokens: Vec::new(), users: 0, released_at: 0 };
        Self {
            pages: vec![page; count],
            children: HashMap::new(),
            empty: (0..count as u32).rev().collect(),
            unused: BTreeMap::new(),
            clock: 0,
        }
    }

    pub fn count(&self) -> usize {
        self.pages.len()
    }

    /// How many more could be allocated once those of `shared` are in use.
    pub fn obtainable(&self, shared: &[u32]) -> usize {
        let taken = shared.iter().filter(|page| self.pages[**page as usize].users == 0).count();
        self.empty.len() + self.unused.len() - taken
    }

    /// Sequences that ran side by side may have cached the same tokens twice, so a position can have several.
    pub fn matches(&self, adapter: u32, tokens: &[u32]) -> Vec<Match> {
        let (mut found, mut parents) = (Vec::new(), vec![(Parent::Root { adapter }, 0)]);
        while let Some((parent, start)) = parents.pop() {
            for &page in self.children.get(&parent).into_iter().flatten() {
                let tokens = common_start(&self.pages[page as usize].tokens, &tokens[start..]);
                found.extend((tokens > 0).then_some(Match { page, start, tokens }));
                parents.extend((tokens == PAGE_TOKENS).then_some((Parent::Page(page), start + PAGE_TOKENS)));
            }
        }
        found
    }

    /// From the first page to `last`.
    pub fn path_to(&self, last: u32) -> Vec<u32> {
        let parent = |page: &u32| match self.pages[*page as usize].parent {
            Parent::Page(parent) => Some(parent),
            Parent::Root { .. } => None,
        };
        let mut path: Vec<u32> = std::iter::successors(Some(last), parent).collect();
        path.reverse();
        path
    }

    pub fn share(&mut self, page: u32) {
        let page = &mut self.pages[page as usize];
        if page.users == 0 {
            self.unused.remove(&page.released_at);
        }
        page.users += 1;
    }

    /// An empty page, or else the longest unused one.
    pub fn allocate(&mut self, parent: Parent) -> Option<u32> {
        if self.empty.is_empty() {
            let (_, oldest) = self.unused.pop_first()?;
            self.discard(oldest);
        }
        let number = self.empty.pop()?;
        self.children.entry(parent).or_default().push(number);
        self.pages[number as usize] = Page { parent, tokens: Vec::new(), users: 1, released_at: 0 };
        Some(number)
    }

    /// Says which token the page's next position has.
    pub fn append(&mut self, page: u32, token: u32) {
        self.pages[page as usize].tokens.push(token);
    }

    /// Lets go of a sequence's pages.
    pub fn release(&mut self, path: &[u32]) {
        for &number in path.iter().rev() {
            let page = &mut self.pages[number as usize];
            page.users -= 1;
            if page.tokens.is_empty() {
                self.discard(number);
            } else if page.users == 0 {
                self.clock += 1;
                page.released_at = self.clock;
                self.unused.insert(self.clock, number);
            }
        }
    }

    fn discard(&mut self, page: u32) {
        let parent = self.pages[page as usize].parent;
        let siblings = self.children.entry(parent).or_default();
        siblings.retain(|sibling| *sibling != page);
        if siblings.is_empty() {
            self.children.remove(&parent);
        }
        self.empty.push(page);
    }
}
