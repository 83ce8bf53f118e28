//! Decides which of a model's files to ask for, and at which commit.

use super::HubFiles;
use super::cache::{Cache, Snapshot};
use super::client::{Client, Lookup, RemoteFile};
use super::download::download;
use super::names::Hash;
use super::retry::Failure;
use crate::config::CONFIG_FILE;
use crate::error::Error;
use crate::weights::checkpoint::{EMBEDDING_FILES, Progress, TEXT_FILES};
use crate::weights::container::index::{is_shard_list, no_weights};

/// Completes the cached snapshot or, if there is none, that of the commit which the revision has now.
pub fn fetch<'a>(
    client: &Client,
    cache: &'a Cache,
    files: HubFiles,
    progress: &mut dyn FnMut(Progress),
) -> Result<Snapshot<'a>, Failure> {
    let (snapshot, is_new) = match cache.main() {
        Some(snapshot) => (snapshot, false),
        None => (cache.snapshot(client.main_commit(CONFIG_FILE)?.ok_or_else(|| no_config(client))?), true),
    };
    let mut fetcher = Fetcher { client, snapshot: &snapshot, progress };
    if fetcher.obtain(CONFIG_FILE)? != Outcome::Cached {
        return Err(no_config(client));
    }
    // Starting afresh asks again about files that were noted as missing, which mends a wrong note.
    let text_files = if is_new { TEXT_FILES.to_vec() } else { snapshot.unknown_text_files() };
    fetcher.obtain_optional(&text_files)?;
    if !is_new && text_files.contains(&"modules.json") {
        fetcher.obtain_optional(&EMBEDDING_FILES)?;
    }
    // The commit is recorded before the weights are fetched, so that an interrupted download resumes at it.
    if is_new {
        snapshot.make_main()?;
    }
    if files == HubFiles::All && !snapshot.has_weights() {
        fetcher.obtain_weights()?;
    }
    Ok(snapshot)
}

/// What came of asking for one file.
#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Cached,
    /// The hub says that the commit has no such file.
    Missing,
    /// The answer was a 404 that may have come from a proxy or a mirror.
    NotServed,
}

struct Fetcher<'a> {
    client: &'a Client<'a>,
    snapshot: &'a Snapshot<'a>,
    progress: &'a mut dyn FnMut(Progress),
}

impl Fetcher<'_> {
    fn obtain(&mut self, file: &str) -> Result<Outcome, Failure> {
        if self.snapshot.has(file) {
            return Ok(Outcome::Cached);
        }
        match self.client.look_up(&self.snapshot.commit, file)? {
            Lookup::Found(remote) => {
                download(self.client, self.snapshot, file, &remote, self.progress)?;
                Ok(Outcome::Cached)
            }
            Lookup::NoSuchFile => {
                self.snapshot.note_absence(file);
                Ok(Outcome::Missing)
            }
            Lookup::NoSuchCommit => {
                let (id, ref_file) = (self.client.id, self.snapshot.cache.main_ref());
                let advice = format!("delete {} to move to the newest", ref_file.display());
                Err(Error::Hub(format!("the hub no longer has the cached commit of {id}; {advice}")).into())
            }
            Lookup::NotServed => Ok(Outcome::NotServed),
        }
    }

    fn obtain_optional(&mut self, files: &[&str]) -> Result<(), Failure> {
        let mut not_served = Vec::new();
        for &file in files {
            if self.snapshot.needs(file) && self.obtain(file)? == Outcome::NotServed {
                not_served.push(file);
            }
        }
        if not_served.is_empty() {
            return Ok(());
        }
        // A server that vouches for the absence of other files has failed on these, and going on without them could
        // change the replies. A plain mirror has no other way to say that a file is missing.
        let names = not_served.join(", ");
        if TEXT_FILES.iter().any(|file| self.snapshot.lacks(file)) {
            return Err(not_served_error(self.client, &names));
        }
        log::warn!("going on without {names}, for which {} answered 404", self.client.host());
        Ok(())
    }

    fn obtain_weights(&mut self) -> Result<(), Failure> {
        let candidates = self.snapshot.weight_file_candidates()?;
        let mut not_served = Vec::new();
        for file in &candidates {
            match self.obtain(file)? {
                Outcome::Cached if is_shard_list(file) => {
                    let shards = self.snapshot.shard_files(file)?;
                    return fetch_together(self.client, self.snapshot, &shards, self.progress);
                }
                Outcome::Cached => return Ok(()),
                Outcome::NotServed => not_served.push(file),
                Outcome::Missing => {}
            }
        }
        match not_served[..] {
            [file] => Err(not_served_error(self.client, file)),
            _ => Err(Failure::OtherLayout(no_weights(&self.client.id.to_string(), &candidates, &[]))),
        }
    }
}

/// Downloads those of `files` that the snapshot lacks. They are reported as one task, so that the time left is that of
/// them all.
pub fn fetch_together(
    client: &Client,
    snapshot: &Snapshot,
    files: &[String],
    progress: &mut dyn FnMut(Progress),
) -> Result<(), Failure> {
    let missing: Vec<String> = files.iter().filter(|file| !snapshot.has(file)).cloned().collect();
    let wanted = find_all(client, &snapshot.commit, &missing)?;
    let total = wanted.iter().try_fold(0_u64, |sum, (_, remote)| sum.checked_add(remote.bytes?));
    let mut earlier = 0_u64;
    for (file, remote) in wanted {
        let mut report = |shard: Progress| match total {
            Some(total) => progress(Progress { what: "downloading the weights", done: earlier + shard.done, total }),
            None => progress(shard),
        };
        download(client, snapshot, file, &remote, &mut report)?;
        earlier = earlier.saturating_add(remote.bytes.unwrap_or(0));
    }
    Ok(())
}

/// Asks about each of `files`, all of which must exist.
pub fn find_all<'a>(
    client: &Client,
    commit: &Hash,
    files: &'a [String],
) -> Result<Vec<(&'a str, RemoteFile)>, Failure> {
    let find = |file: &'a String| match client.look_up(commit, file)? {
        Lookup::Found(remote) => Ok((file.as_str(), remote)),
        Lookup::NotServed => Err(not_served_error(client, file)),
        _ => Err(Error::Hub(format!("{} on the hub lacks {file}", client.id)).into()),
    };
    files.iter().map(find).collect()
}

fn not_served_error(client: &Client, files: &str) -> Failure {
    client.interruption(files, "the answer was a 404 that is not the hub's own, as from a proxy or a mirror")
}

fn no_config(client: &Client) -> Failure {
    let problem = format!("the hub has no model {} with a {CONFIG_FILE} or GGUF files; check the id", client.id);
    Failure::OtherLayout(Error::Hub(problem))
}
