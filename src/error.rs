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
    /// Memory planning found that the model, with these options, does not fit a device. Nothing has been loaded.
    #[error(transparent)]
    DoesNotFit(Box<DoesNotFit>),
    /// The device refused an allocation, or a buffer is larger than the device can bind.
    #[error("{0}")]
    OutOfMemory(String),
    /// A checkpoint's file or tensor is missing, damaged or not understood.
    #[error("{0}")]
    Checkpoint(String),
    /// A folder or a repository has several GGUF models, and the name that was given does not pick one.
    #[error(transparent)]
    SeveralModels(Box<SeveralModels>),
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
    #[error(transparent)]
    Request(#[from] RequestError),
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

/// How much memory a model lacks, and which other options would fit.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct DoesNotFit {
    /// The bytes that are needed on the device.
    pub needed: u64,
    /// The bytes that are free on the device or, if its binding limit is the cause, that it can bind of the cache.
    pub available: u64,
    /// The changes that would help.
    pub alternatives: Alternatives,
    pub(crate) message: String,
}

/// Changes to the options, each of which alone would make a model fit.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Alternatives {
    /// The finest weight format that would fit.
    pub format: Option<FormatSize>,
    /// The longest context that would fit, in tokens.
    pub context: Option<usize>,
    /// The largest number of sequences that would fit.
    pub max_sequences: Option<usize>,
    /// If memory is short and no weight format would fit, this is the smallest one.
    pub smallest_format: Option<FormatSize>,
}

/// What a model needs in one weight format.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct FormatSize {
    /// The format's name, such as `q4`. It parses as a `Quant`.
    pub quant: String,
    /// The bytes that the model would need on the device.
    pub needed: u64,
}

/// The GGUF models that there are to choose from.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct SeveralModels {
    /// The smallest comes first.
    pub choices: Vec<ModelChoice>,
    pub(crate) message: String,
}

/// One of [`SeveralModels`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ModelChoice {
    /// The path or the hub name that opens it, such as `owner/name:Q4_K_M`.
    pub name: String,
    /// The quantisation in its file's name, such as `Q4_K_M`.
    pub quantisation: Option<String>,
    /// The size of all its parts.
    pub bytes: u64,
    /// Whether, going by its name, it has only types that can be loaded.
    pub is_supported: bool,
}

/// Why one request was refused. The engine stays usable.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum RequestError {
    /// The prompt does not fit the context, or leaves no room in it for a reply.
    // Agents look for the words "prompt is too long", and then shorten their history.
    #[error("the prompt is too long: {}", overflow(*tokens, *is_lower_bound, *context))]
    ContextOverflow {
        /// The length of the prompt.
        tokens: usize,
        /// Whether counting stopped early, so that the prompt has at least `tokens` tokens.
        is_lower_bound: bool,
        /// The context length, in tokens.
        context: usize,
    },
    /// A parameter of the request is missing, malformed, out of range or not supported.
    #[error("the request's `{path}` {problem}")]
    InvalidParam {
        /// Where the parameter is, such as `messages[2].content`.
        path: String,
        /// What is wrong with it, as the rest of a sentence.
        problem: String,
    },
    /// The options ask for the checkpoint's own multi-token prediction head as the draft, and it has none.
    #[error("{reason}")]
    NoMtpHead {
        /// A sentence that says how the head is known to be missing.
        reason: String,
    },
    /// The options ask for another weight format than the one to which the checkpoint is quantised.
    #[error("the checkpoint is already quantised to {stored}, and {wanted} must be made from the original model")]
    AlreadyQuantised {
        /// The name of the checkpoint's format, such as `q4`.
        stored: String,
        /// The name of the format that was asked for.
        wanted: String,
    },
    /// Any other cause.
    #[error("{0}")]
    Other(String),
}

fn overflow(tokens: usize, is_lower_bound: bool, context: usize) -> String {
    if is_lower_bound {
        format!("it has at least {tokens} tokens and the context holds {context}")
    } else if tokens == context {
        format!("it fills the context of {context} tokens, leaving none for a reply")
    } else {
        format!("it has {tokens} tokens and the context holds {context}")
    }
}

impl Error {
    /// Refuses a request for a cause that no front end needs to tell apart.
    pub(crate) fn request(message: impl Into<String>) -> Self {
        RequestError::Other(message.into()).into()
    }

    /// Refuses the parameter at `path`. `problem` continues the sentence "the request's `path` …".
    pub(crate) fn invalid_param(path: impl Into<String>, problem: impl Into<String>) -> Self {
        RequestError::InvalidParam { path: path.into(), problem: problem.into() }.into()
    }

    /// Refuses a prompt of exactly `tokens` tokens.
    pub(crate) fn context_overflow(tokens: usize, context: usize) -> Self {
        RequestError::ContextOverflow { tokens, is_lower_bound: false, context }.into()
    }

    /// Refuses a prompt that was not counted to its end.
    pub(crate) fn context_overflow_at_least(tokens: usize, context: usize) -> Self {
        RequestError::ContextOverflow { tokens, is_lower_bound: true, context }.into()
    }

    /// For `map_err`: names the file that an I/O error is about.
    #[cfg(not(target_arch = "wasm32"))]
    pub(crate) fn io(path: impl Into<PathBuf>) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }
}
