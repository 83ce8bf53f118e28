//! `warpweft inspect`

use indicatif::HumanCount;
use serde_json::json;

use super::advice::with_advice;
use super::{ModelArgs, print, print_json, size};
use crate::embedding::{Preprocessor, Task};
use crate::engine::{DeviceMemory, MemoryPlan, Placed, PoolingShape, inspect_for, place};
use crate::{Error, HubFiles, Inspection, Quant, Result};

/// The memory that the model takes in one weight format.
#[derive(serde::Serialize)]
struct Format {
    quant: String,
    weight_bytes: u64,
    /// The weights, scratch and the KV cache of one whole context.
    total_bytes: u64,
    /// The longest context within the budget, if that is known; 0 if not even the weights fit.
    longest_context: Option<usize>,
    /// Whether all of the model would be on the GPU: with `--context` if that was given, and else with what fits.
    fits: Option<bool>,
}

pub async fn run(args: &ModelArgs, json: bool) -> Result<()> {
    let (checkpoint, options) = (args.checkpoint(HubFiles::Text).await?, args.options_for_one(HubFiles::Text).await?);
    if Task::of(&checkpoint).await? != Task::Generate {
        return print_pooling_model(checkpoint.name(), Preprocessor::inspect(&checkpoint, &options).await?, json);
    }
    let mut model = crate::inspect(&checkpoint, &options).await?;
    let devices = device_memories(args).await?;
    let budget = DeviceMemory::total_bytes(&devices);
    let mut placement = Ok(Vec::new());
    let mut is_beyond_limits = false;
    if let Some(device) = devices.first() {
        placement = unless_refused(place(&checkpoint, &options, &devices).await)?;
        // A model that is beyond the device's limits keeps the figures of a usual GPU, and fits in no format.
        match unless_refused(inspect_for(&checkpoint, &options, device.caps).await)? {
            Ok(for_device) => model = for_device,
            Err(_) => is_beyond_limits = true,
        }
    }
    let context = args.context_for(0, &model)?;
    let usable_bytes = if is_beyond_limits { Some(0) } else { budget };
    let format = |plan: &MemoryPlan| Format {
        quant: plan.quant.to_string(),
        weight_bytes: plan.weight_bytes,
        total_bytes: plan.total_bytes(context),
        longest_context: usable_bytes.map(|bytes| plan.longest_context(bytes)),
        fits: usable_bytes.map(|bytes| plan.fits(bytes)),
    };
    let formats: Vec<Format> = model.plans.iter().map(format).collect();
    if !json {
        return print(
            describe(checkpoint.name(), &model, context, budget, &formats)
                + &describe_placement(args.quant, &placement),
        );
    }
    let chosen = formats.iter().find(|format| format.quant == args.quant.to_string());
    print_json(&json!({
        "model": checkpoint.name(),
        "family": model.family,
        "parameters": model.parameters,
        "layers": model.layers,
        "hidden_size": model.hidden_size,
        "vocab_size": model.vocab_size,
        "max_context": model.max_context,
        "context": context,
        "cache_bytes_per_token": model.cache_bytes_per_token,
        "scratch_bytes": model.scratch_bytes,
        "gpu_memory": budget,
        "fits": chosen.and_then(|format| format.fits),
        "formats": formats,
        "placement": placement.as_ref().ok(),
        "refusal": placement.as_ref().err(),
    }))
}

fn print_pooling_model(name: &str, shape: PoolingShape, json: bool) -> Result<()> {
    let PoolingShape { family, parameters, layers, width, context, weight_bytes, total_bytes, .. } = shape;
    let task = if shape.is_cross_encoder { "rerank" } else { "embed" };
    if json {
        return print_json(&json!({
            "model": name,
            "family": family,
            "task": task,
            "parameters": parameters,
            "layers": layers,
            "dimensions": width,
            "context": context,
            "weight_bytes": weight_bytes,
            "total_bytes": total_bytes,
        }));
    }
    let result = if shape.is_cross_encoder { "a score for each pair".into() } else { format!("{width} dimensions") };
    let lines = [
        format!("model       {name}"),
        format!("family      {family}, {layers} layers"),
        format!("parameters  {}", HumanCount(parameters)),
        format!("task        {task}: {result}, from up to {context} tokens"),
        format!("memory      {}, with {} of weights", size::show(total_bytes), size::show(weight_bytes)),
    ];
    print(lines.join("\n") + "\n")
}

/// Turns a lack of memory into the words that explain it, which are part of the report and no failure.
fn unless_refused<T>(outcome: Result<T>) -> Result<Result<T, String>> {
    match outcome {
        Ok(value) => Ok(Ok(value)),
        Err(error @ (Error::DoesNotFit(_) | Error::OutOfMemory(_))) => Ok(Err(with_advice(&error))),
        Err(error) => Err(error),
    }
}

/// Returns the devices to plan for. There may be none, since a model's size is worth knowing without a GPU too.
async fn device_memories(args: &ModelArgs) -> Result<Vec<DeviceMemory>> {
    match args.gpu_memory {
        Some(bytes) => Ok(vec![DeviceMemory::of_size(bytes); args.wanted_devices().await.len()]),
        None if args.device.is_none() && crate::devices().await.is_empty() => Ok(Vec::new()),
        None => Ok(args.gpus().await?.iter().map(DeviceMemory::of).collect()),
    }
}

fn describe_placement(quant: Quant, placement: &Result<Vec<Placed>, String>) -> String {
    let stages = match placement {
        Ok(stages) => stages,
        Err(reason) => return format!("\nwith --quant {quant}, {reason}\n"),
    };
    let Some(first) = stages.first() else { return String::new() };
    let mut text = format!("\nplacement with --quant {quant}, for {} tokens\n", first.context);
    for stage in stages {
        let weights = size::show(stage.gpu_weight_bytes);
        text += &format!("{} on {}: {weights} of weights", stage.part, stage.device);
        if stage.host_expert_bytes > 0 {
            let (resident, in_host) = (size::show(stage.gpu_expert_bytes), size::show(stage.host_expert_bytes));
            text += &format!(", with {resident} of experts; {in_host} more in host memory");
        }
        text.push('\n');
    }
    text
}

fn describe(name: &str, model: &Inspection, context: usize, budget: Option<u64>, formats: &[Format]) -> String {
    let row = |[quant, weights, total, fits]: [&str; 4]| format!("{quant:<6}{weights:>12}{total:>24}  {fits}");
    let mut lines = vec![
        format!("model       {name}"),
        format!("family      {}", model.family),
        format!("parameters  {}", HumanCount(model.parameters)),
        format!("shape       {} layers, width {}, vocabulary {}", model.layers, model.hidden_size, model.vocab_size),
        format!("context     up to {} tokens, {} each", model.max_context, size::show(model.cache_bytes_per_token)),
        format!("scratch     {}", size::show(model.scratch_bytes)),
        format!("GPU memory  {}", budget.map_or("unknown; give --gpu-memory".into(), size::show)),
        String::new(),
        row(["quant", "weights", &format!("with {context} tokens"), "fits"]),
    ];
    lines.extend(formats.iter().map(|format| {
        let fits = match format.longest_context {
            None => "unknown".into(),
            Some(0) => "no".into(),
            Some(longest) if longest < context => format!("only up to {longest} tokens"),
            Some(_) => "yes".into(),
        };
        row([&format.quant, &size::show(format.weight_bytes), &size::show(format.total_bytes), &fits])
    }));
    lines.join("\n") + "\n"
}
