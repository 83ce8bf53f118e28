//! Where a model comes from, and how users name it.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::catalogue;
use super::store::ollama_name;
use crate::weights::HubAddress;
use crate::{Error, Result};

/// A model on the hub or on this machine. The desktop app stores it, so its serialised form must not change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ModelSource {
    /// A repository's id, such as `Qwen/Qwen3-0.6B`, with any revision and GGUF tag.
    Hub(String),
    /// The path of a checkpoint folder, of a GGUF file, or of one of Ollama's manifests.
    Folder(String),
}

impl ModelSource {
    /// Takes `name` for a folder if that path exists, and else for a short name of the catalogue or a hub id. A mistyped
    /// path gives `None`, so that the hub never gets to see it.
    pub fn resolve(name: &str) -> Option<Self> {
        let (short_name, revision) = name.split_at(name.find('@').unwrap_or(name.len()));
        if Path::new(name).exists() {
            Some(Self::Folder(name.into()))
        } else if let Some(entry) = catalogue::find(short_name) {
            Some(Self::Hub(format!("{}{revision}", entry.id)))
        } else if !HubAddress::is_page(name) && looks_like_a_path(name) {
            None
        } else {
            Some(Self::Hub(name.into()))
        }
    }

    /// Reads what a user typed or pasted where no shell has tidied it: a path, a hub id, or the URL of a model's page.
    #[cfg(feature = "desktop")]
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim().trim_matches('"');
        if HubAddress::is_page(text)
            && let Ok(address) = HubAddress::parse(text, "https://huggingface.co")
        {
            return Ok(Self::Hub(address.to_string()));
        }
        if let (Ok(rest), Some(home)) = (Path::new(text).strip_prefix("~"), std::env::home_dir())
            && home.join(rest).exists()
        {
            return Self::folder(&home.join(rest));
        }
        match Self::resolve(text) {
            Some(Self::Folder(path)) => Self::folder(Path::new(&path)),
            Some(hub) => Ok(hub),
            None => {
                let advice = "give a folder, a GGUF file, or a hub id such as owner/name";
                Err(Error::request(format!("there is no folder or file {text:?}; {advice}")))
            }
        }
    }

    /// Names a folder by its absolute path, which stays right when it is stored.
    pub fn folder(path: &Path) -> Result<Self> {
        let absolute = std::path::absolute(path).map_err(Error::io(path))?;
        match absolute.components().as_path().to_str() {
            Some(text) => Ok(Self::Folder(text.into())),
            None => Err(Error::request(format!("the path {} is not Unicode; rename it", absolute.display()))),
        }
    }

    /// Returns the same source in the form to store.
    pub fn absolute(&self) -> Result<Self> {
        match self {
            Self::Hub(_) => Ok(self.clone()),
            Self::Folder(path) => Self::folder(Path::new(path)),
        }
    }

    /// Returns the name that a user would give: the id, the path, or Ollama's name.
    pub fn full_name(&self) -> String {
        ollama_name(Path::new(self.location())).unwrap_or_else(|| self.location().into())
    }

    /// Returns the id or the path.
    pub fn location(&self) -> &str {
        let (Self::Hub(location) | Self::Folder(location)) = self;
        location
    }

    /// Returns the name to show: the catalogue's, or else the last part of the id or the path.
    #[cfg(any(test, feature = "desktop"))]
    pub fn name(&self) -> String {
        match self.entry() {
            Some(entry) => entry.name.clone(),
            None => Path::new(&self.full_name()).file_name().unwrap_or_default().to_string_lossy().into(),
        }
    }

    /// Returns the model's entry in the catalogue, if it has one.
    #[cfg(any(test, feature = "desktop"))]
    pub fn entry(&self) -> Option<&'static catalogue::Entry> {
        let Self::Hub(id) = self else { return None };
        catalogue::entries().iter().find(|entry| entry.id == *id)
    }
}

/// Whether `name` is anything but a plausible `owner/name`, before any revision or tag.
fn looks_like_a_path(name: &str) -> bool {
    let name = name.split(['@', ':']).next().unwrap_or(name);
    let Some((owner, repository)) = name.split_once('/') else { return true };
    name.starts_with(['/', '.', '~'])
        || name.contains('\\')
        || repository.is_empty()
        || repository.contains('/')
        || [".gguf", ".safetensors", ".json"].iter().any(|extension| repository.ends_with(extension))
        || Path::new(owner).is_dir()
}

#[cfg(test)]
mod tests {
    use super::looks_like_a_path;

    #[test]
    fn only_owner_slash_name_goes_to_the_hub() {
        for path in ["", "llama", "./a", "../a", "/a", "~/a", "a/", "a/b/c", "C:/a", "a\\b/c", "a/b.gguf", "src/a"] {
            assert!(looks_like_a_path(path), "{path}");
        }
        for id in ["Qwen/Qwen3-0.6B", "a/b:Q4_K_M", "a/b@refs/pr/1:big/model.gguf"] {
            assert!(!looks_like_a_path(id), "{id}");
        }
    }
}
