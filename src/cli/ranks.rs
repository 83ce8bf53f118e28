//! One model over the ranks of an MPI job. Rank 0 has the last layers and does all that a program alone would. The
//! others have the layers before those, in their own order, and pass parcels round the ring.
//!
//! A rank that fails says why and exits without finalising, at which `mpirun` ends the job.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Destination, MatchedReceiveVec, Source};
use mpi::{Rank, Tag, Threading};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::output::note;
use super::{ModelArgs, exit_with};
use crate::engine::{Assignment, LastStage, Parcel, Room, Stage, Transport, Upstream, pause};
use crate::weights::fingerprint;
use crate::{Checkpoint, Engine, EngineOptions, Error, Gpu, Progress, Result};

const ROOT: Rank = 0;
/// What a message is. Each is JSON but the boundary, which follows its parcel.
const OFFER: Tag = 1;
const ASSIGNMENT: Tag = 2;
const READY: Tag = 3;
const PARCEL: Tag = 4;
const BOUNDARY: Tag = 5;
const STOP: Tag = 6;

static HAS_BEGUN_LOADING: AtomicBool = AtomicBool::new(false);
static HAS_LOADED: AtomicBool = AtomicBool::new(false);

#[derive(Serialize, Deserialize)]
struct Offer {
    version: String,
    checkpoint: String,
    fingerprint: u64,
    room: Room,
}

impl Offer {
    async fn new(gpu: &Gpu, checkpoint: &Checkpoint, adapters: &[Checkpoint]) -> Result<Self> {
        let (room, host) = (Room::of(gpu), mpi::environment::processor_name().unwrap_or_default());
        let name = format!("{} of rank {} on {host}", room.name, world().rank());
        Ok(Self {
            version: env!("CARGO_PKG_VERSION").into(),
            checkpoint: checkpoint.name().into(),
            fingerprint: fingerprint(checkpoint, adapters).await?,
            room: Room { name, adapter: room.adapter.map(|adapter| format!("{host} {adapter}")), ..room },
        })
    }
}

/// Runs `command` on rank 0. The other ranks get their checkpoint and adapters from `files`, and run their layers.
pub async fn run(
    model: &ModelArgs,
    files: impl Future<Output = Result<(Checkpoint, Vec<Checkpoint>)>>,
    command: impl Future<Output = Result<()>>,
) -> Result<()> {
    // The server loads and runs its engine in a thread of its own.
    let started = mpi::initialize_with_threading(Threading::Serialized);
    let (universe, _) = started.ok_or_else(|| Error::Device("MPI has been started before".into()))?;
    let rank = world().rank();
    let outcome = if rank == ROOT { command.await } else { async { work(model, files.await?).await }.await };
    if let Err(error) = outcome {
        end_job(if rank == ROOT { error } else { Error::Device(format!("rank {rank}: {error}")) });
    }
    if rank == ROOT && !HAS_LOADED.load(Ordering::Relaxed) {
        end_job(Error::Device("the job was stopped before its model had loaded".into()));
    }
    // The last parcels come before it, and nobody is left waiting to pass one on.
    let mut ring = Ring::default();
    ring.post(next(), STOP, &[]);
    let idle_since = Instant::now();
    while rank == ROOT && !ring.has_stopped {
        ring.fetch();
        pause(idle_since);
    }
    drop(universe);
    Ok(())
}

/// On rank 0: shares the model out, and loads this rank's part.
pub async fn load(
    gpu: &Gpu,
    checkpoint: &Checkpoint,
    options: &EngineOptions,
    progress: &mut dyn FnMut(Progress),
) -> Result<Engine> {
    if HAS_BEGUN_LOADING.swap(true, Ordering::Relaxed) {
        end_job(Error::Device("a model that is split over ranks cannot be loaded again; restart the job".into()));
    }
    let (own, others) = (Offer::new(gpu, checkpoint, &options.adapters).await?, 1..world().size());
    let mut rooms = Vec::new();
    for rank in others.clone() {
        let offer: Offer = receive(rank, OFFER)?;
        if offer.version != own.version {
            return Err(Error::Device(format!(
                "rank {rank} runs warpweft {}, and rank 0 {}",
                offer.version, own.version
            )));
        } else if offer.fingerprint != own.fingerprint {
            return Err(Error::Checkpoint(format!(
                "rank {rank} holds another checkpoint or other adapters than rank 0: its {} differs from {}",
                offer.checkpoint, own.checkpoint
            )));
        }
        rooms.push(offer.room);
    }
    rooms.push(own.room);
    let (assignments, last) = LastStage::plan(checkpoint, options, &rooms).await?;
    others.clone().zip(&assignments).for_each(|(rank, assignment)| send(rank, ASSIGNMENT, assignment));
    let engine = last.load(gpu, Some(Upstream::new(Ring::default(), assignments.len())), progress).await?;
    others.into_iter().try_for_each(|rank| receive::<()>(rank, READY))?;
    HAS_LOADED.store(true, Ordering::Relaxed);
    Ok(engine)
}

async fn work(model: &ModelArgs, (checkpoint, adapters): (Checkpoint, Vec<Checkpoint>)) -> Result<()> {
    let gpu = model.gpu().await?;
    send(ROOT, OFFER, &Offer::new(&gpu, &checkpoint, &adapters).await?);
    let assignment: Assignment = receive(ROOT, ASSIGNMENT)?;
    let layers = assignment.share.layers.clone();
    let mut stage = Stage::load(&gpu, &checkpoint, &adapters, assignment, &mut |_| {}).await?;
    note(format_args!(
        "rank {} (process {}) has layers {} to {}",
        world().rank(),
        std::process::id(),
        layers.start,
        layers.end - 1
    ));
    send(ROOT, READY, &());
    let (mut ring, mut idle_since) = (Ring::default(), Instant::now());
    while !ring.has_stopped {
        let (taken, done) = (ring.receive()?.map(|parcel| stage.submit(parcel)).transpose()?, stage.collect()?);
        match taken.or(done.map(|parcel| ring.send(parcel)).transpose()?) {
            Some(()) => idle_since = Instant::now(),
            None => pause(idle_since),
        }
    }
    gpu.finish().await
}

/// From the rank before, to the rank after.
#[derive(Default)]
struct Ring {
    /// Parcels and their boundaries by turns.
    inbox: VecDeque<Vec<u8>>,
    has_stopped: bool,
}

impl Ring {
    /// A send may last until it is received, so this takes messages meanwhile. Else all ranks could be sending at once.
    fn post(&mut self, rank: Rank, tag: Tag, bytes: &[u8]) {
        mpi::request::scope(|scope| {
            let (world, start) = (world(), Instant::now());
            let mut request = world.process_at_rank(rank).immediate_send_with_tag(scope, bytes, tag);
            while let Err(pending) = request.test() {
                request = pending;
                self.fetch();
                pause(start);
            }
        });
    }

    fn fetch(&mut self) {
        let world = world();
        let before = world.process_at_rank((world.rank() + world.size() - 1) % world.size());
        while let Some(message) = before.immediate_matched_probe() {
            let (bytes, status) = message.matched_receive_vec();
            self.has_stopped |= status.tag() == STOP;
            self.inbox.extend([PARCEL, BOUNDARY].contains(&status.tag()).then_some(bytes));
        }
    }
}

impl Transport for Ring {
    fn send(&mut self, parcel: Parcel) -> Result<()> {
        self.post(next(), PARCEL, &encoded(&parcel));
        self.post(next(), BOUNDARY, &parcel.boundary);
        Ok(())
    }

    fn receive(&mut self) -> Result<Option<Parcel>> {
        self.fetch();
        let is_whole = self.inbox.len() >= 2;
        let Some(parcel) = self.inbox.pop_front_if(|_| is_whole) else { return Ok(None) };
        Ok(Some(Parcel { boundary: self.inbox.pop_front().unwrap_or_default(), ..decoded(&parcel)? }))
    }
}

fn world() -> SimpleCommunicator {
    SimpleCommunicator::world()
}

fn next() -> Rank {
    (world().rank() + 1) % world().size()
}

fn send(rank: Rank, tag: Tag, value: &impl Serialize) {
    world().process_at_rank(rank).send_with_tag(&encoded(value)[..], tag);
}

/// A blocking receive would keep a core busy for as long as the other rank loads.
fn receive<T: DeserializeOwned>(rank: Rank, tag: Tag) -> Result<T> {
    let (world, start) = (world(), Instant::now());
    let sender = world.process_at_rank(rank);
    while sender.immediate_probe_with_tag(tag).is_none() {
        pause(start);
    }
    decoded(&sender.receive_vec_with_tag(tag).0)
}

fn encoded(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("these types have no maps and no floats")
}

fn decoded<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|cause| Error::Device(format!("another rank runs another build of warpweft: {cause}")))
}

fn end_job(error: Error) -> ! {
    let is_failure = exit_with(Err(error)) != std::process::ExitCode::SUCCESS;
    std::process::exit(is_failure.into())
}
