//! Reads the checkpoint's small files, any of which may be absent.

use crate::{Checkpoint, Error, Result};

/// The text of the file `name`, without a byte-order mark.
pub async fn text(checkpoint: &Checkpoint, name: &str) -> Result<Option<String>> {
    let Some(bytes) = checkpoint.file(name).await? else { return Ok(None) };
    let text = str::from_utf8(&bytes).map_err(|cause| Error::Checkpoint(format!("{name} is not UTF-8: {cause}")))?;
    Ok(Some(text.trim_start_matches('\u{feff}').into()))
}
