//! What the programs ask of the hub besides opening a model.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::Hub;
use super::cache::{Cache, create_parent};
use super::client::Client;
use super::names::{ModelId, Revision};
use super::settings::is_token;
use crate::atomic;
use crate::error::{Error, Result};

impl Hub {
    /// Returns the cache's folder.
    pub fn cache_folder(&self) -> &Path {
        &self.settings.cache
    }

    /// Returns the folder that holds the cached files of the model `id`, if there are any. Its name is the commit.
    pub fn cached_folder(&self, id: &str) -> Option<PathBuf> {
        let address = self.address(id).ok()?;
        Cache::new(&self.settings, &address.id, &address.revision).main().map(|snapshot| snapshot.folder())
    }

    /// Whether the cache has all the weights of the model `id`.
    #[cfg(feature = "cli")]
    pub fn has_weights(&self, id: &str) -> bool {
        self.clone().offline().open(id, super::HubFiles::All, &mut |_| {}, &|_| {}).is_ok()
    }

    /// Returns the answer to a search of the models. `path` starts with a slash, and has the query.
    #[cfg_attr(not(feature = "desktop"), allow(dead_code, reason = "only the desktop app asks"))]
    pub fn search(&self, path: &str) -> Result<Vec<u8>> {
        if let Some(variable) = self.settings.offline {
            return Err(Error::Hub(format!("the hub cannot be searched while {variable} is set")));
        }
        // A client's messages speak of "the list of models".
        let (subject, revision) = (ModelId::parse("models")?, Revision::main());
        let client = Client::new(&self.settings, &subject, &revision, &|_| {});
        client.get_list(path).map_err(|failure| Error::Hub(failure.to_string()))
    }

    #[cfg_attr(not(feature = "desktop"), allow(dead_code, reason = "only the desktop app asks"))]
    pub fn has_token(&self) -> bool {
        self.settings.token.is_some()
    }

    /// Uses `token` from now on, and saves it in the token file that the hub's clients share. An empty one deletes that.
    #[cfg_attr(not(feature = "desktop"), allow(dead_code, reason = "only the desktop app asks"))]
    pub fn set_token(&mut self, token: &str) -> Result<()> {
        let token = token.trim();
        if !is_token(token) {
            return Err(Error::request("that is not a token; copy one from the hub's settings, under Access Tokens"));
        }
        let no_home = || Error::request("there is no home folder to save the token in; set HF_HOME");
        let path = self.settings.token_file.as_ref().ok_or_else(no_home)?;
        if !token.is_empty() {
            create_parent(path)?;
            atomic::write_private(path, token)?;
        } else if let Some(cause) = fs::remove_file(path).err().filter(|cause| cause.kind() != ErrorKind::NotFound) {
            return Err(Error::io(path)(cause));
        }
        self.settings.token = Some(token.to_owned()).filter(|token| !token.is_empty());
        Ok(())
    }

    /// Downloads `id` at the commit that its branch or tag has now. The cache moves to that commit only once the model
    /// is whole, so an interruption leaves the old one in use.
    #[cfg(feature = "cli")]
    pub fn update(&self, id: &str, progress: &mut dyn FnMut(crate::Progress)) -> Result<()> {
        let address = self.address(id)?;
        let cache = Cache::new(&self.settings, &address.id, &address.revision);
        if address.revision.commit().is_some() || cache.main().is_none() {
            return self.open(id, super::HubFiles::All, progress, &|_| {}).map(drop);
        }
        if let Some(variable) = self.settings.offline {
            return Err(Error::Hub(format!("{address} cannot be updated while {variable} is set")));
        }
        let client = Client::new(&self.settings, &address.id, &address.revision, &|_| {});
        let commit = match client.main_commit(crate::config::CONFIG_FILE)? {
            Some(commit) => commit,
            None => client.list_files(None)?.0,
        };
        let newest = super::Address { revision: Revision::of_commit(&commit), ..address.clone() };
        self.open(&newest.to_string(), super::HubFiles::All, progress, &|_| {})?;
        let snapshot = cache.snapshot(commit);
        snapshot.make_main()?;
        let _ = fs::remove_file(snapshot.pin());
        Ok(())
    }
}
