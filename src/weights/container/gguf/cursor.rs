//! Reads little-endian values from the part of a file that is in memory so far.

use crate::weights::container::index::truncated;

/// The headers with the largest vocabularies have about 16 MB.
pub const LARGEST_HEADER_BYTES: u64 = 64 << 20;

/// Why parsing has not reached the header's end.
#[derive(Debug)]
pub enum Stop {
    /// At least so many of the file's first bytes are needed. The file has them, and they are within the limit.
    Needs(u64),
    /// The file is damaged or not supported. The text continues a sentence about it.
    Refused(String),
}

impl Stop {
    pub fn truncated(length: u64, needed: u64) -> Self {
        Self::Refused(truncated(length, needed))
    }
}

pub fn refuse<T>(problem: impl Into<String>) -> Result<T, Stop> {
    Err(Stop::Refused(problem.into()))
}

pub struct Cursor<'a> {
    prefix: &'a [u8],
    position: usize,
    file_length: u64,
}

impl<'a> Cursor<'a> {
    /// Starts at the beginning of a file of `file_length` bytes, whose first bytes are `prefix`.
    pub fn new(prefix: &'a [u8], file_length: u64) -> Self {
        Self { prefix, position: 0, file_length }
    }

    pub fn position(&self) -> usize {
        self.position
    }

    pub fn take(&mut self, bytes: u64) -> Result<&'a [u8], Stop> {
        let end = (self.position as u64).saturating_add(bytes);
        if end > LARGEST_HEADER_BYTES {
            return refuse(format!("claims a header of at least {end} bytes; the limit is {LARGEST_HEADER_BYTES}"));
        }
        if end > self.file_length {
            return Err(Stop::truncated(self.file_length, end));
        }
        let taken = self.prefix.get(self.position..end as usize).ok_or(Stop::Needs(end))?;
        self.position = end as usize;
        Ok(taken)
    }

    pub fn array<const BYTES: usize>(&mut self) -> Result<[u8; BYTES], Stop> {
        Ok(self.take(BYTES as u64)?.try_into().expect("`take` gives the length that it is asked for"))
    }

    pub fn u32(&mut self) -> Result<u32, Stop> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, Stop> {
        self.array().map(u64::from_le_bytes)
    }

    /// Reads how many `things` follow, which may be at most `limit`.
    pub fn count(&mut self, things: &str, limit: u64) -> Result<u64, Stop> {
        match self.u64()? {
            count if count > limit => refuse(format!("claims {count} {things} in its header; the limit is {limit}")),
            count => Ok(count),
        }
    }

    /// Reads a length, and that many bytes.
    pub fn string(&mut self) -> Result<&'a [u8], Stop> {
        let length = self.u64()?;
        self.take(length)
    }
}
