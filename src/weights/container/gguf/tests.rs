use pollster::block_on;
use proptest::prelude::*;
use serde_json::json;

use super::choice::GgufFile;
use super::testing::GgufWriter;
use crate::weights::container::index::{LFS_POINTER, Tensor, TensorIndex};
use crate::weights::container::tensor_type::{BlockType, TensorType};
use crate::weights::schemes::float::Float;
use crate::weights::testing::{folder_with, message, seeded};
use crate::{Checkpoint, Error, Result};

const PARTS: [&str; 2] = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"];

/// Opens the first of `files`.
fn tensors(files: &[(&str, &[u8])]) -> Result<TensorIndex> {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, bytes)| std::fs::write(folder.path().join(name), bytes).unwrap());
    block_on(block_on(Checkpoint::open(folder.path().join(files[0].0)))?.tensors()).map(Option::unwrap)
}

/// Overwrites the bytes that follow the first `landmark`.
fn edited(file: &GgufWriter, landmark: &str, new: &[u8]) -> Vec<u8> {
    let mut bytes = file.bytes();
    let start =
        bytes.windows(landmark.len()).position(|window| window == landmark.as_bytes()).unwrap() + landmark.len();
    bytes[start..][..new.len()].copy_from_slice(new);
    bytes
}

#[test]
fn reads_values_lists_and_tensors() {
    let keys = json!({"negative": -5, "half": 0.5, "flag": true, "text": "é", "words": ["a", ""], "numbers": [3, -4]});
    let file =
        GgufWriter::default().with(keys).floats("a", &[3], &[1.0, 2.0, 3.0]).tensor("b", &[2, 64], 8, vec![7; 136]);
    let (_folder, checkpoint) = folder_with(&[("m.gguf", &edited(&file, "GGUF", &[2]))]);
    let header = block_on(checkpoint.gguf_header()).unwrap().unwrap();
    let metadata = &header.metadata;
    assert_eq!(metadata.require::<i32>("negative").unwrap(), -5);
    assert_eq!(metadata.require::<String>("text").unwrap(), "é");
    assert_eq!(metadata.strings("words").unwrap().unwrap(), ["a", ""]);
    let numbers = ["half", "flag", "numbers"].map(|key| metadata.numbers(key).unwrap().unwrap());
    assert_eq!(numbers, [vec![0.5], vec![1.0], vec![3.0, -4.0]]);
    assert!(message(metadata.numbers("words")).contains("m.gguf: `words` must be a number"));
    assert!(message(metadata.strings("numbers")).contains("list of strings"));

    let blocks = header.tensors.get("b").unwrap();
    assert_eq!((blocks.dtype, &blocks.shape[..]), (TensorType::Blocks(BlockType::Q8_0), &[2, 64][..]));
    assert_eq!(block_on(checkpoint.read_rows(blocks, 2, &(1..2))).unwrap()[..], [7; 68]);
    assert_eq!(block_on(checkpoint.floats(header.tensors.get("a").unwrap(), 3)).unwrap(), [1.0, 2.0, 3.0]);
}

#[test]
fn names_what_is_wrong_with_a_file() {
    let good = GgufWriter::default().with(json!({"list": [1], "text": "t"})).floats("one", &[16], &[0.0; 16]);
    let good = good.floats("two", &[16], &[0.0; 16]);
    let with = |keys| good.clone().with(keys).bytes();
    let with_tensor = |shape: &[u64], type_number| good.clone().tensor("x", shape, type_number, vec![0; 64]).bytes();
    let after_type = |kind: u8, count: u64| [&[kind, 0, 0, 0][..], &count.to_le_bytes()].concat();
    let with_offset = |offset: u64| edited(&good, "two\x01\0\0\0\x10\0\0\0\0\0\0\0\0\0\0\0", &offset.to_le_bytes());
    let cases = [
        (Vec::new(), "is truncated"),
        (LFS_POINTER.into(), "git lfs pull"),
        (b"<!DOCTYPE html>".into(), "not a GGUF file"),
        (b"tjgg\x03\0\0\0".into(), "GGML format"),
        (edited(&good, "GGUF", &[0, 0, 0, 3]), "big-endian"),
        (edited(&good, "GGUF", &[1]), "version 1"),
        (edited(&good, "GGUF\x03\0\0\0", &[0xff; 8]), "tensors in its header; the limit"),
        (edited(&good, "GGUF\x03\0\0\0\x02\0\0\0\0\0\0\0", &[0xff; 8]), "keys in its header; the limit"),
        (edited(&good, "list\x09\0\0\0", &after_type(4, 1 << 40)), "entries for `list`"),
        (edited(&good, "list\x09\0\0\0", &after_type(4, 1 << 20)), "is truncated"),
        (edited(&good, "list\x09\0\0\0", &after_type(9, 1)), "lists within the list"),
        (edited(&good, "text", &after_type(8, u64::MAX)), "claims a header of at least"),
        (edited(&good, "text", &[13]), "the unknown type 13"),
        (with(json!({"general.alignment": 24})), "no power of two"),
        (with(json!({"general.architecture": "clip"})), "projector"),
        (with(json!({"general.type": "adapter"})), "LoRA adapter"),
        (with(json!({"general.type": "imatrix"})), "importance matrix"),
        (with(json!({"split.count": 3, "split.no": 1})), "part 2 of 3"),
        (with_tensor(&[256], 10), "`x` as Q2_K"),
        (with_tensor(&[256], 99), "the unknown type 99"),
        (with_tensor(&[32, 16], 8), "which Q8_0 cannot hold"),
        (with_tensor(&[1 << 40, 1 << 40], 0), "cannot hold"),
        (with_tensor(&[0], 0), "cannot hold"),
        (with_tensor(&[1; 5], 0), "5 axes"),
        (with_tensor(&[1 << 40], 0), "is truncated"),
        (with_offset(32), "lets `two` overlap `one`"),
        (with_offset(65), "no multiple of 32"),
        (with_offset(u64::MAX - 31), "is truncated"),
        (good.clone().floats("one", &[1], &[0.0]).bytes(), "repeats the tensor `one`"),
    ];
    for (bytes, expected) in cases {
        let said = message(tensors(&[("m.gguf", &bytes)]));
        assert!(said.starts_with("m.gguf ") && said.contains(expected), "{expected}: {said}");
    }
}

#[test]
fn any_part_opens_the_whole_model() {
    let [first, second] = GgufWriter::llama().split();
    let index = tensors(&[(PARTS[1], &second), (PARTS[0], &first)]).unwrap();
    assert_eq!((index.tensors().count(), &*index.get("token_embd.weight").unwrap().file), (11, PARTS[1]));

    let [_, foreign] = GgufWriter::llama().floats("more", &[1], &[0.0]).floats("still more", &[1], &[0.0]).split();
    for (files, expected) in [
        (vec![(PARTS[0], &first[..])], "m-00002-of-00002.gguf is missing; it is part 2 of 2"),
        (vec![(PARTS[1], &second[..])], "m-00001-of-00002.gguf is missing"),
        (vec![(PARTS[0], &first[..]), (PARTS[1], &first[..])], "says that it is part 1 of 2"),
        (vec![(PARTS[0], &first[..]), (PARTS[1], &foreign[..])], "of different models"),
    ] {
        let said = message(tensors(&files));
        assert!(said.contains(expected), "{said}");
    }
}

#[test]
fn a_folder_opens_if_it_has_one_model() {
    let ([first, second], whole) = (GgufWriter::llama().split(), GgufWriter::llama().bytes());
    let (folder, checkpoint) =
        folder_with(&[(PARTS[0], &first), (PARTS[1], &second), ("mmproj-F16.gguf", b""), ("config.json", b"{}")]);
    assert_eq!(block_on(checkpoint.tensors()).unwrap().unwrap().tensors().count(), 11);
    assert_eq!(block_on(checkpoint.file("config.json")).unwrap(), None);

    std::fs::write(folder.path().join("m.Q2_K.gguf"), &whole).unwrap();
    let Err(Error::SeveralModels(several)) = block_on(Checkpoint::open(folder.path())) else { panic!("it opened") };
    let choices = Vec::from_iter(several.choices.iter().map(|it| (it.bytes as usize, it.is_supported)));
    assert_eq!(choices, [(whole.len(), false), (first.len() + second.len(), true)]);
    assert!(block_on(Checkpoint::open(&several.choices[1].name)).unwrap().is_gguf());

    std::fs::write(folder.path().join("model.safetensors"), b"").unwrap();
    assert!(!block_on(Checkpoint::open(folder.path())).unwrap().is_gguf());
    assert!(tensors(&[("sha256-0123", &whole)]).is_ok());
}

#[test]
fn a_model_goes_by_its_quantisation_if_no_other_has_the_same() {
    let files = [
        "Qwen3-8B-Q4_K_M.gguf",
        "Qwen3-8B-UD-Q4_K_XL.gguf",
        "llama-2-7b.q8_0.gguf",
        "BF16/x-00002-of-00002.gguf",
        "a-IQ4_XS-imatrix.gguf",
        "a-F16.gguf",
        "b-f16.gguf",
        "plain.gguf",
        "imatrix.gguf",
        "mmproj-Q8_0.gguf",
        "README.md",
    ];
    let tags = Vec::from_iter(GgufFile::among(files.into_iter().zip(0..)).into_iter().map(|model| model.tag));
    assert_eq!(tags, ["Q4_K_M", "UD-Q4_K_XL", "q8_0", "BF16", "IQ4_XS", "a-F16.gguf", "b-f16.gguf", "plain.gguf"]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_prefix_of_a_file_is_truncated(place: prop::sample::Index) {
        let bytes = GgufWriter::llama().with(json!({"words": ["a", "bc"]})).bytes();
        let said = message(tensors(&[("m.gguf", &bytes[..place.index(bytes.len())])]));
        prop_assert!(said.contains("is truncated"), "{said}");
    }

    #[test]
    fn a_changed_byte_gives_an_error_or_tensors_within_the_file(place: prop::sample::Index, byte: u8) {
        let file = GgufWriter::llama();
        let mut bytes = file.bytes();
        bytes[place.index(file.header().len())] = byte;
        match tensors(&[("m.gguf", &bytes)]) {
            Ok(index) => prop_assert!(index.tensors().all(|tensor| tensor.bytes.end <= bytes.len() as u64)),
            Err(error) => prop_assert!(!error.to_string().contains(char::is_control)),
        }
    }

    /// The stored tensors are made from a `[2 heads × 6 rows, 3]` matrix as the converter makes them.
    #[test]
    fn any_range_of_a_view_has_the_original_values(ends in prop::array::uniform2(0..=36_u64)) {
        let original = |head: u8, row: u8, column: u8| f32::from(18 * head + 3 * row + column);
        let stored = |[outer, inner]: [u8; 2], value: &dyn Fn(u8, u8, u8) -> f32| -> Vec<f32> {
            (0..2 * outer * inner).map(|at| value(at / (outer * inner), at / inner % outer, at % inner)).collect()
        };
        let half = Float::F16.narrow(&stored([2, 3], &|head, row, column| original(head, 4 + row, column)));
        let file = GgufWriter::default()
            .floats("q", &[12, 3], &stored([6, 3], &|head, row, column| original(head, row % 2 * 3 + row / 2, column)))
            .floats("k", &[2, 3, 4], &stored([3, 4], &|head, column, row| original(head, row, column)))
            .tensor("v", &[2, 2, 3], 1, half)
            .floats("a", &[36], &stored([6, 3], &|head, row, column| -original(head, row, column).exp()));
        let (_folder, checkpoint) = folder_with(&[("m.gguf", &file.bytes())]);
        let index = block_on(checkpoint.tensors()).unwrap().unwrap();
        let [q, k, v, a] = ["q", "k", "v", "a"].map(|name| index.get(name).unwrap().clone());
        let (start, end) = (ends[0].min(ends[1]).min(35), ends[0].max(ends[1]).max(1));
        for view in [q.deinterleaved(2), Tensor::of_keys_and_values(k, v), a.log_of_negated()] {
            let view = view.unwrap();
            prop_assert_eq!(view.byte_count(), 4 * 36);
            let found = Float::F32.widen(&block_on(checkpoint.read(&view, 4 * start..4 * end)).unwrap());
            prop_assert_eq!(found.len() as u64, end - start);
            prop_assert!(found.iter().zip(start..).all(|(value, at)| (value - at as f32).abs() < 1e-5), "{found:?}");
        }
    }
}
