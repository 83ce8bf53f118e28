//! Cuts a matrix whose modules differ in format into segments, so that each module keeps its own.

use crate::kernels::{Format, Segment};
use crate::weights::spec::matrix::MatrixSpec;

/// Returns as few segments as hold the matrix. `formats` has the format of each module.
pub fn segments(spec: &MatrixSpec, formats: &[Format]) -> Vec<Segment> {
    let part_formats = |expert: u32| spec.expert_parts(expert as usize).iter().map(|part| formats[part.module]);
    let experts: Vec<u32> = spec.own_experts().collect();
    let mut segments = Vec::new();
    for alike in experts.chunk_by(|one, other| part_formats(*one).eq(part_formats(*other))) {
        let (experts, parts) = (alike[0]..alike[0] + alike.len() as u32, spec.expert_parts(alike[0] as usize));
        let mut first_row = 0;
        for run in parts.chunk_by(|one, other| formats[one.module] == formats[other.module]) {
            let rows = run.iter().map(|part| (part.rows.end - part.rows.start) as u32).sum();
            // Only two parts ever take turns, so a run that is not both is one of them.
            let is_strided = spec.interleaved && run.len() < parts.len();
            let (format, row_step) = (formats[run[0].module], if is_strided { 2 } else { 1 });
            segments.push(Segment { format, experts: experts.clone(), first_row, row_step, rows });
            first_row += if is_strided { 1 } else { rows };
        }
    }
    segments
}

/// Returns the bytes that one expert's weights take on the GPU.
pub fn expert_bytes(spec: &MatrixSpec, formats: &[Format], expert: u32) -> u64 {
    let parts = spec.expert_parts(expert as usize).iter();
    let sizes = parts
        .map(|part| (part.rows.end - part.rows.start).saturating_mul(formats[part.module].row_bytes(spec.columns)));
    sizes.fold(0, u64::saturating_add)
}
