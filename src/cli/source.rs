//! Opens the model that a name stands for, and downloads it if it must.

use std::sync::Mutex;

use super::output::note;
use super::progress_bars;
use crate::runtime::source::ModelSource;
use crate::runtime::store::Store;
use crate::{Checkpoint, Error, HubFiles, Progress, Quant, Result};

pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

// The option that names a checkpoint. clap would take a doc comment here for the command's description.
#[derive(Clone, Debug, clap::Args)]
pub struct SourceArgs {
    /// A folder, a GGUF file, a Hugging Face id (owner/name[@revision][:Q4_K_M]) or address, or a name from `list`
    /// [default: HuggingFaceTB/SmolLM2-360M-Instruct]
    #[arg(long, value_name = "PATH|ID")]
    pub model: Option<String>,
}

impl SourceArgs {
    pub fn name(&self) -> &str {
        self.model.as_deref().unwrap_or(DEFAULT_MODEL)
    }

    pub async fn checkpoint(&self, files: HubFiles) -> Result<Checkpoint> {
        open_or_fetch("--model", self.name(), files, Quant::None).await
    }

    /// Whether the model is on the hub, and neither its weights nor a copy in the format `quant` are here.
    pub async fn needs_download(&self, quant: Quant) -> bool {
        let Ok(store) = Store::from_environment() else { return false };
        let Some(ModelSource::Hub(id)) = store.resolve(self.name()) else { return false };
        let has_copy = matches!(store.open_copy(&ModelSource::Hub(id.clone()), quant).await, Ok(Some(_)));
        !has_copy && !store.hub().has_weights(&id)
    }
}

/// Opens `model`, which is the value of `flag`, or its stored copy in the format `quant` if there is one.
pub async fn open_or_fetch(flag: &str, model: &str, files: HubFiles, quant: Quant) -> Result<Checkpoint> {
    let store = match Store::from_environment() {
        Ok(store) => store,
        // A path needs neither a home folder nor the hub's variables.
        Err(_) if std::path::Path::new(model).exists() => return Checkpoint::open(model).await,
        Err(error) => return Err(error),
    };
    let source = resolve(&store, flag, model)?;
    if let Some(copy) = store.open_copy(&source, quant).await? {
        return Ok(copy);
    }
    let checkpoint = store.open(&source, files, &mut download_progress(&source), &|_| {}).await?;
    let lacks_weights = matches!(&source, ModelSource::Folder(path) if files == HubFiles::Text && has_only_text(path));
    Ok(if lacks_weights { checkpoint.without_weights() } else { checkpoint })
}

/// Finds what `model`, which is the value of `flag`, stands for.
pub fn resolve(store: &Store, flag: &str, model: &str) -> Result<ModelSource> {
    store.resolve(model).ok_or_else(|| {
        let methods = if flag == "--draft" { "mtp, ngram, " } else { "" };
        let forms =
            format!("{methods}a checkpoint folder, a GGUF file, a name from `warpweft list --catalogue`, or a hub id");
        Error::Checkpoint(format!("there is no folder or file {model:?}; {flag} takes {forms} such as {DEFAULT_MODEL}"))
    })
}

/// Returns progress bars that name their model before its first byte is fetched.
pub fn download_progress(source: &ModelSource) -> impl FnMut(Progress) {
    static LAST_NAMED: Mutex<String> = Mutex::new(String::new());
    let mut bars = progress_bars();
    move |progress| {
        if let (ModelSource::Hub(id), Ok(mut last)) = (source, LAST_NAMED.lock())
            && *last != *id
        {
            note(format_args!("fetching {id} from the hub"));
            last.clone_from(id);
        }
        bars(progress);
    }
}

/// Whether `folder` has no file that could hold weights. It is still enough to see whether the model would fit.
fn has_only_text(folder: &str) -> bool {
    let is_text = |name: &str| {
        name.starts_with('.')
            || ["additional_chat_templates", "1_Pooling"].contains(&name)
            || [".json", ".jinja", ".md", ".txt"].iter().any(|extension| name.ends_with(extension))
    };
    std::fs::read_dir(folder).into_iter().flatten().flatten().all(|file| is_text(&file.file_name().to_string_lossy()))
}
