//! What a release in FP8 or NVFP4, such as NVIDIA's ModelOpt makes, says about its own quantisation.
//!
//! The types of its tensors decide each module's format. This description serves to refuse other algorithms, and to
//! estimate the formats where there are no tensors.

use std::collections::BTreeMap;

use safetensors::Dtype;

use crate::config::Config;
use crate::error::Result;
use crate::kernels::{Format, GROUP};
use crate::weights::container::tensor_type::TensorType;
use crate::weights::schemes::block_fp8::{self, ScaleBlock};
use crate::weights::schemes::claims::Claims;
use crate::weights::schemes::float::Float;
use crate::weights::schemes::fp8::{Fp8, Granularity};
use crate::weights::schemes::methods::{Method, declared_module, is_linear};
use crate::weights::schemes::nvfp4::Nvfp4;
use crate::weights::schemes::quant::CONFIG_KEY;
use crate::weights::schemes::scheme::{Scheme, refuse};
use crate::weights::spec::manifest::Manifest;
use crate::weights::spec::matrix::Module;

/// Some releases are described only in this file.
pub const DESCRIPTION_FILE: &str = "hf_quant_config.json";
pub const METHOD: &str = "modelopt";

#[derive(Debug, Default)]
pub struct Description {
    /// The linear modules that are not excluded have this format.
    format: Option<Format>,
    /// These modules are not quantised. A `*` in a name stands for any text.
    excluded: Vec<String>,
    /// A checkpoint of mixed precision gives each module its own format.
    formats: BTreeMap<String, Format>,
    /// The size of the blocks that share a scale in FP8, unless whole modules do.
    block: Option<ScaleBlock>,
}

impl Description {
    /// Reads the description, with module names as `manifest` declares them. It is empty unless `config` is of such a
    /// release.
    pub fn of(config: &Config, manifest: &Manifest) -> Result<Self> {
        let Some(section) = config.section(CONFIG_KEY)? else { return Ok(Self::default()) };
        let block = ScaleBlock::of(config)?;
        let Self { format, excluded, formats, .. } = match section.or("quant_method", String::new())?.as_str() {
            METHOD => Self::read(&section)?,
            block_fp8::METHOD => Self {
                format: Some(block.map_or(Format::Fp8, ScaleBlock::format)),
                // These releases leave the head in floats whether or not they list it.
                excluded: [section.or("modules_to_not_convert", Vec::new())?, vec!["lm_head".into()]].concat(),
                ..Self::default()
            },
            _ => Self::default(),
        };
        let remap = |module: String| declared_module(manifest, &module);
        let formats = formats.into_iter().map(|(module, format)| (remap(module), format)).collect();
        Ok(Self { format, excluded: excluded.into_iter().map(remap).collect(), formats, block })
    }

    fn read(section: &Config) -> Result<Self> {
        let excluded =
            [section.or("exclude_modules", Vec::<String>::new())?, section.or("ignore", Vec::new())?].concat();
        if section.get::<String>("quant_algo")?.as_deref() != Some("MIXED_PRECISION") {
            return Ok(Self { format: algorithm(section)?, excluded, ..Self::default() });
        }
        let mut formats = BTreeMap::new();
        if let Some(layers) = section.section("quantized_layers")? {
            for (module, _) in layers.entries() {
                let Some(layer) = layers.section(module)? else { continue };
                formats.extend(algorithm(&layer)?.map(|format| (module.clone(), format)));
            }
        }
        Ok(Self { format: None, excluded, formats, block: None })
    }
}

impl Method for Description {
    fn find(&self, claims: &mut Claims, module: &Module, columns: u32) -> Result<Option<Box<dyn Scheme>>> {
        let (name, shape) = (&module.name, |per_item: u32| module.shape((columns / per_item).into()));
        // Despite their name, the scales that end in `_inv` multiply the codes.
        let (scale, scale_inv) = (format!("{name}.weight_scale"), format!("{}_scale_inv", module.weight));
        Ok(Some(match claims.dtype(&module.weight) {
            Some(TensorType::Scalar(Dtype::F8_E4M3) | TensorType::E4m3Fnuz) => Box::new(Fp8 {
                codes: claims.claim(&module.weight, &shape(1))?,
                scales: match self.block {
                    Some(block) => claims.floats(&scale_inv, &block.grid_shape(module, columns))?,
                    None if claims.get(&scale_inv).is_some() => claims.scalar(&scale_inv)?,
                    None => claims.scalar(&scale)?,
                },
                granularity: self.block.map_or(Granularity::Tensor, Granularity::Block),
            }),
            Some(TensorType::Scalar(Dtype::U8)) if !columns.is_multiple_of(GROUP) => {
                return Err(refuse(&module.weight, format!("is U8, but NVFP4 cannot hold rows of {columns} weights")));
            }
            Some(TensorType::Scalar(Dtype::U8)) => Box::new(Nvfp4 {
                codes: claims.claim(&module.weight, &shape(2))?,
                group_scales: claims.exactly(&scale, Dtype::F8_E4M3, &shape(GROUP))?,
                scale: claims.scalar(&format!("{name}.weight_scale_2"))?,
                divides: false,
            }),
            _ => return Ok(None),
        }))
    }

    fn estimate(&self, module: &str, _: u32, _: Float) -> Option<Format> {
        let is_included = |_: &Format| is_linear(module) && !self.excluded.iter().any(|it| matches(it, module));
        self.formats.get(module).copied().or(self.format.filter(is_included))
    }
}

/// Gives `config` the one form that the rest of the crate reads, a `quantization_config` with a `quant_method`.
///
/// `file` is the contents of [`DESCRIPTION_FILE`], if there is one. Some releases are described only there, and
/// ModelOpt 0.31 wrote a `quantization_config` that names no method.
pub fn adopt_description(config: &mut Config, file: Option<&[u8]>) -> Result<()> {
    let mut described = None;
    if let Some(file) = file {
        let file = Config::parse(DESCRIPTION_FILE, file)?;
        let section = file.section("quantization")?.ok_or_else(|| file.refuse("quantization", "is missing"))?;
        Description::read(&section)?;
        described = Some(section);
    }
    if let Some(section) = config.section(CONFIG_KEY)? {
        match section.get::<String>("quant_method")?.as_deref() {
            Some("modelopt_fp8" | "modelopt_fp4") => described = described.or(Some(section)),
            Some(_) => return Ok(()),
            None if section.has("quant_algo") || is_made_by_modelopt(&section)? => {
                described = described.or(Some(section))
            }
            None => {}
        }
    }
    if let Some(mut section) = described {
        section.set("quant_method", METHOD.into());
        config.set(CONFIG_KEY, section.into());
    }
    Ok(())
}

fn is_made_by_modelopt(section: &Config) -> Result<bool> {
    let Some(producer) = section.section("producer")? else { return Ok(false) };
    Ok(producer.get::<String>("name")?.as_deref() == Some(METHOD))
}

/// Reads `quant_algo`. A checkpoint that quantises only its KV cache names no algorithm.
fn algorithm(section: &Config) -> Result<Option<Format>> {
    match section.get::<String>("quant_algo")?.as_deref() {
        None => Ok(None),
        Some("FP8") => Ok(Some(Format::Fp8)),
        Some("NVFP4" | "W4A16_NVFP4") => match section.size_or("group_size", GROUP)? {
            GROUP => Ok(Some(Format::Nvfp4)),
            size => Err(section.refuse("group_size", format!("must be {GROUP} for NVFP4, not {size}"))),
        },
        Some(other) => {
            let problem = format!("is {other:?}; only FP8, NVFP4, W4A16_NVFP4 and a mix of them are supported");
            Err(section.refuse("quant_algo", problem))
        }
    }
}

/// Whether `name` is `pattern` with some text for each `*`.
fn matches(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = name.strip_prefix(start).and_then(|name| name.strip_suffix(end));
    inner.and_then(|inner| middle.split('*').try_fold(inner, |left, word| Some(left.split_once(word)?.1))).is_some()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::weights::testing::seeded;

    fn matches_by_trial(pattern: &str, name: &str) -> bool {
        match pattern.split_at_checked(1) {
            None => name.is_empty(),
            Some(("*", rest)) => (0..=name.len()).any(|skipped| matches_by_trial(rest, &name[skipped..])),
            Some((first, rest)) => name.strip_prefix(first).is_some_and(|name| matches_by_trial(rest, name)),
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_star_stands_for_any_text(pattern in "[ab*]{0,5}", name in "[ab]{0,5}") {
            prop_assert_eq!(matches(&pattern, &name), matches_by_trial(&pattern, &name));
        }
    }
}
