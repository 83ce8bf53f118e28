//! A feature that fails its self-check costs only speed, so no other test would notice.

use pollster::block_on;

use crate::gpu::Caps;
use crate::kernels::{Precision, working_caps};
use crate::testing::gpu;

#[test]
fn every_feature_that_the_device_offers_is_kept() {
    assert_eq!(block_on(working_caps(gpu(), Precision::Fast)).unwrap(), gpu().caps());
}

#[test]
fn exact_precision_keeps_only_what_does_not_round() {
    let expected = Caps { subgroups: gpu().caps().subgroups, ..gpu().caps().plain() };
    assert_eq!(block_on(working_caps(gpu(), Precision::Exact)).unwrap(), expected);
}
