//! The `HF_*` environment variables.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use crate::error::{Error, Result};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// Not `Debug`, which would print the token.
pub struct Settings {
    /// Without a slash at its end.
    pub endpoint: String,
    pub token: Option<String>,
    pub cache: PathBuf,
    pub offline: bool,
    /// The longest that a server may stay silent.
    pub timeout: Duration,
    /// The wait after a request has failed once. It grows with each further failure.
    pub retry_pause: Duration,
}

impl Settings {
    /// An empty variable counts as unset.
    pub fn new(variable: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
        let text = |name: &str| variable(name).map(|value| value.to_string_lossy().trim().to_owned());
        let path = |name: &str| variable(name).map(|value| expand_tilde(value.into()));

        let user_cache = path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(user_cache?.join("huggingface")));
        let cache = path("HF_HUB_CACHE").or_else(|| Some(home.as_ref()?.join("hub")));
        let cache = cache.ok_or_else(|| Error::Hub("there is no home folder for the cache; set HF_HOME".into()))?;

        let token_file = path("HF_TOKEN_PATH").or_else(|| Some(home?.join("token")));
        let token = text("HF_TOKEN").or_else(|| Some(fs::read_to_string(token_file?).ok()?.trim().into()));
        let token = token.filter(|token| !token.is_empty());
        if token.as_ref().is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(Error::Hub("HF_TOKEN or the token file holds characters that no token has".into()));
        }

        let endpoint = text("HF_ENDPOINT").unwrap_or(DEFAULT_ENDPOINT.into()).trim_end_matches('/').to_owned();
        if !endpoint.starts_with("https://") && !endpoint.starts_with("http://") {
            return Err(Error::Hub("HF_ENDPOINT must start with https:// or http://".into()));
        }
        let timeout = match text("HF_HUB_DOWNLOAD_TIMEOUT").map(|seconds| seconds.parse::<u32>()) {
            None => DEFAULT_TIMEOUT,
            Some(Ok(seconds @ 1..)) => Duration::from_secs(seconds.into()),
            Some(_) => return Err(Error::Hub("HF_HUB_DOWNLOAD_TIMEOUT must be a whole number of seconds".into())),
        };
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&&*value.to_ascii_lowercase());
        let offline = text("HF_HUB_OFFLINE").is_some_and(is_on);
        Ok(Self { endpoint, token, cache, offline, timeout, retry_pause: Duration::from_millis(500) })
    }
}

fn expand_tilde(path: PathBuf) -> PathBuf {
    path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest))).unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::super::super::testing::message;
    use super::*;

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
            (plain.cache, plain.token.unwrap(), plain.offline),
            (home.path().join("hub"), "from_file".into(), false)
        );
        let set = [("HF_HUB_CACHE", "c"), ("HF_TOKEN", "t"), ("HF_HUB_OFFLINE", "True"), ("HF_ENDPOINT", "http://e/")];
        let set = settings(&set).unwrap();
        assert_eq!(
            (set.cache, set.token.unwrap(), set.offline, &*set.endpoint),
            ("c".into(), "t".into(), true, "http://e")
        );
        for bad in [("HF_TOKEN", "a\nb"), ("HF_ENDPOINT", "mirror"), ("HF_HUB_DOWNLOAD_TIMEOUT", "soon")] {
            assert!(message(settings(&[bad])).starts_with(bad.0));
        }
    }
}
