//! The shape of grouped-query attention (GQA), and of its KV cache.

use super::KvFormat;
use crate::gpu::{Buffer, Variant};
use crate::kernels::{PlanConfig, Scratch, Tensor};

/// The kernels have a thread for each vec4 of a head.
pub const MAX_HEAD_SIZE: u32 = 512;

/// The queries of all heads, side by side.
pub static QUERIES: Scratch = Scratch::new("queries");

/// The heads of one attention layer.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    /// The number of query heads.
    pub query: u32,
    /// The number of KV heads, which divides `query`.
    pub kv: u32,
    /// The channels of one head: a multiple of 4, up to [`MAX_HEAD_SIZE`].
    pub size: u32,
    /// The sliding window: how many positions a query sees, its own included.
    pub window: Option<u32>,
}

impl Heads {
    /// Returns the channels of all query heads together.
    pub fn query_width(self) -> u32 {
        self.query * self.size
    }

    /// Returns the channels of all keys together, which are as many as those of all values.
    pub fn kv_width(self) -> u32 {
        self.kv * self.size
    }

    /// Returns the number of query heads that share a KV head.
    pub(super) fn group(self) -> u32 {
        self.query / self.kv
    }

    /// Sets the constants of a kernel that imports `lib/kv_cache`.
    #[track_caller]
    pub(in crate::kernels) fn specialise(self, config: PlanConfig, variant: Variant, queries: &Tensor) -> Variant {
        assert!(self.size.is_multiple_of(4) && self.window != Some(0), "{self:?}");
        variant
            .switch("KV_F32", config.kv_format == KvFormat::F32)
            .switch("KV_Q8", config.kv_format == KvFormat::Q8)
            .int("KV_PITCH", config.kv_format.head_elements(self.size))
            .int("WINDOW", self.window.unwrap_or(u32::MAX))
            .int("HEADS", self.query)
            .int("KV_HEADS", self.kv)
            .int("HEAD_VEC4S", self.size / 4)
            .int("QUERY_VEC4S", queries.token_vec4s())
    }
}

/// One layer's KV cache. Each pool is `[pages, KV heads, PAGE_TOKENS, head size]`, in the plan's [`KvFormat`].
#[derive(Clone, Copy)]
pub struct KvCache<'a> {
    pub keys: &'a Buffer,
    pub values: &'a Buffer,
}
