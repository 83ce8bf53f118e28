//! Routing rows to experts, and mixing what they give back. The host never learns the choices.

use crate::gpu::{Buffer, Dispatch, Variant};
use crate::kernels::{Bucket, Epilogue, Extent, MAX_ROWS, Matrix, Recorder, Tensor};
use crate::{Error, Result};

/// What the routers' workgroup memory holds.
pub const MAX_EXPERTS: u32 = 1024;
pub const MAX_CHOSEN: u32 = 64;
/// The MLP router has a thread for each class, and two vectors of its width in workgroup memory.
pub const MAX_MLP_ROUTER_CLASSES: u32 = 256;
pub const MAX_MLP_ROUTER_WIDTH: u32 = 1024;

/// The experts that each row of a step has chosen.
#[derive(Clone)]
pub struct Routing {
    pub chosen: u32,
    experts: u32,
    pub(in crate::kernels) choices: Buffer,
    /// For many rows: the runs, the order, and the most choices in a run.
    sorted: Option<(Buffer, Buffer, u32)>,
}

/// How many workgroups along the tokens an expert product needs.
#[derive(Clone, Copy)]
pub(in crate::kernels) struct TileCount {
    chosen: u32,
    experts: u32,
    tokens: u32,
}

impl TileCount {
    /// At most, since each expert's last run may be short.
    pub fn for_rows(self, rows: u32) -> u32 {
        (rows * self.chosen / self.tokens + self.experts).min(rows * self.chosen)
    }
}

impl Routing {
    pub(in crate::kernels) fn new(choices: Buffer, experts: u32, chosen: u32) -> Self {
        Self { chosen, experts, choices, sorted: None }
    }

    pub(in crate::kernels) fn tile_count(&self) -> TileCount {
        TileCount {
            chosen: self.chosen,
            experts: self.experts,
            tokens: self.sorted.as_ref().map_or(1, |sorted| sorted.2),
        }
    }

    pub(in crate::kernels) fn bind(&self, dispatch: Dispatch<Extent>) -> Dispatch<Extent> {
        let (runs, order) = self.sorted.as_ref().map(|(runs, order, _)| (runs, order)).unzip();
        dispatch.bind("choices", &self.choices).bind("runs", runs).bind("order", order)
    }

    /// For a kernel that imports `lib/mixture`.
    pub(in crate::kernels) fn mixing(&self, mut dispatch: Dispatch<Extent>, outputs: &Tensor) -> Dispatch<Extent> {
        dispatch.variant = dispatch.variant.int("CHOSEN", self.chosen).int("EXPERTS", self.experts);
        self.bind(dispatch).bind("expert_outputs", &outputs.buffer)
    }
}

/// What a router makes of its logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scores {
    Sigmoid,
    /// Over all experts, before any is chosen.
    Softmax,
}

/// The `chosen` experts with the highest merit, `score + bias`, from the best `kept_groups` of `groups`. A group is
/// worth its two highest merits; without a bias, its highest.
#[derive(Clone, Copy, Debug)]
pub struct LinearRule {
    pub scores: Scores,
    pub experts: u32,
    pub chosen: u32,
    pub groups: u32,
    pub kept_groups: u32,
    /// Whether a row's weights are made to add up to 1, before `scale`.
    pub renormalise: bool,
    pub scale: f32,
}

/// The shape of `shaders/moe/router_mlp.wgsl`.
#[derive(Clone, Copy, Debug)]
pub struct MlpRule {
    pub experts: u32,
    /// One more than `experts` if a row may skip them.
    pub classes: u32,
    pub chosen: u32,
    /// A multiple of 4.
    pub width: u32,
    pub epsilon: f32,
    /// Whether the last block's state is added.
    pub remembers: bool,
}

pub struct MlpRouterWeights {
    pub norm_gain: Vec<f32>,
    pub memory_gain: Vec<f32>,
    pub hidden_biases: [Vec<f32>; 2],
    pub balance: Vec<f32>,
}

impl MlpRouterWeights {
    pub fn table(self) -> Vec<f32> {
        [self.norm_gain, self.memory_gain, self.hidden_biases.concat(), self.balance].concat()
    }
}

impl Recorder<'_> {
    /// A tensor with a row for each choice.
    pub fn choice_tensor(&mut self, name: &'static str, width: u32, routing: &Routing) -> Result<Tensor> {
        self.workspace.copied_tensor(name, width, routing.chosen)
    }

    pub fn route_linear(&mut self, logits: &Tensor, bias: Option<&Buffer>, rule: LinearRule) -> Result<Routing> {
        let (variant, _) = self.reducing("moe/router_linear", rule.experts.next_multiple_of(32).min(256));
        let variant = variant
            .switch("SOFTMAX", rule.scores == Scores::Softmax)
            .switch("BIAS", bias.is_some())
            .switch("RENORMALISE", rule.renormalise)
            .float("SCALE", rule.scale)
            .int("CLASSES", rule.experts)
            .int("CHOSEN", rule.chosen)
            .int("GROUPS", rule.groups)
            .int("KEPT_GROUPS", rule.kept_groups)
            .int("INPUT_STRIDE", logits.stride());
        let router = Self::per_row(variant).bind("input", &logits.buffer).bind("bias", bias);
        self.route("experts", router, [rule.experts, rule.chosen], false)
    }

    /// `layers` has the floats of both hidden layers and of the output, one below the other.
    pub fn route_mlp(&mut self, input: &Tensor, layers: &Matrix, table: &Buffer, rule: MlpRule) -> Result<Routing> {
        let [shard] = &layers.shards[..] else {
            return Err(Error::OutOfMemory("a router's matrices are too large for this device".into()));
        };
        // A thread keeps up to eight packs in registers.
        let lanes = layers.row_packs().div_ceil(8).next_power_of_two();
        let threads = (1 << self.widest_workgroup().ilog2()).max(rule.classes.next_power_of_two()).max(lanes);
        let variant = layers
            .specialise(Variant::new("moe/router_mlp"), shard)
            .switch("SUBGROUPS", self.caps.subgroups)
            .switch("REMEMBERS", rule.remembers)
            .float("EPSILON", rule.epsilon)
            .int("THREADS", threads)
            .int("LANES", lanes)
            .int("CLASSES", rule.classes)
            .int("CHOSEN", rule.chosen)
            .int("QUADS", rule.width / 4);
        let memory = self.router_memory(rule)?;
        let dispatch = shard.bind(Self::per_row(variant)).bind("input", &input.buffer).bind("table", table);
        self.route("experts", dispatch.bind("memory", &memory.buffer), [rule.experts, rule.chosen], false)
    }

    /// What each block's router leaves for the next.
    pub fn router_memory(&mut self, rule: MlpRule) -> Result<Tensor> {
        self.tensor("router memory", rule.width)
    }

    /// `output = Σ weight · outputs[choice] + shared` for each row, or `+=`.
    pub fn mix(
        &mut self,
        routing: &Routing,
        outputs: &Tensor,
        shared: Option<&Tensor>,
        epilogue: Epilogue,
        output: &Tensor,
    ) {
        let variant = Variant::new("moe/moe_combine")
            .switch("ADD", epilogue == Epilogue::Add)
            .switch("SHARED", shared.is_some())
            .int("QUADS", output.quads());
        let dispatch = routing.mixing(Self::per_item(variant, output.quads()), outputs);
        self.push(dispatch.bind("shared_output", shared.map(|shared| &shared.buffer)).bind("output", &output.buffer));
    }

    /// `router` writes `choices`, as in `shaders/lib/moe_routing.wgsl`, for the step's rows or else for its outputs.
    /// Routings of one `name` share their memory.
    pub(in crate::kernels) fn route(
        &mut self,
        name: &str,
        router: Dispatch<Extent>,
        [experts, chosen]: [u32; 2],
        at_outputs: bool,
    ) -> Result<Routing> {
        let choices = self.workspace.scratch(&format!("choices of {name}"), 8 * MAX_ROWS as u64 * u64::from(chosen))?;
        self.push(router.bind("choices", &choices));
        self.sorted(name, Routing::new(choices, experts, chosen), at_outputs)
    }

    /// Groups the choices by expert, if there are many rows.
    pub(in crate::kernels) fn sorted(&mut self, name: &str, mut routing: Routing, at_outputs: bool) -> Result<Routing> {
        if self.bucket == Bucket::Many {
            let (count, tokens) = (MAX_ROWS as u64 * u64::from(routing.chosen), self.expert_tile_tokens());
            let run_bytes = 12 * (count / u64::from(tokens) + u64::from(routing.experts));
            let runs = self.workspace.scratch(&format!("runs of {name}"), run_bytes)?;
            routing.sorted = Some((runs, self.workspace.scratch(&format!("order of {name}"), 4 * count)?, tokens));
            let variant = (self.reducing("moe/moe_align", 256).0)
                .switch("OUTPUT_ROWS", at_outputs)
                .int("CHOSEN", routing.chosen)
                .int("EXPERTS", routing.experts)
                .int("TILE_TOKENS", tokens);
            self.push(routing.bind(Dispatch::new(variant, |_| [1; 3])));
        }
        Ok(routing)
    }
}
