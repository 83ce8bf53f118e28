//! Which device gets which layers.

use std::ops::Range;

use crate::engine::options::{EngineOptions, Parallelism};
use crate::{Error, Result};

/// Returns how many of the devices share each stage's layers.
pub fn ranks_per_stage(devices: usize, options: &EngineOptions) -> Result<usize> {
    let stages = options.split.len() + 1;
    match options.parallel {
        Parallelism::Layers => Ok(1),
        Parallelism::Tensor if devices >= stages && devices.is_multiple_of(stages) => Ok(devices / stages),
        Parallelism::Tensor => Err(Error::request(format!(
            "tensor parallelism gives every stage equally many devices, so the split {:?} needs {stages}, {}, {}, … of \
             them, not {devices}",
            options.split,
            2 * stages,
            3 * stages
        ))),
    }
}

/// Returns each device's layers. `split` has the first layer of each device but the first. If it is empty, the layers
/// are shared out by their `layer_bytes`, in proportion to each device's `memory`.
pub fn partition_layers(layer_bytes: &[u64], memory: &[u64], split: &[usize]) -> Result<Vec<Range<usize>>> {
    let layers = layer_bytes.len();
    let devices = memory.len();
    if !(1..=layers).contains(&devices) {
        return Err(Error::request(format!("a model of {layers} layers cannot be split over {devices} devices")));
    }
    let cuts = if split.is_empty() { proportional_cuts(layer_bytes, memory) } else { split.to_vec() };
    let ends = [&[0], &cuts[..], &[layers]].concat();
    if cuts.len() != devices - 1 || !ends.is_sorted_by(|one, next| one < next) {
        return Err(Error::request(format!(
            "the split is {cuts:?}; for {devices} devices it must be {} rising numbers from 1 to {}",
            devices - 1,
            layers - 1
        )));
    }
    Ok(ends.windows(2).map(|pair| pair[0]..pair[1]).collect())
}

/// Returns the first layer of each device but the first. Every device gets at least one layer.
fn proportional_cuts(layer_bytes: &[u64], memory: &[u64]) -> Vec<usize> {
    let mut cuts: Vec<usize> = Vec::new();
    for devices in 1..memory.len() {
        let miss = |cut: &usize| (fraction(layer_bytes, *cut) - fraction(memory, devices)).abs();
        let earliest = cuts.last().unwrap_or(&0) + 1;
        let latest = layer_bytes.len() - (memory.len() - devices);
        cuts.extend((earliest..=latest).min_by(|one, other| miss(one).total_cmp(&miss(other))));
    }
    cuts
}

/// The fraction of the sum of `sizes` that the first `count` of them make up.
fn fraction(sizes: &[u64], count: usize) -> f64 {
    let sum = |sizes: &[u64]| sizes.iter().map(|size| *size as f64).sum::<f64>();
    sum(&sizes[..count]) / sum(sizes).max(1.0)
}

#[cfg(test)]
mod tests {
    use super::proportional_cuts;

    #[test]
    fn layers_are_dealt_out_by_memory_and_nobody_goes_without() {
        assert_eq!(proportional_cuts(&[10; 12], &[24, 8, 16]), [6, 8]);
        assert_eq!(proportional_cuts(&[50, 10, 10, 10, 10, 10], &[1, 1]), [1]);
        assert_eq!(proportional_cuts(&[10; 3], &[1000, 0, 1]), [1, 2]);
        assert!(proportional_cuts(&[10; 3], &[5]).is_empty());
    }
}
