//! A feature that fails its self-check costs only speed, so no other test would notice.

use pollster::block_on;

use crate::kernels::{Precision, working_caps};
use crate::testing::gpu;

#[test]
fn every_feature_that_the_device_offers_is_kept() {
    assert_eq!(block_on(working_caps(gpu(), Precision::Fast)).unwrap(), gpu().caps());
}
