//! The GGUF models among the files of a folder or a repository.

use std::collections::BTreeMap;

use super::parts::{part_names, split_name};
use crate::error::{Error, ModelChoice, Result, SeveralModels};
use crate::printable::printable;

/// The recipes whose names start so have tensors of types that are not read.
const UNSUPPORTED_RECIPES: [&str; 10] = ["Q1", "Q2", "Q4_1", "Q4_0_", "IQ1", "IQ2", "IQ3_X", "TQ", "NVFP", "FP8"];

/// One GGUF model, in one file or in several parts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GgufFile {
    /// The path of the file, or of its first part, within the folder or the repository.
    pub file: String,
    /// The shortest name that picks this model from the others: its quantisation, such as `Q4_K_M`, or else `file`.
    pub tag: String,
    /// The size of all its parts.
    pub bytes: u64,
}

impl GgufFile {
    /// Groups files, given with their sizes, into models. The smallest comes first.
    pub fn among<'a>(files: impl IntoIterator<Item = (&'a str, u64)>) -> Vec<Self> {
        let mut sizes: BTreeMap<String, u64> = BTreeMap::new();
        for (file, bytes) in files.into_iter().filter(|(file, _)| is_gguf_name(file)) {
            let total = sizes.entry(part_names(file).swap_remove(0)).or_default();
            *total = total.saturating_add(bytes);
        }
        // A companion that stands alone is kept, so that opening it says what it is.
        if !sizes.keys().all(|file| is_companion(file)) {
            sizes.retain(|file, _| !is_companion(file));
        }
        let describe = |(file, &bytes): (&String, &u64)| {
            let is_unique = |tag: &&str| sizes.keys().filter(|other| has_quantisation(other, tag)).count() == 1;
            Self { file: file.clone(), tag: quantisation(file).filter(is_unique).unwrap_or(file).into(), bytes }
        };
        let mut models: Vec<Self> = sizes.iter().map(describe).collect();
        models.sort_by_key(|model| model.bytes);
        models
    }

    /// Returns the first file of the one model that `tag` picks, or of the only one. It gives `None` if there are no
    /// `models`. `place` names their folder or repository, and `name` gives what a user opens each with.
    pub fn choose(
        models: Vec<Self>,
        tag: Option<&str>,
        place: &str,
        name: impl Fn(&Self) -> String,
    ) -> Result<Option<String>> {
        let mut matching: Vec<Self> =
            models.iter().filter(|model| tag.is_none_or(|tag| model.matches(tag))).cloned().collect();
        match (matching.len(), tag) {
            (0, Some(tag)) if !models.is_empty() => {
                Err(several_models(&format!("{place} has no {tag}"), &models, name))
            }
            (0 | 1, _) => Ok(matching.pop().map(|model| model.file)),
            _ => Err(several_models(&format!("{place} has several GGUF models"), &matching, name)),
        }
    }

    /// Whether `tag` is this model's quantisation, in any case, or names one of its files or their folder.
    pub fn matches(&self, tag: &str) -> bool {
        has_quantisation(&self.file, tag)
            || part_names(tag)[0] == self.file
            || self.file.starts_with(&format!("{tag}/"))
    }
}

/// Makes the error that follows `problem` with a table of `models`. `name` gives what a user opens each with.
fn several_models(problem: &str, models: &[GgufFile], name: impl Fn(&GgufFile) -> String) -> Error {
    let describe = |model: &GgufFile| {
        let quantisation = quantisation(&model.file).map(str::to_ascii_uppercase);
        let recipe = quantisation.as_deref().map_or("", |it| it.trim_start_matches("UD-"));
        let is_supported = !UNSUPPORTED_RECIPES.iter().any(|start| recipe.starts_with(start));
        ModelChoice { name: name(model), quantisation, bytes: model.bytes, is_supported }
    };
    let choices: Vec<ModelChoice> = models.iter().map(describe).collect();
    let mut message = format!("{}; name one of these:", printable(problem));
    for ModelChoice { name, bytes, is_supported, .. } in &choices {
        let (size, unit) =
            if *bytes < 1_000_000_000 { (*bytes as f64 / 1e6, "MB") } else { (*bytes as f64 / 1e9, "GB") };
        let remark = if *is_supported { "" } else { " (not supported)" };
        message += &format!("\n{size:8.2} {unit}  {}{remark}", printable(name));
    }
    Error::SeveralModels(Box::new(SeveralModels { choices, message }))
}

pub fn is_gguf_name(file: &str) -> bool {
    file.rsplit_once('.').is_some_and(|(_, extension)| extension.eq_ignore_ascii_case("gguf"))
}

fn is_companion(file: &str) -> bool {
    let name = file.rsplit('/').next().unwrap_or(file).to_ascii_lowercase();
    // A model that was quantised with an importance matrix may have that word in its name too.
    let is_imatrix = name.contains("imatrix") && quantisation(file).is_none();
    is_imatrix || name.starts_with('.') || name.contains("mmproj") || name.starts_with("mtp-")
}

fn has_quantisation(file: &str, tag: &str) -> bool {
    quantisation(file).is_some_and(|own| own.eq_ignore_ascii_case(tag))
}

/// Finds the last word of a file's name that names a quantisation, with the `UD-` of Unsloth's recipes.
fn quantisation(file: &str) -> Option<&str> {
    let stem = split_name(file).map_or(&file[..file.len() - ".gguf".len()], |(stem, _)| stem);
    let is_quantisation = |word: &str| {
        let word = word.to_ascii_uppercase();
        let has_bits =
            |prefix| word.strip_prefix(prefix).is_some_and(|rest| rest.starts_with(|it: char| it.is_ascii_digit()));
        ["Q", "IQ", "TQ", "F", "BF", "FP", "MXFP", "NVFP"].into_iter().any(has_bits)
    };
    let mut end = stem.len();
    for word in stem.rsplit(['-', '.', '/']) {
        let start = end - word.len();
        if is_quantisation(word) {
            return Some(&stem[stem[..start].strip_suffix("UD-").map_or(start, str::len)..end]);
        }
        end = start.saturating_sub(1);
    }
    None
}
