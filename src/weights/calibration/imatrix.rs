//! Reads the importance matrices that `llama-imatrix` writes.
//!
//! In the GGUF form, a matrix `NAME` has two tensors of f32: `NAME.in_sum2`, `[experts, columns]`, and `NAME.counts`,
//! with the tokens of each expert. The older form, `.dat`, starts with the number of entries. Each has the length of
//! its name, the name, a number of calls, the number of values, and the values, which are in proportion to the mean
//! squares. Its numbers are little-endian i32 and f32.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use safetensors::Dtype;

use super::{Calibration, Measurement};
use crate::error::{Error, Result};
use crate::printable::printable;
use crate::weights::container::gguf::header::{Header, MAGIC, MAX_TENSORS};
use crate::weights::schemes::float::Float;
use crate::weights::source::Source;
use crate::weights::source::folder::Folder;
use crate::weights::spec::manifest::Manifest;
use crate::weights::spec::matrix::MatrixSpec;

const MAX_NAME_BYTES: u64 = 1024;
const F32_BYTES: u64 = 4;

/// Where the file has one matrix's numbers.
struct Entry {
    name: String,
    squares: Range<u64>,
    /// The older form has no counts.
    counts: Option<Range<u64>>,
}

/// Whether the file starts as either form does. No text does, since both have a NUL within their first eight bytes.
#[cfg(any(test, feature = "cli"))]
pub fn is_imatrix(path: &Path) -> bool {
    use std::io::Read;

    let mut start = [0; 8];
    // Reading from a pipe would take the start of its text away.
    if !path.is_file() || std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_err() {
        return false;
    }
    let [entries, name_bytes] = [0, 1].map(|at| u64::from(u32::from_le_bytes(start.as_chunks().0[at])));
    (start.starts_with(MAGIC) && start.contains(&0)) || (entries <= MAX_TENSORS && name_bytes <= MAX_NAME_BYTES)
}

/// Reads the entries that belong to matrices of `manifest`. `translate` gives the model's name for one of llama.cpp's,
/// with a `*` for the number of an expert.
pub async fn read_imatrix(
    path: &Path,
    manifest: &Manifest,
    translate: impl Fn(&str) -> Option<String>,
) -> Result<Calibration> {
    let name = path.file_name().and_then(|name| name.to_str());
    let name = name.ok_or_else(|| Error::request(format!("{} has no name in UTF-8", printable(path.display()))))?;
    let length = path.metadata().map_err(Error::io(path))?.len();
    let file = File { folder: Folder(path.with_file_name("")), name, length };
    let is_gguf = file.read(0..MAGIC.len() as u64).await? == MAGIC;
    let entries = if is_gguf { file.gguf_entries().await? } else { file.older_entries().await? };

    let (specs, mut calibration) = (specs_by_name(manifest), Calibration::default());
    for entry in &entries {
        // The layer after the last may be an MTP head, which the model's release need not have.
        if layer_of(&entry.name).is_some_and(|layer| layer > manifest.layer + 1) {
            let layers = manifest.layer + 1;
            return Err(
                file.refuse(format!("is of another model: it has `{}`, and this one {layers} layers", entry.name))
            );
        }
        let name = translate(&entry.name).map(|name| manifest.canonical_name(&name_in_first_expert(&name)));
        if let Some(spec) = name.and_then(|name| specs.get(&name)) {
            calibration.insert(spec, file.measurement(entry, spec).await?);
        }
    }
    if calibration.matrices() == 0 {
        return Err(file.refuse("has measured no matrix of this model".into()));
    }
    Ok(calibration)
}

/// Lists the matrices that can be quantised, under the names of all their tensors. Fused modules share their input, so
/// an entry for any of them serves the matrix.
fn specs_by_name(manifest: &Manifest) -> BTreeMap<String, &MatrixSpec> {
    let mut specs = BTreeMap::new();
    for spec in manifest.matrices.iter().filter(|spec| spec.quantisable) {
        for module in spec.expert_parts(0).iter().map(|part| &spec.modules[part.module]) {
            specs.insert(module.weight.clone(), spec);
            // A tied head has the name `lm_head` only here.
            specs.extend(module.lora_name.as_ref().map(|name| (format!("{name}.weight"), spec)));
        }
    }
    specs
}

/// Turns a name such as `experts.*.gate_proj|up_proj.weight` into that of one tensor.
fn name_in_first_expert(name: &str) -> String {
    let name = name.replace('*', "0");
    name.split_once('|').map_or(name.clone(), |(first, _)| format!("{first}.weight"))
}

fn layer_of(name: &str) -> Option<usize> {
    name.strip_prefix("blk.")?.split('.').next()?.parse().ok()
}

struct File<'a> {
    folder: Folder,
    name: &'a str,
    length: u64,
}

impl File<'_> {
    async fn gguf_entries(&self) -> Result<Vec<Entry>> {
        let header = Header::read(&self.folder, self.name).await?.ok_or_else(|| self.refuse("is gone".into()))?;
        let tensors: BTreeMap<_, _> = header.tensors.tensors().map(|tensor| (tensor.name.as_str(), tensor)).collect();
        let mut entries = Vec::new();
        for (name, squares) in tensors.iter().filter_map(|(name, it)| Some((name.strip_suffix(".in_sum2")?, it))) {
            let Some(counts) = tensors.get(format!("{name}.counts").as_str()) else {
                return Err(self.refuse(format!("has no `{name}.counts`")));
            };
            if squares.dtype != Dtype::F32 || counts.dtype != Dtype::F32 {
                return Err(self.refuse(format!("does not store `{name}` in F32")));
            }
            entries.push(Entry {
                name: name.into(),
                squares: squares.bytes.clone(),
                counts: Some(counts.bytes.clone()),
            });
        }
        if entries.is_empty() {
            return Err(self.refuse("is a GGUF file, but no imatrix; give what `llama-imatrix` writes".into()));
        }
        Ok(entries)
    }

    async fn older_entries(&self) -> Result<Vec<Entry>> {
        let (mut entries, mut position) = (Vec::new(), 4);
        for _ in 0..self.count(0, "entries", MAX_TENSORS).await? {
            let name_end = position + 4 + self.count(position, "bytes in a name", MAX_NAME_BYTES).await?;
            let name = String::from_utf8_lossy(&self.read(position + 4..name_end).await?).into_owned();
            let values = self.count(name_end + 4, "values in an entry", i32::MAX as u64).await?;
            let squares = name_end + 8..name_end + 8 + values * F32_BYTES;
            position = squares.end;
            self.require(position)?;
            entries.push(Entry { name, squares, counts: None });
        }
        Ok(entries)
    }

    /// Reads an entry's numbers, once they have been found to be as many as the matrix needs.
    async fn measurement(&self, entry: &Entry, spec: &MatrixSpec) -> Result<Measurement> {
        let (name, experts) = (&entry.name, u64::from(spec.experts));
        let values = |bytes: &Range<u64>| (bytes.end - bytes.start) / F32_BYTES;
        let found = [values(&entry.squares), entry.counts.as_ref().map_or(experts, values)];
        let expected = [experts * u64::from(spec.columns), experts];
        for (what, found, expected) in [("values", found[0], expected[0]), ("experts", found[1], expected[1])] {
            if found != expected {
                return Err(self.refuse(format!("is of another model: `{name}` has {found} {what}, not {expected}")));
            }
        }
        let mut squares = Float::F32.widen(&self.read(entry.squares.clone()).await?);
        spec.gguf_order.reorder_columns(&mut squares);
        let tokens = match &entry.counts {
            Some(counts) => Float::F32.widen(&self.read(counts.clone()).await?),
            None => vec![f32::INFINITY; spec.experts as usize],
        };
        let measurement = Measurement { squares, tokens };
        if !measurement.is_sound() {
            return Err(self.refuse(format!("is damaged: `{name}` holds NaN, infinity or a negative number")));
        }
        Ok(measurement)
    }

    /// Reads a count of the older form, which must be from 1 to `most`.
    async fn count(&self, position: u64, what: &str, most: u64) -> Result<u64> {
        let count = i32::from_le_bytes(self.read(position..position + 4).await?.as_chunks().0[0]);
        let checked = u64::try_from(count).ok().filter(|count| (1..=most).contains(count));
        checked.ok_or_else(|| self.refuse(format!("is damaged, or no imatrix: it claims {count} {what}")))
    }

    async fn read(&self, bytes: Range<u64>) -> Result<Vec<u8>> {
        self.require(bytes.end)?;
        Ok(self.folder.read(self.name, bytes).await?.to_vec())
    }

    fn require(&self, length: u64) -> Result<()> {
        if length > self.length {
            return Err(self.refuse(format!("is truncated: it has {} bytes, and needs {length}", self.length)));
        }
        Ok(())
    }

    /// Makes an error whose `problem` continues a sentence about the file.
    fn refuse(&self, problem: String) -> Error {
        Error::request(format!("{} {}", printable(self.name), printable(problem)))
    }
}

#[cfg(test)]
mod tests {
    use pollster::block_on;
    use serde_json::json;

    use super::*;
    use crate::fuzz;
    use crate::weights::GgufWriter;
    use crate::weights::testing::message;

    type Entries<'a> = &'a [(&'a str, &'a [f32])];

    const COLUMNS: usize = 2;
    const SOUND: Entries = &[("v", &[1.0, 7.0]), ("other", &[1.0; 6]), ("up_exps", &[1.0, 3.0, 8.0, 4.0])];

    fn manifest() -> Manifest {
        let mut manifest = Manifest::default();
        manifest.matrix(MatrixSpec::stacked([("q".into(), 4), ("v".into(), 4)], COLUMNS as u32));
        let expert = |number| MatrixSpec::single(format!("experts.{number}.up"), 4, COLUMNS as u32);
        manifest.matrix(MatrixSpec::experts(vec![expert(0), expert(1)]));
        manifest
    }

    fn gguf(entries: Entries) -> Vec<u8> {
        let mut file = GgufWriter::default().with(json!({"general.type": "imatrix"}));
        for (name, values) in entries {
            let experts = values.len() / COLUMNS;
            file = file.floats(&format!("{name}.in_sum2"), &[experts as u64, COLUMNS as u64], values);
            file = file.floats(&format!("{name}.counts"), &[experts as u64, 1], &vec![1e30; experts]);
        }
        file.bytes()
    }

    fn older(entries: Entries) -> Vec<u8> {
        let number = |count: usize| (count as i32).to_le_bytes();
        let mut bytes = number(entries.len()).to_vec();
        for (name, values) in entries {
            let floats = bytemuck::cast_slice(values);
            bytes.extend([&number(name.len()), name.as_bytes(), &number(9), &number(values.len()), floats].concat());
        }
        bytes
    }

    fn saved(bytes: &[u8]) -> tempfile::NamedTempFile {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        file
    }

    fn read(bytes: &[u8]) -> Result<Calibration> {
        let translate = |name: &str| Some(format!("{}.weight", name.replace("up_exps", "experts.*.up")));
        block_on(read_imatrix(saved(bytes).path(), &manifest(), translate))
    }

    #[test]
    fn both_forms_give_each_expert_its_importance() {
        for bytes in [gguf(SOUND), older(SOUND)] {
            assert!(is_imatrix(saved(&bytes).path()));
            let (calibration, manifest) = (read(&bytes).unwrap(), manifest());
            let importance =
                |matrix: usize, expert| calibration.importance(&manifest.matrices[matrix], expert).unwrap();
            assert_eq!(importance(0, 0), [2.75 / 8.75, 1.0]);
            assert_eq!([importance(1, 0), importance(1, 1)], [[1.75 / 3.75, 1.0], [1.0, 0.6]]);
        }
        for text in ["GGUF is a file format", "short", "T\0e\0x\0t\0"] {
            assert!(!is_imatrix(saved(text.as_bytes()).path()), "{text}");
        }
    }

    #[test]
    fn a_file_that_is_damaged_or_of_another_model_is_refused() {
        for write in [gguf, older] {
            for (entries, expected) in [
                (&[("v", &[1.0f32; 4][..])], "another model: `v` has 4 values, not 2"),
                (&[("blk.2.v", &[1.0; 2])], "another model: it has `blk.2.v`"),
                (&[("other", &[1.0; 2])], "has measured no matrix"),
                (&[("v", &[0.0; 2])], "has measured no matrix"),
                (&[("v", &[1.0, f32::NAN])], "`v` holds NaN"),
                (&[("v", &[1.0, -1.0])], "a negative number"),
            ] {
                let said = message(read(&write(entries)));
                assert!(said.contains(expected), "{said}");
            }
            let whole = write(SOUND);
            assert!(message(read(&whole[..whole.len() - 40])).contains("truncated"));
        }
        assert!(message(read(&GgufWriter::llama().bytes())).contains("but no imatrix"));
        assert!(message(read(&[0xff; 64])).contains("claims -1 entries"));
    }

    #[test]
    fn fuzz_imatrix() {
        fuzz::run("imatrix", vec![vec![gguf(SOUND)], vec![older(SOUND)]], &["blk.", ".counts"], |input| {
            let calibration = read(&input[0]).map_err(|error| fuzz::kind_of_error(&message_without_name(&error)))?;
            for spec in &manifest().matrices {
                let importance = (0..spec.experts as usize).filter_map(|expert| calibration.importance(spec, expert));
                assert!(importance.flatten().all(|importance| (0.0..=1.0).contains(&importance)));
            }
            Ok::<_, String>(calibration.matrices())
        });
    }

    /// The temporary file's name, which comes first, would make every outcome a new one.
    fn message_without_name(error: &Error) -> String {
        error.to_string().split_once(' ').unwrap_or_default().1.into()
    }
}
