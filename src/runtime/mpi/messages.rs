//! The messages between ranks.
//!
//! A send may last until it is received. So whatever a rank waits for, it takes in messages meanwhile, and no ranks can wait
//! for each other in a circle. It waits by polling, since MPI's blocking calls keep a core busy.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use mpi::request::{Request, Scope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, MatchedReceiveVec, Source};
use mpi::{Rank, Tag};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::engine::{MicroBatch, Transport};
use crate::parallel::pause;
use crate::{Error, Result};

pub const ROOT: Rank = 0;

// The tags of the messages. Each is encoded with postcard, except the tensors, which follow their micro-batch raw.
pub const HANDSHAKE: Tag = 1;
pub const STAGE_CONFIG: Tag = 2;
pub const READY: Tag = 3;
const MICRO_BATCH: Tag = 4;
const TENSORS: Tag = 5;
pub const STOP: Tag = 6;

/// A message's sender and tag, and its bytes.
type Message = ((Rank, Tag), Vec<u8>);

/// Returns the messages that have come and have not been taken, the oldest first.
fn inbox() -> MutexGuard<'static, Vec<Message>> {
    static INBOX: Mutex<Vec<Message>> = Mutex::new(Vec::new());
    INBOX.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn world() -> SimpleCommunicator {
    SimpleCommunicator::world()
}

fn poll() {
    while let Some(message) = world().any_process().immediate_matched_probe() {
        let (bytes, status) = message.matched_receive_vec();
        inbox().push(((status.source_rank(), status.tag()), bytes));
    }
}

/// Waits for a non-blocking operation.
pub fn complete<'a, D: ?Sized>(mut request: Request<'a, D, impl Scope<'a>>) {
    let start = Instant::now();
    while let Err(pending) = request.test() {
        request = pending;
        poll();
        pause(start);
    }
}

pub fn wait_for_all_ranks() {
    complete(world().immediate_barrier());
}

pub fn has_message(sender: Rank, tag: Tag) -> bool {
    poll();
    inbox().iter().any(|(label, _)| *label == (sender, tag))
}

pub fn send(rank: Rank, tag: Tag, value: &impl Serialize) {
    send_bytes(rank, tag, &postcard::to_allocvec(value).expect("every sequence in a message has a known length"));
}

fn send_bytes(rank: Rank, tag: Tag, bytes: &[u8]) {
    mpi::request::scope(|scope| complete(world().process_at_rank(rank).immediate_send_with_tag(scope, bytes, tag)));
}

/// Waits for a message.
pub fn receive<T: DeserializeOwned>(sender: Rank, tag: Tag) -> Result<T> {
    postcard::from_bytes(&receive_bytes(sender, tag))
        .map_err(|cause| Error::Device(format!("rank {sender} runs another build of warpweft: {cause}")))
}

fn receive_bytes(sender: Rank, tag: Tag) -> Vec<u8> {
    let start = Instant::now();
    while !has_message(sender, tag) {
        pause(start);
    }
    let mut inbox = inbox();
    let mut matching = inbox.extract_if(.., |(label, _)| *label == (sender, tag));
    matching.next().map(|(_, bytes)| bytes).unwrap_or_default()
}

/// The transport that receives micro-batches from one rank, and sends them to another.
pub struct Link {
    pub previous: Rank,
    pub next: Rank,
}

impl Transport for Link {
    fn send(&mut self, micro_batch: MicroBatch) -> Result<()> {
        send(self.next, MICRO_BATCH, &micro_batch);
        send_bytes(self.next, TENSORS, &micro_batch.tensors);
        Ok(())
    }

    fn receive(&mut self) -> Result<Option<MicroBatch>> {
        if !has_message(self.previous, TENSORS) {
            return Ok(None);
        }
        let micro_batch = receive(self.previous, MICRO_BATCH)?;
        Ok(Some(MicroBatch { tensors: receive_bytes(self.previous, TENSORS), ..micro_batch }))
    }
}
