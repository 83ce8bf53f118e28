//! The pool of recurrent states, such as Mamba-2's. A step reads one state and writes another, so a snapshot is just a
//! state that is not written again. All sequences share the pool: snapshots stay in whatever states the running ones do
//! not need, and the least recently used is evicted first.

use std::collections::BTreeMap;

/// A running sequence holds the state that a step reads and the one that it writes.
pub const STATES_PER_SEQUENCE: usize = 2;
/// Even a full batch leaves room for so many snapshots, which a single conversation needs for its next turn.
const FEWEST_SNAPSHOTS: usize = 2;

/// The size of the smallest pool for so many sequences.
pub const fn fewest_states(sequences: usize) -> usize {
    STATES_PER_SEQUENCE * sequences + FEWEST_SNAPSHOTS
}

/// The most sequences that a pool of this size is enough for.
pub const fn most_sequences(states: u64) -> u64 {
    states.saturating_sub(FEWEST_SNAPSHOTS as u64) / STATES_PER_SEQUENCE as u64
}

/// Where a snapshot belongs: after the first `position` tokens of a sequence, the last of which is in `page`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SnapshotKey {
    pub page: u32,
    pub position: usize,
}

#[derive(Clone, Copy, Debug, Default)]
struct State {
    /// The number of running sequences that hold the state.
    users: u32,
    snapshot: Option<SnapshotKey>,
    last_used: u64,
}

pub struct StatePool {
    /// The states that are set aside for each running sequence.
    pub per_sequence: usize,
    sequences: usize,
    states: Vec<State>,
    snapshots: BTreeMap<SnapshotKey, u32>,
    /// The snapshots without users, by the time of their last use.
    evictable: BTreeMap<u64, SnapshotKey>,
    empty: Vec<u32>,
    clock: u64,
}

impl StatePool {
    pub fn new() -> Self {
        Self {
            per_sequence: STATES_PER_SEQUENCE,
            sequences: 0,
            states: Vec::new(),
            snapshots: BTreeMap::new(),
            evictable: BTreeMap::new(),
            empty: Vec::new(),
            clock: 0,
        }
    }

    /// Adds empty states, up to `count` in all.
    pub fn grow_to(&mut self, count: usize) {
        self.empty.extend((self.states.len() as u32..count as u32).rev());
        self.states.resize(count, State::default());
    }

    pub fn in_use(&self) -> usize {
        self.states.len() - self.empty.len() - self.evictable.len()
    }

    pub fn snapshot_count(&self) -> usize {
        self.snapshots.len()
    }

    /// Drops all states. No sequence may be running.
    pub fn reset(&mut self) {
        *self = Self { per_sequence: self.per_sequence, ..Self::new() };
    }

    /// Whether one more sequence could always get its states.
    pub fn has_room(&self) -> bool {
        (self.sequences + 1) * self.per_sequence <= self.states.len()
    }

    /// Sets states aside for a sequence, which may start from a snapshot.
    pub fn admit(&mut self, snapshot: Option<u32>) {
        self.sequences += 1;
        if let Some(number) = snapshot {
            self.share(number);
        }
    }

    /// Takes back what [`admit`](Self::admit) set aside, and the states that the sequence holds.
    pub fn dismiss(&mut self, held: [Option<u32>; STATES_PER_SEQUENCE]) {
        self.sequences -= 1;
        for number in held.into_iter().flatten() {
            self.release(number);
        }
    }

    /// Takes an empty state, or else evicts the least recently used snapshot.
    pub fn allocate(&mut self) -> u32 {
        if self.empty.is_empty()
            && let Some((_, &oldest)) = self.evictable.first_key_value()
        {
            self.forget(oldest);
        }
        let number = self.empty.pop().expect("the pool has room for the states that running sequences hold");
        self.share(number);
        number
    }

    fn share(&mut self, number: u32) {
        let state = &mut self.states[number as usize];
        state.users += 1;
        self.evictable.remove(&state.last_used);
    }

    pub fn release(&mut self, number: u32) {
        self.states[number as usize].users -= 1;
        self.recycle(number);
    }

    /// Makes a state that is in use the snapshot at `key`, and at no other.
    pub fn keep(&mut self, number: u32, key: SnapshotKey) {
        self.forget(key);
        if let Some(old_key) = self.states[number as usize].snapshot {
            self.forget(old_key);
        }
        self.states[number as usize].snapshot = Some(key);
        self.snapshots.insert(key, number);
        self.touch(key);
    }

    /// Makes the snapshot at `key`, if there still is one, the last to be evicted.
    pub fn touch(&mut self, key: SnapshotKey) {
        if let Some(number) = self.find(key) {
            self.clock += 1;
            let before = std::mem::replace(&mut self.states[number as usize].last_used, self.clock);
            if self.evictable.remove(&before).is_some() {
                self.evictable.insert(self.clock, key);
            }
        }
    }

    pub fn find(&self, key: SnapshotKey) -> Option<u32> {
        self.snapshots.get(&key).copied()
    }

    /// Drops the snapshots within a page that no longer holds their tokens.
    pub fn forget_page(&mut self, page: u32) {
        let within_page = SnapshotKey { page, position: 0 }..=SnapshotKey { page, position: usize::MAX };
        let keys: Vec<SnapshotKey> = self.snapshots.range(within_page).map(|(key, _)| *key).collect();
        for key in keys {
            self.forget(key);
        }
    }

    fn forget(&mut self, key: SnapshotKey) {
        if let Some(number) = self.snapshots.remove(&key) {
            self.states[number as usize].snapshot = None;
            self.evictable.remove(&self.states[number as usize].last_used);
            self.recycle(number);
        }
    }

    fn recycle(&mut self, number: u32) {
        let state = self.states[number as usize];
        if state.users > 0 {
            return;
        }
        match state.snapshot {
            Some(key) => _ = self.evictable.insert(state.last_used, key),
            None => self.empty.push(number),
        }
    }
}
