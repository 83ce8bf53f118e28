//! Places a model on its devices: which layers each gets, and how much cache all of them can hold.

use super::device::DeviceMemory;
use super::fit::Allocation;
use super::memory_plan::{MemoryPlan, MemoryPlanner};
use super::spec::ModelSpec;
use crate::engine::cache::CacheConfig;
use crate::engine::options::EngineOptions;
use crate::engine::parallel::partition_layers;
use crate::engine::runner::StageConfig;
use crate::error::{DoesNotFit, FormatSize};
use crate::{Error, Quant, Result};

/// Returns the settings of each device: for one stage after the other, those of each rank that `specs` has the model for.
/// It fails if any device's part does not fit.
pub fn configure_stages(
    specs: &[ModelSpec],
    devices: &[DeviceMemory],
    options: &EngineOptions,
) -> Result<Vec<StageConfig>> {
    let devices: Vec<DeviceMemory> = devices.iter().map(|device| device.shared_among(devices)).collect();
    // Unless every budget is known, the devices count as equal.
    let budgets: Option<Vec<u64>> = devices.iter().map(|device| device.free_bytes).collect();
    let budgets = budgets.unwrap_or(vec![1; devices.len()]);
    let budgets: Vec<u64> = budgets.into_iter().step_by(specs.len()).collect();
    let partition = partition_layers(&specs[0].layer_bytes(options.quant)?, &budgets, &options.split)?;
    let parts = partition.iter().flat_map(|layers| specs.iter().map(move |spec| (spec, layers.clone())));

    let mut allocations = Vec::new();
    for (device, (spec, layers)) in devices.iter().zip(parts) {
        let planner = MemoryPlanner::new(spec, layers, options);
        let plan = planner.plan(options.quant, device.caps)?;
        match plan.fit(device) {
            Ok(allocation) => allocations.push(allocation),
            Err(mut refusal) => {
                suggest_format(&mut refusal, &planner, &plan, device);
                return Err(Error::DoesNotFit(refusal));
            }
        }
    }
    let caches = allocations.iter().map(|allocation| allocation.cache);
    let cache = caches.reduce(CacheConfig::common).expect("a partition has at least one device");
    Ok(allocations
        .into_iter()
        .zip(specs.iter().cycle())
        .map(|(Allocation { partition, .. }, spec)| spec.stage_config(options, partition, cache))
        .collect())
}

/// Adds to a refusal the finest weight format that would fit or, if none would, what the smallest one needs.
fn suggest_format(refusal: &mut DoesNotFit, planner: &MemoryPlanner, refused: &MemoryPlan, device: &DeviceMemory) {
    // No format helps where the cache is beyond the binding limit and the budget is enough.
    let Some(budget) = device.free_bytes.filter(|budget| refused.total_bytes(refused.min_context) > *budget) else {
        return;
    };
    for quant in Quant::ALL {
        // A checkpoint that is already quantised does not load in every format.
        let Ok(plan) = planner.plan(quant, device.caps) else { continue };
        let format = FormatSize { quant: quant.to_string(), needed: plan.total_bytes(plan.min_context) };
        if plan.fits(budget) {
            refusal.alternatives.format = Some(format);
            refusal.alternatives.smallest_format = None;
            return;
        }
        refusal.alternatives.smallest_format = Some(format);
    }
}

/// Where one device's part of a model would go.
#[cfg(feature = "cli")]
#[derive(Debug, serde::Serialize)]
pub struct Placed {
    pub device: String,
    pub first_layer: usize,
    pub layers: usize,
    /// The device's number among the `ranks` of tensor parallelism that share these layers.
    pub rank: u32,
    pub ranks: u32,
    /// Says the same in words.
    #[serde(skip)]
    pub part: String,
    /// The weights in the device's own memory.
    pub gpu_weight_bytes: u64,
    /// The part of `gpu_weight_bytes` that is experts.
    pub gpu_expert_bytes: u64,
    pub host_expert_bytes: u64,
    pub context: usize,
}

/// Says what loading on these devices would do, without loading.
#[cfg(feature = "cli")]
pub async fn place(
    checkpoint: &crate::Checkpoint,
    options: &EngineOptions,
    devices: &[DeviceMemory],
) -> Result<Vec<Placed>> {
    let specs =
        ModelSpec::of_ranks(checkpoint, options, crate::engine::parallel::ranks_per_stage(devices.len(), options)?)
            .await?;
    let mut placed = Vec::new();
    for (stage, device) in configure_stages(&specs, devices, options)?.into_iter().zip(devices) {
        let (spec, layers) = (&specs[stage.rank.index as usize], &stage.partition.layers);
        let layout = spec.layout(options.quant)?;
        let [gpu_expert_bytes, host_expert_bytes] = layout.expert_bytes(&spec.builder.weights, &stage.partition);
        placed.push(Placed {
            device: device.name.clone(),
            first_layer: layers.start,
            layers: layers.len(),
            rank: stage.rank.index,
            ranks: stage.rank.count,
            part: stage.part(),
            gpu_weight_bytes: spec.weight_bytes(&layout, options.quant, layers)? - host_expert_bytes,
            gpu_expert_bytes,
            host_expert_bytes,
            context: stage.cache.context,
        });
    }
    Ok(placed)
}
