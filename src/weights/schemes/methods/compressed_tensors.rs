//! The releases of llm-compressor, in the format of its library compressed-tensors.

use std::collections::BTreeSet;

use regex::{Regex, RegexBuilder};
use safetensors::Dtype;

use super::{Method, declared_module, is_linear, one_of, read_bits, read_group_size, refuse_if_set};
use crate::config::Config;
use crate::error::Result;
use crate::kernels::{BLOCK, Format, GROUP, Grouped, Offsets};
use crate::weights::container::tensor_type::TensorType;
use crate::weights::schemes::block_fp8::ScaleBlock;
use crate::weights::schemes::claims::Claims;
use crate::weights::schemes::column_groups::ColumnGroups;
use crate::weights::schemes::float::Float;
use crate::weights::schemes::fp8::{Fp8, Granularity};
use crate::weights::schemes::integers::{Grouping, Integers, Packing, Zeros};
use crate::weights::schemes::mxfp4::Mxfp4;
use crate::weights::schemes::nvfp4::Nvfp4;
use crate::weights::schemes::scheme::{Scheme, refuse};
use crate::weights::spec::manifest::Manifest;
use crate::weights::spec::matrix::Module;

const FORMATS: [&str; 8] = [
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
    "dense",
];
/// The regular expressions of a config serve only to estimate sizes, so any beyond these limits are passed over.
const MAX_PATTERNS: usize = 64;
const MAX_COMPILED_REGEX_BYTES: usize = 1 << 17;

pub struct CompressedTensors {
    groups: Vec<(Kind, Modules)>,
    ignored: Modules,
}

/// How the weights of one of the `config_groups` are quantised.
#[derive(Clone, Copy)]
enum Kind {
    Integers(IntegerKind),
    Fp8(Granularity),
    Nvfp4,
    Mxfp4,
}

#[derive(Clone, Copy)]
struct IntegerKind {
    grouping: Grouping,
    has_one_scale: bool,
    is_symmetric: bool,
    has_activation_order: bool,
}

/// The modules that a list of `targets` or of `ignore` selects.
struct Modules {
    names: BTreeSet<String>,
    patterns: Vec<Regex>,
}

impl CompressedTensors {
    pub fn read(section: &Config, manifest: &Manifest) -> Result<Self> {
        one_of(section, "format", &FORMATS)?;
        refuse_if_set(section, &["transform_config", "moe_sparsity_config"])?;
        if let Some(sparsity) = section.section("sparsity_config")? {
            one_of(&sparsity, "format", &["dense"])?;
        }
        let (mut groups, mut budget) = (Vec::new(), MAX_PATTERNS);
        if let Some(listed) = section.section("config_groups")? {
            for (name, _) in listed.entries() {
                let Some(group) = listed.section(name)? else { continue };
                let Some(weights) = group.section("weights")? else { continue };
                one_of(&group, "format", &FORMATS)?;
                groups.push((Kind::read(&weights)?, Modules::read(&group, "targets", manifest, &mut budget)?));
            }
        }
        Ok(Self { groups, ignored: Modules::read(section, "ignore", manifest, &mut budget)? })
    }
}

impl Method for CompressedTensors {
    /// The types and shapes of a module's tensors tell its group, since `targets` may name classes of modules.
    fn find(&self, claims: &mut Claims, module: &Module, columns: u32) -> Result<Option<Box<dyn Scheme>>> {
        let (packed, scales) = (format!("{}.weight_packed", module.name), format!("{}.weight_scale", module.name));
        let codes = if claims.get(&packed).is_some() { &packed } else { &module.weight };
        let Some(dtype) = claims.dtype(codes).filter(|dtype| Float::of(*dtype).is_none()) else { return Ok(None) };
        let of_type = || self.groups.iter().map(|(kind, _)| *kind).filter(|kind| kind.has_codes(dtype));
        let fits = |kind: &Kind| {
            let has_scales =
                claims.get(&scales).is_some_and(|it| it.shape == kind.scale_shape(claims, module, columns));
            let needs_zeros = matches!(kind, Kind::Integers(IntegerKind { is_symmetric: false, .. }));
            let has_zeros = claims.get(&format!("{}.weight_zero_point", module.name)).is_some();
            has_scales && (has_zeros || !needs_zeros) && claims.width(codes) == kind.code_width(dtype, columns)
        };
        let Some(kind) = of_type().find(fits).or(of_type().next()) else {
            return Err(refuse(codes, format!("has the type {dtype}, which none of the `config_groups` stores")));
        };
        if dtype == Dtype::U8 && !columns.is_multiple_of(if matches!(kind, Kind::Nvfp4) { GROUP } else { BLOCK }) {
            return Err(refuse(codes, format!("is FP4, whose groups cannot make rows of {columns} weights")));
        }
        let shape = kind.scale_shape(claims, module, columns);
        let codes = claims.claim(codes, &module.shape(kind.code_width(dtype, columns)))?;
        Ok(Some(match kind {
            Kind::Integers(kind) => {
                let packing = if dtype == Dtype::I8 { Packing::SignedBytes } else { Packing::Words };
                let (scales, zeros) = (claims.floats(&scales, &shape)?, kind.zeros(claims, module, &shape)?);
                let column_groups = kind.column_groups(claims, module, columns)?;
                // This tensor repeats the module's shape, which the config gives too.
                let own_shape = format!("{}.weight_shape", module.name);
                if claims.get(&own_shape).is_some() {
                    claims.claim(&own_shape, &[module.row_shape.len() as u64 + 1])?;
                }
                let grouping = kind.grouping;
                Box::new(Integers { grouping, columns, codes, packing, scales, zeros, column_groups, spare_bias: None })
            }
            Kind::Fp8(granularity) => Box::new(Fp8 { codes, scales: claims.floats(&scales, &shape)?, granularity }),
            Kind::Nvfp4 => Box::new(Nvfp4 {
                codes,
                group_scales: claims.exactly(&scales, Dtype::F8_E4M3, &shape)?,
                scale: claims.scalar(&format!("{}.weight_global_scale", module.name))?,
                divides: true,
            }),
            Kind::Mxfp4 => Box::new(Mxfp4 { codes, scales: claims.exactly(&scales, Dtype::U8, &shape)? }),
        }))
    }

    fn estimate(&self, module: &str, columns: u32, float: Float) -> Option<Format> {
        let class = if is_linear(module) { "Linear" } else { "Embedding" };
        let group = |name| self.groups.iter().find(|(_, targets)| targets.contains(name));
        let (kind, _) = group(module).or_else(|| group(class)).filter(|_| !self.ignored.contains(module))?;
        Some(kind.format(columns, float))
    }
}

impl Kind {
    fn read(weights: &Config) -> Result<Self> {
        refuse_if_set(weights, &["dynamic"])?;
        let is_float = one_of(weights, "type", &["int", "float"])?.is_some_and(|name| name == "float");
        let bits = read_bits(weights, "num_bits", 8, if is_float { &[4, 8] } else { &Grouping::BITS })?;
        let strategies: &[&str] = match (is_float, bits) {
            (true, 4) => &["group", "tensor_group"],
            (true, _) => &["tensor", "channel", "group", "block"],
            (false, _) => &["tensor", "channel", "group"],
        };
        let size = read_group_size(weights, -1)?;
        let implied = match size {
            Some(_) => "group",
            None if weights.get::<i32>("group_size")?.is_some() => "channel",
            None => "tensor",
        };
        let strategy = one_of(weights, "strategy", strategies)?.unwrap_or(implied.into());
        let is_symmetric = weights.or("symmetric", true)?;
        let order = weights.get::<serde_json::Value>("actorder")?;
        let has_activation_order = order.is_some_and(|order| order == true || order == "group" || order == "dynamic");
        if !is_float {
            let grouping = Grouping { bits, size: size.filter(|_| strategy == "group") };
            let has_one_scale = strategy == "tensor";
            return Ok(Self::Integers(IntegerKind { grouping, has_one_scale, is_symmetric, has_activation_order }));
        }
        if !is_symmetric || has_activation_order {
            return Err(
                weights.refuse(if is_symmetric { "actorder" } else { "symmetric" }, "is supported only for integers")
            );
        }
        match (bits, strategy.as_str(), size) {
            (4, _, Some(GROUP)) => Ok(Self::Nvfp4),
            (4, _, Some(BLOCK)) => Ok(Self::Mxfp4),
            (4, ..) => Err(weights.refuse("group_size", "must be 16 for NVFP4, or 32 for MXFP4")),
            (_, "tensor", _) => Ok(Self::Fp8(Granularity::Tensor)),
            (_, "group", Some(columns)) => Ok(Self::Fp8(Granularity::Block(ScaleBlock { rows: 1, columns }))),
            (_, "block", _) => Ok(Self::Fp8(Granularity::Block(ScaleBlock::read(weights, "block_structure")?))),
            _ => Ok(Self::Fp8(Granularity::Row)),
        }
    }

    fn has_codes(self, dtype: TensorType) -> bool {
        match self {
            Self::Integers(kind) => dtype == Dtype::I32 || (dtype == Dtype::I8 && kind.grouping.bits == 8),
            Self::Fp8(_) => dtype == Dtype::F8_E4M3 || dtype == TensorType::E4m3Fnuz,
            Self::Nvfp4 | Self::Mxfp4 => dtype == Dtype::U8,
        }
    }

    /// Returns the length of a row of codes of that type.
    fn code_width(self, dtype: TensorType, columns: u32) -> u64 {
        match self {
            Self::Integers(kind) if dtype == Dtype::I32 => kind.grouping.words(columns),
            Self::Integers(_) | Self::Fp8(_) => columns.into(),
            Self::Nvfp4 | Self::Mxfp4 => (columns / 2).into(),
        }
    }

    fn scale_shape(self, claims: &Claims, module: &Module, columns: u32) -> Vec<u64> {
        match self {
            Self::Integers(IntegerKind { has_one_scale: true, .. }) | Self::Fp8(Granularity::Tensor) => {
                claims.scalar_shape(&format!("{}.weight_scale", module.name))
            }
            Self::Integers(kind) => module.shape(kind.grouping.groups(columns)),
            Self::Fp8(Granularity::Row) => module.shape(1),
            Self::Fp8(Granularity::Block(block)) => block.grid_shape(module, columns),
            Self::Nvfp4 => module.shape((columns / GROUP).into()),
            Self::Mxfp4 => module.shape((columns / BLOCK).into()),
        }
    }

    fn format(self, columns: u32, float: Float) -> Format {
        match self {
            Self::Integers(IntegerKind { grouping, is_symmetric, .. }) => {
                let offsets = if is_symmetric { Offsets::None } else { Offsets::ZeroPoint };
                Format::Grouped(grouping.format(columns, float, offsets))
            }
            Self::Fp8(granularity) => granularity.format(),
            Self::Nvfp4 => Format::Nvfp4,
            Self::Mxfp4 => Format::Grouped(Grouped::MXFP4),
        }
    }
}

impl IntegerKind {
    /// Claims the zero points of scales of that `shape`. Two groups may differ in nothing but having them.
    fn zeros(self, claims: &mut Claims, module: &Module, shape: &[u64]) -> Result<Zeros> {
        let name = format!("{}.weight_zero_point", module.name);
        match (claims.dtype(&name), shape) {
            (None, _) if self.is_symmetric => Ok(Zeros::Symmetric),
            (Some(dtype), &[rows, groups]) if dtype == Dtype::I32 => {
                claims.claim(&name, &[self.grouping.words(rows), groups]).map(Zeros::PackedDown)
            }
            _ => claims.exactly(&name, Dtype::I8, shape).map(Zeros::Signed),
        }
    }

    fn column_groups(self, claims: &mut Claims, module: &Module, columns: u32) -> Result<Option<ColumnGroups>> {
        let (name, Self { grouping, has_activation_order, .. }) = (format!("{}.weight_g_idx", module.name), self);
        if !has_activation_order && claims.get(&name).is_none() {
            return Ok(None);
        }
        let tensor = claims.exactly(&name, Dtype::I32, &[columns.into()])?;
        Ok(Some(ColumnGroups { tensor, size: grouping.size_in(columns), has_activation_order }))
    }
}

impl Modules {
    /// Reads a list of names, and of regular expressions after `re:`. It compiles at most `budget` of those.
    fn read(section: &Config, key: &str, manifest: &Manifest, budget: &mut usize) -> Result<Self> {
        let listed: Vec<String> = section.or(key, Vec::new())?;
        let patterns: Vec<&str> = listed.iter().filter_map(|name| name.strip_prefix("re:")).take(*budget).collect();
        *budget -= patterns.len();
        let compile = |it| RegexBuilder::new(&format!("^(?:{it})")).size_limit(MAX_COMPILED_REGEX_BYTES).build().ok();
        let names = listed.iter().map(|name| declared_module(manifest, name)).chain(listed.iter().cloned());
        Ok(Self { names: names.collect(), patterns: patterns.into_iter().filter_map(compile).collect() })
    }

    fn contains(&self, module: &str) -> bool {
        self.names.contains(module) || self.patterns.iter().any(|pattern| pattern.is_match(module))
    }
}
