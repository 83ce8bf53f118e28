//! Models that are split over several files, named as in `model-00001-of-00003.gguf`.
//!
//! The first part has the metadata. Each has a header of its own for its tensors, and says which part it is.

use super::header::{Header, MAX_TENSORS};
use crate::error::Result;
use crate::weights::container::index::damaged;
use crate::weights::source::Source;

/// The largest models in use have about 30 parts.
const MAX_PARTS: u32 = 999;

/// Splits the name of a part into what all parts' names start with, and their number.
pub fn split_name(file: &str) -> Option<(&str, u32)> {
    let number = |digits: &str| {
        let is_number = digits.len() == 5 && digits.bytes().all(|byte| byte.is_ascii_digit());
        digits.parse::<u32>().ok().filter(|_| is_number)
    };
    let (rest, count) = file.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, part) = rest.rsplit_once('-')?;
    let (part, count) = (number(part)?, number(count)?);
    ((1..=count).contains(&part) && count <= MAX_PARTS).then_some((stem, count))
}

/// Lists, in order, the files of the model that `file` is the whole or any part of.
pub fn part_names(file: &str) -> Vec<String> {
    match split_name(file) {
        Some((stem, count)) => (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect(),
        None => vec![file.into()],
    }
}

/// Reads the metadata and all tensors of the model whose files are `names`.
pub async fn read_parts(source: &dyn Source, names: &[String]) -> Result<Header> {
    let read = async |part: usize| {
        let (file, count) = (&names[part], names.len());
        let Some(header) = Header::read(source, file).await? else {
            let problem = format!("is missing; it is part {} of {count}, which must all be in one folder", part + 1);
            return Err(damaged(file, if count == 1 { "does not exist".into() } else { problem }));
        };
        // A file that was merged from parts counts 0 of them.
        let own_count = header.metadata.or::<usize>("split.count", 1)?.max(1);
        let own_part = header.metadata.or::<usize>("split.no", 0)?;
        if (own_part, own_count) != (part, count) {
            let own_part = own_part.saturating_add(1);
            let name = format!("NAME-{own_part:05}-of-{own_count:05}.gguf");
            let problem =
                format!("says that it is part {own_part} of {own_count}, so its name must have the form {name}");
            return Err(damaged(
                file,
                if own_count == 1 { "is named as a part, but is not one".into() } else { problem },
            ));
        }
        Ok(header)
    };
    let mut whole = read(0).await?;
    let mut count = whole.tensors.tensors().count() as u64;
    for (part, file) in names.iter().enumerate().skip(1) {
        for tensor in read(part).await?.tensors.tensors() {
            if let Some(earlier) = whole.tensors.insert(tensor.clone()) {
                return Err(damaged(file, format!("repeats the tensor `{}` of {}", earlier.name, earlier.file)));
            }
            count += 1;
        }
        if count > MAX_TENSORS {
            return Err(damaged(file, format!("brings the model over the limit of {MAX_TENSORS} tensors")));
        }
    }
    match whole.metadata.get::<u64>("split.tensors.count")? {
        Some(expected) if names.len() > 1 && expected != count => {
            let problem =
                format!("counts {expected} tensors, but its parts have {count}; they are of different models");
            Err(damaged(&names[0], problem))
        }
        _ => Ok(whole),
    }
}
