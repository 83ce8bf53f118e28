// How each span of a step is pooled. `PoolingParams` in `src/kernels/pooling/` documents the fields.

struct PoolingParams {
    first_position: u32,
    last_position: u32,
    scale: f32,
    dimensions: u32,
}

@group(0) @binding(1) var<storage> params: array<PoolingParams>; // [spans]
