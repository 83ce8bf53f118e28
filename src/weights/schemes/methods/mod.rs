//! The quantisation methods that a release's `quantization_config` can name. Each finds its modules' [`Scheme`]s.
//!
//! The config says which variant a release is, and what is not supported is refused by its key. The tensors say which
//! modules are quantised.

mod awq;
mod compressed_tensors;
mod gptq;
mod mlx;
mod mxfp4;

use crate::config::Config;
use crate::error::Result;
use crate::kernels::Format;
use crate::weights::schemes::block_fp8;
use crate::weights::schemes::claims::Claims;
use crate::weights::schemes::float::Float;
use crate::weights::schemes::integers::Grouping;
use crate::weights::schemes::modelopt::{self, Description};
use crate::weights::schemes::quant::{self, CONFIG_KEY};
use crate::weights::schemes::scheme::Scheme;
use crate::weights::spec::manifest::Manifest;
use crate::weights::spec::matrix::Module;

/// In a checkpoint that `quantize` made of a release, this key has the release's own `quantization_config`.
pub const RELEASE_KEY: &str = "release";

/// The values of `quant_method` in the releases that are read.
const METHODS: [&str; 6] = ["awq", "compressed-tensors", block_fp8::METHOD, "gptq", modelopt::METHOD, "mxfp4"];

pub trait Method {
    /// Gives tensors the names and shapes that transformers has for them.
    fn adapt(&self, _claims: &mut Claims) -> Result<()> {
        Ok(())
    }

    /// Claims the tensors of a module, unless this method has not quantised it.
    fn find(&self, claims: &mut Claims, module: &Module, columns: u32) -> Result<Option<Box<dyn Scheme>>>;

    /// Guesses a module's format from the config alone, unless it is probably plain floats of the type `float`.
    fn estimate(&self, module: &str, columns: u32, float: Float) -> Option<Format>;
}

/// Reads the method of the checkpoint that `config` describes. With none, FP8 and NVFP4 are taken to be ModelOpt's.
pub fn method_of(config: &Config, manifest: &Manifest) -> Result<Box<dyn Method>> {
    if let Some(section) = mlx::section(config)? {
        return Ok(Box::new(mlx::Mlx::read(&section, manifest)?));
    }
    let Some(section) = release_section(config)? else { return Ok(Box::new(Description::of(config, manifest)?)) };
    Ok(match section.or("quant_method", String::new())?.as_str() {
        "awq" => Box::new(awq::Awq::read(&section)?),
        "compressed-tensors" => Box::new(compressed_tensors::CompressedTensors::read(&section, manifest)?),
        "gptq" => Box::new(gptq::Gptq::read(&section)?),
        "mxfp4" => Box::new(mxfp4::Mxfp4Experts),
        other => {
            let known = METHODS.join(", ");
            let problem = format!("is {other:?}, and only {known} are read; load the unquantised model as q8 or q4");
            return Err(section.refuse("quant_method", problem));
        }
    })
}

/// Whether checkpoints with this `quant_method` are read, at least in their usual variants.
#[cfg(any(feature = "desktop", feature = "web"))]
pub fn is_known_method(name: &str) -> bool {
    name == quant::METHOD || METHODS.contains(&name)
}

/// Whether MLX has converted the checkpoint, which changes more than the matrices in some families.
pub fn is_mlx_release(config: &Config) -> Result<bool> {
    Ok(mlx::section(config)?.is_some())
}

/// Returns the description that a copy has to keep, because modules that stay as they are cannot be read without it.
pub fn release_section(config: &Config) -> Result<Option<Config>> {
    let Some(section) = config.section(CONFIG_KEY)? else { return Ok(None) };
    match section.or("quant_method", String::new())?.as_str() {
        quant::METHOD => section.section(RELEASE_KEY),
        modelopt::METHOD | block_fp8::METHOD => Ok(None),
        _ => Ok(Some(section)),
    }
}

/// Refuses `key` unless it is absent or one of the `allowed` words, in any case. Returns it in lower case.
fn one_of(section: &Config, key: &str, allowed: &[&str]) -> Result<Option<String>> {
    match section.get::<String>(key)?.map(|word| word.to_lowercase()) {
        Some(word) if !allowed.contains(&word.as_str()) => {
            Err(section.refuse(key, format!("is {word:?}; what is supported is {}", allowed.join(", "))))
        }
        word => Ok(word),
    }
}

/// Refuses those of the `keys` that are set to anything but null, false or an empty object.
fn refuse_if_set(section: &Config, keys: &[&str]) -> Result<()> {
    for key in keys {
        let is_set = |value: serde_json::Value| value != false && value != serde_json::json!({});
        if section.get(key)?.is_some_and(is_set) {
            return Err(section.refuse(key, "is set, which is not supported"));
        }
    }
    Ok(())
}

fn read_bits(section: &Config, key: &str, default: u32, allowed: &[u32]) -> Result<u32> {
    match section.size_or(key, default)? {
        bits if allowed.contains(&bits) => Ok(bits),
        bits => Err(section.refuse(key, format!("is {bits}; the supported widths are {allowed:?}"))),
    }
}

/// Reads `group_size`, in which −1 stands for a whole row.
fn read_group_size(section: &Config, default: i32) -> Result<Option<u32>> {
    match section.or("group_size", default)? {
        -1 => Ok(None),
        size if u32::try_from(size).is_ok_and(Grouping::allows_size) => Ok(Some(size.cast_unsigned())),
        size => Err(section.refuse("group_size", format!("must be 16, a multiple of 32 or -1, not {size}"))),
    }
}

/// Whether a module is a linear one, as opposed to a table of embeddings.
pub fn is_linear(module: &str) -> bool {
    !module.rsplit('.').next().is_some_and(|last| last.contains("embed"))
}

/// Returns the name under which `manifest` declares a module that a config names.
pub fn declared_module(manifest: &Manifest, module: &str) -> String {
    // Names are remapped as those of tensors, which go on after their module's with a dot.
    manifest.canonical_name(&format!("{module}.")).trim_end_matches('.').into()
}
