//! Chooses the plans that are compiled while the model loads. Any other is compiled by the first step that needs it.

use serde::{Deserialize, Serialize};

use super::plan_key::{DraftPlanKey, PlanKey};
use super::recording::PlanSource;
use crate::gpu::Caps;
use crate::kernels::{Bucket, MAX_ROWS};

/// Which shaders are compiled while the weights load. A request that needs another waits for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Precompile {
    /// [`All`](Self::All) on a GPU, and [`Nothing`](Self::Nothing) on a software device, which compiles very slowly.
    #[default]
    Auto,
    /// All that generating can need with the engine's settings, so that the first request is as fast as later ones.
    All,
    /// Those for a single reply to a prompt of so many tokens.
    OnePrompt(usize),
    /// None, which makes for the shortest load.
    Nothing,
}

impl Precompile {
    /// Says what [`Auto`](Self::Auto) means on a device.
    pub(crate) fn on(self, caps: Caps) -> Self {
        match self {
            Self::Auto if caps.software => Self::Nothing,
            Self::Auto => Self::All,
            stated => stated,
        }
    }
}

impl PlanSource<'_> {
    pub fn precompiled_keys(self, caps: Caps) -> Vec<PlanKey> {
        let config = self.config;
        let (sequences, chunk) = (config.cache.sequences, config.chunk);
        let bucket_of = |rows: usize| Bucket::of(rows.clamp(1, MAX_ROWS) as u32);
        let is_within = |bucket: Bucket, rows: usize| bucket.capacity() <= bucket_of(rows).capacity();
        // Beside a chunk of prefill, every other sequence may decode.
        let most_rows = (chunk + sequences - 1).min(sequences.saturating_mul(config.cache.context));
        let is_wanted = |key: &PlanKey| match (config.precompile.on(caps), *key) {
            (Precompile::All, PlanKey::Head(bucket, _)) => is_within(bucket, sequences),
            (Precompile::All, key) => rows_bucket(key).is_none_or(|bucket| is_within(bucket, most_rows)),
            (Precompile::OnePrompt(_), PlanKey::Head(bucket, _)) => is_within(bucket, 1),
            (Precompile::OnePrompt(tokens), key) => match rows_bucket(key) {
                Some(bucket) => [1, tokens.min(chunk), tokens % chunk].map(bucket_of).contains(&bucket),
                None => key == PlanKey::Sample,
            },
            _ => false,
        };
        // Drafts change their length as they go, and compiling for each would stall a request for longer than they save.
        let mut for_speculation = Vec::new();
        if config.speculates && !caps.software {
            for_speculation.extend(self.verify_buckets().flat_map(|it| self.speculation_keys(it)));
        }
        let all = self.all_keys(config.has_lora).into_iter();
        all.filter(|key| is_wanted(key) || for_speculation.contains(key)).collect()
    }
}

/// Returns the bucket of a plan that runs all rows of a step.
fn rows_bucket(key: PlanKey) -> Option<Bucket> {
    match key {
        PlanKey::Layers(bucket, _) => Some(bucket),
        PlanKey::Draft(DraftPlanKey::Extend(bucket) | DraftPlanKey::Forward { bucket, .. }) => Some(bucket),
        _ => None,
    }
}
