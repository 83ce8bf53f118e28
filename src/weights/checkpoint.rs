//! A model's files, wherever they are.

use std::fmt;
use std::ops::Range;
#[cfg(not(target_arch = "wasm32"))]
use std::path::Path;
use std::sync::{Arc, OnceLock};

use crate::config::{CONFIG_FILE, Config};
use crate::error::{Error, Result};
use crate::printable::printable;
use crate::weights::container::gguf::GgufSource;
use crate::weights::container::gguf::header::Header;
use crate::weights::container::index::{LFS_ADVICE, LFS_POINTER, Tensor, TensorIndex, weight_file_candidates};
use crate::weights::lora;
use crate::weights::schemes::modelopt::{DESCRIPTION_FILE, adopt_description};
#[cfg(not(target_arch = "wasm32"))]
use crate::weights::source::folder::{Folder, gguf_file_at};
use crate::weights::source::{Bytes, Source};

/// The files besides `config.json` that turn text into tokens, say how to sample or to pool, and describe quantised
/// weights. Any of them may be absent.
#[cfg(not(target_arch = "wasm32"))]
pub const TEXT_FILES: [&str; 15] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.json",
    DESCRIPTION_FILE,
    "modules.json",
    EMBEDDING_FILES[0],
    EMBEDDING_FILES[1],
    EMBEDDING_FILES[2],
];

/// The files of sentence-transformers that a checkpoint has only beside its `modules.json`.
#[cfg(not(target_arch = "wasm32"))]
pub const EMBEDDING_FILES: [&str; 3] =
    ["sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json"];

/// This limit is several times the largest `tokenizer.json` in use.
const LARGEST_SIDE_FILE_BYTES: u64 = 256 << 20;

/// How far a download, a load or a conversion has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The name of the file or the task. It stays the same until `done` reaches `total`.
    pub what: &'a str,
    /// The bytes that are done.
    pub done: u64,
    /// The bytes of the whole file or task.
    pub total: u64,
}

/// A model in the Hugging Face layout, with `config.json`, safetensors weights and tokenizer files, or in GGUF files.
///
/// Opening one parses none of them. Clones share the source.
#[derive(Clone)]
pub struct Checkpoint {
    name: Arc<str>,
    source: Arc<dyn Source>,
    contents: Contents,
    /// For a GGUF model, this is the same as `source`.
    gguf: Option<Arc<GgufSource>>,
    /// This remembers whether the stored LM head equals the embedding, which takes reading both to find out.
    pub(super) head_equals_embedding: Arc<OnceLock<bool>>,
}

/// What a checkpoint takes from its source.
#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "web"), allow(dead_code, reason = "a bare wasm build has no sources"))]
pub(super) enum Contents {
    Everything,
    #[cfg(all(feature = "hub", not(target_arch = "wasm32")))]
    TextOnly,
    Random {
        config_file: String,
        layers: Option<u32>,
    },
}

#[cfg(not(target_arch = "wasm32"))]
impl Checkpoint {
    /// Opens a folder in the Hugging Face layout, a GGUF file or any part of one, or a folder with one GGUF model.
    pub async fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Ok(match gguf_file_at(path)? {
            Some((folder, file)) => Self::of_gguf(path.display(), folder, &file),
            None => Self::new(path.display(), Folder(path.into()), Contents::Everything),
        })
    }

    /// Makes a model of the shape in `config_file` with random weights, for benchmarks. `layers` keeps only the first
    /// ones.
    pub async fn random(config_file: impl AsRef<Path>, layers: Option<u32>) -> Result<Self> {
        let path = config_file.as_ref();
        if layers == Some(0) {
            return Err(Error::request("a model needs at least one layer"));
        }
        let contents = Contents::Random { config_file: path.to_string_lossy().into(), layers };
        let checkpoint = Self::new(path.display(), Folder(".".into()), contents);
        checkpoint.config().await?;
        Ok(checkpoint)
    }

    /// Gives the checkpoint the name that its user knows it by.
    #[cfg(any(feature = "cli", feature = "desktop"))]
    pub(crate) fn named(self, name: impl fmt::Display) -> Self {
        Self { name: printable(name).into(), ..self }
    }

    /// Forgets the weights, so that the model's size is estimated from its config.
    #[cfg(feature = "cli")]
    pub(crate) fn without_weights(self) -> Self {
        if self.is_gguf() { self } else { Self { contents: Contents::TextOnly, ..self } }
    }
}

impl Checkpoint {
    pub(super) fn new(name: impl fmt::Display, source: impl Source + 'static, contents: Contents) -> Self {
        Self {
            name: printable(name).into(),
            source: Arc::new(source),
            contents,
            gguf: None,
            head_equals_embedding: Arc::default(),
        }
    }

    /// Takes the GGUF model that `file` is the whole or any part of.
    #[cfg_attr(not(feature = "web"), allow(dead_code, reason = "a bare wasm build has no sources"))]
    pub(crate) fn of_gguf(name: impl fmt::Display, files: impl Source + 'static, file: &str) -> Self {
        let (name, gguf) = (printable(name).into(), GgufSource::new(files, file));
        Self {
            name,
            source: gguf.clone(),
            contents: Contents::Everything,
            gguf: Some(gguf),
            head_equals_embedding: Arc::default(),
        }
    }

    pub(crate) fn is_gguf(&self) -> bool {
        self.gguf.is_some()
    }

    /// Reads the metadata and the tensors of a GGUF model, as its files name them.
    pub(crate) async fn gguf_header(&self) -> Result<Option<&Header>> {
        let Some(gguf) = &self.gguf else { return Ok(None) };
        gguf.header().await.map(Some)
    }

    /// Keeps what the family has made of a GGUF model's metadata. It is what [`config`](Self::config) gives from then on.
    pub(crate) fn keep_translated_config(&self, config: &Config) {
        if let Some(gguf) = &self.gguf {
            gguf.config.get_or_init(|| config.clone());
        }
    }

    /// Returns the path or the hub id that the checkpoint was opened with.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns how many layers a random checkpoint keeps, if not all.
    pub(crate) fn layer_limit(&self) -> Option<u32> {
        if let Contents::Random { layers, .. } = self.contents { layers } else { None }
    }

    pub(super) fn is_random(&self) -> bool {
        matches!(self.contents, Contents::Random { .. })
    }

    /// Reads `config.json`, with what `hf_quant_config.json` adds to it.
    pub(crate) async fn config(&self) -> Result<Config> {
        if let Some(config) = self.gguf.as_ref().and_then(|gguf| gguf.config.get()) {
            return Ok(config.clone());
        }
        let bytes = match &self.contents {
            Contents::Random { config_file, .. } => read_small(&*self.source, config_file).await?,
            _ => self.file(CONFIG_FILE).await?,
        };
        let Some(bytes) = bytes else {
            return Err(Error::Checkpoint(format!("{} {}", self.name, self.why_no_config().await?)));
        };
        let mut config = Config::parse(CONFIG_FILE, bytes)?;
        adopt_description(&mut config, self.file(DESCRIPTION_FILE).await?.as_deref())?;
        Ok(config)
    }

    /// Returns the rest of a sentence about a checkpoint without `config.json`.
    async fn why_no_config(&self) -> Result<String> {
        if self.is_random() {
            return Ok("does not exist".into());
        }
        let Some(adapter_config) = self.file(lora::CONFIG_FILE).await? else {
            return Ok("has no config.json and no GGUF file".into());
        };
        let base = Config::parse(lora::CONFIG_FILE, adapter_config)?.get::<String>("base_model_name_or_path")?;
        let base = base.map_or("its base model".into(), printable);
        Ok(format!(
            "has no config.json: it is a LoRA adapter ({}); load {base} with it as an adapter",
            lora::CONFIG_FILE
        ))
    }

    pub(super) async fn has_file(&self, name: &str) -> Result<bool> {
        Ok(!self.is_random() && self.source.length(name).await?.is_some())
    }

    /// Reads the whole of a small file, such as the tokenizer's, if the checkpoint has it.
    pub(crate) async fn file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        if self.is_random() { Ok(None) } else { read_small(&*self.source, name).await }
    }

    /// Reads the JSON object in the file `name`, or gives an empty one if there is no such file.
    pub(crate) async fn optional_config(&self, name: &str) -> Result<Config> {
        Config::parse(name, self.file(name).await?.as_deref().unwrap_or(b"{}"))
    }

    /// Reads the names, shapes and places of the tensors. A checkpoint that is random, or was fetched without its
    /// weights, gives `None`.
    pub(crate) async fn tensors(&self) -> Result<Option<TensorIndex>> {
        if !matches!(self.contents, Contents::Everything) {
            return Ok(None);
        }
        if let Some(header) = self.gguf_header().await? {
            return Ok(Some(header.tensors.clone()));
        }
        let candidates = weight_file_candidates(self.file(CONFIG_FILE).await?.as_deref())?;
        TensorIndex::read(&*self.source, &self.name, &candidates).await.map(Some)
    }

    pub(super) async fn tensors_in(&self, file: &str) -> Result<Option<TensorIndex>> {
        TensorIndex::of_file(&*self.source, file).await
    }

    /// Reads the bytes `range` of a tensor, counted from its start.
    pub(super) async fn read(&self, tensor: &Tensor, range: Range<u64>) -> Result<Bytes> {
        tensor.read(&*self.source, range).await
    }

    /// Reads some `rows` of a tensor that has `all_rows`.
    pub(super) async fn read_rows(&self, tensor: &Tensor, all_rows: u64, rows: &Range<u64>) -> Result<Bytes> {
        let row_bytes = tensor.byte_count() / all_rows;
        self.read(tensor, rows.start * row_bytes..rows.end * row_bytes).await
    }
}

#[cfg(any(test, all(feature = "web", target_arch = "wasm32")))]
impl Checkpoint {
    pub(crate) fn of_source(name: impl fmt::Display, source: impl Source + 'static) -> Self {
        Self::new(name, source, Contents::Everything)
    }

    pub(crate) fn source(&self) -> &dyn Source {
        &*self.source
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Checkpoint").field("name", &self.name).field("contents", &self.contents).finish()
    }
}

/// Reads the whole of the file `name`, if there is one.
pub(super) async fn read_small(source: &dyn Source, name: &str) -> Result<Option<Vec<u8>>> {
    let Some(length) = source.length(name).await? else { return Ok(None) };
    let refuse = |problem: String| Err(Error::Checkpoint(format!("{} {problem}", printable(name))));
    if length > LARGEST_SIDE_FILE_BYTES {
        return refuse(format!("has {length} bytes; the limit is {LARGEST_SIDE_FILE_BYTES}"));
    }
    let bytes = source.read(name, 0..length).await?;
    if bytes.starts_with(LFS_POINTER) { refuse(LFS_ADVICE.into()) } else { Ok(Some(bytes.to_vec())) }
}

#[cfg(test)]
mod tests {
    use pollster::block_on;

    use super::*;
    use crate::weights::testing::{folder_with, message};

    #[test]
    fn a_folder_with_only_tokenizer_files_opens() {
        let (_folder, checkpoint) = folder_with(&[("tokenizer.json", b"{}"), ("chat_template.jinja", b"")]);
        assert_eq!(block_on(checkpoint.file("tokenizer.json")).unwrap().unwrap(), b"{}");
        assert_eq!(block_on(checkpoint.file("chat_template.jinja")).unwrap().unwrap(), b"");
        assert_eq!(block_on(checkpoint.file("generation_config.json")).unwrap(), None);
        assert!(message(block_on(checkpoint.config())).contains("has no config.json"));
    }

    #[test]
    fn refuses_what_is_not_a_checkpoint() {
        let (folder, checkpoint) = folder_with(&[("model.bin", b"PK"), ("tokenizer.json", LFS_POINTER)]);
        assert!(message(block_on(Checkpoint::open(folder.path().join("model.bin")))).contains("give the folder"));
        assert!(message(block_on(Checkpoint::open(folder.path().join("absent")))).contains("absent"));
        assert!(message(block_on(checkpoint.file("tokenizer.json"))).contains("git lfs pull"));
        std::fs::File::create(folder.path().join("huge")).unwrap().set_len(LARGEST_SIDE_FILE_BYTES + 1).unwrap();
        assert!(message(block_on(checkpoint.file("huge"))).contains("the limit is"));
    }

    #[test]
    fn a_random_checkpoint_is_only_a_config() {
        let (folder, _) = folder_with(&[("shape.json", br#"{"hidden_size": 8}"#)]);
        let checkpoint = block_on(Checkpoint::random(folder.path().join("shape.json"), Some(2))).unwrap();
        assert_eq!(block_on(checkpoint.config()).unwrap().size("hidden_size").unwrap(), 8);
        assert_eq!(checkpoint.layer_limit(), Some(2));
        assert!(block_on(checkpoint.tensors()).unwrap().is_none());
        assert!(block_on(checkpoint.file("Cargo.toml")).unwrap().is_none());
        assert!(message(block_on(Checkpoint::random(folder.path().join("no.json"), None))).contains("does not exist"));
    }
}
