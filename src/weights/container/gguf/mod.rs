//! The GGUF container of llama.cpp.
//!
//! A GGUF model is made to look like one in the Hugging Face layout, so that little else has to know of it.
//! [`GgufSource`] writes the tokenizer's files from the metadata. Each family translates the rest of the metadata into
//! its config, and the tensors into those of its releases.

#[cfg(any(not(target_arch = "wasm32"), feature = "web"))]
pub mod choice;
mod cursor;
pub mod header;
pub mod metadata;
pub mod parts;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
mod text_files;
mod tokenizer;
mod word_patterns;

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use self::header::Header;
use self::parts::{part_names, read_parts};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::printable::printable;
use crate::weights::source::{Bytes, Pending, Source};

/// The files of one GGUF model, and the text files that its metadata stands for. Any other file is hidden.
pub struct GgufSource {
    files: Box<dyn Source>,
    parts: Vec<String>,
    header: OnceLock<Header>,
    /// The config that the model's family has made of the metadata.
    pub config: OnceLock<Config>,
    /// The last text file is kept between the question of its length and the reading of it.
    latest: Mutex<Option<(String, Vec<u8>)>>,
}

impl GgufSource {
    /// Takes the model that `file` is the whole or any part of.
    pub fn new(files: impl Source + 'static, file: &str) -> Arc<Self> {
        let (header, config, latest) = Default::default();
        Arc::new(Self { files: Box::new(files), parts: part_names(file), header, config, latest })
    }

    /// Returns the metadata, and the tensors of all parts. They are read once.
    pub async fn header(&self) -> Result<&Header> {
        if let Some(header) = self.header.get() {
            return Ok(header);
        }
        let header = read_parts(&*self.files, &self.parts).await?;
        self.refuse_companions(&header)?;
        Ok(self.header.get_or_init(|| header))
    }

    /// Refuses the GGUF files that go with a model and are not one.
    fn refuse_companions(&self, Header { metadata, .. }: &Header) -> Result<()> {
        let architecture = metadata.or("general.architecture", String::new())?;
        let what = match (metadata.or("general.type", String::new())?.as_str(), architecture.as_str()) {
            ("mmproj" | "projector", _) | (_, "clip") => "a vision or audio projector (mmproj)",
            ("adapter", _) => "a LoRA adapter",
            ("imatrix", _) => "an importance matrix (imatrix)",
            _ => return Ok(()),
        };
        let file = printable(&self.parts[0]);
        Err(Error::Checkpoint(format!("{file} is {what}, not a language model; give the model's own GGUF file")))
    }

    async fn text_file(&self, file: &str) -> Result<Option<Vec<u8>>> {
        let kept = self.latest.lock().unwrap_or_else(PoisonError::into_inner).take();
        match kept {
            Some((name, bytes)) if name == file => Ok(Some(bytes)),
            _ => text_files::write(&self.header().await?.metadata, file),
        }
    }

    fn is_part(&self, file: &str) -> bool {
        self.parts.iter().any(|part| part == file)
    }
}

impl Source for GgufSource {
    fn length<'a>(&'a self, file: &'a str) -> Pending<'a, Option<u64>> {
        if self.is_part(file) {
            return self.files.length(file);
        }
        Box::pin(async move {
            let Some(bytes) = self.text_file(file).await? else { return Ok(None) };
            let length = bytes.len() as u64;
            *self.latest.lock().unwrap_or_else(PoisonError::into_inner) = Some((file.into(), bytes));
            Ok(Some(length))
        })
    }

    fn read<'a>(&'a self, file: &'a str, range: Range<u64>) -> Pending<'a, Bytes> {
        if self.is_part(file) {
            return self.files.read(file, range);
        }
        Box::pin(async move {
            let bytes = self.text_file(file).await?.unwrap_or_default();
            let wanted = bytes.get(range.start as usize..range.end as usize);
            let wanted = wanted.ok_or_else(|| Error::request(format!("{file} does not have the bytes {range:?}")))?;
            Ok(Box::new(wanted.to_vec()) as Bytes)
        })
    }

    fn names(&self) -> Pending<'_, Vec<String>> {
        Box::pin(async { Ok(self.parts.clone()) })
    }
}
