//! Brings one file into the cache: resumed, verified, and only then given its name.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;

use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::cache::{Cache, LockedBlob, Snapshot};
use super::client::{Client, RemoteFile, Transfer};
use super::names::{ETag, Hash};
use super::pieces::LargeFile;
use super::retry::Failure;
use super::shared_blobs::SharedBlob;
use crate::error::Error;
use crate::weights::checkpoint::Progress;

const BUFFER_BYTES: usize = 1 << 20;

/// Adds `file` to the snapshot. Its bytes are transferred only if the cache does not hold them already.
pub fn download(
    client: &Client,
    snapshot: &Snapshot,
    file: &str,
    remote: &RemoteFile,
    progress: &mut dyn FnMut(Progress),
) -> Result<(), Failure> {
    let blob = snapshot.cache.lock_blob(&remote.etag.blob_name(file))?;
    // The lock's last holder may have fetched it.
    if snapshot.has(file) {
        return Ok(());
    }
    let is_cached = is_intact(&blob.path, remote) || link_shared_blob(snapshot.cache, &blob, remote);
    if !is_cached {
        let partial = blob.path.with_extension("incomplete");
        Download { client, commit: &snapshot.commit, file, remote, partial: &partial, progress }.complete()?;
        fs::rename(&partial, &blob.path).map_err(Error::io(&blob.path))?;
    }
    Ok(snapshot.link(file, &blob, !is_cached)?)
}

/// Makes `blob` a link to the same file in the shared blob store, and says whether it could.
fn link_shared_blob(cache: &Cache, blob: &LockedBlob, remote: &RemoteFile) -> bool {
    let Some(xet_hash) = remote.xet_hash.clone().filter(|_| cache.settings.shared_blobs) else { return false };
    let Some(entry) = SharedBlob::find(&cache.settings.cache, xet_hash) else { return false };
    is_intact(&entry.path(), remote) && entry.link(cache, blob).is_ok()
}

struct Download<'a> {
    client: &'a Client<'a>,
    commit: &'a Hash,
    file: &'a str,
    remote: &'a RemoteFile,
    partial: &'a Path,
    progress: &'a mut dyn FnMut(Progress),
}

impl Download<'_> {
    /// Fills the partial file, and checks it.
    fn complete(&mut self) -> Result<(), Failure> {
        let partial = self.partial;
        let disk_error = |cause| Error::io(partial)(cause);
        let mut output = File::options().create(true).truncate(false).write(true).open(partial).map_err(disk_error)?;
        // What an earlier run left may be damaged, so a resumed file gets a second try from its start.
        let (client, commit, file) = (self.client, self.commit, self.file);
        let large_file = self.remote.bytes.and_then(|bytes| LargeFile::new(client, commit, file, partial, bytes));
        let is_resumed = output.metadata().map_err(disk_error)?.len() > 0
            || large_file.as_ref().is_some_and(|file| !file.later_pieces().is_empty());
        let tries = if is_resumed { 2 } else { 1 };
        for _ in 0..tries {
            if let Some((large_file, total)) = large_file.as_ref().zip(self.remote.bytes) {
                let what = format!("downloading {file}");
                large_file.fill(client, &mut |done| (self.progress)(Progress { what: &what, done, total }))?;
            }
            self.fill(&mut output)?;
            if matches(partial, self.remote).map_err(disk_error)? {
                return Ok(output.sync_all().map_err(disk_error)?);
            }
            output.set_len(0).map_err(disk_error)?;
        }
        Err(self.client.interruption(self.file, "what arrived does not match its checksum"))
    }

    /// Goes on from the end of `output`, over one connection, for as long as attempts get further.
    fn fill(&mut self, output: &mut File) -> Result<(), Failure> {
        let mut done = output.seek(SeekFrom::End(0)).map_err(Error::io(self.partial))?;
        let (mut furthest, mut failures) = (done, 0);
        while self.remote.bytes.is_none_or(|bytes| done < bytes) {
            let Err(failure) = self.transfer(output, done) else { break };
            done = output.stream_position().map_err(Error::io(self.partial))?;
            if done > furthest {
                (furthest, failures) = (done, 0);
            }
            failures += 1;
            self.client.retries.wait_after(failure, failures)?;
        }
        Ok(())
    }

    /// Makes one request for the bytes from `start` on, and writes what comes.
    fn transfer(&mut self, output: &mut File, start: u64) -> Result<(), Failure> {
        let Transfer { start, total, body } = self.client.get(self.commit, self.file, start)?;
        output.seek(SeekFrom::Start(start)).and_then(|_| output.set_len(start)).map_err(Error::io(self.partial))?;
        let total = self.remote.bytes.or(total);
        let mut body = body.take(total.map_or(u64::MAX, |total| total.saturating_sub(start)));
        let what = format!("downloading {}", self.file);
        let mut buffer = vec![0; BUFFER_BYTES];
        let mut done = start;
        loop {
            (self.progress)(Progress { what: &what, done, total: total.unwrap_or(done.max(1)) });
            let count = body.read(&mut buffer).map_err(|cause| self.client.interruption(self.file, cause))?;
            if count == 0 {
                break;
            }
            output.write_all(&buffer[..count]).map_err(Error::io(self.partial))?;
            done += count as u64;
        }
        if total.is_some_and(|total| done < total) {
            return Err(self.client.interruption(self.file, "the answer ended early"));
        }
        Ok(())
    }
}

fn is_intact(path: &Path, remote: &RemoteFile) -> bool {
    matches(path, remote).unwrap_or(false)
}

/// Whether the file has the length and the hash that the server gave, as far as it gave them.
fn matches(path: &Path, remote: &RemoteFile) -> io::Result<bool> {
    let length = path.metadata()?.len();
    if remote.bytes.is_some_and(|bytes| bytes != length) {
        return Ok(false);
    }
    let ETag::Checksum(hash) = &remote.etag else { return Ok(true) };
    if hash.is_sha256() {
        return Ok(hex_digest(path, Sha256::new())? == hash.as_str());
    }
    // The hub names a small file as git does. Some mirrors give the SHA-1 of the contents alone.
    let git_hasher = Sha1::new_with_prefix(format!("blob {length}\0"));
    Ok(hex_digest(path, git_hasher)? == hash.as_str() || hex_digest(path, Sha1::new())? == hash.as_str())
}

fn hex_digest(path: &Path, mut hasher: impl Digest + Write) -> io::Result<String> {
    io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, File::open(path)?), &mut hasher)?;
    Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}
