//! Saves and loads the terminal's conversation, in the format of the desktop app and the web page.

use std::path::{Path, PathBuf};

use crate::runtime::conversation::Conversation;
use crate::runtime::store::data_folder;
use crate::{Error, Result, atomic};

/// Writes to `name` or, if that is empty, to where the desktop app lists the conversation. Returns the file.
///
/// A file is replaced only if it holds this conversation, and what it has besides is kept.
pub fn save(conversation: &Conversation, name: &str) -> Result<PathBuf> {
    let mut path = expanded(name);
    if name.is_empty() {
        let folder = data_folder()?.join("conversations");
        std::fs::create_dir_all(&folder).map_err(Error::io(&folder))?;
        path = folder.join(format!("{}.json", conversation.id));
    }
    let mut merged = conversation.clone();
    if path.exists() {
        let other = || Error::request(format!("{} holds something else; choose another name", path.display()));
        merged.merge(&Conversation::read(&path).ok().filter(|saved| saved.id == conversation.id).ok_or_else(other)?);
    }
    atomic::write_private(&path, merged.to_json()).map(|()| path)
}

pub fn load(name: &str) -> Result<Conversation> {
    if name.is_empty() {
        return Err(Error::request("/load needs the name of a file"));
    }
    Conversation::read(&expanded(name))
}

/// No shell has seen the name, so this does what one would with quotes and with `~`.
fn expanded(name: &str) -> PathBuf {
    let path = Path::new(name.trim_matches(['"', '\'']));
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}
