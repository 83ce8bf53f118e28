//! A whole model as the draft of another with the same tokens.

use serde::Deserialize;
use serde_json::Value;

use super::Files;
use crate::kernels::{self, Tensor};
use crate::layers::{DRAFT_LOGITS, DraftMethod, DraftResidual, Drafter, LayerRange, Model, ModelBuilder, Pass, Target};
use crate::weights::{Checkpoint, VectorId};
use crate::{Error, Result, models};

struct SmallerModel {
    model: Model,
    residual: DraftResidual,
    /// If the two pad their vocabularies differently, this gives each of the target's tokens its row in the draft's
    /// head.
    head_rows: Option<VectorId>,
}

pub async fn declare(
    files: Files<'_>,
    target: &Model,
    target_checkpoint: &Checkpoint,
) -> Result<(Box<dyn Drafter>, ModelBuilder)> {
    let (model, mut builder) = models::declare(files.config, files.checkpoint.layer_limit())?;
    let (own, wanted) = (model.embedding_and_head.vocab_size, target.embedding_and_head.vocab_size);
    let same_tokens = (tokens(files.checkpoint).await?.zip(tokens(target_checkpoint).await?)).map(|(a, b)| a == b);
    if !same_tokens.unwrap_or(own == wanted) {
        return Err(if own == wanted {
            Error::Checkpoint("tokenizer.json gives other ids than the target's does".into())
        } else {
            files.config.refuse("vocab_size", format!("is {own}, but the target's vocabulary has {wanted} tokens"))
        });
    }
    let head_rows = move |[]: [_; 0]| (0..wanted).map(|token| if token < own { token as f32 } else { -1.0 }).collect();
    let head_rows = (own != wanted).then(|| builder.table([], head_rows));
    let residual = DraftResidual { width: model.embedding_and_head.hidden_size };
    Ok((Box::new(SmallerModel { model, residual, head_rows }), builder))
}

/// Returns the vocabulary of a checkpoint's tokenizer, if it has one. Added tokens are left out, since a difference in
/// those costs a rejected draft token at worst.
async fn tokens(checkpoint: &Checkpoint) -> Result<Option<Value>> {
    #[derive(Deserialize)]
    struct Tokenizer {
        model: Table,
        added_tokens: Option<Vec<AddedToken>>,
    }
    #[derive(Deserialize)]
    struct AddedToken {
        content: String,
    }
    #[derive(Deserialize)]
    struct Table {
        vocab: Value,
    }
    let Some(bytes) = checkpoint.file("tokenizer.json").await? else { return Ok(None) };
    match serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes)) {
        Ok(Tokenizer { mut model, added_tokens }) => {
            // Some files also list them in the vocabulary, as the tokenizer of a GGUF file always does.
            if let Value::Object(vocab) = &mut model.vocab {
                added_tokens.iter().flatten().for_each(|token| _ = vocab.swap_remove(&token.content));
            }
            Ok(Some(model.vocab))
        }
        Err(cause) => {
            Err(Error::Checkpoint(format!("the tokenizer.json of {} is damaged: {cause}", checkpoint.name())))
        }
    }
}

impl Drafter for SmallerModel {
    fn method(&self) -> DraftMethod {
        DraftMethod::DraftModel
    }

    fn aux_layers(&self) -> &[usize] {
        &[]
    }

    /// A draft model fills its cache with steps of its own.
    fn record_extend(&self, _: &mut Pass, _: Target) -> Result<()> {
        Ok(())
    }

    fn record_forward(&self, pass: &mut Pass, target: Target, _: bool) -> Result<()> {
        let residual = self.residual.tensor(pass)?;
        let all_layers = LayerRange { layers: 0..self.model.layers.len(), aux_layers: &[], defers_last_mlp: false };
        self.model.record_layers(pass, target.sampler, &residual, all_layers)
    }

    fn record_sampling(&self, pass: &mut Pass, target: Target, logits: &Tensor) -> Result<()> {
        let residual = self.residual.tensor(pass)?;
        if let Some(head_rows) = self.head_rows {
            let own_logits = pass.recorder.tensor_with_rows(
                &DRAFT_LOGITS,
                logits.rows() as usize,
                self.model.embedding_and_head.vocab_size,
            )?;
            self.model.record_head(pass, &residual, &own_logits)?;
            kernels::scatter_logits(&mut pass.recorder, &own_logits, &pass.weights[head_rows], logits)?;
        } else {
            self.model.record_head(pass, &residual, logits)?;
        }
        kernels::sample(&mut pass.recorder, logits, target.sampler)
    }
}
