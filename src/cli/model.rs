//! The options that say which model to load, where and how.

use std::num::NonZeroUsize;
use std::path::Path;

use super::output::note;
use super::{progress_bars, size};
use crate::{
    Checkpoint, Engine, EngineOptions, Error, Gpu, GpuOptions, HubFiles, Inspection, Precision, Quant, Result,
};

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

// Where a checkpoint is. Not a doc comment, which clap would take for the command's description.
#[derive(Debug, clap::Args)]
pub(super) struct SourceArgs {
    /// A checkpoint folder, or a Hugging Face id (owner/name)
    #[arg(long, value_name = "FOLDER|ID", default_value = DEFAULT_MODEL)]
    model: String,
}

impl SourceArgs {
    pub async fn checkpoint(&self, files: HubFiles) -> Result<Checkpoint> {
        let model = &self.model;
        if Path::new(model).exists() {
            let checkpoint = Checkpoint::open(model).await?;
            Ok(if matches!(files, HubFiles::Text) && has_only_text(model) {
                checkpoint.without_weights()
            } else {
                checkpoint
            })
        } else if looks_like_a_path(model) {
            Err(Error::Checkpoint(format!(
                "there is no folder {model:?}; --model takes a checkpoint folder, or a hub id such as {DEFAULT_MODEL}"
            )))
        } else {
            Checkpoint::from_hub(model, files, &mut progress_bars()).await
        }
    }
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
#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct ModelArgs {
    #[command(flatten)]
    source: SourceArgs,
    /// An adapter's index or part of its name [default: the best real GPU]
    #[arg(long)]
    pub device: Option<String>,
    /// Keep the weights as stored, or quantise them while loading
    #[arg(long, value_name = "none|q8|q4", default_value = "none")]
    pub quant: Quant,
    /// `exact` keeps activations and caches in f32; `fast` may use f16 and int8
    #[arg(long, value_name = "fast|exact", default_value = "fast")]
    pub precision: Precision,
    /// Use only what every WebGPU device has
    #[arg(long)]
    pub portable: bool,
    /// The memory budget, such as 11GB [default: the driver's figure]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    pub gpu_memory: Option<u64>,
    /// The longest sequence, in tokens [default: the model's, or what fits]
    #[arg(long, value_name = "N")]
    pub context: Option<NonZeroUsize>,
    /// A PEFT LoRA adapter's folder. `serve` takes several, each as DIR or NAME=DIR
    #[arg(long, value_name = "DIR")]
    pub lora: Vec<String>,
}

impl ModelArgs {
    /// Opens the adapter, and says on stderr which it is.
    pub async fn gpu(&self) -> Result<Gpu> {
        let options = GpuOptions { device: self.device.clone(), portable: self.portable, memory: self.gpu_memory };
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
        if self.lora.len() > 1 {
            return Err(Error::Request("only `serve` takes more than one --lora".into()));
        }
        Ok(EngineOptions { max_sequences: 1, ..self.options_with(&self.lora).await? })
    }

    pub(super) async fn options_with(&self, adapter_folders: &[String]) -> Result<EngineOptions> {
        let mut adapters = Vec::new();
        for folder in adapter_folders {
            adapters.push(Checkpoint::open(folder).await?);
        }
        let context = self.context.map(NonZeroUsize::get);
        Ok(EngineOptions {
            quant: self.quant,
            precision: self.precision,
            context,
            adapters,
            ..EngineOptions::default()
        })
    }

    /// The checkpoint's text files and what they say of the model, so that a bad one is refused before a download.
    pub(super) async fn preview(&self) -> Result<(Checkpoint, Inspection)> {
        let checkpoint = self.checkpoint(HubFiles::Text).await?;
        let inspection = crate::inspect(&checkpoint, &self.engine_options().await?).await?;
        Ok((checkpoint, inspection))
    }

    /// The longest sequence that the options and the model allow, if a prompt of `tokens` is within it.
    pub(super) fn context_for(&self, tokens: usize, model: &Inspection) -> Result<usize> {
        let context = self.context.map_or(model.max_context, NonZeroUsize::get);
        if tokens <= context {
            return Ok(context);
        }
        let advice = if tokens <= model.max_context { "raise --context or shorten it" } else { "shorten it" };
        Err(Error::Request(format!("the prompt has {tokens} tokens and the context holds {context}; {advice}")))
    }

    pub(super) async fn load(&self, options: &EngineOptions) -> Result<Engine> {
        let gpu = self.gpu().await?;
        let checkpoint = self.checkpoint(HubFiles::All).await?;
        Engine::load(&gpu, &checkpoint, options, &mut progress_bars()).await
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
