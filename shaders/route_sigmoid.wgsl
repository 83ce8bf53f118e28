// Chooses a row's experts by sigmoid score plus a bias, from the best groups only. The bias has no part in the weights.

import constants::{CHOSEN, CLASSES, GROUPS, INPUT_STRIDE, KEPT_GROUPS, SCALE, THREADS};
import package::lib::choices::Choice;
import package::lib::maths::{LOWEST, sigmoid};
import package::lib::ranking::{rank, sh_merits};

@group(0) @binding(1) var<storage> input: array<f32>; // [rows, INPUT_STRIDE]
@group(0) @binding(2) var<storage> bias: array<f32>; // [CLASSES]
@group(0) @binding(3) var<storage, read_write> choices: array<Choice>; // [rows, CHOSEN]

const GROUP_SIZE = CLASSES / GROUPS;

var<workgroup> sh_group_merits: array<f32, GROUPS>;
var<workgroup> sh_choices: array<Choice, CHOSEN>;

fn sum_of_best_two(group: u32) -> f32 {
    var best = vec2(LOWEST);
    for (var expert = group * GROUP_SIZE; expert < (group + 1) * GROUP_SIZE; expert++) {
        best = vec2(max(best.x, sh_merits[expert]), max(best.y, min(best.x, sh_merits[expert])));
    }
    return best.x + best.y;
}

fn is_kept(group: u32) -> bool {
    var ahead = 0u;
    for (var other = 0u; other < GROUPS; other++) {
        let lead = sh_group_merits[other] - sh_group_merits[group];
        ahead += u32(lead > 0.0 || (lead == 0.0 && other < group));
    }
    return ahead < KEPT_GROUPS;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = id.x;
    for (var expert = thread; expert < CLASSES; expert += THREADS) {
        sh_merits[expert] = sigmoid(input[row * INPUT_STRIDE + expert]) + bias[expert];
    }
    workgroupBarrier();
    if KEPT_GROUPS < GROUPS {
        for (var group = thread; group < GROUPS; group += THREADS) {
            sh_group_merits[group] = sum_of_best_two(group);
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
            sh_choices[place] = Choice(expert, sigmoid(input[row * INPUT_STRIDE + expert]));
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
