//! The environment variables of the hub's clients.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use regex::{Captures, Regex};

use super::proxy::ProxySettings;
use crate::error::{Error, Result};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// The settings do not implement `Debug`, which would print the token.
#[derive(Clone)]
pub struct Settings {
    /// The URL of the hub or a mirror, without a slash at its end.
    pub endpoint: String,
    pub token: Option<String>,
    #[cfg_attr(not(any(feature = "cli", feature = "desktop")), expect(dead_code, reason = "only programs save one"))]
    pub token_file: Option<PathBuf>,
    pub proxies: ProxySettings,
    pub cache: PathBuf,
    /// The name of the variable that forbids all requests, if one does.
    pub offline: Option<&'static str>,
    /// Whether snapshots may hold symbolic links.
    pub symlinks: bool,
    /// Whether files may be taken from the shared blob store.
    pub shared_blobs: bool,
    /// The longest that a server may stay silent when it is asked about a file.
    pub etag_timeout: Duration,
    /// The longest that a server may stay silent during a download.
    pub download_timeout: Duration,
    /// The unit of time for the pauses before a request is tried again.
    pub retry_unit: Duration,
    /// A download over several connections has no pieces smaller than this, but for its last.
    pub smallest_piece_bytes: u64,
}

impl Settings {
    /// Refuses to fetch `model` if requests are forbidden.
    pub fn require_online(&self, model: impl std::fmt::Display) -> Result<()> {
        let Some(variable) = self.offline else { return Ok(()) };
        Err(Error::Hub(format!("{model} is not fully cached in {}, and {variable} is set", self.cache.display())))
    }

    pub fn new(variable: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let environment = Environment(&variable);

        let user_cache = environment.path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let home = environment.path("HF_HOME").or_else(|| Some(user_cache?.join("huggingface")));
        let cache = environment
            .path("HF_HUB_CACHE")
            .or_else(|| environment.path("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| Some(home.as_ref()?.join("hub")))
            .ok_or_else(|| Error::Hub("there is no home folder for the cache; set HF_HOME".into()))?;

        let endpoint = environment.text("HF_ENDPOINT").unwrap_or(DEFAULT_ENDPOINT.into());
        let endpoint = endpoint.trim_end_matches('/').to_owned();
        if !endpoint.starts_with("https://") && !endpoint.starts_with("http://") {
            return Err(Error::Hub("HF_ENDPOINT must start with https:// or http://".into()));
        }

        // The first of these variables that is set decides, even if it says no.
        let offline = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|it| environment.text(it).is_some());
        let symlinks = !environment.is_on("HF_HUB_DISABLE_SYMLINKS");
        let download_timeout = environment.seconds("HF_HUB_DOWNLOAD_TIMEOUT")?.unwrap_or(DEFAULT_TIMEOUT);
        let token_file = environment.path("HF_TOKEN_PATH").or_else(|| Some(home?.join("token")));
        Ok(Self {
            endpoint,
            token: environment.token(token_file.as_deref())?,
            token_file,
            proxies: ProxySettings::new(|name| Some(variable(name)?.to_string_lossy().trim().to_owned())),
            cache,
            offline: offline.filter(|name| environment.is_on(name)),
            symlinks,
            shared_blobs: symlinks && !environment.is_on("HF_HUB_DISABLE_SHARED_BLOBS"),
            etag_timeout: environment.seconds("HF_HUB_ETAG_TIMEOUT")?.unwrap_or(download_timeout),
            download_timeout,
            retry_unit: Duration::from_secs(1),
            smallest_piece_bytes: 8 << 20,
        })
    }
}

/// Whether `text` can be sent in a header as a token.
pub fn is_token(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_graphic())
}

/// Reads variables by name. An empty variable counts as unset.
struct Environment<'a>(&'a dyn Fn(&str) -> Option<OsString>);

impl Environment<'_> {
    fn text(&self, name: &str) -> Option<String> {
        Some(self.0(name)?.to_string_lossy().trim().to_owned()).filter(|text| !text.is_empty())
    }

    fn is_on(&self, name: &str) -> bool {
        self.text(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_ascii_lowercase()))
    }

    /// Reads a timeout. As in huggingface_hub, 0 stands for the default.
    fn seconds(&self, name: &str) -> Result<Option<Duration>> {
        match self.text(name).map(|seconds| seconds.parse::<u32>()) {
            None | Some(Ok(0)) => Ok(None),
            Some(Ok(seconds)) => Ok(Some(Duration::from_secs(seconds.into()))),
            Some(Err(_)) => Err(Error::Hub(format!("{name} must be a whole number of seconds"))),
        }
    }

    /// Reads a path, and expands the `~`, `$NAME` and `${NAME}` that an env file or a container leaves in it.
    fn path(&self, name: &str) -> Option<PathBuf> {
        let mut value = self.0(name).filter(|value| !value.is_empty())?;
        if let Some(text) = value.to_str().filter(|text| text.contains('$')) {
            let reference = Regex::new(r"\$(\w+|\{\w+\})").expect("the pattern is valid");
            let expand = |found: &Captures| self.text(found[1].trim_matches(['{', '}'])).unwrap_or(found[0].into());
            value = reference.replace_all(text, expand).into_owned().into();
        }
        let path = PathBuf::from(value);
        match (path.strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(home)) => Some(home.join(rest)),
            _ => Some(path),
        }
    }

    fn token(&self, file: Option<&Path>) -> Result<Option<String>> {
        if self.is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
            return Ok(None);
        }
        let from_file = || Some(fs::read_to_string(file?).ok()?.trim_start_matches('\u{feff}').trim().to_owned());
        let token = self.text("HF_TOKEN").or_else(|| self.text("HUGGING_FACE_HUB_TOKEN")).or_else(from_file);
        if token.as_ref().is_some_and(|token| !is_token(token)) {
            return Err(Error::Hub("HF_TOKEN or the token file holds characters that no token has".into()));
        }
        Ok(token.filter(|token| !token.is_empty()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::weights::testing::message;

    #[test]
    fn variables_override_what_the_home_folder_has() {
        let home = tempfile::tempdir().unwrap();
        fs::write(home.path().join("token"), "from_file\r\n").unwrap();
        let settings = |set: &[(&str, &str)]| {
            Settings::new(|name| match name {
                "HF_HOME" => Some(home.path().into()),
                _ => set.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into()),
            })
        };
        let plain = settings(&[("HF_TOKEN", ""), ("HF_HUB_OFFLINE", "0")]).unwrap();
        assert_eq!(
            (plain.cache, plain.token.unwrap(), plain.offline.is_some()),
            (home.path().join("hub"), "from_file".into(), false)
        );
        let set = [("HF_HUB_CACHE", "c"), ("HF_TOKEN", "t"), ("HF_HUB_OFFLINE", "True"), ("HF_ENDPOINT", "http://e/")];
        let set = settings(&set).unwrap();
        assert_eq!(
            (set.cache, set.token.unwrap(), set.offline.is_some(), &*set.endpoint),
            ("c".into(), "t".into(), true, "http://e")
        );
        for bad in [("HF_TOKEN", "a\nb"), ("HF_ENDPOINT", "mirror"), ("HF_HUB_DOWNLOAD_TIMEOUT", "soon")] {
            assert!(message(settings(&[bad])).starts_with(bad.0));
        }
    }

    #[test]
    fn the_older_names_are_fallbacks() {
        let settings = |set: &[(&str, &str)]| {
            Settings::new(|name| set.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into())).unwrap()
        };
        let old = [
            ("HUGGINGFACE_HUB_CACHE", "${DISK}/$USER/$UNSET"),
            ("DISK", "/disk"),
            ("USER", "me"),
            ("HUGGING_FACE_HUB_TOKEN", "old"),
            ("TRANSFORMERS_OFFLINE", "1"),
        ];
        let read = settings(&old);
        assert_eq!(read.cache, PathBuf::from("/disk/me/$UNSET"));
        assert_eq!((read.token.as_deref(), read.offline), (Some("old"), Some("TRANSFORMERS_OFFLINE")));

        let new = [("HF_HUB_CACHE", "new"), ("HF_TOKEN", "new"), ("HF_HUB_OFFLINE", "0")];
        let read = settings(&[&old[..], &new].concat());
        assert_eq!((read.cache, read.token.as_deref(), read.offline), ("new".into(), Some("new"), None));
        assert_eq!(settings(&[&new[..], &[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]].concat()).token, None);
    }
}
