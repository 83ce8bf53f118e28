//! How much of each part of the cache there is. The parts grow one at a time, between steps.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

/// A count for each [`Part`]. The default is the size of no cache at all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheSize {
    /// The sequence slots, each with its sliding-window rings and a row of the sampler's scores.
    pub slots: usize,
    /// The recurrent states, snapshots included.
    pub states: usize,
    /// The rows of the sampler's tables, for sequences with penalties or a logit bias.
    pub table_rows: usize,
    /// The pages of the KV cache.
    pub pages: usize,
}

/// Names one field of a [`CacheSize`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Slots,
    States,
    TableRows,
    Pages,
}

impl Part {
    /// The slots come first, because the need for the other parts follows from their number.
    pub const ALL: [Self; 4] = [Self::Slots, Self::States, Self::TableRows, Self::Pages];
}

impl CacheSize {
    pub fn is_zero(self) -> bool {
        self == Self::default()
    }

    /// Combines two sizes part by part, as with `usize::min`.
    pub fn combine(mut self, other: Self, operation: fn(usize, usize) -> usize) -> Self {
        for part in Part::ALL {
            self[part] = operation(self[part], other[part]);
        }
        self
    }
}

impl Index<Part> for CacheSize {
    type Output = usize;

    fn index(&self, part: Part) -> &usize {
        match part {
            Part::Slots => &self.slots,
            Part::States => &self.states,
            Part::TableRows => &self.table_rows,
            Part::Pages => &self.pages,
        }
    }
}

impl IndexMut<Part> for CacheSize {
    fn index_mut(&mut self, part: Part) -> &mut usize {
        match part {
            Part::Slots => &mut self.slots,
            Part::States => &mut self.states,
            Part::TableRows => &mut self.table_rows,
            Part::Pages => &mut self.pages,
        }
    }
}

/// Asks every device to give its cache another size. What is within both sizes is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resize {
    pub size: CacheSize,
    /// Whether nothing can run without it. Such a change is tried even if the driver reports little free memory.
    pub is_essential: bool,
}
