//! The app's files.
//!
//! ```text
//! settings.json
//! conversations/ID.json
//! models/                  quantised copies
//! lock                     held while the app runs
//! ```

mod saver;

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

pub use saver::Saver;

pub use crate::runtime::versioned;
use crate::{Error, Result};

/// The locked data folder. No other window uses it while this lasts, so none overwrites another's changes.
pub struct DataFolder {
    pub settings: PathBuf,
    pub conversations: PathBuf,
    pub models: PathBuf,
    _lock: File,
}

impl DataFolder {
    pub fn open(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path).map_err(Error::io(path))?;
        let [settings, conversations, models, lock] =
            ["settings.json", "conversations", "models", "lock"].map(|name| path.join(name));
        for folder in [&conversations, &models] {
            fs::create_dir_all(folder).map_err(Error::io(folder))?;
        }
        let file = File::options().create(true).truncate(false).write(true).open(&lock).map_err(Error::io(&lock))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => Err(Error::request(format!(
                "another warpweft window is using {}; switch to it, or give this one its own --data DIR",
                path.display()
            ))),
            Err(TryLockError::Error(cause)) if cause.kind() != io::ErrorKind::Unsupported => {
                Err(Error::io(lock)(cause))
            }
            _ => Ok(Self { settings, conversations, models, _lock: file }),
        }
    }
}
