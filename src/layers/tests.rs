//! Plans of layers, recorded without a GPU.

use std::ops::Range;

use super::{Block, Capacity, FeedForwardSpec, Mamba, MambaSpec, Mlp, ModelBuilder, Norm, Pass};
use crate::config::Config;
use crate::gpu::Allocator;
use crate::kernels::{Bucket, MambaShape, PlanConfig, Precision, Recorder, Workspace};
use crate::testing::gpu;
use crate::weights::{Layout, LoraAdapters, Partition, Quant, Weights};

/// Declares a block whose first half is recurrent.
fn declare_recurrent_block(builder: &mut ModelBuilder, index: usize) -> Block {
    builder.enter_layer(index);
    let norm = Norm::declare(builder, &format!("{index}.norm"), 32, 1e-5);
    let shape = MambaShape { heads: 2, head_size: 8, state_size: 4, groups: 1, conv_kernel: 4 };
    let spec = MambaSpec { shape, projection_bias: false, convolution_bias: true };
    let mamba = Mamba::declare(builder, &format!("{index}.mixer"), norm, &spec);
    let mlp = Mlp::declare(builder, norm, FeedForwardSpec::gated(&format!("{index}.mlp"), 32, 64));
    Block::new(Box::new(mamba), Box::new(mlp))
}

/// Returns the kernels of the rollback plan of a device that has these layers.
fn rollback_kernels(builder: &ModelBuilder, layers: Range<usize>) -> Vec<&'static str> {
    let (caps, precision) = (gpu().caps(), Precision::Fast);
    let allocator = &Allocator::counting(caps);
    let capacity = Capacity { pages: 1, context_pages: 1, sequence_slots: 1, state_slots: 2 };
    let state =
        &builder.state.within(&layers).allocate(allocator, crate::KvFormat::default_for(precision), capacity).unwrap();
    let layout =
        Layout::new(&builder.weights, None, &Config::parse("config.json", "{}").unwrap(), Quant::None).unwrap();
    let partition = Partition { layers, ..Partition::ALL };
    let weights =
        &Weights::placeholders(allocator, &builder.weights, &layout, &partition, &LoraAdapters::default()).unwrap();

    let mut workspace = Workspace::new(allocator, 1).unwrap();
    let config = PlanConfig { may_roll_back: true, ..PlanConfig::new(caps, precision, Bucket::of(4)) };
    let mut pass = Pass { recorder: Recorder::new(&mut workspace, config), weights, state };
    pass.record_rollback().unwrap();
    pass.recorder.variants().map(|variant| variant.file).collect()
}

#[test]
fn recurrent_state_inside_a_block_is_rolled_back_on_the_device_that_has_it() {
    let mut builder = ModelBuilder::default();
    for index in 0..3 {
        declare_recurrent_block(&mut builder, index);
    }
    assert_eq!(rollback_kernels(&builder, 0..3), ["ssm/selective_state_update"; 3]);
    assert_eq!(rollback_kernels(&builder, 1..2), ["ssm/selective_state_update"]);
}
