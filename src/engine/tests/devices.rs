//! Devices to record plans for. Such plans are never run.

use crate::gpu::{Caps, Cooperative};

/// WebGPU's default limits.
pub const PORTABLE: Caps = Caps {
    subgroups: false,
    min_subgroup_threads: 32,
    packed_dot: false,
    packed_f16: false,
    cooperative: None,
    software: false,
    unified_memory: false,
    has_display: false,
    filling_workgroups: 512,
    min_barrier_threads: 1,
    binding_bytes: 128 << 20,
    workgroup_bytes: 16 << 10,
    workgroup_threads: 256,
};

pub fn every_caps() -> Vec<Caps> {
    let mut all = Vec::new();
    for software in [false, true] {
        for (subgroups, packed_dot) in [(false, false), (true, false), (false, true), (true, true)] {
            all.push(Caps { software, subgroups, packed_dot, ..PORTABLE });
        }
        all.push(Caps { software, packed_f16: true, ..PORTABLE });
        let roomy = Caps { subgroups: true, packed_dot: true, workgroup_bytes: 32 << 10, software, ..PORTABLE };
        all.extend([8, 16].map(|side| Caps {
            cooperative: Some(Cooperative { side, subgroup_threads: 32, vec4_pointers: side == 16 }),
            ..roomy
        }));
    }
    all
}
