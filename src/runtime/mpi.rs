//! Pipeline parallelism over the ranks of an MPI job.
//!
//! Rank 0 has the last layers and does all that a program alone would. The other ranks have the layers before those,
//! in their own order. Micro-batches go round a ring: from rank 0 to rank 1, and from the last rank back to rank 0.
//!
//! A rank that fails must exit without finalising MPI, at which `mpirun` ends the whole job.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::time::Instant;

use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Destination, MatchedReceiveVec, Source};
use mpi::{Rank, Tag, Threading};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::engine::{DeviceMemory, LastStage, MicroBatch, PipelineClient, Stage, StageConfig, Transport, pause};
use crate::weights::fingerprint;
use crate::{Checkpoint, Engine, EngineOptions, Error, Gpu, Progress, Result};

const ROOT: Rank = 0;

// The tags of the messages. Each is encoded with postcard, except the tensors, which follow their micro-batch raw.
const HANDSHAKE: Tag = 1;
const STAGE_CONFIG: Tag = 2;
const READY: Tag = 3;
const MICRO_BATCH: Tag = 4;
const TENSORS: Tag = 5;
const STOP: Tag = 6;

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

    /// Passes the order to stop round the ring, behind the last micro-batches, and leaves the job.
    pub fn finish(self) {
        let mut ring = Ring::default();
        ring.post(STOP, &[]);
        let idle_since = Instant::now();
        while self.is_root() && !ring.has_stopped {
            ring.poll();
            pause(idle_since);
        }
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
    let mut memories = Vec::new();
    for rank in other_ranks.clone() {
        let handshake: Handshake = receive(rank, HANDSHAKE)?;
        own.check(rank, &handshake)?;
        memories.push(handshake.memory);
    }
    memories.push(own.memory);

    let (configs, last_stage) = LastStage::plan(checkpoint, options, &memories).await?;
    for (rank, config) in other_ranks.clone().zip(&configs) {
        send(rank, STAGE_CONFIG, config);
    }
    let engine = last_stage.load(gpu, Some(PipelineClient::new(Ring::default(), configs.len())), progress).await?;
    for rank in other_ranks {
        receive::<()>(rank, READY)?;
    }
    Ok(engine)
}

/// The pipeline stage of a rank other than 0.
pub struct RankStage {
    pub layers: Range<usize>,
    stage: Stage,
    gpu: Gpu,
}

impl RankStage {
    /// Offers `gpu` to rank 0, and loads the layers that it is given.
    pub async fn load(gpu: Gpu, checkpoint: &Checkpoint, adapters: &[Checkpoint]) -> Result<Self> {
        send(ROOT, HANDSHAKE, &Handshake::new(&gpu, checkpoint, adapters).await?);
        let config: StageConfig = receive(ROOT, STAGE_CONFIG)?;
        let layers = config.partition.layers.clone();
        let stage = Stage::load(&gpu, checkpoint, adapters, config, &mut |_| {}).await?;
        Ok(Self { layers, stage, gpu })
    }

    /// Runs micro-batches through the layers until the order to stop comes.
    pub async fn run(mut self) -> Result<()> {
        send(ROOT, READY, &());
        let mut ring = Ring::default();
        let mut idle_since = Instant::now();
        while !ring.has_stopped {
            if let Some(micro_batch) = ring.receive()? {
                self.stage.submit(micro_batch)?;
                idle_since = Instant::now();
            }
            if let Some(micro_batch) = self.stage.collect()? {
                ring.send(micro_batch)?;
                idle_since = Instant::now();
            }
            pause(idle_since);
        }
        self.gpu.finish().await
    }
}

/// The transport that receives from the rank before this one and sends to the rank after it.
#[derive(Default)]
struct Ring {
    /// The messages that have come: micro-batches and their tensors, by turns.
    inbox: VecDeque<Vec<u8>>,
    has_stopped: bool,
}

impl Ring {
    /// Sends a message to the next rank. A send may last until it is received, so this takes messages meanwhile;
    /// otherwise all the ranks could be sending at once, for ever.
    fn post(&mut self, tag: Tag, bytes: &[u8]) {
        let world = world();
        let next = world.process_at_rank((world.rank() + 1) % world.size());
        let start = Instant::now();
        mpi::request::scope(|scope| {
            let mut request = next.immediate_send_with_tag(scope, bytes, tag);
            while let Err(pending) = request.test() {
                request = pending;
                self.poll();
                pause(start);
            }
        });
    }

    /// Takes in the messages that the rank before this one has sent.
    fn poll(&mut self) {
        let world = world();
        let previous = world.process_at_rank((world.rank() + world.size() - 1) % world.size());
        while let Some(message) = previous.immediate_matched_probe() {
            let (bytes, status) = message.matched_receive_vec();
            match status.tag() {
                STOP => self.has_stopped = true,
                MICRO_BATCH | TENSORS => self.inbox.push_back(bytes),
                _ => {}
            }
        }
    }
}

impl Transport for Ring {
    fn send(&mut self, micro_batch: MicroBatch) -> Result<()> {
        self.post(MICRO_BATCH, &encode(&micro_batch));
        self.post(TENSORS, &micro_batch.tensors);
        Ok(())
    }

    fn receive(&mut self) -> Result<Option<MicroBatch>> {
        self.poll();
        if self.inbox.len() < 2 {
            return Ok(None);
        }
        let mut micro_batch: MicroBatch = decode(&self.inbox.pop_front().unwrap_or_default())?;
        micro_batch.tensors = self.inbox.pop_front().unwrap_or_default();
        Ok(Some(micro_batch))
    }
}

fn world() -> SimpleCommunicator {
    SimpleCommunicator::world()
}

fn send(rank: Rank, tag: Tag, value: &impl Serialize) {
    world().process_at_rank(rank).send_with_tag(&encode(value)[..], tag);
}

/// Waits for a message by polling, since a blocking receive would keep a core busy while the other rank loads.
fn receive<T: DeserializeOwned>(rank: Rank, tag: Tag) -> Result<T> {
    let world = world();
    let sender = world.process_at_rank(rank);
    let start = Instant::now();
    while sender.immediate_probe_with_tag(tag).is_none() {
        pause(start);
    }
    decode(&sender.receive_vec_with_tag(tag).0)
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).expect("every sequence in a message has a known length")
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes)
        .map_err(|cause| Error::Device(format!("another rank runs another build of warpweft: {cause}")))
}
