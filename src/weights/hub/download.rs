//! Brings one file into the cache: resumed, verified, and only then given its name.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;

use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::super::checkpoint::Progress;
use super::cache::Snapshot;
use super::client::{Client, Failure, Remote};
use super::names::Hash;
use crate::error::Error;

const BUFFER_BYTES: usize = 1 << 20;

/// Whether the commit has `file`. If so, the snapshot then has it too.
pub fn obtain(
    client: &Client,
    snapshot: &Snapshot,
    file: &str,
    progress: &mut dyn FnMut(Progress),
) -> Result<bool, Failure> {
    if snapshot.has(file) || snapshot.lacks(file) {
        return Ok(snapshot.has(file));
    }
    let Some(remote) = client.describe(&snapshot.commit, file)? else {
        snapshot.note_absence(file)?;
        return Ok(false);
    };
    let blob = snapshot.lock_blob(&remote.hash)?;
    // The lock's last holder may have fetched it.
    if snapshot.has(file) {
        return Ok(true);
    }
    if !blob.path.is_file() {
        let partial = blob.path.with_extension("incomplete");
        Download { client, commit: &snapshot.commit, file, remote, partial: &partial, progress }.complete()?;
        fs::rename(&partial, &blob.path).map_err(Error::io(&blob.path))?;
    }
    snapshot.link(file, &blob)?;
    Ok(true)
}

struct Download<'a> {
    client: &'a Client<'a>,
    commit: &'a Hash,
    file: &'a str,
    remote: Remote,
    partial: &'a Path,
    progress: &'a mut dyn FnMut(Progress),
}

impl Download<'_> {
    fn complete(&mut self) -> Result<(), Failure> {
        let partial = self.partial;
        let on_disk = |cause| Error::io(partial)(cause);
        let mut output = File::options().create(true).truncate(false).write(true).open(partial).map_err(on_disk)?;
        // What an earlier run left may be damaged, so a resumed file gets a second try from its start.
        let tries = if output.seek(SeekFrom::End(0)).map_err(on_disk)? > 0 { 2 } else { 1 };
        for _ in 0..tries {
            self.fill(&mut output)?;
            if checksum(partial, &self.remote).map_err(on_disk)? == self.remote.hash.as_str() {
                return Ok(output.sync_all().map_err(on_disk)?);
            }
            output.set_len(0).and_then(|()| output.rewind()).map_err(on_disk)?;
        }
        Err(self.client.interruption(self.file, "what arrived does not match its checksum"))
    }

    /// Goes on from the position of `output` for as long as attempts get further.
    fn fill(&mut self, output: &mut File) -> Result<(), Failure> {
        let (mut furthest, mut failure, mut failures) = (0, None, 0);
        loop {
            let done = output.stream_position().map_err(Error::io(self.partial))?;
            failures = if done > furthest { 1 } else { failures + 1 };
            furthest = furthest.max(done);
            match failure {
                None if done >= self.remote.bytes => return Ok(()),
                None => failures = 0,
                Some(failure) => self.client.pause_after(failure, failures)?,
            }
            failure = self.transfer(output, done).err();
        }
    }

    /// One request for the bytes from `first` on.
    fn transfer(&mut self, output: &mut File, first: u64) -> Result<(), Failure> {
        let (mut done, body) = self.client.get(self.commit, self.file, first)?;
        output.seek(SeekFrom::Start(done)).and_then(|_| output.set_len(done)).map_err(Error::io(self.partial))?;
        let (what, total) = (format!("downloading {}", self.file), self.remote.bytes);
        let (mut body, mut buffer) = (body.take(total - done), vec![0; BUFFER_BYTES]);
        loop {
            (self.progress)(Progress { what: &what, done, total });
            match body.read(&mut buffer).map_err(|cause| self.client.interruption(self.file, cause))? {
                0 if done == total => return Ok(()),
                0 => return Err(self.client.interruption(self.file, "the answer ended early")),
                count => {
                    output.write_all(&buffer[..count]).map_err(Error::io(self.partial))?;
                    done += count as u64;
                }
            }
        }
    }
}

/// The hub names a large file by its SHA-256, and a small one as git does.
fn checksum(path: &Path, remote: &Remote) -> io::Result<String> {
    let mut file = BufReader::with_capacity(BUFFER_BYTES, File::open(path)?);
    if remote.hash.is_sha256() {
        let mut hasher = Sha256::new();
        io::copy(&mut file, &mut hasher).map(|_| format!("{:x}", hasher.finalize()))
    } else {
        let mut hasher = Sha1::new_with_prefix(format!("blob {}\0", remote.bytes));
        io::copy(&mut file, &mut hasher).map(|_| format!("{:x}", hasher.finalize()))
    }
}
