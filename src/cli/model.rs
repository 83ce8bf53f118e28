//! The options that say which model to load, where and how.

use std::num::NonZeroUsize;
use std::path::Path;

use super::output::note;
use super::{job, progress_bars, size};
use crate::{
    Checkpoint, Draft, Engine, EngineOptions, Error, Gpu, GpuOptions, HubFiles, Inspection, Precision, Quant, Result,
};

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

// Where a checkpoint is. Not a doc comment, which clap would take for the command's description.
#[derive(Clone, Debug, clap::Args)]
pub(super) struct SourceArgs {
    /// A checkpoint folder, or a Hugging Face id (owner/name)
    #[arg(long, value_name = "FOLDER|ID", default_value = DEFAULT_MODEL)]
    model: String,
}

impl SourceArgs {
    pub async fn checkpoint(&self, files: HubFiles) -> Result<Checkpoint> {
        open_or_fetch("--model", &self.model, files).await
    }
}

async fn open_or_fetch(option: &str, model: &str, files: HubFiles) -> Result<Checkpoint> {
    if Path::new(model).exists() {
        let checkpoint = Checkpoint::open(model).await?;
        Ok(if matches!(files, HubFiles::Text) && has_only_text(model) {
            checkpoint.without_weights()
        } else {
            checkpoint
        })
    } else if looks_like_a_path(model) {
        let words = if option == "--draft" { "mtp, ngram, " } else { "" };
        Err(Error::Checkpoint(format!(
            "there is no folder {model:?}; {option} takes {words}a checkpoint folder, or a hub id such as {DEFAULT_MODEL}"
        )))
    } else {
        Checkpoint::from_hub(model, files, &mut progress_bars()).await
    }
}

pub(super) async fn open_adapters(folders: &[String]) -> Result<Vec<Checkpoint>> {
    let mut adapters = Vec::new();
    for folder in folders {
        adapters.push(Checkpoint::open(folder).await?);
    }
    Ok(adapters)
}

/// Such a folder is enough to see whether a model would fit.
fn has_only_text(folder: &str) -> bool {
    let is_text =
        |name: &str| name.starts_with('.') || [".json", ".jinja", ".md", ".txt"].iter().any(|it| name.ends_with(it));
    std::fs::read_dir(folder).into_iter().flatten().flatten().all(|file| is_text(&file.file_name().to_string_lossy()))
}

/// A mistyped path is nothing that the hub should get to see.
pub fn looks_like_a_path(model: &str) -> bool {
    let Some((owner, name)) = model.split_once('/') else { return true };
    model.starts_with(['/', '.', '~'])
        || model.contains(['\\', ':'])
        || name.is_empty()
        || name.contains('/')
        || [".gguf", ".safetensors", ".json"].iter().any(|extension| name.ends_with(extension))
        || Path::new(owner).is_dir()
}

/// The options of every command that loads a model.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct ModelArgs {
    #[command(flatten)]
    source: SourceArgs,
    /// An adapter's index or part of its name; several, with commas, split the layers [default: the best real GPU]
    #[arg(long)]
    pub device: Option<String>,
    /// The first layer of each device but the first [default: in proportion to their memory]
    #[arg(long, value_name = "N,…", value_delimiter = ',')]
    pub split: Vec<usize>,
    /// Keep the weights as stored, or quantise them while loading
    #[arg(long, value_name = "none|q8|q4", default_value = "none")]
    pub quant: Quant,
    /// `exact` keeps activations and caches in f32; `fast` may use f16 and int8
    #[arg(long, value_name = "fast|exact", default_value = "fast")]
    pub precision: Precision,
    /// Use only what every WebGPU device has
    #[arg(long)]
    pub portable: bool,
    /// The memory budget of each device, such as 11GB [default: the driver's figure]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    pub gpu_memory: Option<u64>,
    /// The longest sequence, in tokens [default: the model's, or what fits]
    #[arg(long, value_name = "N")]
    pub context: Option<NonZeroUsize>,
    /// A PEFT LoRA adapter's folder. `serve` takes several, each as DIR or NAME=DIR
    #[arg(long, value_name = "DIR")]
    pub lora: Vec<String>,
    /// Decode speculatively, with the checkpoint's own head, prompt look-up, or a draft checkpoint
    #[arg(long, value_name = "mtp|ngram|FOLDER|ID")]
    pub draft: Option<String>,
}

impl ModelArgs {
    /// Opens the only adapter, and says on stderr which it is.
    pub async fn gpu(&self) -> Result<Gpu> {
        let wanted = self.wanted_devices().await;
        match &wanted[..] {
            [only] => self.open(only.clone()).await,
            _ => Err(Error::request("only one --device can be used here")),
        }
    }

    pub(super) async fn gpus(&self) -> Result<Vec<Gpu>> {
        let mut gpus = Vec::new();
        for device in self.wanted_devices().await {
            gpus.push(self.open(device).await?);
        }
        Ok(gpus)
    }

    /// The ranks on one machine take one each, in turn.
    pub(super) async fn wanted_devices(&self) -> Vec<Option<String>> {
        let Some(list) = self.device.as_ref().filter(|list| list.contains(',')) else {
            return vec![self.device.clone()];
        };
        // Some names have a comma of their own.
        if crate::devices().await.iter().any(|device| device.name.to_lowercase().contains(&list.to_lowercase())) {
            return vec![Some(list.clone())];
        }
        let wanted: Vec<_> = list.split(',').map(|device| Some(device.trim().to_owned())).collect();
        match job::local_rank().filter(|_| job::is_split_over_ranks()) {
            Some(rank) => vec![wanted[rank % wanted.len()].clone()],
            None => wanted,
        }
    }

    async fn open(&self, device: Option<String>) -> Result<Gpu> {
        if self.device.as_ref().is_some_and(|list| !list.is_empty()) && device.as_ref().is_some_and(String::is_empty) {
            return Err(Error::request("--device has an empty entry"));
        }
        let options = GpuOptions { device, portable: self.portable, memory: self.gpu_memory };
        let gpu = Gpu::open(&options).await?;
        let adapter = gpu.summary();
        let caveat =
            if adapter.software { "; this is a software adapter, which runs on the CPU and is slow" } else { "" };
        note(format_args!("adapter: {} on {}{caveat}", adapter.name, adapter.backend));
        Ok(gpu)
    }

    /// Opens the folder, or fetches `files` from the hub with progress bars.
    pub async fn checkpoint(&self, files: HubFiles) -> Result<Checkpoint> {
        self.source.checkpoint(files).await
    }

    /// The engine's defaults, with what the options change, for a command that runs one sequence at a time.
    pub async fn engine_options(&self) -> Result<EngineOptions> {
        self.options_for_one(HubFiles::All).await
    }

    pub(super) async fn options_for_one(&self, draft_files: HubFiles) -> Result<EngineOptions> {
        if self.lora.len() > 1 {
            return Err(Error::request("only `serve` takes more than one --lora"));
        }
        Ok(EngineOptions { max_sequences: 1, ..self.options_with(&self.lora, draft_files).await? })
    }

    pub(super) async fn options_with(
        &self,
        adapter_folders: &[String],
        draft_files: HubFiles,
    ) -> Result<EngineOptions> {
        let adapters = open_adapters(adapter_folders).await?;
        let context = self.context.map(NonZeroUsize::get);
        Ok(EngineOptions {
            quant: self.quant,
            precision: self.precision,
            context,
            adapters,
            draft: self.draft(draft_files).await?,
            split: self.split.clone(),
            ..EngineOptions::default()
        })
    }

    pub(super) async fn draft(&self, files: HubFiles) -> Result<Option<Draft>> {
        Ok(match self.draft.as_deref() {
            None => None,
            Some("mtp") => Some(Draft::Mtp),
            Some("ngram") => Some(Draft::Ngram),
            Some(model) => Some(Draft::Checkpoint(open_or_fetch("--draft", model, files).await?)),
        })
    }

    /// The checkpoint's text files and what they say of the model, so that a bad one is refused before a download.
    pub(super) async fn preview(&self) -> Result<(Checkpoint, Inspection)> {
        let checkpoint = self.checkpoint(HubFiles::Text).await?;
        let inspection = crate::inspect(&checkpoint, &self.options_for_one(HubFiles::Text).await?).await?;
        Ok((checkpoint, inspection))
    }

    /// The longest sequence that the options and the model allow, if a prompt of `tokens` is within it.
    pub(super) fn context_for(&self, tokens: usize, model: &Inspection) -> Result<usize> {
        let context = self.context.map_or(model.max_context, NonZeroUsize::get);
        if tokens <= context {
            return Ok(context);
        }
        let advice = if tokens <= model.max_context { "raise --context or shorten it" } else { "shorten it" };
        Err(Error::request(format!("the prompt has {tokens} tokens and the context holds {context}; {advice}")))
    }

    pub(super) async fn load(&self, options: &EngineOptions) -> Result<Engine> {
        job::load(&self.gpus().await?, &self.checkpoint(HubFiles::All).await?, options).await
    }

    /// Runs a command that loads this model or, on a later rank of an MPI job, some layers for it.
    pub(super) async fn in_job(&self, command: impl Future<Output = Result<()>>) -> Result<()> {
        job::run(self, self.checkpoint(HubFiles::All), &self.lora, command).await
    }
}

#[cfg(test)]
mod tests {
    use super::looks_like_a_path;

    #[test]
    fn only_owner_slash_name_goes_to_the_hub() {
        for path in ["", "llama", "./a", "../a", "/a", "~/a", "a/", "a/b/c", "C:/a", "a\\b/c", "a/b.gguf", "src/a"] {
            assert!(looks_like_a_path(path), "{path}");
        }
        assert!(!looks_like_a_path("Qwen/Qwen3-0.6B"));
    }
}
