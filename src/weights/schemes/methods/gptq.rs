//! The releases of AutoGPTQ and GPTQModel.

use safetensors::Dtype;

use super::{Method, is_linear, one_of, read_bits, read_group_size, refuse_if_set};
use crate::config::Config;
use crate::error::Result;
use crate::kernels::{Format, Offsets};
use crate::weights::schemes::claims::Claims;
use crate::weights::schemes::column_groups::ColumnGroups;
use crate::weights::schemes::float::Float;
use crate::weights::schemes::integers::{Grouping, Integers, Packing, Zeros};
use crate::weights::schemes::scheme::Scheme;
use crate::weights::spec::matrix::Module;

const BITS: [u32; 4] = [2, 3, 4, 8];

pub struct Gptq {
    /// The release's grouping, and then those that `dynamic` gives some modules instead.
    groupings: Vec<Grouping>,
    /// Whether zero points are stored as they are, or less one.
    is_second_format: bool,
    has_activation_order: bool,
    quantises_head: bool,
}

impl Gptq {
    pub fn read(section: &Config) -> Result<Self> {
        let [format, other] = ["checkpoint_format", "format"].map(|key| one_of(section, key, &["gptq", "gptq_v2"]));
        let is_second_format = format?.or(other?).is_some_and(|format| format == "gptq_v2");
        one_of(section, "pack_dtype", &["int32"])?;
        refuse_if_set(section, &["is_marlin_format", "adapter", "rotation"])?;
        let grouping = |section: &Config| -> Result<Grouping> {
            Ok(Grouping { bits: read_bits(section, "bits", 4, &BITS)?, size: read_group_size(section, 128)? })
        };
        let mut groupings = vec![grouping(section)?];
        if let Some(dynamic) = section.section("dynamic")? {
            for (pattern, _) in dynamic.entries() {
                let Some(changes) = dynamic.section(pattern)? else { continue };
                groupings.push(grouping(&section.overlaid(&changes))?);
            }
        }
        Ok(Self {
            groupings,
            is_second_format,
            // Static groups are made before the columns are sorted, and so stay in order.
            has_activation_order: section.or("desc_act", false)? && !section.or("static_groups", false)?,
            quantises_head: section.or("lm_head", false)?,
        })
    }
}

impl Method for Gptq {
    fn find(&self, claims: &mut Claims, module: &Module, columns: u32) -> Result<Option<Box<dyn Scheme>>> {
        let [codes, zeros, scales, column_groups, bias] =
            ["qweight", "qzeros", "scales", "g_idx", "bias"].map(|suffix| format!("{}.{suffix}", module.name));
        let lines = |name| claims.get(name).map(|tensor| tensor.shape.first().copied().unwrap_or(0));
        let Some(code_lines) = lines(&codes) else { return Ok(None) };
        let fits = |it: &&Grouping| it.words(columns) == code_lines && Some(it.groups(columns)) == lines(&scales);
        let grouping = *self.groupings.iter().find(fits).unwrap_or(&self.groupings[0]);
        let (rows, groups) = (module.rows(), grouping.groups(columns));

        let codes = claims.exactly(&codes, Dtype::I32, &[grouping.words(columns), rows])?;
        let zeros = claims.exactly(&zeros, Dtype::I32, &[groups, grouping.words(rows)])?;
        let has_activation_order = self.has_activation_order && groups > 1;
        let column_groups = if has_activation_order || claims.get(&column_groups).is_some() {
            let tensor = claims.exactly(&column_groups, Dtype::I32, &[columns.into()])?;
            Some(ColumnGroups { tensor, size: grouping.size_in(columns), has_activation_order })
        } else {
            None
        };
        // Early versions of AutoGPTQ gave every module a bias.
        let has_spare_bias = module.bias.is_none() && claims.get(&bias).is_some();
        Ok(Some(Box::new(Integers {
            grouping,
            columns,
            codes,
            packing: Packing::Gptq,
            scales: claims.floats(&scales, &[groups, rows])?,
            zeros: if self.is_second_format { Zeros::PackedAcross(zeros) } else { Zeros::PackedLessOne(zeros) },
            column_groups,
            spare_bias: has_spare_bias.then(|| claims.floats(&bias, &[rows])).transpose()?,
        })))
    }

    fn estimate(&self, module: &str, columns: u32, _: Float) -> Option<Format> {
        let is_quantised = is_linear(module) && (self.quantises_head || module != "lm_head");
        is_quantised.then(|| Format::Grouped(self.groupings[0].format(columns, Float::F16, Offsets::ZeroPoint)))
    }
}
