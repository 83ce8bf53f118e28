//! A whole model as the draft of another with the same tokens.

use serde::Deserialize;
use serde_json::Value;

use super::Files;
use crate::kernels::Tensor;
use crate::layers::{Blueprint, Drafter, Gait, Model, Pass, Stretch, Target, draft_stream};
use crate::weights::{Checkpoint, VectorId};
use crate::{Error, Result, models};

struct SmallerModel {
    model: Model,
    /// If the two pad their vocabularies differently: for each of the target's tokens, its row in the draft's head.
    head_rows: Option<VectorId>,
}

pub async fn declare(
    files: Files<'_>,
    target: &Model,
    target_checkpoint: &Checkpoint,
) -> Result<(Box<dyn Drafter>, Blueprint)> {
    let (model, mut blueprint) = models::declare(files.config, files.checkpoint.layer_limit())?;
    let (own, wanted) = (model.ends.vocabulary, target.ends.vocabulary);
    let same_tokens = (tokens(files.checkpoint).await?.zip(tokens(target_checkpoint).await?)).map(|(a, b)| a == b);
    if !same_tokens.unwrap_or(own == wanted) {
        return Err(if own == wanted {
            Error::Checkpoint("tokenizer.json gives other ids than the target's does".into())
        } else {
            files.config.refuse("vocab_size", format!("is {own}, but the target's vocabulary has {wanted} tokens"))
        });
    }
    let head_rows = move |[]: [_; 0]| (0..wanted).map(|token| if token < own { token as f32 } else { -1.0 }).collect();
    let head_rows = (own != wanted).then(|| blueprint.table([], head_rows));
    Ok((Box::new(SmallerModel { model, head_rows }), blueprint))
}

/// The table of a checkpoint's tokenizer, if it has one. Added tokens may differ: they cost a proposal at worst.
async fn tokens(checkpoint: &Checkpoint) -> Result<Option<Value>> {
    #[derive(Deserialize)]
    struct Tokenizer {
        model: Table,
    }
    #[derive(Deserialize)]
    struct Table {
        vocab: Value,
    }
    let Some(bytes) = checkpoint.file("tokenizer.json").await? else { return Ok(None) };
    match serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes)) {
        Ok(Tokenizer { model }) => Ok(Some(model.vocab)),
        Err(cause) => {
            Err(Error::Checkpoint(format!("the tokenizer.json of {} is damaged: {cause}", checkpoint.name())))
        }
    }
}

impl Drafter for SmallerModel {
    fn gait(&self) -> Gait {
        Gait::Model
    }

    fn record_body(&self, pass: &mut Pass, target: Target, _: bool) -> Result<()> {
        let stream = draft_stream(pass, self.model.ends.width)?;
        self.model.record_body(
            pass,
            &target.sampler.recent,
            &stream,
            Stretch { layers: 0..self.model.layers.len(), taps: &[], is_short: false },
        )
    }

    fn record_proposals(&self, pass: &mut Pass, target: Target, logits: &Tensor) -> Result<()> {
        let stream = draft_stream(pass, self.model.ends.width)?;
        match self.head_rows {
            None => self.model.record_head(pass, &stream, logits)?,
            Some(head_rows) => {
                let own_logits = pass.kernels.few_rows_tensor("own logits", self.model.ends.vocabulary)?;
                self.model.record_head(pass, &stream, &own_logits)?;
                pass.kernels.spread(&own_logits, &pass.weights[head_rows], logits);
            }
        }
        pass.kernels.sample(logits, target.sampler)
    }
}
