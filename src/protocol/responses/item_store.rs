//! Recent output items, for clients that send an `item_reference` in place of what the model said.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, PoisonError};

/// The items of one tenant may take this much memory. The least recently used ones go first.
const MAX_BYTES: usize = 64 << 20;

/// The items of one tenant, as JSON by their id. Clones share them.
#[derive(Clone, Default)]
pub struct ItemStore(Arc<Mutex<Items>>);

#[derive(Default)]
struct Items {
    by_id: HashMap<String, Item>,
    /// The ids by the time of their last use.
    by_use: BTreeMap<u64, String>,
    clock: u64,
    bytes: usize,
}

struct Item {
    json: String,
    last_use: u64,
}

impl ItemStore {
    pub(super) fn insert(&self, id: String, json: String) {
        let items = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        items.clock += 1;
        items.bytes += json.len();
        items.by_use.insert(items.clock, id.clone());
        items.by_id.insert(id, Item { json, last_use: items.clock });
        while items.bytes > MAX_BYTES
            && let Some((_, oldest)) = items.by_use.pop_first()
        {
            items.bytes -= items.by_id.remove(&oldest).map_or(0, |item| item.json.len());
        }
    }

    pub(super) fn get(&self, id: &str) -> Option<String> {
        let items = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let item = items.by_id.get_mut(id)?;
        items.clock += 1;
        items.by_use.remove(&item.last_use);
        items.by_use.insert(items.clock, id.into());
        item.last_use = items.clock;
        Some(item.json.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_item_gives_way() {
        let store = ItemStore::default();
        let third = "x".repeat(MAX_BYTES / 3);
        for id in ["a", "b", "c"] {
            store.insert(id.into(), third.clone());
        }
        assert!(store.get("a").is_some());
        store.insert("d".into(), third);
        assert_eq!(["a", "b", "c", "d"].map(|id| store.get(id).is_some()), [true, false, true, true]);
    }
}
