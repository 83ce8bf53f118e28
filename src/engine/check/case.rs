//! The things that can be checked.

use std::fmt;

use super::miniature::{Miniature, Storage};
use crate::gpu::{Caps, Compilation};
use crate::kernels::{
    Bucket, CHECKED_FORMATS, Format, check_format, check_sampling, format_variants, library, library_hash,
};
use crate::{Gpu, KvFormat, Precision, Result};

pub enum Case {
    /// One plain GEMV, which shows whether the device runs anything.
    Alive,
    /// The matmuls of a weight format, for each kind of batch.
    Format(Format),
    Sampling,
    Family(Miniature, Storage),
}

/// A CPU takes long to compile a kernel, and has fewer kinds of them.
fn buckets(caps: Caps) -> Vec<Bucket> {
    let batches: &[u32] = if caps.software { &[1, 512] } else { &[1, 4, 16, 64, 512] };
    batches.iter().map(|tokens| Bucket::of(*tokens)).collect()
}

impl Case {
    /// Starts to compile the kernels of the formats among `cases`, each of which alone would keep few cores busy.
    pub fn compile_formats<'a>(
        gpu: &Gpu,
        cases: impl IntoIterator<Item = &'a Self>,
        caps: Caps,
        precision: Precision,
    ) -> Compilation {
        let variants = cases.into_iter().filter_map(|case| match case {
            Self::Format(format) => format_variants(caps, precision, *format, &buckets(caps)).ok(),
            _ => None,
        });
        gpu.compile_ahead(library, &variants.flatten().collect::<Vec<_>>())
    }

    /// Runs the case with the features of `caps`, and remembers the verdict.
    pub async fn run(&self, gpu: &Gpu, caps: Caps, precision: Precision) -> Result<()> {
        let buckets = buckets(caps);
        let outcome = match self {
            Self::Alive => return check_format(gpu, caps.plain(), precision, Format::Bf16, &buckets[..1]).await,
            Self::Format(format) => check_format(gpu, caps, precision, *format, &buckets).await,
            Self::Sampling => check_sampling(gpu, caps).await,
            Self::Family(miniature, storage) => miniature.check(gpu, caps, precision, *storage).await,
        };
        gpu.clear_fault();
        gpu.note_verdict(self.key(caps, precision), outcome.is_ok());
        outcome
    }

    pub fn has_passed(&self, gpu: &Gpu, caps: Caps, precision: Precision) -> bool {
        gpu.has_passed(&self.key(caps, precision))
    }

    /// Names all that a verdict depends on, besides the device and its driver.
    fn key(&self, caps: Caps, precision: Precision) -> String {
        let storage = if let Self::Family(_, storage) = self { Some(storage) } else { None };
        format!("{self} {storage:?} {precision:?} {caps:?} {} {}", env!("CARGO_PKG_VERSION"), library_hash())
    }
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Alive => write!(formatter, "a plain matmul"),
            Self::Format(format) => match CHECKED_FORMATS.iter().find(|(_, listed, _)| listed == format) {
                Some((name, ..)) => write!(formatter, "{name} weights"),
                None => write!(formatter, "{format:?} weights"),
            },
            Self::Sampling => write!(formatter, "sampling"),
            Self::Family(miniature, Storage { kv: KvFormat::Q8, .. }) => {
                write!(formatter, "{}, q8 cache", miniature.name)
            }
            Self::Family(miniature, _) => write!(formatter, "{}", miniature.name),
        }
    }
}
