//! What recording guarantees without running anything: scratch memory, shapes and the currency of int8 copies.

use crate::gpu::{Allocator, Caps};
use crate::kernels::{
    self, Bucket, Causality, Epilogue, Format, Heads, KvCache, MAX_ROWS, MatmulInput, Matrix, PlanConfig, Precision,
    QUERIES, Recorder, RmsNorm, Scratch, Workspace,
};
use crate::testing::gpu;

static FIRST: Scratch = Scratch::new("one label");
static SECOND: Scratch = Scratch::new("one label");

/// Calls `record` with the recorder of a one-token plan, for a device with int8 dot products.
fn counting(record: impl FnOnce(&mut Recorder, &Allocator)) {
    let caps = Caps { packed_dot: true, binding_bytes: 128 << 20, ..gpu().caps().plain() };
    let allocator = Allocator::counting(caps);
    let mut workspace = Workspace::new(&allocator, 1).unwrap();
    record(&mut Recorder::new(&mut workspace, PlanConfig::new(caps, Precision::Fast, Bucket::of(1))), &allocator);
}

fn matrix(allocator: &Allocator, rows: u32, columns: u32) -> Matrix {
    Matrix::allocate_experts(allocator, "a matrix", Format::Q4, 1, rows, columns).unwrap()
}

#[test]
fn scratch_is_shared_by_its_declaration_and_never_by_its_label() {
    counting(|recorder, allocator| {
        let before = allocator.allocated_bytes();
        let [first, again, second] = [&FIRST, &FIRST, &SECOND].map(|scratch| recorder.tensor(scratch, 64).unwrap());
        assert!(first.buffer.is_same(&again.buffer) && !first.buffer.is_same(&second.buffer));
        assert_eq!(allocator.allocated_bytes() - before, 2 * MAX_ROWS as u64 * 64 * 4);
    });
}

#[test]
fn a_counting_workspace_refuses_a_tensor_that_no_binding_holds() {
    counting(|recorder, _| {
        assert!(recorder.tensor(&FIRST, 65_536).is_ok());
        assert!(recorder.tensor(&FIRST, 65_537).unwrap_err().to_string().contains("binds at most"));
    });
}

#[test]
fn a_counting_workspace_counts_what_a_device_allocates() {
    // A fresh handle to the device has a count of its own, which other tests do not change.
    let device = gpu().with_caps(gpu().caps());
    let [allocated, counted] = [Allocator::from(&device), Allocator::counting(device.caps())].map(|allocator| {
        let (matrix, weight) = (matrix(&allocator, 40, 75), &allocator.buffer("a norm", 4 * 96).unwrap());
        let mut workspace = Workspace::new(&allocator, 3).unwrap();
        for bucket in [Bucket::of(1), Bucket::of(16), Bucket::Large] {
            let recorder = &mut Recorder::new(&mut workspace, PlanConfig::new(device.caps(), Precision::Fast, bucket));
            let (input, output) = (recorder.tensor(&FIRST, 75).unwrap(), recorder.tensor(&SECOND, 40).unwrap());
            let input = &mut MatmulInput::normed(&input, RmsNorm { weight, epsilon: 1e-5 });
            kernels::matmul(recorder, &matrix, input, Epilogue::Store, &output).unwrap();
        }
        allocator.allocated_bytes()
    });
    assert!(counted > MAX_ROWS as u64 * (96 + 64) * 4);
    assert_eq!(counted, allocated);
}

#[test]
fn only_the_handle_that_a_producer_returns_reads_its_int8_copy() {
    counting(|recorder, allocator| {
        let (heads, pool) =
            (Heads { query: 2, kv: 1, size: 32, window: None }, &allocator.buffer("a pool", 16).unwrap());
        let queries = recorder.tensor(&QUERIES, 64).unwrap();
        let cache = KvCache { keys: pool, values: pool };
        let attended = kernels::flash_attention(recorder, &queries, heads, cache, Causality::Causal, None).unwrap();
        let fresh = MatmulInput::plain(&attended.tensor);
        let reads_int8 = [attended, fresh].map(|mut input| {
            let output = recorder.tensor(&FIRST, 32).unwrap();
            kernels::matmul(recorder, &matrix(allocator, 32, 64), &mut input, Epilogue::Store, &output).unwrap();
            recorder.variants().last().unwrap().kind().contains("-int8")
        });
        assert_eq!(reads_int8, [true, false]);
    });
}

fn record_matmul(input_width: u32, output_rows: usize, output_width: u32) {
    counting(|recorder, allocator| {
        let input = recorder.tensor(&FIRST, input_width).unwrap();
        let output = recorder.tensor_with_rows(&SECOND, output_rows, output_width).unwrap();
        let matrix = matrix(allocator, 32, 64);
        kernels::matmul(recorder, &matrix, &mut MatmulInput::plain(&input), Epilogue::Store, &output).unwrap();
    });
}

#[test]
#[should_panic(expected = "is 32 wide, and the operation needs 64")]
fn a_matmul_refuses_an_input_of_another_width() {
    record_matmul(32, 1, 32);
}

#[test]
#[should_panic(expected = "has 0 rows, and the operation needs 1")]
fn a_matmul_refuses_an_output_with_too_few_rows() {
    record_matmul(64, 0, 32);
}
