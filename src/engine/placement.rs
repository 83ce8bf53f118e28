//! Which device gets which layers, and how much cache all of them can hold.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::EngineOptions;
use super::sizing::{Demand, Sizes};
use super::stages::Assignment;
use super::survey::Survey;
use crate::{Error, Gpu, Result};

/// What a device has to offer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Room {
    pub name: String,
    pub free_bytes: Option<u64>,
    /// Host memory that its kernels can read.
    pub host_bytes: u64,
    pub binding_bytes: u64,
    pub software: bool,
    /// Names the adapter, if `free_bytes` is all that it has: stages on the same one must share that.
    pub adapter: Option<String>,
}

impl Room {
    pub fn of(gpu: &Gpu) -> Self {
        let summary = gpu.summary();
        Self {
            name: summary.name.clone(),
            free_bytes: gpu.free_bytes(),
            host_bytes: gpu.host_bytes(),
            binding_bytes: gpu.caps().binding_bytes,
            software: gpu.caps().software,
            adapter: (!gpu.has_stated_budget()).then(|| format!("{} {}", summary.index, summary.name)),
        }
    }

    /// A usual discrete GPU, of which only the memory is known.
    #[cfg(feature = "cli")]
    pub fn of_size(bytes: u64) -> Self {
        let name = "the GPU".into();
        Self {
            name,
            free_bytes: Some(bytes),
            host_bytes: u64::MAX,
            binding_bytes: 1 << 31,
            software: false,
            adapter: None,
        }
    }

    /// If there are any, and each has a budget.
    #[cfg(feature = "cli")]
    pub fn total_bytes(rooms: &[Self]) -> Option<u64> {
        rooms
            .iter()
            .map(|room| room.shared_among(rooms).free_bytes)
            .reduce(|one, other| Some(one?.saturating_add(other?)))?
    }

    fn shared_among(&self, rooms: &[Self]) -> Self {
        let users =
            rooms.iter().filter(|other| other.adapter.is_some() && other.adapter == self.adapter).count().max(1);
        Self { free_bytes: self.free_bytes.map(|bytes| bytes / users as u64), ..self.clone() }
    }
}

/// One for each room, in the order of the layers.
pub(super) fn assign(survey: &Survey, rooms: &[Room], options: &EngineOptions) -> Result<Vec<Assignment>> {
    let rooms: Vec<Room> = rooms.iter().map(|room| room.shared_among(rooms)).collect();
    let mut fitted = Vec::new();
    for (room, layers) in rooms.iter().zip(ranges(survey, &rooms, options)?) {
        fitted.push(Demand::new(survey, layers, options)?.fit(room)?);
    }
    let sizes = fitted.iter().map(|(_, sizes)| *sizes).reduce(Sizes::common);
    let taps = survey.draft.as_ref().map_or(&[][..], |draft| draft.drafter.taps());
    let (quant, precision, has_rounds) = (options.quant, options.precision, options.draft.is_some());
    let assignment =
        |(share, _)| Some(Assignment { share, sizes: sizes?, quant, precision, has_rounds, taps: taps.to_vec() });
    Ok(fitted.into_iter().filter_map(assignment).collect())
}

fn ranges(survey: &Survey, rooms: &[Room], options: &EngineOptions) -> Result<Vec<Range<usize>>> {
    let (layers, devices) = (survey.model.layers.len(), rooms.len());
    if !(1..=layers).contains(&devices) {
        return Err(Error::request(format!("a model of {layers} layers cannot be split over {devices} devices")));
    }
    let cuts = if options.split.is_empty() {
        let memory: Option<Vec<u64>> = rooms.iter().map(|room| room.free_bytes).collect();
        proportional_cuts(&survey.layer_bytes(options.quant)?, &memory.unwrap_or(vec![1; devices]))
    } else {
        options.split.clone()
    };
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

/// The first layer of each device but the first. Every device gets at least one.
fn proportional_cuts(layer_bytes: &[u64], memory: &[u64]) -> Vec<usize> {
    let share = |sizes: &[u64], count: usize| {
        let sum = |sizes: &[u64]| sizes.iter().map(|size| *size as f64).sum::<f64>();
        sum(&sizes[..count]) / sum(sizes).max(1.0)
    };
    let mut cuts: Vec<usize> = Vec::new();
    for devices in 1..memory.len() {
        let miss = |cut: &usize| (share(layer_bytes, *cut) - share(memory, devices)).abs();
        let possible = cuts.last().unwrap_or(&0) + 1..=layer_bytes.len() - (memory.len() - devices);
        cuts.extend(possible.min_by(|one, other| miss(one).total_cmp(&miss(other))));
    }
    cuts
}

/// Where a device's part of a model would go.
#[cfg(feature = "cli")]
#[derive(Debug, Serialize)]
pub struct Placed {
    pub device: String,
    pub first_layer: usize,
    pub layers: usize,
    pub gpu_weight_bytes: u64,
    /// Of those.
    pub gpu_expert_bytes: u64,
    pub host_expert_bytes: u64,
    pub context: usize,
}

/// What loading on these devices would do.
#[cfg(feature = "cli")]
pub async fn place(checkpoint: &crate::Checkpoint, options: &EngineOptions, rooms: &[Room]) -> Result<Vec<Placed>> {
    let survey = Survey::with_options(checkpoint, options).await?;
    let layout = survey.layout(options.quant)?;
    let placed = |(Assignment { share, sizes, .. }, room): (Assignment, &Room)| {
        let [gpu_expert_bytes, host_expert_bytes] = layout.expert_bytes(&survey.blueprint.weights, &share);
        Ok(Placed {
            device: room.name.clone(),
            first_layer: share.layers.start,
            layers: share.layers.len(),
            gpu_weight_bytes: survey.bytes(options.quant, &share.layers)? - host_expert_bytes,
            gpu_expert_bytes,
            host_expert_bytes,
            context: sizes.context,
        })
    };
    assign(&survey, rooms, options)?.into_iter().zip(rooms).map(placed).collect()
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
