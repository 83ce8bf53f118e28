// Keeps the cooperative matrices busy, so that gpu/timing.rs can time them. Each subgroup does 4 × ROUNDS multiply-adds
// of fragments, in four independent chains.

import constants::{ROUNDS, THREADS};
import package::lib::coopmat::{FRAGMENT_SIZE, FragmentA, FragmentB, FragmentC};

enable f16;
enable wgpu_cooperative_matrix;
// naga takes every loop for divergent, and reports cooperative operations in one under this rule.
diagnostic(off, derivative_uniformity);

@group(0) @binding(0) var<storage, read_write> words: array<u32>; // [4], all zero

const VALUES = FRAGMENT_SIZE * FRAGMENT_SIZE;

var<workgroup> sh_operands: array<f16, 4 * VALUES>;
var<workgroup> sh_sums: array<f32, 4 * VALUES>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    for (var item = thread; item < 4 * VALUES; item += THREADS) {
        sh_operands[item] = f16(words[0]);
    }
    workgroupBarrier();
    var left: array<FragmentA, 2>;
    var right: array<FragmentB, 2>;
    @unroll for (var side = 0u; side < 2; side++) {
        left[side] = coopLoadT<FragmentA>(&sh_operands[side * VALUES], FRAGMENT_SIZE);
        right[side] = coopLoad<FragmentB>(&sh_operands[(2 + side) * VALUES], FRAGMENT_SIZE);
    }
    var sums: array<FragmentC, 4>;
    for (var turn = 0u; turn < ROUNDS; turn++) {
        @unroll for (var chain = 0u; chain < 4; chain++) {
            sums[chain] = coopMultiplyAdd(left[chain / 2], right[chain % 2], sums[chain]);
        }
    }
    // All subgroups store the same zeros.
    @unroll for (var chain = 0u; chain < 4; chain++) {
        coopStoreT(sums[chain], &sh_sums[chain * VALUES], FRAGMENT_SIZE);
    }
    workgroupBarrier();
    if sh_sums[(thread + words[1]) % (4 * VALUES)] != 0.0 {
        words[2] = 1u;
    }
}
