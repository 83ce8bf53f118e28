//! The bodies of `/api/tags`, `/api/ps`, `/api/show` and `/api/version`.

use jiff::Timestamp;
use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::protocol::json::Object;

/// Clients turn features on by Ollama's version, so this is the one whose API is served.
const OLLAMA_VERSION: &str = "0.12.11";
/// The API has no other way to say that a model stays loaded.
const NEVER: &str = "2999-01-01T00:00:00Z";

#[derive(Serialize)]
pub struct Version {
    version: &'static str,
    warpweft: &'static str,
}

impl Version {
    pub const CURRENT: Self = Self { version: OLLAMA_VERSION, warpweft: env!("CARGO_PKG_VERSION") };
}

#[derive(Serialize)]
pub struct ModelList<Model> {
    pub models: Vec<Model>,
}

#[derive(Serialize)]
pub struct Details {
    parent_model: &'static str,
    format: &'static str,
    family: String,
    families: Vec<String>,
    parameter_size: String,
    quantization_level: String,
}

impl Details {
    pub fn new(is_gguf: bool, family: &str, parameters: u64, weight_bytes: u64) -> Self {
        let units = [(1e9, "B"), (1e6, "M")].into_iter().find(|(unit, _)| parameters as f64 >= *unit);
        let (unit, suffix) = units.unwrap_or((1e3, "K"));
        let bits = (80.0 * weight_bytes as f64 / parameters.max(1) as f64).round() / 10.0;
        Self {
            parent_model: "",
            format: if is_gguf { "gguf" } else { "safetensors" },
            family: family.into(),
            families: vec![family.into()],
            parameter_size: format!("{:.1}{suffix}", parameters as f64 / unit),
            quantization_level: format!("{bits}-bit"),
        }
    }
}

#[derive(Serialize)]
pub struct ListedModel {
    name: String,
    model: String,
    modified_at: String,
    size: u64,
    digest: String,
    details: Details,
}

impl ListedModel {
    /// Clients tell models apart by their digests. Hashing the weights would take minutes, so it is of the name and the
    /// size.
    pub fn new(name: &str, modified: Timestamp, size: u64, details: Details) -> Self {
        let digest = format!("{:x}", Sha256::digest(format!("{name} {size}")));
        Self { name: name.into(), model: name.into(), modified_at: modified.to_string(), size, digest, details }
    }

    /// The entry for the same model while it is loaded. Without `expires`, it stays loaded.
    pub fn running(
        self,
        gpu_bytes: u64,
        context_length: usize,
        expires: Option<Timestamp>,
        requests: usize,
    ) -> RunningModel {
        let expires_at = expires.map_or(NEVER.into(), |time| time.to_string());
        RunningModel {
            listed: Self { size: gpu_bytes, ..self },
            size_vram: gpu_bytes,
            context_length,
            expires_at,
            requests,
        }
    }
}

#[derive(Serialize)]
pub struct RunningModel {
    #[serde(flatten)]
    listed: ListedModel,
    size_vram: u64,
    context_length: usize,
    expires_at: String,
    requests: usize,
}

#[derive(Serialize)]
pub struct ShownModel<'a> {
    pub modelfile: &'static str,
    /// Each line has a default's name and its value.
    pub parameters: String,
    pub template: &'a str,
    pub details: Details,
    /// The model's shape, under the keys that GGUF has for it.
    pub model_info: Object,
    pub capabilities: Vec<&'static str>,
    pub modified_at: String,
}
