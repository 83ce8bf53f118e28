// Keeps the vector units busy, so that gpu/timing.rs can time them. Each thread does 16 × ROUNDS × UNROLLED
// instructions: multiply-adds in f32 or in f16, or dot products of four int8.
//
// The 16 chains are independent, which hides an instruction's latency. Each result is an operand of the next, and the
// first ones come from memory, so a compiler can leave nothing out.

import constants::{ROUNDS, THREADS, UNROLLED};

@if(F16) enable f16;

@group(0) @binding(0) var<storage, read_write> words: array<u32>; // [4], all zero

@if(F16) alias Chains = vec4<f16>;
@if(INT8) alias Chains = vec4<u32>;
@if(!F16 && !INT8) alias Chains = vec4<f32>;

fn packed_dot(sum: u32, operand: u32) -> u32 {
    return bitcast<u32>(dot4I8Packed(sum, operand) + bitcast<i32>(sum));
}

fn advance(sums: Chains, operand: Chains) -> Chains {
    @if(INT8) return Chains(
        packed_dot(sums.x, operand.x),
        packed_dot(sums.y, operand.x),
        packed_dot(sums.z, operand.x),
        packed_dot(sums.w, operand.x),
    );
    @else return fma(sums, operand, operand);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    let operand = Chains(vec4(words[0]));
    var sums: array<Chains, 4>;
    @unroll for (var chain = 0u; chain < 4; chain++) {
        sums[chain] = Chains(thread + 4 * chain + vec4(0u, 1u, 2u, 3u));
    }
    for (var turn = 0u; turn < ROUNDS; turn++) {
        @unroll for (var item = 0u; item < 4 * UNROLLED; item++) {
            sums[item % 4] = advance(sums[item % 4], operand);
        }
    }
    // No sum is this small, but the compiler cannot know that.
    if all(vec4<u32>(sums[0] + sums[1] + sums[2] + sums[3]) < vec4(words[1])) {
        words[2] = 1u;
    }
}
