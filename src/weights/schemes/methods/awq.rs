//! AutoAWQ's releases, in its GEMM layout.

use safetensors::Dtype;

use super::{Method, is_linear, one_of, read_bits, read_group_size};
use crate::config::Config;
use crate::error::Result;
use crate::kernels::{Format, Offsets};
use crate::weights::schemes::claims::Claims;
use crate::weights::schemes::float::Float;
use crate::weights::schemes::integers::{Grouping, Integers, Packing, Zeros};
use crate::weights::schemes::scheme::Scheme;
use crate::weights::spec::matrix::Module;

pub struct Awq {
    grouping: Grouping,
    /// Modules whose names contain one of these are not quantised.
    excluded: Vec<String>,
}

impl Awq {
    pub fn read(section: &Config) -> Result<Self> {
        for key in ["version", "format"] {
            one_of(section, key, &["gemm"])?;
        }
        if section.get::<String>("backend")?.is_some_and(|backend| backend == "llm-awq") {
            return Err(section.refuse("backend", "is \"llm-awq\", whose layout is not supported"));
        }
        if !section.or("zero_point", true)? {
            return Err(section.refuse("zero_point", "is false; the GEMM layout is supported only with zero points"));
        }
        let grouping = Grouping { bits: read_bits(section, "bits", 4, &[4])?, size: read_group_size(section, 128)? };
        let excluded = [section.or("modules_to_not_convert", Vec::new())?, vec!["lm_head".into()]].concat();
        Ok(Self { grouping, excluded })
    }
}

impl Method for Awq {
    fn find(&self, claims: &mut Claims, module: &Module, columns: u32) -> Result<Option<Box<dyn Scheme>>> {
        let [codes, zeros, scales] = ["qweight", "qzeros", "scales"].map(|suffix| format!("{}.{suffix}", module.name));
        if claims.get(&codes).is_none() {
            return Ok(None);
        }
        let (grouping, rows) = (self.grouping, module.rows());
        let (words, groups) = (grouping.words(rows), grouping.groups(columns));
        Ok(Some(Box::new(Integers {
            grouping,
            columns,
            codes: claims.exactly(&codes, Dtype::I32, &[columns.into(), words])?,
            packing: Packing::Awq,
            scales: claims.floats(&scales, &[groups, rows])?,
            zeros: Zeros::PackedAcross(claims.exactly(&zeros, Dtype::I32, &[groups, words])?),
            column_groups: None,
            spare_bias: None,
        })))
    }

    fn estimate(&self, module: &str, columns: u32, _: Float) -> Option<Format> {
        let is_quantised = is_linear(module) && !self.excluded.iter().any(|part| module.contains(part));
        is_quantised.then(|| Format::Grouped(self.grouping.format(columns, Float::F16, Offsets::ZeroPoint)))
    }
}
