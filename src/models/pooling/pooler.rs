//! Reads the pooling and the last activation from sentence-transformers' files, or from a GGUF file's metadata.

use serde::Deserialize;

use crate::config::Config;
use crate::kernels::{PoolerActivation, PoolingMode};
use crate::layers::Pooler;
use crate::models::bert;
use crate::printable::printable;
use crate::{Checkpoint, Error, Result};

pub const MODULES_FILE: &str = "modules.json";

/// The older form of a pooling config has a switch for each mode.
const MODE_SWITCHES: [(&str, PoolingMode); 6] = [
    ("pooling_mode_cls_token", PoolingMode::Cls),
    ("pooling_mode_lasttoken", PoolingMode::LastToken),
    ("pooling_mode_max_tokens", PoolingMode::Max),
    ("pooling_mode_mean_sqrt_len_tokens", PoolingMode::MeanSqrtLength),
    ("pooling_mode_mean_tokens", PoolingMode::Mean),
    ("pooling_mode_weightedmean_tokens", PoolingMode::WeightedMean),
];

/// An entry of `modules.json`.
#[derive(Deserialize)]
struct Module {
    path: String,
    /// The path of a Python class.
    #[serde(rename = "type")]
    class: String,
}

pub async fn read(checkpoint: &Checkpoint, config: &Config) -> Result<Pooler> {
    if let Some(header) = checkpoint.gguf_header().await?
        && let Some(pooler) = of_gguf(&header.metadata)?
    {
        return Ok(pooler);
    }
    let modules = read_modules(checkpoint).await?;
    let classes: Vec<&str> = modules.iter().map(|module| last_name(&module.class)).collect();
    let mut pooler = Pooler { mode: PoolingMode::Mean, includes_prompt: true, activation: None };
    match classes[..] {
        [] | ["Transformer"] if bert::is_encoder(config) && bert::is_cross_encoder(config)? => {
            (pooler.mode, pooler.activation) = (PoolingMode::Cls, score_activation(checkpoint, config).await?);
        }
        // sentence-transformers takes the mean of an encoder that says nothing.
        [] => {}
        ["Transformer", "Pooling"] | ["Transformer", "Pooling", "Normalize"] if !bert::is_cross_encoder(config)? => {
            let pooling = read_pooling_config(checkpoint, &modules[1].path).await?;
            pooler.mode = read_mode(&pooling)?;
            pooler.includes_prompt = pooling.or("include_prompt", true)?;
            pooler.activation = (classes.len() == 3).then_some(PoolerActivation::Normalize);
        }
        _ => {
            let supported =
                "a Transformer with a Pooling and perhaps a Normalize, and BERT and XLM-RoBERTa cross-encoders";
            let found = printable(classes.join(", "));
            return Err(Error::Checkpoint(format!(
                "{MODULES_FILE} lists {found}; the supported models are {supported}"
            )));
        }
    }
    Ok(pooler)
}

/// A GGUF file names its pooling only if it is an embedding model. llama.cpp and Ollama normalise every embedding.
pub fn of_gguf(metadata: &Config) -> Result<Option<Pooler>> {
    let key = format!("{}.pooling_type", metadata.or("general.architecture", String::new())?);
    let mode = match metadata.or(&key, 0_u32)? {
        0 => return Ok(None),
        1 => PoolingMode::Mean,
        2 => PoolingMode::Cls,
        3 => PoolingMode::LastToken,
        other => return Err(metadata.refuse(&key, format!("is {other}; a reranker is read only from safetensors"))),
    };
    Ok(Some(Pooler { mode, includes_prompt: true, activation: Some(PoolerActivation::Normalize) }))
}

async fn read_modules(checkpoint: &Checkpoint) -> Result<Vec<Module>> {
    let Some(bytes) = checkpoint.file(MODULES_FILE).await? else { return Ok(Vec::new()) };
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
        .map_err(|cause| Error::Checkpoint(format!("{MODULES_FILE} is not a list of modules: {}", printable(cause))))
}

async fn read_pooling_config(checkpoint: &Checkpoint, folder: &str) -> Result<Config> {
    // The name comes from a downloaded file, and must not lead out of the checkpoint.
    let is_plain = !folder.is_empty() && folder.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let file = format!("{folder}/config.json");
    match if is_plain { checkpoint.file(&file).await? } else { None } {
        Some(bytes) => Config::parse(&file, bytes),
        None => Err(Error::Checkpoint(format!(
            "{} lacks {}, which {MODULES_FILE} names",
            checkpoint.name(),
            printable(file)
        ))),
    }
}

fn read_mode(pooling: &Config) -> Result<PoolingMode> {
    if let Some(mode) = pooling.get("pooling_mode")? {
        return Ok(mode);
    }
    let mut modes = Vec::new();
    for (switch, mode) in MODE_SWITCHES {
        modes.extend(pooling.or(switch, false)?.then_some(mode));
    }
    match modes[..] {
        [] => Ok(PoolingMode::Mean),
        [mode] => Ok(mode),
        _ => Err(pooling.refuse("pooling_mode", "is several modes side by side, which is not supported")),
    }
}

/// Three generations of sentence-transformers each have their own place for this. The default is the sigmoid.
async fn score_activation(checkpoint: &Checkpoint, config: &Config) -> Result<Option<PoolerActivation>> {
    let newest = checkpoint.optional_config("config_sentence_transformers.json").await?;
    let section = config.section("sentence_transformers")?.unwrap_or_else(|| config.blank());
    let places =
        [(&newest, "activation_fn"), (&section, "activation_fn"), (config, "sbert_ce_default_activation_function")];
    for (file, key) in places {
        match file.get::<String>(key)?.as_deref().map(last_name) {
            None => {}
            Some("Identity") => return Ok(None),
            Some("Sigmoid") => break,
            Some(other) => return Err(file.refuse(key, format!("is {other:?}; only Sigmoid or Identity is supported"))),
        }
    }
    Ok(Some(PoolerActivation::Sigmoid))
}

fn last_name(python_path: &str) -> &str {
    python_path.rsplit('.').next().unwrap_or(python_path)
}
