// Chooses a row's experts by merit, from the best groups only. An expert's score is the sigmoid or the softmax of its
// logit; its merit is that plus a bias, if there is one. The bias has no part in the weights.

import constants::{CHOSEN, CLASSES, GROUPS, INPUT_STRIDE, KEPT_GROUPS, SCALE, THREADS};
import package::lib::moe_routing::Choice;
import package::lib::math::{LOWEST, sigmoid};
import package::lib::router_top_k::{rank, sh_merits};
import package::lib::reduce::{Thread, workgroup_max, workgroup_sum};

@group(0) @binding(1) var<storage> input: array<f32>; // [rows, INPUT_STRIDE]
@group(0) @binding(2) var<storage> bias: array<f32>; // [CLASSES]
@group(0) @binding(3) var<storage, read_write> choices: array<Choice>; // [rows, CHOSEN]

const GROUP_SIZE = CLASSES / GROUPS;

var<workgroup> sh_group_merits: array<f32, GROUPS>;
var<workgroup> sh_choices: array<Choice, CHOSEN>;

fn group_merit(group: u32) -> f32 {
    var best = vec2(LOWEST);
    for (var expert = group * GROUP_SIZE; expert < (group + 1) * GROUP_SIZE; expert++) {
        best = vec2(max(best.x, sh_merits[expert]), max(best.y, min(best.x, sh_merits[expert])));
    }
    @if(BIAS) return best.x + best.y;
    @else return best.x;
}

fn is_kept(group: u32) -> bool {
    var ahead = 0u;
    for (var other = 0u; other < GROUPS; other++) {
        let lead = sh_group_merits[other] - sh_group_merits[group];
        ahead += u32(lead > 0.0 || (lead == 0.0 && other < group));
    }
    return ahead < KEPT_GROUPS;
}

// A row's largest logit, and the sum of the exponentials of its logits less that.
fn softmax_terms(row: u32, thread: Thread) -> vec2<f32> {
    var largest = LOWEST;
    for (var expert = thread.index; expert < CLASSES; expert += THREADS) {
        largest = max(largest, input[row * INPUT_STRIDE + expert]);
    }
    largest = workgroup_max(thread, largest);
    var sum = 0.0;
    for (var expert = thread.index; expert < CLASSES; expert += THREADS) {
        sum += exp(input[row * INPUT_STRIDE + expert] - largest);
    }
    return vec2(largest, workgroup_sum(thread, sum));
}

fn score(row: u32, expert: u32, terms: vec2<f32>) -> f32 {
    let logit = input[row * INPUT_STRIDE + expert];
    @if(SOFTMAX) return exp(logit - terms.x) / terms.y;
    @else return sigmoid(logit);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, own: Thread) {
    let row = id.x;
    let thread = own.index;
    var terms: vec2<f32>;
    @if(SOFTMAX) { terms = softmax_terms(row, own); }
    for (var expert = thread; expert < CLASSES; expert += THREADS) {
        sh_merits[expert] = score(row, expert, terms);
        @if(BIAS) { sh_merits[expert] += bias[expert]; }
    }
    workgroupBarrier();
    if KEPT_GROUPS < GROUPS {
        for (var group = thread; group < GROUPS; group += THREADS) {
            sh_group_merits[group] = group_merit(group);
        }
        workgroupBarrier();
        for (var expert = thread; expert < CLASSES; expert += THREADS) {
            sh_merits[expert] = select(LOWEST, sh_merits[expert], is_kept(expert / GROUP_SIZE));
        }
        workgroupBarrier();
    }

    for (var expert = thread; expert < CLASSES; expert += THREADS) {
        let place = rank(expert);
        if place < CHOSEN {
            sh_choices[place] = Choice(expert, score(row, expert, terms));
        }
    }
    workgroupBarrier();
    for (var place = thread; place < CHOSEN; place += THREADS) {
        var scale = SCALE;
        @if(RENORMALISE) {
            var total = 1e-20;
            for (var other = 0u; other < CHOSEN; other++) {
                total += sh_choices[other].weight;
            }
            scale /= total;
        }
        choices[row * CHOSEN + place] = Choice(sh_choices[place].expert, sh_choices[place].weight * scale);
    }
}
