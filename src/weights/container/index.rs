//! The headers of a checkpoint's safetensors files: which tensors there are, and where.
//!
//! A file is a little-endian u64, that many bytes of JSON, and the data. The `safetensors` crate reads only whole files
//! and counts in `usize`, which suits neither ranged reads nor 32-bit targets.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use serde::de::{self, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::config::{CONFIG_FILE, Config};
use crate::error::{Error, Result};
use crate::printable::printable;
use crate::weights::checkpoint::read_small;
use crate::weights::container::tensor_type::{BlockType, TensorType};
use crate::weights::container::view::View;
use crate::weights::lora;
use crate::weights::source::Source;

/// The weights of a checkpoint that is not sharded.
pub const WEIGHTS_FILE: &str = "model.safetensors";
/// The list of a sharded checkpoint's files.
pub const SHARD_LIST_FILE: &str = "model.safetensors.index.json";
/// This key of config.json may name another file in place of those two.
pub const WEIGHTS_KEY: &str = "transformers_weights";

/// A clone without Git LFS has a pointer file that starts so in place of each large file.
pub const LFS_POINTER: &[u8] = b"version https://git-lfs";
pub const LFS_ADVICE: &str = "is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder";

/// The modules that turn images and audio into embeddings, in the checkpoints that have them beside a text model.
const TOWERS: [&str; 7] = [
    "visual",
    "vision_tower",
    "vision_embedder",
    "embed_vision",
    "audio_tower",
    "embed_audio",
    "multi_modal_projector",
];

/// The safetensors format sets this limit.
const LARGEST_HEADER_BYTES: u64 = 100_000_000;

/// One stored tensor.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: String,
    pub dtype: TensorType,
    /// The last axis is the one whose values lie side by side.
    pub shape: Vec<u64>,
    pub file: Arc<str>,
    /// The stored bytes, counted from the start of the file.
    pub bytes: Range<u64>,
    pub view: View,
}

impl Tensor {
    /// Returns the bytes that reading the whole tensor gives.
    pub fn byte_count(&self) -> u64 {
        match self.view {
            View::KeysAndValues(_) | View::Alternating(_) => {
                self.dtype.bytes_of(self.shape.iter().product()).unwrap_or(u64::MAX)
            }
            _ => self.bytes.end - self.bytes.start,
        }
    }
}

/// A tensor as a header describes it.
#[derive(Debug, Deserialize, Serialize)]
pub struct HeaderEntry {
    pub dtype: TensorType,
    pub shape: Vec<u64>,
    /// These offsets are counted from the end of the header.
    pub data_offsets: [u64; 2],
}

/// Every tensor of a checkpoint, by name.
#[derive(Clone, Debug, Default)]
pub struct TensorIndex(BTreeMap<String, Tensor>);

impl TensorIndex {
    /// Reads the first of the `candidates` that exists, as [`weight_file_candidates`] lists them.
    pub(in crate::weights) async fn read(
        source: &dyn Source,
        checkpoint_name: &str,
        candidates: &[String],
    ) -> Result<Self> {
        for file in candidates {
            if !is_shard_list(file) {
                if let Some(index) = Self::of_file(source, file).await? {
                    return Ok(index);
                }
            } else if let Some(list) = read_small(source, file).await? {
                return Self::of_shards(source, &ShardList::parse(file, &list)?).await;
            }
        }
        Err(no_weights(checkpoint_name, candidates, &source.names().await?))
    }

    /// Reads the tensors of one file, if it is there.
    pub(in crate::weights) async fn of_file(source: &dyn Source, file: &str) -> Result<Option<Self>> {
        let Some(length) = source.length(file).await? else { return Ok(None) };
        let opening = source.read(file, 0..length.min(LFS_POINTER.len() as u64)).await?;
        let data_start = data_start(&opening, length).map_err(|problem| damaged(file, problem))?;
        let header = source.read(file, 8..data_start).await?;
        let tensors =
            parse_header(&header, file.into(), data_start..length).map_err(|problem| damaged(file, problem))?;
        let mut index = Self::default();
        for tensor in tensors {
            if let Some(earlier) = index.0.insert(tensor.name.clone(), tensor) {
                return Err(damaged(file, format!("repeats the tensor `{}`", earlier.name)));
            }
        }
        Ok(Some(index))
    }

    /// Like transformers, this takes from the list only which files to read, and reads them in alphabetical order. A
    /// tensor in two files is the later one's there, so it is ambiguous unless the list says the same.
    async fn of_shards(source: &dyn Source, list: &ShardList) -> Result<Self> {
        let mut index = Self::default();
        for file in list.files() {
            let shard = Self::of_file(source, file).await?;
            let shard = shard.ok_or_else(|| damaged(file, "is missing, although the shards' index lists it".into()))?;
            for (name, tensor) in shard.0 {
                let is_listed_here = list.weight_map.get(&name).is_some_and(|listed| listed == file);
                if let Some(earlier) = index.0.insert(name, tensor).filter(|_| !is_listed_here) {
                    return Err(damaged(file, format!("repeats the tensor `{}` of {}", earlier.name, earlier.file)));
                }
            }
        }
        Ok(index)
    }

    /// Gives a tensor another name.
    pub(in crate::weights) fn rename(&mut self, old: &str, new: String) {
        if let Some(tensor) = self.0.remove(old) {
            self.0.insert(new.clone(), Tensor { name: new, ..tensor });
        }
    }

    /// Adds a tensor, and returns the one that had its name.
    pub fn insert(&mut self, tensor: Tensor) -> Option<Tensor> {
        self.0.insert(tensor.name.clone(), tensor)
    }

    pub fn remove(&mut self, name: &str) -> Option<Tensor> {
        self.0.remove(name)
    }

    /// Keeps the tensors whose names pass the test.
    pub fn retain(&mut self, keeps: impl Fn(&str) -> bool) {
        self.0.retain(|name, _| keeps(name));
    }

    /// Returns the type of ggml's blocks that takes the most bytes, if any tensor is in blocks.
    pub fn main_block_type(&self) -> Option<BlockType> {
        let bytes = |block: BlockType| {
            let tensors = self.tensors().filter(|tensor| tensor.dtype == TensorType::Blocks(block));
            (block, tensors.map(Tensor::byte_count).sum::<u64>())
        };
        let used = BlockType::ALL.map(bytes).into_iter().filter(|(_, bytes)| *bytes > 0);
        used.max_by_key(|(_, bytes)| *bytes).map(|(block, _)| block)
    }

    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.0.get(name)
    }

    /// Lists the tensors in the alphabetical order of their names.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.0.values()
    }
}

/// What `model.safetensors.index.json` says.
#[derive(Deserialize)]
pub struct ShardList {
    /// This maps each tensor's name to its file.
    weight_map: BTreeMap<String, String>,
}

impl ShardList {
    /// Parses the contents of the file `name`.
    pub fn parse(name: &str, bytes: &[u8]) -> Result<Self> {
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let list: Self = serde_json::from_slice(text).map_err(|cause| damaged(name, format!("is damaged: {cause}")))?;
        if let Some(file) = list.weight_map.values().find(|file| !is_plain_name(file)) {
            return Err(damaged(name, format!("lists `{file}`, which is not a plain file name within the folder")));
        }
        Ok(list)
    }

    /// Lists the files to read. One that holds nothing but towers is left out, and so is never downloaded.
    pub fn files(&self) -> BTreeSet<&str> {
        self.weight_map.iter().filter(|(name, _)| !is_in_tower(name)).map(|(_, file)| file.as_str()).collect()
    }
}

fn is_in_tower(tensor: &str) -> bool {
    let within_model = tensor.strip_prefix("model.").unwrap_or(tensor);
    within_model.split_once('.').is_some_and(|(module, _)| TOWERS.contains(&module))
}

/// Lists the files that may hold a checkpoint's weights or list its shards, in transformers' order of preference.
/// `config` is the contents of config.json, whose `transformers_weights` may name another file.
pub fn weight_file_candidates(config: Option<&[u8]>) -> Result<Vec<String>> {
    if let Some(config) = config {
        let config = Config::parse(CONFIG_FILE, config)?;
        if let Some(file) = config.get::<String>(WEIGHTS_KEY)? {
            if !is_plain_name(&file) || !(file.ends_with(".safetensors") || is_shard_list(&file)) {
                let problem = format!("is {file:?}; it must name a safetensors file or index within the folder");
                return Err(config.refuse(WEIGHTS_KEY, problem));
            }
            return Ok(vec![file]);
        }
    }
    Ok(vec![WEIGHTS_FILE.into(), SHARD_LIST_FILE.into()])
}

pub fn is_shard_list(file: &str) -> bool {
    file.ends_with(".safetensors.index.json")
}

/// Whether `file` has only characters that mean the same in a path on every system and in a URL.
fn is_plain_name(file: &str) -> bool {
    file.starts_with(|first: char| first.is_ascii_alphanumeric())
        && file.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

/// Makes the error for a checkpoint that has the files `names`, but none of the `candidates`.
pub fn no_weights(checkpoint_name: &str, candidates: &[String], names: &[String]) -> Error {
    if let [file] = candidates {
        return Error::Checkpoint(format!("{checkpoint_name} has no {file}, which `{WEIGHTS_KEY}` names"));
    }
    let has = |ending| names.iter().any(|name| name.ends_with(ending));
    let is_variant = |name: &&String| name.starts_with("model.") && name.contains(".safetensors");
    let advice = if let Some(variant) = names.iter().filter(is_variant).max() {
        format!("{} is a variant, so give it or its index the plain name", printable(variant))
    } else if has(lora::WEIGHTS_FILE) {
        "it is a LoRA adapter, so load its base model with it as an adapter".into()
    } else if has(".bin") || has(".pth") {
        "PyTorch's pickled files are not supported, so convert them to safetensors".into()
    } else {
        "only safetensors weights under those names are read".into()
    };
    Error::Checkpoint(format!("{checkpoint_name} has neither {WEIGHTS_FILE} nor {SHARD_LIST_FILE}; {advice}"))
}

/// Makes an error about a file. `problem` continues a sentence about it.
pub(super) fn damaged(file: &str, problem: String) -> Error {
    Error::Checkpoint(format!("{} {}", printable(file), printable(problem)))
}

pub(super) fn truncated(length: u64, needed: u64) -> String {
    format!("is truncated: it has {length} bytes and needs at least {needed}; download it again")
}

/// Returns where the header ends, in a file of `length` bytes that starts with `opening`.
fn data_start(opening: &[u8], length: u64) -> Result<u64, String> {
    match opening {
        _ if opening.starts_with(LFS_POINTER) => Err(LFS_ADVICE.into()),
        [b'G', b'G', b'U', b'F', ..] => Err("is a GGUF file; give it a name that ends in .gguf".into()),
        [b'P', b'K', 3, 4, rest @ ..] if rest.get(4) != Some(&b'{') => {
            Err("is a zip archive, as PyTorch writes; only safetensors is supported".into())
        }
        &[a, b, c, d, e, f, g, h, b'{', ..] => match u64::from_le_bytes([a, b, c, d, e, f, g, h]) {
            header if header > LARGEST_HEADER_BYTES => {
                Err(format!("claims a header of {header} bytes; the limit is {LARGEST_HEADER_BYTES}"))
            }
            header if 8 + header > length => Err(truncated(length, 8 + header)),
            header => Ok(8 + header),
        },
        _ if length < 10 => Err(truncated(length, 10)),
        _ => Err("is not a safetensors file".into()),
    }
}

/// Parses the tensors of `header`, which must fill the bytes `data` of their file exactly.
fn parse_header(header: &[u8], file: Arc<str>, data: Range<u64>) -> Result<Vec<Tensor>, String> {
    let mut json = serde_json::Deserializer::from_slice(header);
    let entries = json.deserialize_map(HeaderVisitor).and_then(|entries| json.end().map(|()| entries));
    let mut entries = entries.map_err(|cause| format!("has a damaged header: {cause}"))?;
    entries.sort_by_key(|(_, entry)| entry.data_offsets);

    let mut tensors: Vec<Tensor> = Vec::with_capacity(entries.len());
    let mut end = data.start;
    for (name, HeaderEntry { dtype, shape, data_offsets }) in entries {
        let [first, last] = data_offsets.map(|offset| offset.saturating_add(data.start));
        let values = shape.iter().try_fold(1, |values: u64, &size| values.checked_mul(size));
        let bytes = values.and_then(|values| dtype.bytes_of(values));
        if bytes.is_none() || bytes != last.checked_sub(first) {
            return Err(format!("gives `{name}` the bytes {data_offsets:?}, which do not fit {dtype} {shape:?}"));
        }
        match tensors.last() {
            Some(previous) if first < end => return Err(format!("lets `{name}` overlap `{}`", previous.name)),
            _ if first > end => return Err(format!("has bytes before `{name}` that belong to no tensor")),
            _ => end = last,
        }
        tensors.push(Tensor { name, dtype, shape, file: file.clone(), bytes: first..last, view: View::AsStored });
    }
    match end.cmp(&data.end) {
        std::cmp::Ordering::Greater => Err(truncated(data.end, end)),
        std::cmp::Ordering::Less => Err(format!("has {} bytes after its last tensor", data.end - end)),
        std::cmp::Ordering::Equal => Ok(tensors),
    }
}

/// Keeps entries that share a name, of which a map would silently drop one.
struct HeaderVisitor;

impl<'de> Visitor<'de> for HeaderVisitor {
    type Value = Vec<(String, HeaderEntry)>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object that describes tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut entries = Vec::new();
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
            } else {
                let entry = map.next_value().map_err(|cause| de::Error::custom(format!("`{name}`: {cause}")))?;
                entries.push((name, entry));
            }
        }
        Ok(entries)
    }
}

#[cfg(test)]
mod tests {
    use pollster::block_on;
    use proptest::prelude::*;

    use super::*;
    use crate::weights::testing::{folder_with, message, seeded};

    /// Makes a file of f32 vectors, each given as its name, length and first byte.
    fn file(vectors: &[(&str, u64, u64)], data_bytes: usize) -> Vec<u8> {
        let entry = |&(name, length, first): &(&str, u64, u64)| {
            format!(r#""{name}":{{"dtype":"F32","shape":[{length}],"data_offsets":[{first},{}]}}"#, first + 4 * length)
        };
        let header = format!("{{{}}}", vectors.iter().map(entry).collect::<Vec<_>>().join(","));
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; data_bytes]].concat()
    }

    fn index(files: &[(&str, &[u8])]) -> Result<TensorIndex> {
        block_on(folder_with(files).1.tensors()).map(Option::unwrap)
    }

    #[test]
    fn reads_listed_shards_and_no_other_file() {
        let index = index(&[
            (SHARD_LIST_FILE, br#"{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}"#),
            ("1.safetensors", &file(&[("a", 2, 0)], 8)),
            ("2.safetensors", &file(&[("b", 3, 0)], 12)),
            ("expected.safetensors", &file(&[("c", 1, 0)], 4)),
        ])
        .unwrap();
        assert_eq!(index.tensors().map(|tensor| &*tensor.name).collect::<Vec<_>>(), ["a", "b"]);
        assert_eq!((&*index.get("b").unwrap().file, index.get("b").unwrap().byte_count()), ("2.safetensors", 12));
    }

    #[test]
    fn offsets_pass_four_gigabytes() {
        let header = &file(&[("a", 1 << 31, 0), ("b", 1, 1 << 33)], 0)[8..];
        assert_eq!(parse_header(header, "f".into(), 100..(1 << 33) + 104).unwrap()[1].bytes.start, (1 << 33) + 100);
    }

    #[test]
    fn names_what_is_wrong_with_a_file() {
        let cases: [(&[u8], &str); 12] = [
            (b"", "is truncated"),
            (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
            (b"GGUF\x03\0\0\0\0\0\0\0", "is a GGUF file"),
            (b"PK\x03\x04\0\0\0\0\0\0\0\0", "PyTorch"),
            (b"<!DOCTYPE html>", "not a safetensors file"),
            (b"\xff\xff\xff\xff\xff\xff\xff\xff{}", "the limit is"),
            (&file(&[("a", 2, 0)], 8)[..20], "is truncated"),
            (&file(&[("a", 2, 0)], 7), "is truncated"),
            (&file(&[("a", 2, 0)], 9), "after its last tensor"),
            (&file(&[("a", 2, 4)], 12), "belong to no tensor"),
            (&file(&[("a", 2, 0), ("\\u001b", 2, 4)], 12), "lets `\\u{1b}` overlap `a`"),
            (&file(&[("a", 1, 0), ("a", 1, 4)], 8), "repeats the tensor `a`"),
        ];
        for (bytes, expected) in cases {
            let said = message(index(&[(WEIGHTS_FILE, bytes)]));
            assert!(said.starts_with(WEIGHTS_FILE) && said.contains(expected), "{said}");
        }
    }

    #[test]
    fn names_what_is_wrong_with_the_shards() {
        let shard = file(&[("a", 1, 0)], 4);
        let cases = [
            (r#""a": "../one""#, "not a plain file name"),
            (r#""a": "/one""#, "not a plain file name"),
            (r#""a": "C:one""#, "not a plain file name"),
            (r#""a": "three""#, "three is missing"),
            (r#""a": "one", "b": "two""#, "two repeats the tensor `a` of one"),
        ];
        for (map, expected) in cases {
            let list = format!(r#"{{"weight_map": {{{map}}}}}"#);
            let said = message(index(&[(SHARD_LIST_FILE, list.as_bytes()), ("one", &shard), ("two", &shard)]));
            assert!(said.contains(expected), "{said}");
        }
    }

    #[test]
    fn prefers_the_named_file_then_the_single_file_then_the_shards() {
        let (one, two, three) = (file(&[("a", 1, 0)], 4), file(&[("b", 1, 0)], 4), file(&[("c", 1, 0)], 4));
        let found = |config: &str| {
            let list = br#"{"weight_map": {"b": "2.safetensors"}}"#;
            let index = index(&[
                (CONFIG_FILE, config.as_bytes()),
                (WEIGHTS_FILE, &one),
                (SHARD_LIST_FILE, list),
                ("other.safetensors.index.json", list),
                ("2.safetensors", &two),
                ("3.safetensors", &three),
            ]);
            index.map(|index| index.0.into_keys().collect::<String>())
        };
        let naming = |file: &str| found(&format!(r#"{{"{WEIGHTS_KEY}": "{file}"}}"#));
        assert_eq!(found("{}").unwrap(), "a");
        assert_eq!(naming("3.safetensors").unwrap(), "c");
        assert_eq!(naming("other.safetensors.index.json").unwrap(), "b");
        for file in ["../3.safetensors", "absent.safetensors", "weights.bin"] {
            assert!(message(naming(file)).contains(WEIGHTS_KEY), "{file}");
        }
    }

    #[test]
    fn a_stale_list_of_shards_only_has_to_name_the_files() {
        let list = br#"{"weight_map": {"a": "two", "b": "two", "gone": "one"}}"#;
        let (one, two) = (file(&[("a", 1, 0), ("b", 1, 4)], 8), file(&[("a", 1, 0)], 4));
        let index = index(&[(SHARD_LIST_FILE, list), ("one", &one), ("two", &two)]).unwrap();
        assert_eq!(index.tensors().map(|tensor| &*tensor.file).collect::<Vec<_>>(), ["two", "one"]);
    }

    #[test]
    fn names_weights_in_other_formats() {
        assert!(message(index(&[("model.fp16.safetensors", b"")])).contains("model.fp16.safetensors is a variant"));
        assert!(message(index(&[("pytorch_model.bin", b"")])).contains("PyTorch"));
        assert!(message(index(&[])).contains("has neither"));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_changed_byte_gives_an_error_or_tensors_within_the_file(place: prop::sample::Index, byte in 0..128u8) {
            let mut bytes = file(&[("a", 2, 0), ("b", 30, 8)], 128);
            let header_end = bytes.len() - 128;
            bytes[place.index(header_end)] = byte;
            match index(&[(WEIGHTS_FILE, &bytes)]) {
                Ok(index) => prop_assert!(index.0.values().all(|tensor| tensor.bytes.end <= bytes.len() as u64)),
                Err(error) => prop_assert!(!error.to_string().contains(char::is_control)),
            }
        }
    }
}
