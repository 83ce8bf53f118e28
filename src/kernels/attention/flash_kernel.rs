//! The choice among the flash attention kernels, and of their tiles.

use super::work::Spans;
use super::{Attention, KvFormat};
use crate::gpu::{Cooperative, Variant};
use crate::kernels::plan_config::coopmat_variant;
use crate::kernels::{PAGE_TOKENS, PlanConfig};

/// One warp's registers hold so many channels of a query and of its sum of values.
const WARP_CHANNELS: u32 = 144;
/// A thread of `flash_decode` has registers for so many vec4s of queries, and for as many of sums.
const THREAD_QUERY_VEC4S: u32 = 8;
/// It loads so many vec4s of keys at a time, and as many of values. With more, fewer workgroups run at once.
const THREAD_KEY_VEC4S: u32 = 4;

/// A flash attention kernel, and the number of queries that one of its workgroups takes.
pub(super) struct FlashKernel {
    pub variant: Variant,
    pub tile: u32,
}

impl FlashKernel {
    pub fn choose(config: PlanConfig, op: &Attention, spans: Spans) -> Self {
        if let Some(kernel) = Self::on_coopmat(config, op, spans == Spans::Prefill) {
            return kernel;
        }
        // A tiled workgroup takes long over each page, which pays only with many rows and with queries to fill it.
        let tiled = Self::tiled(op);
        let tiles_span_rows = spans == Spans::Prefill && op.selection.is_none();
        let fills_tile = spans != Spans::All && op.heads.group() >= tiled.tile;
        if tiles_span_rows || fills_tile {
            return tiled;
        }
        Self::on_subgroups(config, op).unwrap_or_else(|| Self::for_few_queries(op))
    }

    /// Returns `flash_decode`, if the lanes of a subgroup can hold a head of a few queries in their registers.
    fn on_subgroups(config: PlanConfig, op: &Attention) -> Option<Self> {
        let (caps, vec4s) = (config.caps, op.heads.size / 4);
        let is_plain = op.selection.is_none() && op.values_in_keys.is_none();
        if !is_plain || !caps.subgroups || !vec4s.is_power_of_two() {
            return None;
        }
        let lanes = caps.min_subgroup_threads.min(vec4s).min(32);
        let lane_vec4s = vec4s / lanes;
        let tile = op.heads.group().next_power_of_two().min(THREAD_QUERY_VEC4S / lane_vec4s).min(lanes);
        // Each tile reads the keys anew, so a group must not be cut into small ones.
        if tile < op.heads.group().min(4) {
            return None;
        }
        let threads = if caps.software { caps.min_subgroup_threads.max(16) } else { 128 };
        let variant = Variant::new("attention/flash_decode")
            .switch("SUBGROUPS", true)
            .int("THREADS", threads)
            .int("QUERIES", tile)
            .int("QUERY_BITS", tile.ilog2())
            .int("LANES", lanes)
            .int("LANE_BITS", lanes.ilog2())
            .int("GROUP_KEYS", (THREAD_KEY_VEC4S / lane_vec4s).max(1))
            .int("MERGED_VEC4S", (tile * lane_vec4s).min(threads / lanes).min(4));
        Some(Self { variant, tile })
    }

    fn for_few_queries(op: &Attention) -> Self {
        // Eight queries of 256 channels, with their scores, just exceed the workgroup memory that every device has.
        let max_tile = if op.heads.size < 256 { 8 } else { 4 };
        let group = op.heads.group();
        let tile = group.div_ceil(group.div_ceil(max_tile));
        let key_groups = 1 << (16 * PAGE_TOKENS as u32 / op.value_size()).min(PAGE_TOKENS as u32).ilog2();
        let variant = Variant::new("attention/flash_attention").int("QUERIES", tile).int("KEY_GROUPS", key_groups);
        Self { variant, tile }
    }

    fn tiled(op: &Attention) -> Self {
        const THREADS: u32 = 128;
        // A thread accumulates up to 16 channels of four queries, and a slice of the values takes up to 8 KiB.
        let lanes = op.value_size().div_ceil(16).next_power_of_two().max(8);
        let value_keys = 1 << (2048 / op.value_size()).min(PAGE_TOKENS as u32).ilog2();
        let variant = Variant::new("attention/flash_attention_tiled").int("LANES", lanes).int("VALUE_KEYS", value_keys);
        Self { variant, tile: 4 * THREADS / lanes }
    }

    /// Uses cooperative matrices if the heads are whole fragments and there are queries enough to fill some.
    fn on_coopmat(config: PlanConfig, op: &Attention, is_prefill: bool) -> Option<Self> {
        let coopmat = config.coopmat().filter(|_| config.kv_format != KvFormat::F32)?;
        let Cooperative { side, subgroup_threads, .. } = coopmat;
        let (size, group) = (op.heads.size, op.heads.group());
        let staged_size = if op.values_in_keys.is_some() { size } else { 2 * size };
        if !is_prefill && group < side / 2 + 1 {
            return None;
        }
        // With few queries, the warps share the channels of a head instead.
        let candidates = if is_prefill { [1, 2, 4] } else { [4, 2, 1] };
        let channel_warps = candidates.into_iter().find(|warps| {
            size <= warps * WARP_CHANNELS
                && size.is_multiple_of(warps * side)
                && op.value_size().is_multiple_of(warps * side)
        })?;
        let query_warps = if is_prefill && channel_warps == 1 {
            4
        } else if is_prefill || group >= 2 * side {
            2
        } else {
            1
        };
        // Many queries keep many scores in workgroup memory, and then fewer workgroups run at once.
        let max_narrow_size = if is_prefill { 128 } else { 256 };
        let is_narrow = staged_size <= max_narrow_size && channel_warps * query_warps <= 4;
        let threads = query_warps * channel_warps * subgroup_threads.max(side);
        let mut keys = if is_narrow { 32 } else { 16 };
        if staged_size > 4 * WARP_CHANNELS {
            // The widest heads fill workgroup memory with their staged keys and values, scores and probabilities.
            let tile = query_warps * side;
            let key_bytes = 2 * (staged_size + 16) + 4 * channel_warps * (tile + 4) + 2 * (tile + 8);
            let fits = |keys: &u32| keys * key_bytes + 4 * threads + 16 <= config.caps.workgroup_bytes;
            keys = [keys, side].into_iter().find(fits).filter(|_| threads <= config.caps.workgroup_threads)?;
        }
        let variant = coopmat_variant("attention/flash_attention_coopmat", coopmat)
            .switch("VALUES_IN_KEYS", op.values_in_keys.is_some())
            .int("KEYS", keys)
            .int("QUERY_WARPS", query_warps)
            .int("CHANNEL_WARPS", channel_warps)
            .int("THREADS", threads.max(config.caps.min_barrier_threads));
        Some(Self { variant, tile: query_warps * side })
    }
}
