//! A forward pass while it is being recorded.

use super::State;
use crate::Result;
use crate::kernels::{self, Epilogue, MatmulInput, Recorder, Scratch, Tensor};
use crate::weights::{MatrixId, Weights};

/// The output of an attention or an MLP that is not added straight to the residual stream.
pub static SUBLAYER_OUTPUT: Scratch = Scratch::new("sublayer output");

/// One plan's recorder, with the weights and the state that its dispatches may bind.
pub struct Pass<'a> {
    pub recorder: Recorder<'a>,
    pub weights: &'a Weights,
    pub state: &'a State,
}

impl Pass<'_> {
    /// Records a matmul into `output`.
    pub fn matmul(
        &mut self,
        matrix: MatrixId,
        input: &mut MatmulInput,
        epilogue: Epilogue,
        output: &Tensor,
    ) -> Result<()> {
        kernels::matmul(&mut self.recorder, &self.weights[matrix], input, epilogue, output)
    }

    /// Records a matmul into a scratch tensor, and returns that.
    pub fn project(
        &mut self,
        scratch: &'static Scratch,
        matrix: MatrixId,
        input: &mut MatmulInput,
        epilogue: Epilogue,
    ) -> Result<Tensor> {
        let output = self.recorder.tensor(scratch, epilogue.output_width(&self.weights[matrix]))?;
        self.matmul(matrix, input, epilogue, &output)?;
        Ok(output)
    }

    /// Does as [`project`](Self::project), on a branch that runs concurrently with the kernels recorded before it.
    pub fn project_concurrently(
        &mut self,
        scratch: &'static Scratch,
        matrix: MatrixId,
        input: &mut MatmulInput,
        epilogue: Epilogue,
    ) -> Result<Tensor> {
        let output = self.recorder.concurrent_tensor(scratch, epilogue.output_width(&self.weights[matrix]))?;
        self.matmul(matrix, input, epilogue, &output)?;
        Ok(output)
    }

    /// Records the rollback of all recurrent state on this device, for a verify step whose spans have been cut to their
    /// accepted tokens.
    pub fn record_rollback(&mut self) -> Result<()> {
        let state = self.state;
        for recurrence in state.recurrences() {
            recurrence.record_rollback(self)?;
        }
        Ok(())
    }
}
