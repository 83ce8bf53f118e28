//! The header of one GGUF file.
//!
//! A header is the magic number, a version, two counts, the metadata, and then each tensor's name, shape, type and
//! offset. Nothing says how long it is, so ever longer prefixes of the file are parsed until one holds all of it. Each
//! count is checked against a limit and against the file's length before anything is allocated for it.

use std::collections::BTreeMap;
use std::sync::Arc;

use safetensors::Dtype;
use serde_json::{Map, Value};

use super::cursor::{Cursor, LARGEST_HEADER_BYTES, Stop, refuse};
use super::metadata::{List, Metadata, ValueType};
use crate::error::Result;
use crate::weights::container::index::{LFS_ADVICE, LFS_POINTER, Tensor, TensorIndex, damaged};
use crate::weights::container::tensor_type::{BlockType, TensorType};
use crate::weights::container::view::View;
use crate::weights::source::Source;

pub const MAGIC: &[u8; 4] = b"GGUF";

/// The largest models have about 2,000 tensors and 100 keys.
pub const MAX_TENSORS: u64 = 1 << 16;
const MAX_KEYS: u64 = 1 << 14;
const MAX_NAME_BYTES: u64 = 1024;
const MAX_AXES: u64 = 4;
const MAX_ALIGNMENT: u64 = 1 << 20;
const DEFAULT_ALIGNMENT: u64 = 32;

/// A header with a small vocabulary takes one read, and one with a large vocabulary takes four or five.
const FIRST_READ_BYTES: u64 = if cfg!(test) { 1 << 8 } else { 1 << 20 };

/// The types of ggml that are not read, by their numbers.
const OTHER_TYPES: [(u32, &str); 21] = [
    (3, "Q4_1"),
    (9, "Q8_1"),
    (10, "Q2_K"),
    (15, "Q8_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (22, "IQ2_S"),
    (24, "I8"),
    (25, "I16"),
    (26, "I32"),
    (27, "I64"),
    (28, "F64"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (40, "NVFP4"),
    (41, "Q1_0"),
    (42, "Q2_0"),
    (43, "F8_E4M3"),
];

/// What a GGUF file says about itself. The tensors have the file's own names.
#[derive(Debug)]
pub struct Header {
    pub metadata: Metadata,
    pub tensors: TensorIndex,
}

impl Header {
    /// Reads the header of `file`, if there is such a file.
    pub async fn read(source: &dyn Source, file: &str) -> Result<Option<Self>> {
        let Some(length) = source.length(file).await? else { return Ok(None) };
        let (mut prefix, mut wanted) = (Vec::new(), FIRST_READ_BYTES);
        loop {
            let end = wanted.min(length).min(LARGEST_HEADER_BYTES);
            if end > 0 {
                prefix.reserve_exact(end as usize - prefix.len());
                prefix.extend_from_slice(&source.read(file, prefix.len() as u64..end).await?);
            }
            match parse(&prefix, file.into(), length) {
                Ok(Parsed { scalars, lists, tensors, header_bytes }) => {
                    prefix.truncate(header_bytes);
                    prefix.shrink_to_fit();
                    return Ok(Some(Self { metadata: Metadata::new(file, scalars, lists, prefix), tensors }));
                }
                Err(Stop::Needs(bytes)) => wanted = bytes.max(2 * end),
                Err(Stop::Refused(problem)) => return Err(damaged(file, problem)),
            }
        }
    }
}

struct Parsed {
    scalars: Map<String, Value>,
    lists: BTreeMap<String, List>,
    tensors: TensorIndex,
    header_bytes: usize,
}

/// Parses the header of a file of `length` bytes that starts with `prefix`.
fn parse(prefix: &[u8], file: Arc<str>, length: u64) -> Result<Parsed, Stop> {
    if prefix.starts_with(LFS_POINTER) {
        return refuse(LFS_ADVICE);
    }
    let cursor = &mut Cursor::new(prefix, length);
    check_magic_and_version(cursor)?;
    let tensor_count = cursor.count("tensors", MAX_TENSORS)?;
    let key_count = cursor.count("keys", MAX_KEYS)?;

    let (mut scalars, mut lists) = (Map::new(), BTreeMap::new());
    for _ in 0..key_count {
        let key = name(cursor)?;
        if scalars.contains_key(&key) || lists.contains_key(&key) {
            return refuse(format!("repeats the key `{key}`"));
        }
        match ValueType::read(cursor, &key)? {
            ValueType::Array => _ = lists.insert(key.clone(), List::read(cursor, &key)?),
            scalar => _ = scalars.insert(key, scalar.read_scalar(cursor)?),
        }
    }
    let alignment = match scalars.get("general.alignment").map(Value::as_u64) {
        None => DEFAULT_ALIGNMENT,
        Some(Some(bytes)) if bytes.is_power_of_two() && bytes <= MAX_ALIGNMENT => bytes,
        Some(_) => return refuse(format!("has a `general.alignment` that is no power of two up to {MAX_ALIGNMENT}")),
    };

    let mut tensors = Vec::new();
    for _ in 0..tensor_count {
        tensors.push(tensor(cursor, &file, alignment)?);
    }
    let header_bytes = cursor.position();
    let tensors = place(tensors, (header_bytes as u64).next_multiple_of(alignment), length)?;
    Ok(Parsed { scalars, lists, tensors, header_bytes })
}

fn check_magic_and_version(cursor: &mut Cursor) -> Result<(), Stop> {
    match &cursor.array()? {
        MAGIC => {}
        b"lmgg" | b"fmgg" | b"tjgg" => return refuse("is in the GGML format that GGUF replaced; get a GGUF file"),
        _ => return refuse("is not a GGUF file"),
    }
    match cursor.u32()? {
        2 | 3 => Ok(()),
        version if (1..=3).contains(&version.swap_bytes()) => {
            refuse("is a big-endian GGUF file; get the little-endian one")
        }
        version => refuse(format!("has the GGUF version {version}; only 2 and 3 are read")),
    }
}

fn name(cursor: &mut Cursor) -> Result<String, Stop> {
    let length = cursor.count("bytes in a name", MAX_NAME_BYTES)?;
    Ok(String::from_utf8_lossy(cursor.take(length)?).into())
}

/// Reads the description of a tensor. Its bytes are counted from the start of the data.
fn tensor(cursor: &mut Cursor, file: &Arc<str>, alignment: u64) -> Result<Tensor, Stop> {
    let name = name(cursor)?;
    let axes = u64::from(cursor.u32()?);
    if axes > MAX_AXES {
        return refuse(format!("gives `{name}` {axes} axes; the limit is {MAX_AXES}"));
    }
    let mut shape = (0..axes).map(|_| cursor.u64()).collect::<Result<Vec<_>, _>>()?;
    // The file lists the axis whose values lie side by side first.
    shape.reverse();
    let dtype = tensor_type(cursor.u32()?, &name)?;
    let start = cursor.u64()?;

    let values = shape.iter().try_fold(1_u64, |values, &size| values.checked_mul(size)).filter(|&values| values > 0);
    let has_whole_rows = dtype.bytes_of(shape.last().copied().unwrap_or(1)).is_some();
    let Some(bytes) = values.and_then(|values| dtype.bytes_of(values)).filter(|_| has_whole_rows) else {
        return refuse(format!("gives `{name}` the shape {shape:?}, which {dtype} cannot hold"));
    };
    if !start.is_multiple_of(alignment) {
        return refuse(format!("gives `{name}` the offset {start}, which is no multiple of {alignment}"));
    }
    let bytes = start..start.saturating_add(bytes);
    Ok(Tensor { name, dtype, shape, file: file.clone(), bytes, view: View::AsStored })
}

fn tensor_type(number: u32, tensor: &str) -> Result<TensorType, Stop> {
    let block = BlockType::ALL.into_iter().find(|block| *block as u32 == number);
    match (number, block) {
        (0, _) => Ok(Dtype::F32.into()),
        (1, _) => Ok(Dtype::F16.into()),
        (30, _) => Ok(Dtype::BF16.into()),
        (_, Some(block)) => Ok(TensorType::Blocks(block)),
        (_, None) => {
            let known = OTHER_TYPES.iter().find(|(other, _)| *other == number);
            let name = known.map_or(format!("the unknown type {number}"), |(_, name)| (*name).into());
            let supported = BlockType::ALL.map(BlockType::name).join(", ");
            refuse(format!(
                "stores `{tensor}` as {name}, which is not supported; take another file of the model, such as its \
                 Q4_K_M. The supported types are F32, F16, BF16, {supported}"
            ))
        }
    }
}

/// Counts the tensors' bytes from the start of their file, and checks that they lie apart and within it.
fn place(mut tensors: Vec<Tensor>, data_start: u64, length: u64) -> Result<TensorIndex, Stop> {
    tensors.sort_by_key(|tensor| tensor.bytes.start);
    if let Some(pair) = tensors.windows(2).find(|pair| pair[1].bytes.start < pair[0].bytes.end) {
        return refuse(format!("lets `{}` overlap `{}`", pair[1].name, pair[0].name));
    }
    let end = tensors.last().map_or(0, |last| last.bytes.end.saturating_add(data_start));
    if end > length {
        return Err(Stop::truncated(length, end));
    }
    let mut index = TensorIndex::default();
    for mut tensor in tensors {
        tensor.bytes = data_start + tensor.bytes.start..data_start + tensor.bytes.end;
        if let Some(earlier) = index.insert(tensor) {
            return refuse(format!("repeats the tensor `{}`", earlier.name));
        }
    }
    Ok(index)
}
