//! Where a model comes from, and how users name it.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::weights::HubAddress;
#[cfg(feature = "desktop")]
use crate::{Error, Result};

/// A model on the hub or on this machine. The desktop app stores it, so its serialised form must not change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ModelSource {
    /// A repository's id, such as `Qwen/Qwen3-0.6B`, with any revision and GGUF tag.
    Hub(String),
    /// The path of a checkpoint folder or of a GGUF file.
    Folder(String),
}

impl ModelSource {
    /// Takes `name` for a folder if that path exists, and else for a hub id. A mistyped path gives `None`, so that the
    /// hub never gets to see it.
    pub fn resolve(name: &str) -> Option<Self> {
        if Path::new(name).exists() {
            Some(Self::Folder(name.into()))
        } else if !HubAddress::is_page(name) && looks_like_a_path(name) {
            None
        } else {
            Some(Self::Hub(name.into()))
        }
    }
}

#[cfg(feature = "desktop")]
impl ModelSource {
    /// Reads what a user typed or pasted where no shell has tidied it: a path, a hub id, or the URL of a model's page.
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

    /// Returns the id or the path.
    pub fn location(&self) -> &str {
        let (Self::Hub(location) | Self::Folder(location)) = self;
        location
    }

    /// Returns the name to show: the catalogue's, or else the last part of the id or the path.
    pub fn name(&self) -> String {
        match self.entry() {
            Some(entry) => entry.name.clone(),
            None => Path::new(self.location()).file_name().unwrap_or_default().to_string_lossy().into(),
        }
    }

    /// Returns the model's entry in the catalogue, if it has one.
    pub fn entry(&self) -> Option<&'static super::catalogue::Entry> {
        let Self::Hub(id) = self else { return None };
        super::catalogue::entries().iter().find(|entry| entry.id == *id)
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
