//! mlx-lm's releases, in its affine mode or in MXFP4.

use std::collections::BTreeMap;

use safetensors::Dtype;

use super::{Method, declared_module, one_of, read_bits, read_group_size, refuse_if_set};
use crate::config::Config;
use crate::error::Result;
use crate::kernels::{BLOCK, Format, Grouped, MAX_EXPERTS, Offsets};
use crate::weights::container::index::Tensor;
use crate::weights::schemes::claims::Claims;
use crate::weights::schemes::float::Float;
use crate::weights::schemes::integers::{Grouping, Integers, Packing, Zeros};
use crate::weights::schemes::mxfp4::Mxfp4;
use crate::weights::schemes::scheme::{Scheme, refuse};
use crate::weights::spec::manifest::Manifest;
use crate::weights::spec::matrix::Module;

const CONFIG_KEY: &str = "quantization";
/// MLX stacks a layer's experts in one module of this name.
const STACKED_EXPERTS: &str = ".switch_mlp.";

/// Returns the section that describes a release of MLX, which names no method.
pub fn section(config: &Config) -> Result<Option<Config>> {
    let is_mlx = config.get::<serde_json::Value>(CONFIG_KEY)?.is_some_and(|it| it.get("bits").is_some());
    if is_mlx { config.section(CONFIG_KEY) } else { Ok(None) }
}

#[derive(Clone, Copy)]
enum Mode {
    Affine(Grouping),
    Mxfp4,
}

impl Mode {
    fn read(section: &Config) -> Result<Self> {
        refuse_if_set(section, &["global_scale"])?;
        if one_of(section, "mode", &["affine", "mxfp4"])?.is_some_and(|mode| mode == "mxfp4") {
            return Ok(Self::Mxfp4);
        }
        let bits = read_bits(section, "bits", 4, &Grouping::BITS)?;
        Ok(Self::Affine(Grouping { bits, size: read_group_size(section, 64)? }))
    }
}

pub struct Mlx {
    mode: Mode,
    /// The modules that have a mode of their own, or none.
    exceptions: BTreeMap<String, Option<Mode>>,
}

impl Mlx {
    pub fn read(section: &Config, manifest: &Manifest) -> Result<Self> {
        let mut exceptions = BTreeMap::new();
        for (module, _) in section.entries().filter(|(_, value)| value.is_object() || **value == false) {
            let mode = section.section(module)?.as_ref().map(Mode::read).transpose()?;
            exceptions.insert(expert_name(&declared_module(manifest, module), 0), mode);
        }
        Ok(Self { mode: Mode::read(section)?, exceptions })
    }
}

impl Method for Mlx {
    fn adapt(&self, claims: &mut Claims) -> Result<()> {
        // A convolution has its channels last, and with one channel a group that leaves the values in their order.
        let is_kernel = |name: &str, it: &Tensor| name.ends_with("conv1d.weight") && matches!(it.shape[..], [_, _, 1]);
        for (name, tensor) in claims.extract(is_kernel) {
            let shape = vec![tensor.shape[0], 1, tensor.shape[1]];
            claims.insert(name, tensor.reshaped(shape))?;
        }
        let is_stack = |name: &str, it: &Tensor| {
            let is_few = matches!(it.shape[..], [experts, _, _] if (1..=u64::from(MAX_EXPERTS)).contains(&experts));
            name.contains(STACKED_EXPERTS) && is_few
        };
        for (name, stack) in claims.extract(is_stack) {
            for (expert, tensor) in stack.matrices(1)?.enumerate() {
                let name = expert_name(&name, expert);
                claims.insert(name.clone(), Tensor { name, ..tensor })?;
            }
        }
        Ok(())
    }

    /// As in mlx-lm, the shapes tell a module's mode.
    fn find(&self, claims: &mut Claims, module: &Module, columns: u32) -> Result<Option<Box<dyn Scheme>>> {
        if !claims.dtype(&module.weight).is_some_and(|dtype| dtype == Dtype::U32) {
            return Ok(None);
        }
        let [scales, minimums] = ["scales", "biases"].map(|suffix| format!("{}.{suffix}", module.name));
        let (words, groups) = (claims.width(&module.weight), claims.width(&scales).max(1));
        let bits = Grouping::BITS.into_iter().find(|bits| words.saturating_mul(32) == u64::from(bits * columns));
        let size = (u64::from(columns) / groups) as u32;
        let (Some(bits), true) = (bits, columns.is_multiple_of(BLOCK) && Grouping::allows_size(size)) else {
            let problem = format!("has rows of {words} words in {groups} groups, which cannot be {columns} weights");
            return Err(refuse(&module.weight, problem));
        };
        if claims.dtype(&scales).is_some_and(|dtype| dtype == Dtype::U8) {
            let codes = claims.claim(&module.weight, &module.shape((columns / 8).into()))?;
            return Ok(Some(Box::new(Mxfp4 {
                codes,
                scales: claims.claim(&scales, &module.shape((columns / BLOCK).into()))?,
            })));
        }
        let grouping = Grouping { bits, size: Some(size) };
        let shape = module.shape(grouping.groups(columns));
        Ok(Some(Box::new(Integers {
            grouping,
            columns,
            codes: claims.claim(&module.weight, &module.shape(words))?,
            packing: Packing::Words,
            scales: claims.floats(&scales, &shape)?,
            zeros: Zeros::Minimums(claims.floats(&minimums, &shape)?),
            column_groups: None,
            spare_bias: None,
        })))
    }

    fn estimate(&self, module: &str, columns: u32, float: Float) -> Option<Format> {
        let format = match self.exceptions.get(module).copied().unwrap_or(Some(self.mode))? {
            Mode::Affine(grouping) => grouping.format(columns, float, Offsets::Minimum),
            Mode::Mxfp4 => Grouped::MXFP4,
        };
        columns.is_multiple_of(format.group).then_some(Format::Grouped(format))
    }
}

/// Returns what transformers calls one expert's share of a stacked module or tensor. Other names stay as they are.
fn expert_name(name: &str, expert: usize) -> String {
    let Some((layer, rest)) = name.split_once(STACKED_EXPERTS) else { return name.into() };
    format!("{layer}.experts.{expert}.{}", rest.replacen("fc1", "up_proj", 1).replacen("fc2", "down_proj", 1))
}
