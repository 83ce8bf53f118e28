//! Choices of experts, on their way to the kernels and back.

use bytemuck::{Pod, Zeroable};

use crate::kernels::moe::{RoutingShape, moe_align};
use crate::kernels::{MAX_ROWS, Recorder, Routing};
use crate::testing::{Random, gpu};

/// As in `shaders/lib/moe_routing.wgsl`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Choice {
    pub expert: u32,
    pub weight: f32,
}

pub const EXPERTS: u32 = 5;
pub const CHOSEN: usize = 2;
/// In place of an expert: none.
pub const SKIP: u32 = EXPERTS;

/// `[rows, CHOSEN]`. Most rows choose expert 3 and none chooses expert 1. The second row skips.
pub fn skewed_choices(random: &mut Random, rows: usize) -> Vec<Choice> {
    let of_row = |row| {
        let favourite = if random.chance(0.9) { 3 } else { 2 };
        let other = if row == 1 { SKIP } else { random.pick(&[0, 0, 0, 4, 4, SKIP]) };
        let mut experts = [favourite, other];
        experts.rotate_left(row % CHOSEN);
        experts.map(|expert| Choice { expert, weight: 1.0 + random.values(1, 0.5)[0] })
    };
    (0..rows).flat_map(of_row).collect()
}

/// As if a router had made `choices`. Those of the rows after them are left over from an earlier step.
pub fn routing(recorder: &mut Recorder, choices: &[Choice]) -> Routing {
    let mut choices = choices.to_vec();
    choices.resize(MAX_ROWS * CHOSEN, Choice { expert: 0, weight: f32::NAN });
    let top_k_ids = gpu().buffer_with("top-k ids", &choices).unwrap();
    moe_align(recorder, top_k_ids, RoutingShape::of_experts(EXPERTS, CHOSEN as u32)).unwrap()
}

/// What the experts might give for `choices`. No kernel writes the row of one that skips, so that may hold anything.
pub fn stale_outputs(random: &mut Random, choices: &[Choice], width: u32) -> Vec<Vec<f32>> {
    let size = |choice: &Choice| if choice.expert == SKIP { f32::NAN } else { 1.0 };
    choices.iter().map(|choice| random.values(width as usize, size(choice))).collect()
}

/// One row's `Σ weight · output`, where `skipped` stands for the output of a choice that skips.
pub fn mixture(row: usize, choices: &[Choice], outputs: &[Vec<f32>], skipped: &[f32]) -> Vec<f64> {
    let term = |index: usize, column: usize| {
        let output = if choices[index].expert == SKIP { skipped } else { &outputs[index] };
        f64::from(choices[index].weight) * f64::from(output[column])
    };
    (0..skipped.len()).map(|column| (0..CHOSEN).map(|place| term(row * CHOSEN + place, column)).sum()).collect()
}
