//! Feed-forward networks (MLPs).

use super::tensor_parallel::Summand;
use super::{AttentionMode, Experts, Hidden, Layer, ModelBuilder, Norm, Pass};
use crate::Result;
use crate::kernels::{self, Epilogue, IntermediateTensor, MatmulInput, MlpMatrices, Scratch, Tensor};
use crate::weights::{MatrixId, MatrixSpec, Role, Slice, TensorId};

static ACTIVATIONS: Scratch = Scratch::new("MLP activations");
static CONCURRENT_OUTPUT: Scratch = Scratch::new("shared expert output");

/// Describes `down(activation(up(x)))`, for one network or for a stack of experts.
pub struct FeedForwardSpec {
    /// With a gated activation, this has the rows of the gate too.
    pub up: MatrixSpec,
    pub activation: Epilogue,
    pub down: MatrixSpec,
}

impl FeedForwardSpec {
    /// Describes `down_proj(silu(gate_proj(x)) ⊙ up_proj(x))`.
    pub fn gated(module: &str, hidden_size: u32, intermediate_size: u32) -> Self {
        let name = |part| format!("{module}.{part}_proj");
        Self {
            up: MatrixSpec::paired([name("gate"), name("up")], intermediate_size, hidden_size),
            activation: Epilogue::SwiGlu,
            down: MatrixSpec::single(name("down"), hidden_size, intermediate_size),
        }
    }

    /// Describes `down_proj(relu(up_proj(x))²)`.
    pub fn squared(module: &str, hidden_size: u32, intermediate_size: u32) -> Self {
        Self {
            up: MatrixSpec::single(format!("{module}.up_proj"), intermediate_size, hidden_size),
            activation: Epilogue::ReluSquared,
            down: MatrixSpec::single(format!("{module}.down_proj"), hidden_size, intermediate_size),
        }
    }

    /// Stacks `count` networks of one kind and shape.
    pub fn experts(count: u32, expert: impl Fn(u32) -> Self) -> Self {
        let (ups, downs) = (0..count).map(&expert).map(|spec| (spec.up, spec.down)).unzip();
        Self { up: MatrixSpec::experts(ups), activation: expert(0).activation, down: MatrixSpec::experts(downs) }
    }

    pub fn with_bias(self, bias: bool) -> Self {
        Self { up: self.up.with_bias(bias), down: self.down.with_bias(bias), ..self }
    }

    /// Names the weight of the norm that the input comes from, which tells the quantiser which columns matter most.
    pub fn with_input_norm(self, input_norm: TensorId) -> Self {
        Self { up: self.up.with_input_norm(input_norm), ..self }
    }

    /// Declares one network, which tensor parallelism shards by its inner channels.
    pub fn declare(self, builder: &mut ModelBuilder) -> FeedForward {
        let Self { up, activation, down } = self;
        let (channels, summand) = builder.rank.blocks(down.columns);
        let channels = Slice::of(channels, down.columns);
        let rows = channels.repeated(up.rows() / down.columns);
        let down = down.sharded_by_columns(channels).adding_bias(summand.is_first());
        let [up, down] = declare_pair(builder, [up.sharded_by_rows(rows), down]);
        FeedForward { up, activation, down, summand }
    }

    /// Declares a stack of experts, which tensor parallelism deals out whole (expert parallelism).
    pub fn declare_experts(self, builder: &mut ModelBuilder) -> Experts {
        let (own, summand) = builder.rank.range(self.up.experts);
        let [up, down] = declare_pair(builder, [self.up, self.down].map(|spec| spec.sharded_by_experts(own.clone())));
        let combined = if summand == Summand::Duplicate { 0..0 } else { own };
        Experts { up, activation: self.activation, down, combined, summand: builder.rank.summand() }
    }
}

fn declare_pair(builder: &mut ModelBuilder, specs: [MatrixSpec; 2]) -> [MatrixId; 2] {
    specs.map(|spec| builder.weights.matrix(spec.with_role(Role::FeedForward)))
}

/// A network, without the norm before it and the residual connection around it.
pub struct FeedForward {
    pub(super) up: MatrixId,
    activation: Epilogue,
    down: MatrixId,
    pub(super) summand: Summand,
}

impl FeedForward {
    /// Stores `network(input)` in `output`, or adds it.
    pub fn record(&self, pass: &mut Pass, input: &mut MatmulInput, epilogue: Epilogue, output: &Tensor) -> Result<()> {
        self.record_partial(pass, input, self.summand.epilogue(epilogue), output)?;
        self.summand.record_all_reduce(pass, output);
        Ok(())
    }

    /// Does the same with this rank's partial sum.
    pub(super) fn record_partial(
        &self,
        pass: &mut Pass,
        input: &mut MatmulInput,
        epilogue: Epilogue,
        output: &Tensor,
    ) -> Result<()> {
        let activations = pass.recorder.tensor(&ACTIVATIONS, pass.weights[self.down].input_width)?;
        let mut activations = self.record_activations(pass, input, &activations)?;
        pass.matmul(self.down, &mut activations, epilogue, output)
    }

    /// Returns this rank's partial sum, computed concurrently with the kernels that were recorded before it.
    pub(super) fn record_concurrently(&self, pass: &mut Pass, input: &mut MatmulInput) -> Result<Tensor> {
        let activations = pass.recorder.concurrent_tensor(&ACTIVATIONS, pass.weights[self.down].input_width)?;
        let mut activations = self.record_activations(pass, input, &activations)?;
        pass.project_concurrently(&CONCURRENT_OUTPUT, self.down, &mut activations, Epilogue::Store)
    }

    fn record_activations(&self, pass: &mut Pass, input: &mut MatmulInput, output: &Tensor) -> Result<MatmulInput> {
        let mlp =
            MlpMatrices { up: &pass.weights[self.up], activation: self.activation, down: &pass.weights[self.down] };
        kernels::mlp_activations(&mut pass.recorder, mlp, None, input, output)
    }
}

/// `x += network(norm(x))`
pub struct Mlp {
    norm: Norm,
    network: FeedForward,
}

impl Mlp {
    pub fn declare(builder: &mut ModelBuilder, norm: Norm, spec: FeedForwardSpec) -> Self {
        Self { norm, network: spec.with_input_norm(norm.weight).declare(builder) }
    }
}

impl Layer for Mlp {
    fn record(&self, pass: &mut Pass, hidden: &mut Hidden, _: AttentionMode) -> Result<()> {
        let residual = &hidden.residual;
        self.network.record(pass, &mut self.norm.of(pass.weights, residual), Epilogue::Add, residual)
    }

    /// An MLP has no cache.
    fn record_cache_write(&self, _: &mut Pass, _: &mut Hidden) -> Result<()> {
        Ok(())
    }

    fn stage_inputs(&self, _: &mut Pass) -> Result<Vec<IntermediateTensor>> {
        Ok(Vec::new())
    }
}
