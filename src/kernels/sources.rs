//! The WGSL files, built into the binary.

use std::hash::{DefaultHasher, Hasher};
use std::sync::LazyLock;

use include_dir::{Dir, include_dir};

/// Cargo notices a change to any of these files. It notices a new file when the crate is next compiled.
static SHADERS: Dir<'static> = include_dir!("$CARGO_MANIFEST_DIR/shaders");

/// Returns the text of `shaders/{path}.wgsl`.
pub fn library(path: &str) -> Option<&'static str> {
    SHADERS.get_file(format!("{path}.wgsl"))?.contents_utf8()
}

/// Returns a number that changes with any shader.
pub fn library_hash() -> u64 {
    static HASH: LazyLock<u64> = LazyLock::new(|| {
        let mut hasher = DefaultHasher::new();
        SHADERS.dirs().flat_map(Dir::files).for_each(|file| hasher.write(file.contents()));
        hasher.finish()
    });
    *HASH
}
