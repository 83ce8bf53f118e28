//! No legal shape needs more than 65,535 workgroups on an axis.

use super::harness::*;
use crate::gpu::{Allocator, Caps, Cooperative, Dispatch, Variant};
use crate::kernels::grid::MAX_WORKGROUPS_PER_AXIS;
use crate::kernels::matmul::head_matmul;
use crate::kernels::{
    self, BLOCK, Bucket, Causality, Columns, DynamicDims, Epilogue, Format, Heads, IndexerInputs, IndexerShape,
    KvCache, MAX_HEAD_SIZE, MAX_ROWS, MatmulInput, Matrix, MlaLayer, MlaShape, PAGE_TOKENS, PlanConfig, Precision,
    Recorder, Sampler, Scratch, Tensor, Workspace,
};
use crate::testing::{Random, buckets, gpu, widened};

/// No config may give a larger vocabulary or context.
const LARGEST_SIZE: u32 = 1 << 24;
const PAGES: usize = LARGEST_SIZE as usize / PAGE_TOKENS;

/// Records `operations` without a GPU, in every bucket and for every kind of device. Returns the kernels that were
/// folded.
fn folded_kernels(operations: impl Fn(&mut Recorder, &Allocator)) -> Vec<&'static str> {
    let coopmats = [8, 16].map(|side| Some(Cooperative { side, subgroup_threads: 32, vec4_pointers: side == 16 }));
    let mut folded = Vec::new();
    for cooperative in [None, coopmats[0], coopmats[1]] {
        for software in [false, true] {
            let caps = Caps {
                subgroups: true,
                min_subgroup_threads: 32,
                packed_dot: true,
                packed_f16: true,
                cooperative,
                software,
                unified_memory: false,
                has_display: false,
                filling_workgroups: 512,
                min_barrier_threads: 1,
                binding_bytes: 1 << 31,
                workgroup_bytes: 32 << 10,
                workgroup_threads: 1024,
            };
            let allocator = Allocator::counting(caps);
            let mut workspace = Workspace::new(&allocator, PAGES).unwrap();
            for bucket in buckets() {
                let mut recorder = Recorder::new(&mut workspace, PlanConfig::new(caps, Precision::Fast, bucket));
                operations(&mut recorder, &allocator);
                let largest = DynamicDims::extremes(bucket.capacity(), PAGES as u32);
                for dispatch in recorder.dispatches() {
                    for grid in largest.iter().filter_map(|dims| dispatch.grid(dims)) {
                        assert!(
                            grid.iter().all(|axis| *axis <= MAX_WORKGROUPS_PER_AXIS),
                            "{}: {grid:?}",
                            dispatch.label
                        );
                    }
                    if dispatch.variant.kind().contains("-fold_") {
                        folded.push(dispatch.variant.file);
                    }
                }
            }
        }
    }
    folded.sort_unstable();
    folded.dedup();
    folded
}

fn record_mla(recorder: &mut Recorder, allocator: &Allocator, heads: u32) {
    let shape = MlaShape {
        heads,
        q_lora_rank: 0,
        kv_lora_rank: 512,
        qk_nope_head_dim: 128,
        qk_rope_head_dim: 64,
        v_head_dim: 128,
    };
    let layer = MlaLayer { shape, rope: &rope(shape.qk_rope_head_dim), pool: &allocator.buffer("a pool", 16).unwrap() };
    let queries = Tensor::new(allocator, "queries", MAX_ROWS, shape.query_width()).unwrap();
    let kv_b_proj = Matrix::allocate_experts(allocator, "kv_b_proj", Format::Bf16, 1, heads * 256, 512).unwrap();
    kernels::mla_attention(recorder, &queries, layer, &kv_b_proj, None, Causality::Causal).unwrap();
}

#[test]
fn latent_attention_is_folded_from_deepseek_v3s_128_heads_on() {
    let folded = |heads| folded_kernels(|recorder, allocator| record_mla(recorder, allocator, heads));
    assert_eq!(folded(64), [""; 0]);
    assert_eq!(folded(128), ["norm/norm_quantize"]);
    assert_eq!(folded(256), ["norm/norm_quantize"]);
}

#[test]
fn attention_with_the_most_heads_fits() {
    let folded = folded_kernels(|recorder, allocator| {
        let pool = &allocator.buffer("a pool", 16).unwrap();
        for (kv, size) in [(1, 4), (1, 64), (1, MAX_HEAD_SIZE), (1024, 128)] {
            let heads = Heads { query: 1024, kv, size, window: None };
            let queries = Tensor::new(allocator, "queries", MAX_ROWS, heads.query_width()).unwrap();
            let cache = KvCache { keys: pool, values: pool };
            kernels::flash_attention(recorder, &queries, heads, cache, Causality::Causal, None).unwrap();
        }
    });
    assert_eq!(folded, [""; 0]);
}

#[test]
fn the_largest_vocabulary_fits() {
    let folded = folded_kernels(|recorder, allocator| {
        let hidden = Tensor::new(allocator, "hidden states", MAX_ROWS, BLOCK).unwrap();
        let [draft_logits, logits] = [(); 2].map(|()| Tensor::new(allocator, "logits", 16, LARGEST_SIZE).unwrap());
        let sampler = Sampler::new(allocator, 1, 1, LARGEST_SIZE).unwrap();
        for format in [Format::Q8, Format::Fp8] {
            let head = Matrix::allocate_experts(allocator, "a head", format, 1, LARGEST_SIZE, BLOCK).unwrap();
            let input = &mut MatmulInput::plain(&hidden).at_outputs();
            kernels::matmul(recorder, &head, input, Epilogue::Store, &draft_logits).unwrap();
        }
        let columns = allocator.buffer("columns", 4 * u64::from(LARGEST_SIZE)).unwrap();
        kernels::scatter_logits(recorder, &draft_logits, &columns, &logits).unwrap();
        kernels::sample(recorder, &logits, &sampler).unwrap();
        kernels::logprobs(recorder, &logits, &sampler).unwrap();
    });
    let expected = [
        "matmul/gemm_coopmat",
        "matmul/gemm_int8",
        "matmul/gemm_tiled",
        "sampling/process_logits",
        "speculation/scatter_logits",
    ];
    assert_eq!(folded, expected);
}

#[test]
fn the_indexer_fits_the_longest_context() {
    let folded = folded_kernels(|recorder, allocator| {
        let tensor = &Tensor::new(allocator, "projections", MAX_ROWS, 128).unwrap();
        let (columns, buffer) = (Columns { tensor, first: 0 }, &allocator.buffer("a buffer", 16).unwrap());
        let inputs =
            IndexerInputs { queries: columns, key: columns, head_weights: tensor, key_norm: buffer, pool: buffer };
        let shape = IndexerShape { heads: 4, size: 32, top_k: 2048, interleaved: false };
        kernels::indexer(recorder, inputs, shape, &rope(8)).unwrap();
    });
    assert_eq!(folded, ["mla/indexer_score"]);
}

#[test]
fn a_grid_that_cannot_be_folded_is_refused_when_it_is_recorded() {
    let mut workspace = Workspace::new(Allocator::counting(gpu().caps()), 1).unwrap();
    let mut recorder = Recorder::new(&mut workspace, PlanConfig::new(gpu().caps(), Precision::Fast, Bucket::Large));
    let dispatch = Dispatch::new(Variant::new("some/kernel"), |dims: &DynamicDims| [1, 128 * dims.rows, 1]);
    let message = recorder.push(dispatch).unwrap_err().to_string();
    assert!(message.contains("some/kernel") && message.contains("65536"), "{message}");
}

/// With cooperative matrices, each of the 65,536 input rows has a workgroup that quantises it.
#[test]
fn a_full_step_of_128_heads_meets_its_matrices() {
    static INPUT: Scratch = Scratch::new("input");
    const HEADS: usize = 128;
    const SIZE: usize = 4;
    let mut random = Random::new(1);
    let (matrices, weights) = random_experts(&mut random, Format::F16, [HEADS, SIZE, SIZE].map(|it| it as u32), None);
    let inputs = random.rows(MAX_ROWS * HEADS, SIZE as u32, 1.0);

    let mut workspace = new_workspace(1);
    let mut recorder = Recorder::new(&mut workspace, PlanConfig::new(gpu().caps(), Precision::Fast, Bucket::Large));
    let input = recorder.expanded_tensor(&INPUT, HEADS as u32, SIZE as u32).unwrap();
    let output = tensor("output", (HEADS * SIZE) as u32);
    write_rows(&input, &inputs);
    head_matmul(&mut recorder, &matrices, &mut MatmulInput::plain(&input), &output).unwrap();
    run(&recorder.compile().unwrap(), DynamicDims::of_rows(MAX_ROWS));

    let twin = |heads: &[Vec<f32>]| {
        weights.iter().enumerate().map(|(row, weights)| dot(weights, &widened(&heads[row / SIZE]))).collect()
    };
    let expected: Vec<Vec<f64>> = inputs.chunks(HEADS).map(twin).collect();
    assert_close(&read_rows(&output, MAX_ROWS), &expected, F16_LIMIT, "128 heads");
}

#[test]
fn logits_are_scattered_through_a_folded_grid() {
    const VOCABULARY: usize = 333;
    let draft_rows = Random::new(2).rows(2, 50, 1.0);
    let columns: Vec<f32> = (0..VOCABULARY).map(|token| (token * 7 % 50) as f32).collect();
    let (draft_logits, logits) = (tensor("the draft's logits", 50), tensor("logits", VOCABULARY as u32));
    write_rows(&draft_logits, &draft_rows);
    with_folded_grids(|| {
        let mut workspace = new_workspace(1);
        let mut recorder = Recorder::new(&mut workspace, PlanConfig::new(gpu().caps(), Precision::Fast, Bucket::of(2)));
        kernels::scatter_logits(&mut recorder, &draft_logits, &vector(&columns), &logits).unwrap();
        run(&recorder.compile().unwrap(), DynamicDims::of_rows(2));
    });
    for (found, draft_row) in read_rows(&logits, 2).into_iter().zip(draft_rows) {
        assert_eq!(found, columns.iter().map(|column| draft_row[*column as usize]).collect::<Vec<_>>());
    }
}
