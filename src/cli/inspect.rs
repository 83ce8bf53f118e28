//! `warpweft inspect`

use std::num::NonZeroUsize;

use indicatif::HumanCount;
use serde_json::json;

use super::{ModelArgs, print, print_json, size};
use crate::engine::{Placed, Room, SMALLEST_DEFAULT_CONTEXT, place};
use crate::kernels::PAGE_TOKENS;
use crate::{Error, HubFiles, Inspection, Quant, Result};

/// The memory that the model takes in one weight format.
#[derive(serde::Serialize)]
struct Format {
    quant: String,
    weight_bytes: u64,
    /// Weights, scratch and the cache of one whole context.
    total_bytes: u64,
    /// The longest context within the budget, if that is known; 0 if not even the weights fit.
    longest_context: Option<usize>,
    /// Whether all of the model would be on the GPU: with `--context` if that was given, and else with what fits.
    fits: Option<bool>,
}

pub async fn run(args: &ModelArgs, json: bool) -> Result<()> {
    let (checkpoint, model) = args.preview().await?;
    let rooms = rooms(args).await?;
    let budget = Room::total_bytes(&rooms);
    let options = args.options_for_one(HubFiles::Text).await?;
    let placement = match place(&checkpoint, &options, &rooms).await {
        _ if rooms.is_empty() => Ok(Vec::new()),
        Err(error @ (Error::DoesNotFit(_) | Error::OutOfMemory(_))) => Err(super::advice::with_advice(&error)),
        outcome => Ok(outcome?),
    };
    let context = args.context_for(0, &model)?;
    let least_context = args.context.map_or(SMALLEST_DEFAULT_CONTEXT.min(context), NonZeroUsize::get);
    let page_bytes = (model.cache_bytes_per_token * PAGE_TOKENS as u64).max(1);
    let format = |&(quant, weight_bytes): &(Quant, u64)| {
        let fixed_bytes = weight_bytes + model.scratch_bytes;
        let tokens_within = |budget: u64| budget.saturating_sub(fixed_bytes) / page_bytes * PAGE_TOKENS as u64;
        let longest_context = budget.map(|budget| tokens_within(budget).min(model.max_context as u64) as usize);
        Format {
            quant: quant.to_string(),
            weight_bytes,
            total_bytes: fixed_bytes.saturating_add(model.cache_bytes_per_token.saturating_mul(context as u64)),
            longest_context,
            fits: longest_context.map(|longest| longest >= least_context),
        }
    };
    let formats: Vec<Format> = model.weight_bytes.iter().map(format).collect();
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

/// A model's size is worth knowing on a machine with no adapter too.
async fn rooms(args: &ModelArgs) -> Result<Vec<Room>> {
    match args.gpu_memory {
        Some(bytes) => Ok(vec![Room::of_size(bytes); args.wanted_devices().await.len()]),
        None if args.device.is_none() && crate::devices().await.is_empty() => Ok(Vec::new()),
        None => Ok(args.gpus().await?.iter().map(Room::of).collect()),
    }
}

fn describe_placement(quant: Quant, placement: &Result<Vec<Placed>, String>) -> String {
    let line = |it: &Placed| {
        let (last_layer, on_gpu) = (it.first_layer + it.layers - 1, size::show(it.gpu_weight_bytes));
        let [kept, moved] = [it.gpu_expert_bytes, it.host_expert_bytes].map(size::show);
        let experts = if it.host_expert_bytes > 0 {
            format!(", with {kept} of experts; {moved} more in host memory")
        } else {
            String::new()
        };
        format!("layers {} to {last_layer} on {}: {on_gpu} of weights{experts}\n", it.first_layer, it.device)
    };
    match placement.as_deref() {
        Ok([]) => String::new(),
        Ok(placed @ [first, ..]) => {
            format!(
                "\nplacement with --quant {quant}, for {} tokens\n{}",
                first.context,
                placed.iter().map(line).collect::<String>()
            )
        }
        Err(reason) => format!("\nwith --quant {quant}, {reason}\n"),
    }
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
