//! The options that say which model to load, where and how.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use super::output::note;
use super::source::{SourceArgs, open_or_fetch};
use super::{job, output, size};
use crate::engine::{DeviceMemory, place};
use crate::printable::printable;
use crate::runtime::gguf_choice::propose_file;
use crate::runtime::source::ModelSource;
use crate::runtime::store::Store;
use crate::{
    Checkpoint, Draft, Engine, EngineOptions, Error, Gpu, GpuOptions, HubFiles, Inspection, Precision, Quant, Result,
};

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

/// The options of every command that loads a model.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct ModelArgs {
    #[command(flatten)]
    pub(super) source: SourceArgs,
    /// A GPU's index or part of its name; several, with commas, share the model [default: the best real GPU]
    #[arg(long)]
    pub device: Option<String>,
    /// How several devices or MPI ranks share the model: each has some layers, or a shard of every layer
    #[arg(long, value_name = "layers|tensor", default_value = "layers")]
    pub parallel: crate::Parallelism,
    /// The first layer of each pipeline stage but the first [default: in proportion to the devices' memory]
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
    /// Returns the model's name, as the user gave it.
    pub(super) fn name(&self) -> &str {
        self.source.name()
    }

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

    /// Opens the folder or a stored copy in the chosen format, or fetches `files` from the hub with progress bars.
    pub async fn checkpoint(&self, files: HubFiles) -> Result<Checkpoint> {
        match open_or_fetch("--model", self.name(), files, self.quant).await {
            Err(error @ Error::SeveralModels(_)) => Err(explain_several(error, self.budget().await, "--model ")),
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
            parallel: self.parallel,
            split: self.split.clone(),
            ..EngineOptions::default()
        })
    }

    pub(super) async fn draft(&self, files: HubFiles) -> Result<Option<Draft>> {
        Ok(match self.draft.as_deref() {
            None => None,
            Some("mtp") => Some(Draft::Mtp),
            Some("ngram") => Some(Draft::Ngram),
            Some(model) => Some(Draft::Checkpoint(open_or_fetch("--draft", model, files, Quant::None).await?)),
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
        let Ok(store) = Store::from_environment() else { return Vec::new() };
        let names = [self.name()].into_iter().chain(self.draft.iter().chain(&self.lora).map(String::as_str));
        let folder = |name| match store.resolve(name)? {
            ModelSource::Hub(id) => store.hub().cached_folder(&id),
            ModelSource::Folder(path) => Some(path.into()),
        };
        names.filter_map(folder).collect()
    }

    /// Loads the model. One that does not fit is refused before its download or, at a terminal, offered in a format that
    /// does.
    pub(super) async fn load(&self, options: &EngineOptions) -> Result<Engine> {
        let (gpus, mut options, mut model) = (self.gpus().await?, options.clone(), self.clone());
        let mut outcome = Ok(());
        if !job::is_split_over_ranks() && self.source.needs_download(self.quant).await {
            let devices: Vec<DeviceMemory> = gpus.iter().map(DeviceMemory::of).collect();
            outcome = place(&self.checkpoint(HubFiles::Text).await?, &options, &devices).await.map(drop);
        }
        let refusal = match outcome {
            Ok(()) => match job::load(&gpus, &self.checkpoint(HubFiles::All).await?, &options).await {
                Ok(engine) => return Ok(engine),
                Err(error) => error,
            },
            Err(error) => error,
        };
        options.quant = offer_format(&refusal, "Load it").ok_or(refusal)?;
        model.quant = options.quant;
        job::load(&gpus, &model.checkpoint(HubFiles::All).await?, &options).await
    }

    /// Runs a command that loads this model or, on a later rank of an MPI job, some layers for it.
    pub(super) async fn in_job(&self, command: impl Future<Output = Result<()>>) -> Result<()> {
        job::run(self, self.checkpoint(HubFiles::All), &self.lora, command).await
    }
}

/// Asks a user at a terminal whether to do `what` in the format that would fit, and returns that format if so.
pub(super) fn offer_format(refusal: &Error, what: &str) -> Option<Quant> {
    let Error::DoesNotFit(details) = refusal else { return None };
    let format = details.alternatives.format.as_ref()?;
    let question = format!("{refusal}.\n{what} in {}, which needs {}?", format.quant, size::show(format.needed));
    format.quant.parse().ok().filter(|_| output::confirm(&question))
}

/// Adds a proposal to an error that lists several GGUF models. `flag` goes before the proposed name.
pub(super) fn explain_several(error: Error, budget: Option<u64>, flag: &str) -> Error {
    let Error::SeveralModels(models) = error else { return error };
    let proposal = match (propose_file(&models.choices, budget), budget.map(size::show)) {
        (Some(choice), Some(budget)) => format!("{flag}{} would fit the GPU's {budget}", choice.name),
        (Some(choice), None) => format!("try {flag}{}", choice.name),
        (None, Some(budget)) => format!("none that is supported would fit the GPU's {budget}"),
        (None, None) => "none of them is supported".into(),
    };
    Error::request(format!("{models}\n{}", printable(proposal)))
}
