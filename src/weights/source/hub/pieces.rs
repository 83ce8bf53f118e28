//! Downloads a large file over several connections.
//!
//! The file is cut into pieces. The piece in which `ETAG.incomplete` ends is added to that file, and each later one goes
//! to `ETAG.from-OFFSET.incomplete`, which is appended and deleted once all before it are whole. Every file only grows at
//! its end, so its length is all that a later run needs to resume. `ETAG.incomplete` never has holes, which other
//! clients of the cache would take for data.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Sender};

use super::client::Client;
use super::names::{Hash, ModelId, Revision};
use super::retry::Failure;
use super::settings::Settings;
use crate::error::Error;

const CONNECTIONS: usize = 6;
/// Each piece costs a request, which counts against the hub's rate limit, and is on the disk twice for a moment.
const LARGEST_PIECE_BYTES: u64 = 256 << 20;
const BUFFER_BYTES: usize = 256 << 10;

/// A file on the hub, and the partial file that is to hold it.
pub struct LargeFile<'a> {
    settings: &'a Settings,
    id: &'a ModelId,
    commit: &'a Hash,
    file: &'a str,
    partial: &'a Path,
    bytes: u64,
}

/// A file that is to hold the bytes from `start` to `end`.
struct Piece {
    path: PathBuf,
    start: u64,
    end: u64,
}

/// What a connection's thread tells the one that joins the pieces.
enum Report {
    Received(u64),
    /// The piece with this index is whole.
    Whole(usize),
    /// The server does not serve ranges.
    NoRanges,
    Failed(Failure),
}

impl<'a> LargeFile<'a> {
    /// Returns `None` if a file of this many `bytes` is not worth several connections.
    pub fn new(client: &Client<'a>, commit: &'a Hash, file: &'a str, partial: &'a Path, bytes: u64) -> Option<Self> {
        let Client { settings, id, .. } = *client;
        (bytes > 2 * settings.smallest_piece_bytes).then_some(Self { settings, id, commit, file, partial, bytes })
    }

    /// Fills the partial file, or leaves it short if the server serves no ranges. `progress` gets the bytes so far.
    pub fn fill(&self, client: &Client, progress: &mut dyn FnMut(u64)) -> Result<(), Failure> {
        let mut failures = 0;
        loop {
            let pieces = self.pieces().map_err(Error::io(self.partial))?;
            let before = self.bytes.saturating_sub(pieces.iter().map(Piece::missing_bytes).sum());
            let mut done = before;
            progress(done);
            let Err(failure) = self.fetch_all(&pieces, &mut |bytes| {
                done += bytes;
                progress(done);
            }) else {
                break;
            };
            failures = if done > before { 1 } else { failures + 1 };
            client.retries.wait_after(failure, failures)?;
        }
        for leftover in self.later_pieces() {
            fs::remove_file(&leftover).map_err(Error::io(&leftover))?;
        }
        Ok(())
    }

    /// Lists the files of the pieces that have not been appended yet.
    pub fn later_pieces(&self) -> Vec<PathBuf> {
        let prefix = format!("{}.from-", self.partial.file_stem().unwrap_or_default().display());
        let entries = fs::read_dir(self.partial.with_file_name("")).into_iter().flatten().flatten();
        entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix)).map(|it| it.path()).collect()
    }

    /// Cuts up what the partial file lacks.
    fn pieces(&self) -> io::Result<Vec<Piece>> {
        // With a few pieces for each connection, a slow one does not hold up the end for long.
        let size =
            (self.bytes / (4 * CONNECTIONS as u64)).clamp(self.settings.smallest_piece_bytes, LARGEST_PIECE_BYTES);
        let first = self.partial.metadata()?.len() / size * size;
        let piece = |start: u64| Piece {
            path: self.partial.with_extension(format!("from-{start}.incomplete")),
            start,
            end: self.bytes.min(start.saturating_add(size)),
        };
        let mut pieces: Vec<Piece> = (first..self.bytes).step_by(size as usize).map(piece).collect();
        match pieces.first_mut() {
            // An earlier run may have ended while it appended this piece.
            Some(piece) if piece.path.exists() => File::options().write(true).open(self.partial)?.set_len(first)?,
            Some(piece) => (piece.path, piece.start) = (self.partial.into(), 0),
            None => {}
        }
        Ok(pieces)
    }

    /// Gives each piece one turn on a connection, and appends those that it can.
    fn fetch_all(&self, pieces: &[Piece], on_received: &mut dyn FnMut(u64)) -> Result<(), Failure> {
        let next = &AtomicUsize::new(0);
        std::thread::scope(|scope| {
            // The threads end as soon as nobody takes their reports, which also happens if `on_received` unwinds.
            let (sender, reports) = mpsc::channel();
            for sender in vec![sender; CONNECTIONS] {
                scope.spawn(move || self.run_connection(pieces, next, &sender));
            }
            let (mut is_whole, mut appended, mut outcome) = (vec![false; pieces.len()], 0, Ok(()));
            for report in reports {
                match report {
                    Report::Received(bytes) => on_received(bytes),
                    Report::Whole(index) => is_whole[index] = true,
                    Report::NoRanges => return Ok(()),
                    Report::Failed(failure @ Failure::Transient { .. }) => outcome = Err(failure),
                    Report::Failed(failure) => return Err(failure),
                }
                while is_whole.get(appended) == Some(&true) {
                    pieces[appended].append_to(self.partial).map_err(Error::io(self.partial))?;
                    appended += 1;
                }
            }
            outcome
        })
    }

    /// Fetches one piece after another, until a request brings nothing. A server that allows fewer connections thus gets
    /// fewer, and all waiting is left to [`fill`](Self::fill).
    fn run_connection(&self, pieces: &[Piece], next: &AtomicUsize, reports: &Sender<Report>) {
        let revision = Revision::main();
        let client = Client::new(self.settings, self.id, &revision, &|_| {});
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(piece) = pieces.get(index) else { return };
            while let missing @ 1.. = piece.missing_bytes() {
                match self.transfer(&client, piece, reports) {
                    Ok(true) => {}
                    Err(Failure::Transient { .. }) if piece.missing_bytes() < missing => {}
                    Ok(false) => return drop(reports.send(Report::NoRanges)),
                    Err(failure) => return drop(reports.send(Report::Failed(failure))),
                }
            }
            if reports.send(Report::Whole(index)).is_err() {
                return;
            }
        }
    }

    /// Makes one request for the rest of `piece`, and says whether the server served that range.
    fn transfer(&self, client: &Client, piece: &Piece, reports: &Sender<Report>) -> Result<bool, Failure> {
        let missing = piece.missing_bytes();
        let Some(body) = client.get_range(self.commit, self.file, piece.end - missing..piece.end)? else {
            return Ok(false);
        };
        let mut output = File::options().create(true).append(true).open(&piece.path).map_err(Error::io(&piece.path))?;
        let (mut body, mut buffer) = (body.take(missing), vec![0; BUFFER_BYTES]);
        while body.limit() > 0 {
            let count = body.read(&mut buffer).map_err(|cause| client.interruption(self.file, cause))?;
            if count == 0 {
                return Err(client.interruption(self.file, "the answer ended early"));
            }
            output.write_all(&buffer[..count]).map_err(Error::io(&piece.path))?;
            reports.send(Report::Received(count as u64)).map_err(|_| Error::Hub("the download was stopped".into()))?;
        }
        Ok(true)
    }
}

impl Piece {
    fn missing_bytes(&self) -> u64 {
        (self.end - self.start).saturating_sub(self.path.metadata().map_or(0, |metadata| metadata.len()))
    }

    fn append_to(&self, partial: &Path) -> io::Result<()> {
        if self.path == partial {
            return Ok(());
        }
        let mut contents = File::open(&self.path)?.take(self.end - self.start);
        let mut output = io::BufWriter::with_capacity(BUFFER_BYTES, File::options().append(true).open(partial)?);
        io::copy(&mut contents, &mut output)?;
        output.flush()?;
        fs::remove_file(&self.path)
    }
}
