//! The catalogue: the models that the programs and the web page suggest, and know by short names.

use std::sync::LazyLock;

use crate::{Checkpoint, EngineOptions, Inspection, Result, inspect};

macro_rules! embedded {
    ($($file:literal),* $(,)?) => { [$(($file, include_str!(concat!("../../models/", $file)))),*] };
}

/// The catalogue's config files, by name.
const CONFIGS: &[(&str, &str)] = &embedded![
    "devstral-small-2-24b.json",
    "gemma-4-12b.json",
    "gemma-4-26b-a4b.json",
    "gemma-4-e2b.json",
    "gemma-4-e4b.json",
    "gpt-oss-20b.json",
    "nemotron-3-nano-30b-a3b.json",
    "nemotron-3-nano-4b.json",
    "qwen3-0.6b.json",
    "qwen3-30b-a3b.json",
    "qwen3.5-27b.json",
    "qwen3.5-35b-a3b.json",
    "qwen3.5-9b.json",
    "ripple-65b-preview.json",
    "sarvam-105b.json",
    "sarvam-30b.json",
    "smollm2-135m.json",
    "smollm2-360m.json",
    "zaya1-8b.json",
];

/// One model of `models/catalogue.json`.
#[derive(Clone, Debug, serde::Deserialize)]
pub struct Entry {
    /// The model's id on the hub.
    pub id: String,
    pub name: String,
    pub about: String,
    /// The name of the model's config file in `models/`.
    config: String,
    /// The size of the weights. It is an estimate from the config, unless the model was `tried`.
    pub download_bytes: u64,
    /// The part of that which a chat does not load: vision and audio towers, and an MTP head. Browsers skip it.
    #[serde(default)]
    #[cfg_attr(not(target_arch = "wasm32"), allow(dead_code, reason = "natively, whole files are fetched"))]
    pub unused_bytes: u64,
    /// Whether the released weights have been run.
    pub tried: bool,
}

/// Returns the catalogue, with the smallest download first.
pub fn entries() -> &'static [Entry] {
    static ENTRIES: LazyLock<Vec<Entry>> = LazyLock::new(|| {
        serde_json::from_str(include_str!("../../models/catalogue.json")).expect("the catalogue is valid")
    });
    &ENTRIES
}

/// Finds an entry by its short name, its name, or its id without the owner. Case, spaces, hyphens and colons do not count,
/// so `qwen3:0.6b` will do.
pub fn find(name: &str) -> Option<&'static Entry> {
    let plain = |name: &str| name.replace([' ', '-', ':'], "").to_lowercase();
    let wanted = plain(name);
    entries().iter().find(|entry| {
        let repository = entry.id.rsplit('/').next().unwrap_or(&entry.id);
        [entry.short_name(), &entry.name, repository].into_iter().any(|own| plain(own) == wanted)
    })
}

impl Entry {
    /// Returns the name to type, such as `qwen3-0.6b`.
    pub fn short_name(&self) -> &str {
        self.config.trim_end_matches(".json")
    }

    /// Returns the model's shape and memory, without any download.
    #[cfg_attr(not(any(feature = "desktop", feature = "web")), allow(dead_code, reason = "only the apps show it"))]
    pub async fn inspect(&self, options: &EngineOptions) -> Result<Inspection> {
        let (_, config) = CONFIGS.iter().find(|(file, _)| *file == self.config).expect("every config is embedded");
        inspect(&Checkpoint::of_shape(&self.id, config), options).await
    }
}

#[cfg(test)]
mod tests {
    use pollster::block_on;

    use super::*;

    fn inspection(entry: &Entry) -> Inspection {
        block_on(entry.inspect(&EngineOptions { max_sequences: 1, ..EngineOptions::default() })).unwrap()
    }

    #[test]
    fn no_two_entries_share_a_name() {
        for entry in entries() {
            for name in [entry.short_name(), &entry.name, entry.id.rsplit('/').next().unwrap()] {
                assert_eq!(find(name).unwrap().id, entry.id);
            }
        }
    }

    #[test]
    fn every_entry_has_a_config_that_accounts_for_its_download() {
        for entry in entries() {
            let ratio = (entry.download_bytes - entry.unused_bytes) as f64 / inspection(entry).weight_bytes[0].1 as f64;
            assert!((0.99..1.01).contains(&ratio), "{}: {ratio}", entry.id);
        }
    }
}
