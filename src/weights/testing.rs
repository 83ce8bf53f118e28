//! What the tests of this module share.

use proptest::test_runner::{Config, RngSeed};
use tempfile::TempDir;

use super::Checkpoint;
use crate::error::Result;

/// Property tests try the same cases on every run.
pub fn seeded() -> Config {
    Config { cases: 256, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// What a call that must fail says.
#[track_caller]
pub fn message<T>(result: Result<T>) -> String {
    result.err().expect("the call should fail").to_string()
}

/// A checkpoint of `files`, which lasts as long as the folder.
pub fn folder_with(files: &[(&str, &[u8])]) -> (TempDir, Checkpoint) {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        std::fs::write(folder.path().join(name), bytes).unwrap();
    }
    let checkpoint = pollster::block_on(Checkpoint::open(folder.path())).unwrap();
    (folder, checkpoint)
}
