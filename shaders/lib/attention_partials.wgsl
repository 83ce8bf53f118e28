// Merges partial attention results, each of which covers some of a query's keys, by rescaling them to a common maximum.
//
// A workgroup's THREADS form thread groups of THREAD_GROUP_SIZE neighbouring threads. Every thread group holds a
// partial result for the same vec4s of the output.

import constants::{OUTPUT_VEC4S, THREADS, THREAD_GROUP_SIZE};
import package::lib::attention::{SoftmaxState, denominator, store_output};
import package::lib::int8_output::store_int8;
import package::lib::math::NEG_INF;
import package::lib::quantize::MIN_ABSMAX;

struct Partial {
    acc: vec4<f32>, // one vec4 of the weighted sum of values, not yet normalised
    softmax: SoftmaxState,
}

const THREAD_GROUPS = THREADS / THREAD_GROUP_SIZE;
const EMPTY_PARTIAL = Partial(vec4(0.0), SoftmaxState(NEG_INF, 0.0));

var<workgroup> sh_acc: array<vec4<f32>, THREADS>;
var<workgroup> sh_softmaxes: array<SoftmaxState, THREADS>;

fn merge_partials(one: Partial, other: Partial) -> Partial {
    let max_score = max(one.softmax.max_score, other.softmax.max_score);
    let factors = exp2(vec2(one.softmax.max_score, other.softmax.max_score) - max_score);
    let total = one.softmax.exp_sum * factors.x + other.softmax.exp_sum * factors.y;
    return Partial(one.acc * factors.x + other.acc * factors.y, SoftmaxState(max_score, total));
}

// Merges the partial results of the first `used_groups` thread groups. Each thread of the first group writes one vec4
// of `head`, unless that is past the end of the row; a query without keys gives zeros. Every thread must call this.
fn merge_and_write(thread: u32, own: Partial, used_groups: u32, head: u32, row: u32, row_vec4: u32) {
    sh_acc[thread] = own.acc;
    sh_softmaxes[thread] = own.softmax;
    workgroupBarrier();
    let writes = thread < THREAD_GROUP_SIZE && row_vec4 < OUTPUT_VEC4S;
    var result = vec4(0.0);
    if writes {
        var merged = own;
        for (
            var other = thread + THREAD_GROUP_SIZE;
            other < min(used_groups, THREAD_GROUPS) * THREAD_GROUP_SIZE;
            other += THREAD_GROUP_SIZE
        ) {
            merged = merge_partials(merged, Partial(sh_acc[other], sh_softmaxes[other]));
        }
        result = merged.acc / max(denominator(merged.softmax, head), MIN_ABSMAX);
        store_output(row, row_vec4, result);
    }
    @if(INT8) store_int8(thread, row * OUTPUT_VEC4S + row_vec4, result, writes);
}
