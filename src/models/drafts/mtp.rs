//! Multi-token prediction (MTP): a few more layers of the model's own kind, between its final norm and its LM head.

use crate::Result;
use crate::kernels::{self, Epilogue, MatmulInput, RowCopy, Tensor};
use crate::layers::{
    AttentionMode, Block, DRAFT_INPUT, DraftMethod, DraftResidual, Drafter, EmbeddingConcat, Hidden, Layer,
    ModelBuilder, Norm, Pass, Target, load_hidden_state, save_hidden_state,
};
use crate::weights::{MatrixId, MatrixSpec};

/// The parts of an MTP head that its family declares.
pub struct MtpParts {
    /// The names of the embedding's norm, of the hidden state's norm, and of the projection that joins the two.
    pub input_modules: [String; 3],
    pub layers: Vec<Block>,
    /// So many of the layers have to run, the last only in part, to fill the KV cache.
    pub caching_layers: usize,
    pub final_norm: Norm,
    /// Whether position 0 has zeros for an embedding.
    pub zero_at_start: bool,
    /// Whether later draft steps attend to just what the first step's indexer selected.
    pub shares_selection: bool,
}

impl MtpParts {
    /// Returns DeepSeek-V3's names for the [`input_modules`](Self::input_modules) within `module`.
    pub fn usual_input_modules(module: &str) -> [String; 3] {
        ["enorm", "hnorm", "eh_proj"].map(|name| format!("{module}.{name}"))
    }
}

pub struct Mtp {
    concat: EmbeddingConcat,
    eh_proj: MatrixId,
    residual: DraftResidual,
    parts: MtpParts,
}

impl Mtp {
    pub fn declare(builder: &mut ModelBuilder, parts: MtpParts) -> Self {
        let ([enorm, hnorm, eh_proj], Norm { width, epsilon, .. }) = (&parts.input_modules, parts.final_norm);
        let concat = EmbeddingConcat {
            embedding_norm: Norm::declare(builder, enorm, width, epsilon),
            hidden_norm: Norm::declare(builder, hnorm, width, epsilon),
            zero_at_start: parts.zero_at_start,
        };
        let eh_proj = builder.weights.matrix(MatrixSpec::single(eh_proj.clone(), width, 2 * width));
        Self { concat, eh_proj, residual: DraftResidual { width }, parts }
    }

    /// Joins hidden states with the embeddings of the next tokens, into the input of the first layer.
    fn record_input(&self, pass: &mut Pass, target: Target, previous: &Tensor) -> Result<Hidden> {
        let joined =
            self.concat.record(pass, &target.weights[target.embedding_and_head.embedding], target.sampler, previous)?;
        let residual = self.residual.tensor(pass)?;
        pass.matmul(self.eh_proj, &mut MatmulInput::plain(&joined), Epilogue::Store, &residual)?;
        Ok(Hidden::new(&residual))
    }
}

impl Drafter for Mtp {
    fn method(&self) -> DraftMethod {
        DraftMethod::AutoregressiveHead
    }

    fn aux_layers(&self) -> &[usize] {
        &[]
    }

    fn record_extend(&self, pass: &mut Pass, target: Target) -> Result<()> {
        let target_output = pass.recorder.tensor(&DRAFT_INPUT, target.embedding_and_head.hidden_size)?;
        let norm = target.embedding_and_head.final_norm().map(|norm| norm.loaded(target.weights));
        kernels::copy_rows(
            &mut pass.recorder,
            target.residual,
            RowCopy { norm, ..RowCopy::default() },
            &target_output,
        )?;
        save_hidden_state(pass, &target_output, None)?;

        let Some((last, earlier)) = self.parts.layers[..self.parts.caching_layers].split_last() else { return Ok(()) };
        let hidden = &mut self.record_input(pass, target, &target_output)?;
        for layer in earlier {
            layer.record(pass, hidden, AttentionMode::Causal)?;
        }
        last.record_cache_write(pass, hidden)
    }

    fn record_forward(&self, pass: &mut Pass, target: Target, is_first_step: bool) -> Result<()> {
        let reuses_selection = self.parts.shares_selection && !is_first_step;
        let mode = if reuses_selection { AttentionMode::ReuseSelection } else { AttentionMode::Causal };
        let previous = load_hidden_state(pass, target.embedding_and_head.hidden_size)?;
        let hidden = &mut self.record_input(pass, target, &previous)?;
        for layer in &self.parts.layers {
            layer.record(pass, hidden, mode)?;
        }
        save_hidden_state(pass, &hidden.residual, Some(self.parts.final_norm))
    }

    fn record_sampling(&self, pass: &mut Pass, target: Target, logits: &Tensor) -> Result<()> {
        let residual = self.residual.tensor(pass)?;
        let input = &mut self.parts.final_norm.of(pass.weights, &residual).at_outputs();
        kernels::matmul(
            &mut pass.recorder,
            &target.weights[target.embedding_and_head.head],
            input,
            Epilogue::Store,
            logits,
        )?;
        kernels::sample(&mut pass.recorder, logits, target.sampler)
    }
}
