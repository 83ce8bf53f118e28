//! The keys and values of a GGUF header.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Deref, Range};

use serde_json::{Map, Value};

use super::cursor::{Cursor, Stop, refuse};
use crate::config::Config;
use crate::error::Result;
use crate::printable::printable;

/// The longest lists in use are the merges of tokenizers, with about 500,000 entries.
pub const MAX_LIST_ENTRIES: u64 = 1 << 21;

/// A header's metadata. Single values are read as those of a [`Config`] are. Lists stay encoded until they are asked
/// for, since a vocabulary is large.
pub struct Metadata {
    scalars: Config,
    lists: BTreeMap<String, List>,
    header: Vec<u8>,
}

impl Metadata {
    /// `header` is the start of `file`, in which the `lists` lie.
    pub(super) fn new(file: &str, scalars: Map<String, Value>, lists: BTreeMap<String, List>, header: Vec<u8>) -> Self {
        Self { scalars: Config::of_entries(&printable(file), scalars), lists, header }
    }

    /// Reads a list of numbers or of booleans, which count as 0 and 1. A single value is a list of one.
    pub fn numbers(&self, key: &str) -> Result<Option<Vec<f64>>> {
        let not_numbers = || self.refuse(key, "must be a number or a list of numbers");
        let number = |value: Value| value.as_f64().or(value.as_bool().map(f64::from)).ok_or_else(not_numbers);
        let Some(list) = self.lists.get(key) else {
            return self.get(key)?.map(|value| Ok(vec![number(value)?])).transpose();
        };
        let mut cursor = self.cursor(list);
        let entries =
            (0..list.count).map(|_| number(list.entries.read_scalar(&mut cursor).map_err(|_| not_numbers())?));
        entries.collect::<Result<_>>().map(Some)
    }

    /// Reads a list of strings. Bytes that are not UTF-8 become replacement characters.
    pub fn strings(&self, key: &str) -> Result<Option<Vec<Cow<'_, str>>>> {
        let not_strings = || self.refuse(key, "must be a list of strings");
        let list = match self.lists.get(key) {
            Some(list) if list.entries == ValueType::String => list,
            None if !self.has(key) => return Ok(None),
            _ => return Err(not_strings()),
        };
        let mut cursor = self.cursor(list);
        let entries = (0..list.count).map(|_| cursor.string().map(String::from_utf8_lossy).map_err(|_| not_strings()));
        entries.collect::<Result<_>>().map(Some)
    }

    /// Whether `key` holds a list, which the getters of single values do not see.
    pub fn is_list(&self, key: &str) -> bool {
        self.lists.contains_key(key)
    }

    /// Returns the whole header as the file has it.
    #[cfg(feature = "mpi")]
    pub fn bytes(&self) -> &[u8] {
        &self.header
    }

    fn cursor(&self, list: &List) -> Cursor<'_> {
        Cursor::new(&self.header[list.bytes.clone()], list.bytes.len() as u64)
    }
}

impl Deref for Metadata {
    type Target = Config;

    fn deref(&self) -> &Config {
        &self.scalars
    }
}

impl fmt::Debug for Metadata {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Metadata");
        fields.field("scalars", &self.scalars).field("lists", &self.lists).finish_non_exhaustive()
    }
}

/// Where a list's entries lie in the header.
#[derive(Debug)]
pub(super) struct List {
    entries: ValueType,
    count: u64,
    bytes: Range<usize>,
}

impl List {
    /// Passes over the list that is the value of `key`.
    pub fn read(cursor: &mut Cursor, key: &str) -> Result<Self, Stop> {
        let entries = ValueType::read(cursor, key)?;
        let count = cursor.count(&format!("entries for `{key}`"), MAX_LIST_ENTRIES)?;
        let start = cursor.position();
        match entries {
            ValueType::Array => return refuse(format!("has lists within the list `{key}`, which is not supported")),
            ValueType::String => (0..count).try_for_each(|_| cursor.string().map(drop))?,
            ValueType::Unsigned(bytes) | ValueType::Signed(bytes) => _ = cursor.take(count * u64::from(bytes))?,
            ValueType::Bool => _ = cursor.take(count)?,
            ValueType::F32 => _ = cursor.take(count * 4)?,
            ValueType::F64 => _ = cursor.take(count * 8)?,
        }
        Ok(Self { entries, count, bytes: start..cursor.position() })
    }
}

/// The type of a value. An integer's has its size in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ValueType {
    Unsigned(u8),
    Signed(u8),
    F32,
    F64,
    Bool,
    String,
    Array,
}

impl ValueType {
    /// The types in the order of their numbers in a file.
    const ALL: [Self; 13] = [
        Self::Unsigned(1),
        Self::Signed(1),
        Self::Unsigned(2),
        Self::Signed(2),
        Self::Unsigned(4),
        Self::Signed(4),
        Self::F32,
        Self::Bool,
        Self::String,
        Self::Array,
        Self::Unsigned(8),
        Self::Signed(8),
        Self::F64,
    ];

    pub fn read(cursor: &mut Cursor, key: &str) -> Result<Self, Stop> {
        let number = cursor.u32()?;
        let known = Self::ALL.get(number as usize).copied();
        known.ok_or_else(|| Stop::Refused(format!("gives the key `{key}` the unknown type {number}")))
    }

    /// Reads one value. JSON has no infinity or NaN, so those become text, which no getter of numbers accepts.
    pub fn read_scalar(self, cursor: &mut Cursor) -> Result<Value, Stop> {
        let float = |value: f64| if value.is_finite() { value.into() } else { value.to_string().into() };
        let mut integer = |bytes: u8| {
            let taken = cursor.take(bytes.into())?;
            Ok::<_, Stop>(taken.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
        };
        Ok(match self {
            Self::Unsigned(bytes) => integer(bytes)?.into(),
            Self::Signed(bytes) => {
                let unused_bits = 64 - 8 * bytes;
                ((integer(bytes)? << unused_bits).cast_signed() >> unused_bits).into()
            }
            Self::Bool => (integer(1)? != 0).into(),
            Self::F32 => float(f32::from_le_bytes(cursor.array()?).into()),
            Self::F64 => float(f64::from_le_bytes(cursor.array()?)),
            Self::String => String::from_utf8_lossy(cursor.string()?).into(),
            Self::Array => unreachable!("a list is read by `List::read`, and holds no lists"),
        })
    }
}
