//! Helps to lay small weights out as a kernel reads them. A kernel may bind only eight buffers, so it gets all of its
//! small weights in one table.

/// Turns `[rows, columns]` into `[columns, rows]`.
pub(in crate::kernels) fn transposed(values: &[f32], columns: usize) -> Vec<f32> {
    (0..columns).flat_map(|column| values[column..].iter().step_by(columns).copied()).collect()
}

/// Appends zeros up to `length`.
pub(in crate::kernels) fn padded(mut values: Vec<f32>, length: usize) -> Vec<f32> {
    values.resize(length, 0.0);
    values
}
