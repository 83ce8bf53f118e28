//! Names from the user and from the server, checked before they become part of a path or a URL.

use std::fmt;

use super::super::printable::printable;
use crate::error::{Error, Result};

/// `owner/name`, or a bare name.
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

/// A SHA-1 or a SHA-256 in lower-case hexadecimal. It names a commit or a file's contents.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hash(String);

impl Hash {
    /// Also takes one that is quoted as an HTTP entity tag.
    pub fn parse(text: &str) -> Option<Self> {
        let digits = text.trim().trim_start_matches("W/").trim_matches('"');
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

#[cfg(test)]
mod tests {
    use std::path::{Component, Path};

    use proptest::prelude::*;

    use super::super::super::testing::seeded;
    use super::*;

    #[test]
    fn takes_ids_and_hashes_and_nothing_else() {
        assert_eq!(ModelId::parse("Qwen/Qwen3-0.6B").unwrap().folder_name(), "models--Qwen--Qwen3-0.6B");
        for id in ["", "a/", "/a", "a/b/c", "../a", "a/..", "a--b", "a/b?c", "a\\b", "a/é"] {
            assert!(ModelId::parse(id).is_err(), "{id}");
        }
        assert_eq!(Hash::parse(&format!("W/\"{}\"", "A".repeat(40))).unwrap().as_str(), "a".repeat(40));
        assert_eq!(Hash::parse(&format!("../{}", "a".repeat(37))), None);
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
