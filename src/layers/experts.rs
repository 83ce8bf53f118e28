//! A stack of experts, whatever router chooses among them.

use std::ops::Range;

use super::Pass;
use super::tensor_parallel::Summand;
use crate::Result;
use crate::kernels::{self, Epilogue, MatmulInput, MlpMatrices, Routing, Scratch, SublayerOutput, Tensor};
use crate::weights::MatrixId;

static ACTIVATIONS: Scratch = Scratch::new("expert activations");
static OUTPUTS: Scratch = Scratch::new("expert outputs");
static SUM: Scratch = Scratch::new("combined expert outputs");

/// The experts that [`FeedForwardSpec::declare_experts`](super::FeedForwardSpec::declare_experts) has declared.
pub struct Experts {
    pub(super) up: MatrixId,
    pub(super) activation: Epilogue,
    pub(super) down: MatrixId,
    /// The experts whose outputs this rank adds to the sum.
    pub(super) combined: Range<u32>,
    pub(super) summand: Summand,
}

impl Experts {
    /// Returns the output of each of a token's top-k experts, and limits `routing` to those that this rank combines.
    pub(super) fn record(&self, pass: &mut Pass, routing: &mut Routing, input: &mut MatmulInput) -> Result<Tensor> {
        let (up, down, recorder) = (&pass.weights[self.up], &pass.weights[self.down], &mut pass.recorder);
        let activations = recorder.expanded_tensor(&ACTIVATIONS, routing.top_k, self.activation.output_width(up))?;
        let outputs = recorder.expanded_tensor(&OUTPUTS, routing.top_k, down.rows)?;
        let mlp = MlpMatrices { up, activation: self.activation, down };
        let activations = &mut kernels::mlp_activations(recorder, mlp, Some(routing), input, &activations)?;
        kernels::expert_matmul(recorder, down, routing, activations, Epilogue::Store, &outputs)?;
        routing.combined_experts = self.combined.clone();
        Ok(outputs)
    }

    /// Records the experts for a residual connection that can combine their outputs itself. Under tensor parallelism they
    /// are combined here, for the all-reduce. A token that skips them has zeros as its output, or else its row of
    /// `skipped`, which must be their input.
    pub fn record_as_sublayer(
        &self,
        pass: &mut Pass,
        mut routing: Routing,
        input: &mut MatmulInput,
        skipped: Option<&Tensor>,
    ) -> Result<SublayerOutput> {
        let outputs = self.record(pass, &mut routing, input)?;
        if self.summand == Summand::Whole {
            return Ok(SublayerOutput::Experts { routing, outputs, skip_passes_input: skipped.is_some() });
        }
        let (sum, skipped) = (pass.recorder.tensor(&SUM, outputs.width)?, skipped.filter(|_| self.summand.is_first()));
        kernels::moe_combine(&mut pass.recorder, &routing, &outputs, skipped, None, Epilogue::Store, &sum)?;
        self.summand.record_all_reduce(pass, &sum);
        Ok(SublayerOutput::Rows(sum))
    }
}
