//! The one error type. Every message names its cause and, where there is one, the way out.

use std::path::PathBuf;

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no usable adapter, or the device failed or was lost.
    #[error("{0}")]
    Device(String),
    /// The model or its context does not fit the device.
    #[error("{0}")]
    OutOfMemory(String),
    /// A checkpoint's file or tensor is missing, damaged or not understood.
    #[error("{0}")]
    Checkpoint(String),
    /// A key of `config.json` is missing or has a value that is not supported.
    #[error("config.json: `{key}` {problem}")]
    Config {
        /// The key, with dots between the levels.
        key: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A download from the hub failed.
    #[error("{0}")]
    Hub(String),
    /// The caller asked for something that cannot be done, such as a prompt longer than the context.
    #[error("{0}")]
    Request(String),
    /// The chat template is broken, or refused the conversation.
    #[error("{0}")]
    Template(String),
    /// A file could not be read or written.
    #[error("{}: {cause}", path.display())]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the operating system said.
        cause: std::io::Error,
    },
}

impl Error {
    /// How the message starts for a prompt that does not fit the context. Agents look for these words.
    pub(crate) const TOO_LONG: &str = "the prompt is too long";

    pub(crate) fn too_long(tokens: impl std::fmt::Display, context: usize) -> Self {
        let advice = "shorten it or raise --context";
        Self::Request(format!("{}: it has {tokens} tokens and the context holds {context}; {advice}", Self::TOO_LONG))
    }

    /// For `map_err`: names the file that an I/O error is about.
    #[cfg(not(target_arch = "wasm32"))]
    pub(crate) fn io(path: impl Into<PathBuf>) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }
}
