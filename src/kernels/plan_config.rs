//! What a plan is recorded for. With the shapes of its operations, this decides every kernel that it uses.

use std::str::FromStr;

use super::{KvFormat, MAX_ROWS};
use crate::gpu::{Caps, Cooperative, Variant};
use crate::{Error, Result};

/// How much the kernels may round.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// Matmuls may take their inputs as f16 or int8, and the KV cache is f16 by default. Sums stay in f32.
    #[default]
    Fast,
    /// Activations are f32, and so by default is the KV cache.
    Exact,
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "fast" => Ok(Self::Fast),
            "exact" => Ok(Self::Exact),
            _ => Err(Error::request("the precision must be fast or exact")),
        }
    }
}

/// A batch bucket: the steps that one plan serves, by their number of tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Bucket {
    /// Up to 1, 2, 4, 8 or 16 tokens, as in decoding. Memory bandwidth sets the speed, so most matmuls compute all of
    /// these rows, used or not.
    Small(u32),
    /// Up to 32, 64, 128 or 256 tokens, as in a large decode batch or a short prompt. Matmuls skip the unused rows.
    Medium(u32),
    /// Up to [`MAX_ROWS`] tokens, as in prefill.
    Large,
}

impl Bucket {
    /// The capacity of the largest of the small buckets.
    pub const MAX_SMALL: u32 = 16;
    /// The capacity of the largest of the medium buckets.
    pub const MAX_MEDIUM: u32 = 256;

    /// Returns the smallest bucket that holds so many tokens.
    pub fn of(tokens: u32) -> Self {
        if tokens <= Self::MAX_SMALL {
            Self::Small(tokens.next_power_of_two())
        } else if tokens <= Self::MAX_MEDIUM {
            Self::Medium(tokens.next_power_of_two())
        } else {
            Self::Large
        }
    }

    /// Lists the buckets, the smallest first.
    pub fn all() -> impl Iterator<Item = Self> {
        (0..=Self::MAX_MEDIUM.ilog2()).map(|power| Self::of(1 << power)).chain([Self::Large])
    }

    pub fn is_small(self) -> bool {
        matches!(self, Self::Small(_))
    }

    /// Returns the rows that a tensor needs if a matmul of this bucket writes it. Larger ones write whole tiles.
    pub fn written_rows(self) -> usize {
        const TILE_ROWS: u32 = 128;
        (if self.is_small() { Self::MAX_SMALL } else { self.capacity().max(TILE_ROWS) }) as usize
    }

    /// Returns the most tokens that a step in this bucket has.
    pub fn capacity(self) -> u32 {
        match self {
            Self::Small(tokens) | Self::Medium(tokens) => tokens,
            Self::Large => MAX_ROWS as u32,
        }
    }
}

/// The settings of one plan. They are fixed before its first operation is recorded.
#[derive(Clone, Copy, Debug)]
pub struct PlanConfig {
    pub caps: Caps,
    pub precision: Precision,
    pub kv_format: KvFormat,
    pub bucket: Bucket,
    /// Whether any token may have a LoRA. If none may, the plan leaves the LoRA matmuls out.
    pub with_lora: bool,
    /// Whether a step may verify draft tokens, so that recurrent state may have to be rolled back afterwards.
    pub may_roll_back: bool,
}

impl PlanConfig {
    /// Returns the settings of a plan with no LoRA, no rollback, and the precision's own format of the KV cache.
    pub fn new(caps: Caps, precision: Precision, bucket: Bucket) -> Self {
        let kv_format = KvFormat::default_for(precision);
        Self { caps, precision, kv_format, bucket, with_lora: false, may_roll_back: false }
    }

    pub(super) fn is_exact(self) -> bool {
        self.precision == Precision::Exact
    }

    /// Whether the plan is for a medium bucket or the large one.
    pub(super) fn is_large_batch(self) -> bool {
        !self.bucket.is_small()
    }

    /// Returns the device's cooperative matrices, if the precision allows their f16 inputs.
    pub(super) fn coopmat(self) -> Option<Cooperative> {
        if self.is_exact() { None } else { self.caps.cooperative }
    }

    /// Whether the device has fast int8 dot products, and the precision allows them.
    pub(super) fn has_int8(self) -> bool {
        !self.is_exact() && self.caps.packed_dot
    }

    /// Whether a dense matmul with integer weights may take its input as int8. In a large batch, cooperative matrices
    /// are faster still.
    pub(super) fn allows_int8(self) -> bool {
        self.has_int8() && (self.bucket.is_small() || self.caps.cooperative.is_none())
    }

    /// Whether experts are likely to take their input as int8. Below the large bucket each has few tokens.
    pub(super) fn allows_int8_experts(self) -> bool {
        self.allows_int8() || (self.has_int8() && self.bucket != Bucket::Large)
    }

    /// Returns how many threads a reduction gets that could use `wanted`. A CPU gets few, since its barriers are slow.
    pub(super) fn reduction_threads(self, wanted: u32) -> u32 {
        if self.caps.software { wanted.min(16) } else { wanted.max(self.caps.min_barrier_threads) }
    }

    /// Starts the variant of a kernel that imports `lib/reduce`, with [`reduction_threads`](Self::reduction_threads).
    pub(super) fn reduction(self, file: &'static str, wanted_threads: u32) -> Variant {
        Variant::new(file)
            .switch("SUBGROUPS", self.caps.subgroups)
            .int("THREADS", self.reduction_threads(wanted_threads))
    }

    /// Returns the workgroup size for a kernel whose few workgroups each have much to read.
    pub(super) fn widest_workgroup(self) -> u32 {
        if self.caps.software {
            return 16;
        }
        let fitting = self.caps.workgroup_threads.min(self.caps.workgroup_bytes / 48);
        fitting.min(if self.is_large_batch() { 256 } else { 1024 })
    }

    /// Returns the workgroup size for a kernel that gives each row one workgroup: a thread for each vec4 if that fits,
    /// and else the size that needs the fewest iterations.
    pub(super) fn threads_for_row(self, row_vec4s: u32) -> u32 {
        let iterations = row_vec4s.div_ceil((self.widest_workgroup() & !31).max(32));
        row_vec4s.div_ceil(iterations).next_multiple_of(32)
    }
}

/// Starts the variant of a kernel that imports `lib/coopmat`.
pub(super) fn coopmat_variant(file: &'static str, coopmat: Cooperative) -> Variant {
    Variant::new(file).switch("FRAGMENT_16", coopmat.side == 16).switch("VEC4_STAGING", coopmat.vec4_pointers)
}
