//! transformers' `mxfp4`, in which a stack of experts `W` is stored as `W_blocks` and `W_scales`. Nothing else is
//! quantised.

use safetensors::Dtype;

use super::Method;
use crate::error::Result;
use crate::kernels::{Format, Grouped};
use crate::weights::schemes::claims::Claims;
use crate::weights::schemes::float::Float;
use crate::weights::schemes::mxfp4::Mxfp4;
use crate::weights::schemes::scheme::{Scheme, refuse};
use crate::weights::spec::matrix::Module;

const GROUP: u32 = Grouped::MXFP4.group;

pub struct Mxfp4Experts;

impl Method for Mxfp4Experts {
    fn find(&self, claims: &mut Claims, module: &Module, columns: u32) -> Result<Option<Box<dyn Scheme>>> {
        let [blocks, scales] = ["blocks", "scales"].map(|ending| format!("{}_{ending}", module.weight));
        if claims.get(&blocks).is_none() && claims.get(&scales).is_none() {
            return Ok(None);
        }
        if !columns.is_multiple_of(GROUP) {
            return Err(refuse(&blocks, format!("is in MXFP4, which cannot hold rows of {columns} weights")));
        }
        let groups = module.shape((columns / GROUP).into());
        Ok(Some(Box::new(Mxfp4 {
            codes: claims.exactly(&blocks, Dtype::U8, &[&groups[..], &[u64::from(GROUP / 2)]].concat())?,
            scales: claims.exactly(&scales, Dtype::U8, &groups)?,
        })))
    }

    fn estimate(&self, module: &str, columns: u32, _: Float) -> Option<Format> {
        (module.contains(".experts.") && columns.is_multiple_of(GROUP)).then_some(Format::Grouped(Grouped::MXFP4))
    }
}
