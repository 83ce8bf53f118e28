//! A model over the ranks of an MPI job.
//!
//! Rank 0 does all that a program alone would. It and the ranks after it, as many as share each stage, have the last
//! layers. The other ranks have the stages before those, in their own order. Micro-batches go from rank 0 through one rank
//! of each stage, on each of the engine's pipelines.
//!
//! A rank that fails must exit without finalising MPI, at which `mpirun` ends the whole job.

mod communicator;
mod messages;

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::time::Instant;

use communicator::join_group;
use messages::{HANDSHAKE, Link, READY, ROOT, STAGE_CONFIG, STOP, has_message, receive, send, world};
use mpi::environment::Universe;
use mpi::traits::Communicator;
use mpi::{Rank, Threading};
use serde::{Deserialize, Serialize};

use crate::engine::{
    DeviceMemory, OtherDevices, OwnStage, PipelineClient, Stage, StageConfig, Transport, ranks_per_stage,
};
use crate::parallel::pause;
use crate::weights::fingerprint;
use crate::{Checkpoint, Engine, EngineOptions, Error, Gpu, Progress, Result};

/// This process's part in an MPI job. Only [`Self::finish`] finalises MPI, since that waits for all the other ranks.
pub struct MpiJob {
    universe: ManuallyDrop<Universe>,
}

impl MpiJob {
    /// Initialises MPI, which a process can do only once.
    pub fn join() -> Result<Self> {
        // The server loads and runs its engine in a thread of its own.
        let started = mpi::initialize_with_threading(Threading::Serialized);
        let (universe, _) = started.ok_or_else(|| Error::Device("MPI has been started before".into()))?;
        Ok(Self { universe: ManuallyDrop::new(universe) })
    }

    pub fn rank(&self) -> Rank {
        world().rank()
    }

    pub fn is_root(&self) -> bool {
        self.rank() == ROOT
    }

    /// Leaves the job. Rank 0 first tells the others to stop.
    pub fn finish(self) {
        if self.is_root() {
            (1..world().size()).for_each(|rank| send(rank, STOP, &()));
        }
        messages::wait_for_all_ranks();
        drop(ManuallyDrop::into_inner(self.universe));
    }
}

/// What each rank tells rank 0 before the layers are shared out.
#[derive(Serialize, Deserialize)]
struct Handshake {
    version: String,
    checkpoint: String,
    /// A hash of the checkpoint and its LoRA adapters.
    fingerprint: u64,
    memory: DeviceMemory,
}

impl Handshake {
    async fn new(gpu: &Gpu, checkpoint: &Checkpoint, adapters: &[Checkpoint]) -> Result<Self> {
        let host = mpi::environment::processor_name().unwrap_or_default();
        let mut memory = DeviceMemory::of(gpu);
        memory.name = format!("{} of rank {} on {host}", memory.name, world().rank());
        memory.physical_gpu = memory.physical_gpu.map(|device| format!("{host} {device}"));
        Ok(Self {
            version: env!("CARGO_PKG_VERSION").into(),
            checkpoint: checkpoint.name().into(),
            fingerprint: fingerprint(checkpoint, adapters).await?,
            memory,
        })
    }

    /// Fails unless the handshake of `rank` is for the same release and the same files as this one, which is rank 0's.
    fn check(&self, rank: Rank, other: &Self) -> Result<()> {
        if other.version != self.version {
            let (theirs, ours) = (&other.version, &self.version);
            return Err(Error::Device(format!("rank {rank} runs warpweft {theirs}, and rank 0 {ours}")));
        }
        if other.fingerprint != self.fingerprint {
            return Err(Error::Checkpoint(format!(
                "rank {rank} holds another checkpoint or other adapters than rank 0: its {} differs from {}",
                other.checkpoint, self.checkpoint
            )));
        }
        Ok(())
    }
}

/// Shares the layers out and loads those of rank 0, which must call this once while the others load a [`RankStage`].
pub async fn load_root(
    gpu: &Gpu,
    checkpoint: &Checkpoint,
    options: &EngineOptions,
    progress: &mut dyn FnMut(Progress),
) -> Result<Engine> {
    let own = Handshake::new(gpu, checkpoint, &options.adapters).await?;
    let other_ranks = 1..world().size();
    let mut memories = vec![own.memory.clone()];
    for rank in other_ranks.clone() {
        let handshake: Handshake = receive(rank, HANDSHAKE)?;
        own.check(rank, &handshake)?;
        memories.push(handshake.memory);
    }

    // The engine lists the last stage's devices last.
    let width = ranks_per_stage(memories.len(), options)?;
    memories.rotate_left(width);
    let (mut configs, own_stage) = OwnStage::plan(checkpoint, options, &memories).await?;
    configs.rotate_right(width);
    for rank in other_ranks.clone() {
        send(rank, STAGE_CONFIG, &configs[rank as usize]);
    }
    let grid = Grid { width: width as Rank };
    let transports = (0..grid.width).map(|pipeline| grid.transport(pipeline)).collect();
    let pipeline = Some(PipelineClient::new(transports, memories.len() / width - 1));
    let engine = own_stage.load(gpu, OtherDevices { pipeline, group: join_group(grid.width) }, progress).await?;
    for rank in other_ranks {
        receive::<()>(rank, READY)?;
    }
    Ok(engine)
}

/// The job's ranks, as stages of `width` ranks each.
#[derive(Clone, Copy)]
struct Grid {
    width: Rank,
}

impl Grid {
    /// Lists the ranks that a pipeline's micro-batches pass after they leave rank 0. The last is in the last stage.
    fn route(self, pipeline: Rank) -> Vec<Rank> {
        (pipeline + self.width..world().size()).step_by(self.width as usize).chain([pipeline]).collect()
    }

    /// Returns rank 0's ends of a pipeline.
    fn transport(self, pipeline: Rank) -> Box<dyn Transport> {
        let others: Vec<Rank> = self.route(pipeline).into_iter().filter(|rank| *rank != ROOT).collect();
        match (others.first(), others.last()) {
            (Some(&next), Some(&previous)) => Box::new(Link { previous, next }),
            _ => Box::new(VecDeque::new()),
        }
    }

    /// Returns the ends of a rank other than 0.
    fn link(self, rank: Rank) -> Link {
        let route = [&[ROOT], &self.route(rank % self.width)[..], &[ROOT]].concat();
        let around = route.windows(3).find(|around| around[1] == rank).expect("every rank is on its own pipeline");
        Link { previous: around[0], next: around[2] }
    }
}

/// The part of the model that a rank other than 0 has.
pub struct RankStage {
    /// Says in words which part it is.
    pub part: String,
    stage: Stage,
    grid: Grid,
    gpu: Gpu,
}

impl RankStage {
    /// Offers `gpu` to rank 0, and loads the part that it is given.
    pub async fn load(gpu: Gpu, checkpoint: &Checkpoint, adapters: &[Checkpoint]) -> Result<Self> {
        send(ROOT, HANDSHAKE, &Handshake::new(&gpu, checkpoint, adapters).await?);
        let config: StageConfig = receive(ROOT, STAGE_CONFIG)?;
        let (part, grid) = (config.part(), Grid { width: config.rank.count as Rank });
        let stage = Stage::load(&gpu, checkpoint, adapters, config, join_group(grid.width), &mut |_| {}).await?;
        Ok(Self { part, stage, grid, gpu })
    }

    /// Runs micro-batches until the order to stop comes.
    pub async fn run(mut self) -> Result<()> {
        send(ROOT, READY, &());
        let (mut link, mut idle_since) = (self.grid.link(world().rank()), Instant::now());
        while !has_message(ROOT, STOP) {
            // Submitting to a shard takes a whole forward pass, which must not hold the micro-batch before it back.
            if (self.grid.width == 1 || !self.stage.is_busy())
                && let Some(micro_batch) = link.receive()?
            {
                self.stage.submit(micro_batch)?;
                idle_since = Instant::now();
            }
            if let Some(micro_batch) = self.stage.collect()? {
                link.send(micro_batch)?;
                idle_since = Instant::now();
            }
            pause(idle_since);
        }
        self.gpu.finish().await
    }
}
