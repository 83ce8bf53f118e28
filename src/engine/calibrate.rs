//! Runs a text through a model, and measures the inputs of its matmuls.

use super::load::ModelSpec;
use super::{Engine, EngineOptions, Event, Precompile, Prompt, Request};
use crate::{Calibration, Checkpoint, Error, Gpu, Precision, Progress, Quant, Result};

/// Every row goes through the LM head, so the tokens in a step bound the logits in memory.
const CHUNK: usize = 128;

/// Runs each of `prompts` through the model, in exact precision, and returns the size of each matrix's inputs.
///
/// The model runs as it is stored if it fits the GPU, and else in q8 or q4. `progress` follows the loading, and
/// `on_token` is called for each token that has been run.
pub async fn calibrate(
    gpu: &Gpu,
    checkpoint: &Checkpoint,
    prompts: &[Vec<u32>],
    progress: &mut dyn FnMut(Progress),
    on_token: &mut dyn FnMut(),
) -> Result<Calibration> {
    let context = prompts.iter().map(Vec::len).max().filter(|&longest| longest > 0);
    let context = context.ok_or_else(|| Error::request("there is no token to calibrate with"))?;
    let spec = ModelSpec::new(checkpoint).await?;
    spec.layout(Quant::Q4)?.require_rounding()?;
    let manifest = &spec.builder.weights;
    let mut engine = load_largest(gpu, checkpoint, context, progress).await?;
    Calibration::start(gpu, manifest, engine.runner.model.weights_mut())?;
    for prompt in prompts {
        // Without logits, the last MLP and the head would leave rows out.
        engine.submit(Request::logits(Prompt::Ids(prompt.clone())))?;
        while !engine.is_idle() {
            let events = engine.next_events().await?;
            events.iter().filter(|(_, event)| matches!(event, Event::Logits { .. })).for_each(|_| on_token());
        }
    }
    Calibration::collect(gpu, manifest, engine.runner.model.weights_mut()).await
}

/// Loads the model in the largest format that fits.
async fn load_largest(
    gpu: &Gpu,
    checkpoint: &Checkpoint,
    context: usize,
    progress: &mut dyn FnMut(Progress),
) -> Result<Engine> {
    let mut options = EngineOptions {
        precision: Precision::Exact,
        context: Some(context),
        max_sequences: 1,
        chunk: CHUNK,
        precompile: Precompile::Nothing,
        ..EngineOptions::default()
    };
    for smaller in [Quant::Q8, Quant::Q4] {
        match Engine::load(gpu, checkpoint, &options, progress).await {
            Err(Error::DoesNotFit(_)) => options.quant = smaller,
            outcome => return outcome,
        }
    }
    Engine::load(gpu, checkpoint, &options, progress).await
}
