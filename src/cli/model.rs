//! The options that say which model to load, where and how.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use super::output::note;
use super::{job, progress_bars, size};
use crate::printable::printable;
use crate::runtime::gguf_choice::propose_file;
use crate::runtime::source::ModelSource;
use crate::weights::Hub;
use crate::{
    Checkpoint, Draft, Engine, EngineOptions, Error, Gpu, GpuOptions, HubFiles, Inspection, Precision, Quant, Result,
};

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

// The option that names a checkpoint. clap would take a doc comment here for the command's description.
#[derive(Clone, Debug, clap::Args)]
pub(super) struct SourceArgs {
    /// A checkpoint folder, a GGUF file, or a Hugging Face id (owner/name[@revision][:Q4_K_M]) or address
    #[arg(long, value_name = "PATH|ID", default_value = DEFAULT_MODEL)]
    model: String,
}

impl SourceArgs {
    pub async fn checkpoint(&self, files: HubFiles) -> Result<Checkpoint> {
        open_or_fetch("--model", &self.model, files).await
    }
}

/// Opens `model`, which is the value of `flag`.
pub(super) async fn open_or_fetch(flag: &str, model: &str, files: HubFiles) -> Result<Checkpoint> {
    match ModelSource::resolve(model) {
        Some(ModelSource::Hub(id)) => Checkpoint::from_hub(&id, files, &mut progress_bars()).await,
        Some(ModelSource::Folder(path)) => {
            let checkpoint = Checkpoint::open(&path).await?;
            Ok(if files == HubFiles::Text && has_only_text(&path) { checkpoint.without_weights() } else { checkpoint })
        }
        None => {
            let methods = if flag == "--draft" { "mtp, ngram, " } else { "" };
            let forms = format!("{methods}a checkpoint folder, a GGUF file, or a hub id such as {DEFAULT_MODEL}");
            Err(Error::Checkpoint(format!("there is no folder or file {model:?}; {flag} takes {forms}")))
        }
    }
}

/// Opens a GPU, and says on stderr which it is.
pub(super) async fn open_gpu(options: &GpuOptions) -> Result<Gpu> {
    let gpu = Gpu::open(options).await?;
    let summary = gpu.summary();
    let caveat = if summary.software { "; this is a software adapter, which runs on the CPU and is slow" } else { "" };
    note(format_args!("adapter: {} on {}{caveat}", summary.name, summary.backend));
    Ok(gpu)
}

pub(super) async fn open_adapters(folders: &[String]) -> Result<Vec<Checkpoint>> {
    let mut adapters = Vec::new();
    for folder in folders {
        adapters.push(Checkpoint::open(folder).await?);
    }
    Ok(adapters)
}

/// Whether `folder` has no file that could hold weights. It is still enough to see whether the model would fit.
fn has_only_text(folder: &str) -> bool {
    let is_text = |name: &str| {
        name.starts_with('.')
            || name == "additional_chat_templates"
            || [".json", ".jinja", ".md", ".txt"].iter().any(|extension| name.ends_with(extension))
    };
    std::fs::read_dir(folder).into_iter().flatten().flatten().all(|file| is_text(&file.file_name().to_string_lossy()))
}

/// The options of every command that loads a model.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct ModelArgs {
    #[command(flatten)]
    source: SourceArgs,
    /// A GPU's index or part of its name; several, with commas, split the layers [default: the best real GPU]
    #[arg(long)]
    pub device: Option<String>,
    /// The first layer of each device but the first [default: in proportion to their memory]
    #[arg(long, value_name = "N,…", value_delimiter = ',')]
    pub split: Vec<usize>,
    /// Keep the weights as stored, or quantise them while loading
    #[arg(long, value_name = "none|q8|q4", default_value = "none")]
    pub quant: Quant,
    /// `exact` keeps activations in f32; `fast` may use f16 and int8
    #[arg(long, value_name = "fast|exact", default_value = "fast")]
    pub precision: Precision,
    /// The format of the KV cache; `q8` takes 56% of the memory of `f16` [default: f16, or f32 in exact precision]
    #[arg(long, value_name = "f32|f16|q8")]
    pub kv: Option<crate::KvFormat>,
    /// Use only what every WebGPU device has
    #[arg(long)]
    pub portable: bool,
    /// Act as a GPU that lacks these: matrices, int8, f16, subgroups
    #[arg(long, value_name = "FEATURES", value_delimiter = ',')]
    pub without: Vec<crate::GpuFeature>,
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
    /// Opens the only GPU, and says on stderr which it is.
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

    /// Returns the entries of `--device`, with `None` for the default. The ranks on one machine take one each, in turn.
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
        let options = GpuOptions {
            device,
            portable: self.portable,
            without: self.without.clone(),
            memory: self.gpu_memory,
            time_again: false,
            rates: None,
        };
        open_gpu(&options).await
    }

    /// Opens the folder, or fetches `files` from the hub with progress bars.
    pub async fn checkpoint(&self, files: HubFiles) -> Result<Checkpoint> {
        match self.source.checkpoint(files).await {
            Err(Error::SeveralModels(models)) => {
                let budget = self.budget().await;
                let proposal = match (propose_file(&models.choices, budget), budget.map(size::show)) {
                    (Some(choice), Some(budget)) => format!("--model {} would fit the GPU's {budget}", choice.name),
                    (Some(choice), None) => format!("try --model {}", choice.name),
                    (None, Some(budget)) => format!("none that is supported would fit the GPU's {budget}"),
                    (None, None) => "none of them is supported".into(),
                };
                Err(Error::request(format!("{models}\n{}", printable(proposal))))
            }
            outcome => outcome,
        }
    }

    /// Returns the memory of all chosen devices together, if it is known.
    async fn budget(&self) -> Option<u64> {
        let wanted = self.wanted_devices().await;
        if let Some(each) = self.gpu_memory {
            return Some(each.saturating_mul(wanted.len() as u64));
        }
        self.gpus().await.ok()?.iter().map(|gpu| gpu.summary().memory).sum()
    }

    /// Returns the engine's defaults, with what the options change, for a command that runs one sequence at a time.
    /// Shaders are then compiled as they are needed.
    pub async fn engine_options(&self) -> Result<EngineOptions> {
        self.options_for_one(HubFiles::All).await
    }

    pub(super) async fn options_for_one(&self, draft_files: HubFiles) -> Result<EngineOptions> {
        if self.lora.len() > 1 {
            return Err(Error::request("only `serve` takes more than one --lora"));
        }
        Ok(EngineOptions {
            max_sequences: 1,
            precompile: crate::Precompile::Nothing,
            ..self.options_with(&self.lora, draft_files).await?
        })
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
            kv: self.kv,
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

    /// Opens and inspects the checkpoint's text files alone, so that a bad one is refused before a download.
    pub(super) async fn preview(&self) -> Result<(Checkpoint, Inspection)> {
        let checkpoint = self.checkpoint(HubFiles::Text).await?;
        let inspection = crate::inspect(&checkpoint, &self.options_for_one(HubFiles::Text).await?).await?;
        Ok((checkpoint, inspection))
    }

    /// Returns the longest sequence that the options and the model allow, if a prompt of `tokens` is within it.
    pub(super) fn context_for(&self, tokens: usize, model: &Inspection) -> Result<usize> {
        let context = self.context.map_or(model.max_context, NonZeroUsize::get);
        if tokens <= context {
            return Ok(context);
        }
        let advice = if tokens <= model.max_context { "raise --context or shorten it" } else { "shorten it" };
        Err(Error::request(format!("the prompt has {tokens} tokens and the context holds {context}; {advice}")))
    }

    /// Returns the folders that hold the model, its draft and its adapters, once those have been opened.
    pub(super) fn folders(&self) -> Vec<PathBuf> {
        let names = [&self.source.model].into_iter().chain(&self.draft).chain(&self.lora);
        let folder = |name: &String| match ModelSource::resolve(name)? {
            ModelSource::Hub(id) => Hub::from_environment().ok()?.cached_folder(&id),
            ModelSource::Folder(path) => Some(path.into()),
        };
        names.filter_map(folder).collect()
    }

    pub(super) async fn load(&self, options: &EngineOptions) -> Result<Engine> {
        job::load(&self.gpus().await?, &self.checkpoint(HubFiles::All).await?, options).await
    }

    /// Runs a command that loads this model or, on a later rank of an MPI job, some layers for it.
    pub(super) async fn in_job(&self, command: impl Future<Output = Result<()>>) -> Result<()> {
        job::run(self, self.checkpoint(HubFiles::All), &self.lora, command).await
    }
}
