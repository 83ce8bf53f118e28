//! Names from the user and from the server, checked before they become part of a path or a URL.

use std::fmt;

use sha2::{Digest, Sha256};
use ureq::http::Uri;

use crate::error::{Error, Result};
use crate::printable::printable;

/// A repository's id, which is `owner/name` or a bare name.
#[derive(Clone)]
pub struct ModelId(String);

impl ModelId {
    pub fn parse(id: &str) -> Result<Self> {
        let is_name = |name: &str| {
            (1..=96).contains(&name.len())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
                && !name.starts_with(['.', '-'])
                && !name.ends_with(['.', '-'])
        };
        // The cache writes the slash as two hyphens.
        if id.splitn(2, '/').all(is_name) && !id.contains("--") {
            return Ok(Self(id.into()));
        }
        Err(Error::Hub(format!("`{}` is not a hub id, which has the form owner/name", printable(id))))
    }

    pub fn folder_name(&self) -> String {
        format!("models--{}", self.0.replace('/', "--"))
    }
}

impl fmt::Display for ModelId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// A branch, a tag or a commit.
#[derive(Clone)]
pub struct Revision(String);

impl Revision {
    pub fn main() -> Self {
        Self("main".into())
    }

    #[cfg(any(feature = "cli", feature = "desktop"))]
    pub fn of_commit(commit: &Hash) -> Self {
        Self(commit.as_str().into())
    }

    pub fn parse(name: &str) -> Result<Self> {
        if is_plain_path(name) {
            return Ok(Self(name.into()));
        }
        Err(Error::Hub(format!("`{}` is not the name of a branch, a tag or a commit", printable(name))))
    }

    pub fn is_main(&self) -> bool {
        self.0 == "main"
    }

    /// Returns the commit, if the revision is one.
    pub fn commit(&self) -> Option<Hash> {
        Hash::parse(&self.0)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Spells the revision as one segment of a URL.
    pub fn in_url(&self) -> String {
        self.0.replace('/', "%2F")
    }
}

/// Whether `path` stays within a folder, and means the same in a URL and on every system.
pub fn is_plain_path(path: &str) -> bool {
    let is_plain = |name: &str| {
        (1..=200).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-+".contains(&byte))
            && !name.starts_with('.')
    };
    path.split('/').all(is_plain)
}

/// A SHA-1 or a SHA-256 in lower-case hexadecimal. It names a commit or a file's contents.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hash(String);

impl Hash {
    /// Reads a hash, which may be quoted as an HTTP entity tag.
    pub fn parse(text: &str) -> Option<Self> {
        let digits = unquote(text);
        let is_hash = matches!(digits.len(), 40 | 64) && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_hash.then(|| Self(digits.to_ascii_lowercase()))
    }

    pub fn is_sha256(&self) -> bool {
        self.0.len() == 64
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// What the server calls one version of a file.
pub enum ETag {
    /// The hub gives a hash of the contents.
    Checksum(Hash),
    /// A mirror may give any word, such as one made of the file's size and time.
    Opaque(String),
}

impl ETag {
    pub fn parse(text: &str) -> Option<Self> {
        if let Some(hash) = Hash::parse(text) {
            return Some(Self::Checksum(hash));
        }
        let word = unquote(text);
        let is_word = !word.is_empty() && !word.contains(['/', '\\']);
        is_word.then(|| Self::Opaque(word.into()))
    }

    /// Returns the name under which `file` is kept in `blobs/`. Two files may have the same opaque tag, so the name is
    /// then made from the file's too.
    pub fn blob_name(&self, file: &str) -> String {
        match self {
            Self::Checksum(hash) => hash.as_str().into(),
            Self::Opaque(word) => format!("{:.32x}", Sha256::digest(format!("{word}/{file}"))),
        }
    }
}

fn unquote(etag: &str) -> &str {
    etag.trim().trim_start_matches("W/").trim_matches('"')
}

/// The scheme, host and port of an HTTP URL.
#[derive(PartialEq)]
pub struct Origin {
    pub is_https: bool,
    /// The host is in lower case.
    pub host: String,
    pub port: u16,
}

impl Origin {
    pub fn of(url: &str) -> Option<Self> {
        let uri: Uri = url.parse().ok()?;
        let (is_https, default_port) = match uri.scheme_str()? {
            "https" => (true, 443),
            "http" => (false, 80),
            _ => return None,
        };
        Some(Self { is_https, host: uri.host()?.to_lowercase(), port: uri.port_u16().unwrap_or(default_port) })
    }
}

/// Returns the URL that a redirect from `url` to `location` leads to.
pub fn resolve_location(url: &str, location: &str) -> String {
    if Origin::of(location).is_some() {
        return location.into();
    }
    // The parts are the scheme, an empty one, the host, and the segments of the path.
    let parts: Vec<&str> = url.split('?').next().unwrap_or(url).split('/').collect();
    if location.starts_with("//") {
        format!("{}{location}", parts[0])
    } else if location.starts_with('/') {
        format!("{}{location}", parts[..3].join("/"))
    } else {
        format!("{}/{location}", parts[..(parts.len() - 1).max(3)].join("/"))
    }
}

#[cfg(test)]
mod tests {
    use std::path::{Component, Path};

    use proptest::prelude::*;

    use super::*;
    use crate::weights::testing::seeded;

    #[test]
    fn takes_ids_and_hashes_and_nothing_else() {
        assert_eq!(ModelId::parse("Qwen/Qwen3-0.6B").unwrap().folder_name(), "models--Qwen--Qwen3-0.6B");
        for id in ["", "a/", "/a", "a/b/c", "../a", "a/..", "a--b", "a/b?c", "a\\b", "a/é"] {
            assert!(ModelId::parse(id).is_err(), "{id}");
        }
        assert_eq!(Hash::parse(&format!("W/\"{}\"", "A".repeat(40))).unwrap().as_str(), "a".repeat(40));
        assert_eq!(Hash::parse(&format!("../{}", "a".repeat(37))), None);
    }

    #[test]
    fn a_redirect_may_be_relative() {
        let resolve = |location| resolve_location("https://hub.test/a/b?c=/d", location);
        assert_eq!(resolve("http://cdn.test/x"), "http://cdn.test/x");
        assert_eq!(resolve("//cdn.test/x"), "https://cdn.test/x");
        assert_eq!(resolve("/x"), "https://hub.test/x");
        assert_eq!(resolve("x"), "https://hub.test/a/x");
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn an_id_is_refused_or_makes_one_plain_path_component(id in r"[ab./\\:-]{0,5}") {
            let is_plain = |id: ModelId| {
                let name = id.folder_name();
                let components: Vec<_> = Path::new(&name).components().collect();
                matches!(components[..], [Component::Normal(_)]) && !name.contains(['\\', ':'])
            };
            prop_assert!(ModelId::parse(&id).ok().is_none_or(is_plain));
        }
    }
}
