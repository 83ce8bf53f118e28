//! Makes top-k ids as a router would, for the kernels that read them.

use bytemuck::{Pod, Zeroable};

use crate::kernels::moe::{RoutingShape, moe_align};
use crate::kernels::{MAX_ROWS, Recorder, Routing};
use crate::testing::{Random, gpu};

/// `shaders/lib/moe_routing.wgsl` has the same struct.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Assignment {
    pub expert: u32,
    pub weight: f32,
}

pub const EXPERTS: u32 = 5;
pub const TOP_K: usize = 2;
/// This id stands for no expert.
pub const SKIP: u32 = EXPERTS;

/// Returns `[rows, TOP_K]` assignments. Most rows choose expert 3 and none chooses expert 1. The second row skips.
pub fn skewed_assignments(random: &mut Random, rows: usize) -> Vec<Assignment> {
    let of_row = |row| {
        let favourite = if random.chance(0.9) { 3 } else { 2 };
        let other = if row == 1 { SKIP } else { random.pick(&[0, 0, 0, 4, 4, SKIP]) };
        let mut experts = [favourite, other];
        experts.rotate_left(row % TOP_K);
        experts.map(|expert| Assignment { expert, weight: 1.0 + random.values(1, 0.5)[0] })
    };
    (0..rows).flat_map(of_row).collect()
}

/// Returns the routing of `assignments`. Those of the rows after them are left over from an earlier step.
pub fn routing(recorder: &mut Recorder, assignments: &[Assignment]) -> Routing {
    routing_among(recorder, assignments, EXPERTS)
}

/// Does the same for a layer with more experts, of which only the first are chosen.
pub fn routing_among(recorder: &mut Recorder, assignments: &[Assignment], experts: u32) -> Routing {
    let mut assignments = assignments.to_vec();
    for assignment in assignments.iter_mut().filter(|assignment| assignment.expert == SKIP) {
        assignment.expert = experts;
    }
    assignments.resize(MAX_ROWS * TOP_K, Assignment { expert: 0, weight: f32::NAN });
    let top_k_ids = gpu().buffer_with("top-k ids", &assignments).unwrap();
    moe_align(recorder, top_k_ids, RoutingShape::of_experts(experts, TOP_K as u32)).unwrap()
}

/// Returns random expert outputs. No kernel writes the row of an assignment that skips, so that may hold anything.
pub fn stale_outputs(random: &mut Random, assignments: &[Assignment], width: u32) -> Vec<Vec<f32>> {
    let size = |assignment: &Assignment| if assignment.expert == SKIP { f32::NAN } else { 1.0 };
    assignments.iter().map(|assignment| random.values(width as usize, size(assignment))).collect()
}

/// Returns one row's `Σ weight · output`, where `skipped` stands for the output of an assignment that skips.
pub fn mixture(row: usize, assignments: &[Assignment], outputs: &[Vec<f32>], skipped: &[f32]) -> Vec<f64> {
    let term = |index: usize, column: usize| {
        let output = if assignments[index].expert == SKIP { skipped } else { &outputs[index] };
        f64::from(assignments[index].weight) * f64::from(output[column])
    };
    (0..skipped.len()).map(|column| (0..TOP_K).map(|place| term(row * TOP_K + place, column)).sum()).collect()
}
