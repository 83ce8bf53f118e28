//! The GGUF models that Ollama and LM Studio hold on this computer. Nothing here writes.
//!
//! ```text
//! Ollama      manifests/HOST/NAMESPACE/MODEL/TAG     JSON that names the model's layers by their digests
//!             blobs/sha256-DIGEST                    a layer, one of which is the GGUF file
//! LM Studio   PUBLISHER/REPOSITORY/FILE.gguf
//! ```
//!
//! The source of one of Ollama's models is its manifest, which has the model's name and follows its updates.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{StoredKind, StoredModel};
use crate::runtime::source::ModelSource;
use crate::weights::{GgufFile, entries, files_within, gguf_part_names};

const OLLAMA_REGISTRY: &str = "registry.ollama.ai";
/// Ollama's system service keeps its models in one of these.
const OLLAMA_SERVICE_FOLDERS: [&str; 3] =
    ["/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama"];
const WEIGHTS_LAYER: &str = "application/vnd.ollama.image.model";
const ADAPTER_LAYER: &str = "application/vnd.ollama.image.adapter";
const LARGEST_JSON_BYTES: u64 = 1 << 20;

/// The folders in which the other apps may keep models.
#[derive(Default)]
pub struct OtherApps {
    ollama: Vec<PathBuf>,
    lm_studio: Vec<PathBuf>,
}

#[derive(Deserialize)]
struct Manifest {
    layers: Vec<Layer>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LmStudioSettings {
    downloads_folder: PathBuf,
}

impl OtherApps {
    pub fn from_environment() -> Self {
        Self::new(std::env::home_dir().as_deref(), std::env::var_os("OLLAMA_MODELS"))
    }

    /// Takes the user's home folder and the value of `OLLAMA_MODELS`.
    pub fn new(home: Option<&Path>, ollama_models: Option<OsString>) -> Self {
        let ollama = match ollama_models.filter(|folder| !folder.is_empty()) {
            Some(folder) => vec![folder.into()],
            None => {
                let of_service = OLLAMA_SERVICE_FOLDERS.map(PathBuf::from);
                home.map(|home| home.join(".ollama").join("models")).into_iter().chain(of_service).collect()
            }
        };
        Self { ollama, lm_studio: home.map(lm_studio_folders).unwrap_or_default() }
    }

    /// Lists the models whose files are whole. Of two with the same name, only the first is listed.
    pub fn list(&self) -> Vec<StoredModel> {
        let manifests = self.ollama.iter().flat_map(|folder| files_within(&folder.join("manifests")));
        let repositories = self.lm_studio.iter().flat_map(|folder| entries(folder)).flat_map(|owner| entries(&owner));
        let mut models: Vec<_> = manifests.filter_map(|manifest| ollama_model(&manifest)).collect();
        models.extend(repositories.flat_map(|repository| lm_studio_models(&repository)));
        models.sort_by(|one, other| one.name.cmp(&other.name));
        models.dedup_by(|later, earlier| later.name == earlier.name);
        models
    }

    /// Finds a model by its name, in any case. `:latest` may be left out, unless the rest could be a hub id.
    pub fn find(&self, name: &str) -> Option<StoredModel> {
        let name = if name.contains([':', '/']) { name.into() } else { format!("{name}:latest") };
        self.list().into_iter().find(|model| model.name.eq_ignore_ascii_case(&name))
    }
}

/// Returns the name that Ollama gives to the model with this manifest, if the path is that of one.
pub fn ollama_name(manifest: &Path) -> Option<String> {
    let names: Vec<&str> = manifest.iter().rev().take(5).map_while(|name| name.to_str()).collect();
    match names[..] {
        [tag, model, "library", OLLAMA_REGISTRY, "manifests"] => Some(format!("{model}:{tag}")),
        [tag, model, namespace, OLLAMA_REGISTRY, "manifests"] => Some(format!("{namespace}/{model}:{tag}")),
        [tag, model, namespace, host, "manifests"] if host.contains(['.', ':']) => {
            Some(format!("{host}/{namespace}/{model}:{tag}"))
        }
        _ => None,
    }
}

/// Returns the GGUF file if `path` is one of Ollama's manifests, and else `path`.
pub fn weights_path(path: &Path) -> PathBuf {
    ollama_name(path).and_then(|_| ollama_weights(path)).unwrap_or_else(|| path.into())
}

/// A model with an adapter gives `None`, since its weights alone would answer differently.
fn ollama_weights(manifest: &Path) -> Option<PathBuf> {
    let Manifest { layers } = read_json(manifest)?;
    if layers.iter().any(|layer| layer.media_type == ADAPTER_LAYER) {
        return None;
    }
    let digest = layers.iter().find(|layer| layer.media_type == WEIGHTS_LAYER)?.digest.strip_prefix("sha256:")?;
    let file = manifest.ancestors().nth(5)?.join("blobs").join(format!("sha256-{digest}"));
    (digest.bytes().all(|byte| byte.is_ascii_hexdigit()) && file.is_file()).then_some(file)
}

fn ollama_model(manifest: &Path) -> Option<StoredModel> {
    let (name, file) = (ollama_name(manifest)?, ollama_weights(manifest)?);
    let source = ModelSource::folder(manifest).ok()?;
    Some(StoredModel::of_files(name, source, StoredKind::OtherApp("Ollama"), file.clone(), &[file]))
}

/// LM Studio's own folder may have been moved, and its settings may name another for the models.
fn lm_studio_folders(home: &Path) -> Vec<PathBuf> {
    let moved = fs::read_to_string(home.join(".lmstudio-home-pointer")).map(|path| PathBuf::from(path.trim()));
    let usual = [home.join(".lmstudio"), home.join(".cache").join("lm-studio")];
    let models_folder = |own: PathBuf| match read_json::<LmStudioSettings>(&own.join("settings.json")) {
        Some(settings) if settings.downloads_folder.is_absolute() => settings.downloads_folder,
        _ => own.join("models"),
    };
    moved.into_iter().filter(|path| path.is_absolute()).chain(usual).map(models_folder).collect()
}

fn lm_studio_models(repository: &Path) -> Vec<StoredModel> {
    let relative = |file: &PathBuf| Some(file.strip_prefix(repository).ok()?.to_str()?.replace('\\', "/"));
    let files: Vec<String> = files_within(repository).iter().filter_map(relative).collect();
    let describe = |model: GgufFile| {
        let (publisher, own_name) = (repository.parent()?.file_name()?, repository.file_name()?);
        let name = format!("lm-studio/{}/{}:{}", publisher.display(), own_name.display(), model.tag);
        let parts: Vec<_> = gguf_part_names(&model.file).iter().map(|part| repository.join(part)).collect();
        let (source, kind) = (ModelSource::folder(&parts[0]).ok()?, StoredKind::OtherApp("LM Studio"));
        parts
            .iter()
            .all(|part| part.is_file())
            .then(|| StoredModel::of_files(name, source, kind, parts[0].clone(), &parts))
    };
    GgufFile::among(files.iter().map(|file| (file.as_str(), 0))).into_iter().filter_map(describe).collect()
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    // Opening a pipe would wait for ever.
    let file = path.is_file().then(|| File::open(path).ok())??;
    serde_json::from_reader(BufReader::new(file.take(LARGEST_JSON_BYTES))).ok()
}
