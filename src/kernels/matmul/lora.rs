//! What LoRA adapters add to a product. They run as experts do: each row meets only the matrices of its own adapter.

use crate::Result;
use crate::gpu::Variant;
use crate::kernels::matmul::launch::{Job, Placement};
use crate::kernels::matmul::tiling::Tiling;
use crate::kernels::{Epilogue, Matrix, Operand, Recorder, Routing};

/// `up · down · x`. Each is a stack: for one adapter after the other, a matrix for each of the adapted one's experts.
#[derive(Debug)]
pub struct LowRank {
    pub down: Matrix,
    /// With the adapter's scale.
    pub up: Matrix,
}

impl Recorder<'_> {
    pub(in crate::kernels) fn adapted(
        &mut self,
        job: Job,
        update: &LowRank,
        input: &mut Operand,
        tiling: Tiling,
    ) -> Result<()> {
        let routing = &self.adapter_routing(&job, update.down.experts, input.is_at_outputs())?;
        let reduced = &self.choice_tensor("low rank", update.down.rows, routing)?;
        self.expert_product(&update.down, routing, input, Epilogue::Store, reduced)?;

        let is_linear = matches!(job.epilogue, Epilogue::Store | Epilogue::Add);
        let sums = match is_linear {
            true => job.output.clone(),
            false => self.choice_tensor("adapted sums", job.matrix.rows, routing)?,
        };
        let epilogue = if is_linear { job.epilogue } else { Epilogue::Store };
        self.multiply(Job { epilogue, output: &sums, ..job }, input, tiling)?;

        let reduced = &mut Operand::plain(reduced);
        let (placement, tiling) = (Placement::Experts(routing), self.expert_tiling(&update.up, routing, reduced));
        let addition = Job { matrix: &update.up, placement, epilogue: Epilogue::Add, output: &sums };
        self.multiply(addition, reduced, tiling)?;
        if !is_linear {
            self.finish(&sums, 1, job.epilogue, job.output);
        }
        Ok(())
    }

    /// `stack` is the number of matrices of all adapters.
    fn adapter_routing(&mut self, job: &Job, stack: u32, at_outputs: bool) -> Result<Routing> {
        let experts = job.matrix.experts;
        let routed = if let Placement::Experts(routing) = job.placement { Some(routing) } else { None };
        // Without a router, the choices are the same in every layer.
        if let Some(known) = self.adapter_routings.get(&experts).filter(|_| routed.is_none()) {
            return Ok(known.clone());
        }
        let chosen = routed.map_or(experts, |routing| routing.chosen);
        let variant = Variant::new("matmul/lora_route")
            .switch("ROUTED", routed.is_some())
            .switch("OUTPUT_ROWS", at_outputs)
            .int("ADAPTERS", stack / experts)
            .int("EXPERTS", experts)
            .int("CHOSEN", chosen);
        let chooser = Self::per_item(variant, chosen).bind("routed", routed.map(|routing| &routing.choices));
        let name = if routed.is_some() { "routed adapters".into() } else { format!("adapters of {experts}") };
        let routing = self.route(&name, chooser, [stack, chosen], at_outputs)?;
        if routed.is_none() {
            self.adapter_routings.insert(experts, routing.clone());
        }
        Ok(routing)
    }
}
