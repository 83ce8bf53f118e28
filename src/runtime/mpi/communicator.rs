//! The collectives of tensor parallelism, as MPI's own.

use std::mem::ManuallyDrop;

use mpi::collective::SystemOperation;
use mpi::datatype::PartitionMut;
use mpi::request::scope;
use mpi::topology::{Color, SimpleCommunicator};
use mpi::traits::{Communicator as _, CommunicatorCollectives, Root};
use mpi::{Count, Rank};

use super::messages::{complete, wait_for_all_ranks, world};
use crate::Result;
use crate::gpu::{Communicator, Contribution, Group};

/// Joins this rank with the others of its stage, if a stage has several. All ranks of the job must call this.
pub fn join_group(width: Rank) -> Option<Group> {
    if width == 1 {
        return None;
    }
    wait_for_all_ranks();
    let ranks = world().split_by_color(Color::with_value(world().rank() / width))?;
    Some(Group::new(MpiCommunicator { ranks: ManuallyDrop::new(ranks), received: Vec::new() }))
}

struct MpiCommunicator {
    /// Finalising MPI frees this.
    ranks: ManuallyDrop<SimpleCommunicator>,
    received: Vec<f32>,
}

// SAFETY: MPI is initialised for calls from any thread, one at a time, and only the engine's thread makes any.
unsafe impl Send for MpiCommunicator {}

impl Communicator for MpiCommunicator {
    fn all_reduce(&mut self, own: Contribution, write: &mut dyn FnMut(&[f32])) -> Result<()> {
        let own = own.values();
        self.received.resize(own.len(), 0.0);
        let sums = &mut self.received[..];
        scope(|scope| complete(self.ranks.immediate_all_reduce_into(scope, own, sums, SystemOperation::sum())));
        write(&self.received);
        Ok(())
    }

    fn gather(&mut self, own: Contribution, lengths: &[usize], read: &mut dyn FnMut(usize, &[f32])) -> Result<()> {
        let (own, first) = (own.values(), self.ranks.process_at_rank(0));
        if self.ranks.rank() > 0 {
            scope(|scope| complete(first.immediate_gather_varcount_into(scope, own)));
            return Ok(());
        }
        let start_of = |rank: usize| lengths[..rank].iter().sum::<usize>();
        let (counts, starts): (Vec<_>, Vec<_>) =
            (0..lengths.len()).map(|rank| (lengths[rank] as Count, start_of(rank) as Count)).unzip();
        self.received.resize(start_of(lengths.len()), 0.0);
        let mut all = PartitionMut::new(&mut self.received[..], counts, starts);
        scope(|scope| complete(first.immediate_gather_varcount_into_root(scope, own, &mut all)));
        (0..lengths.len()).for_each(|rank| read(rank, &self.received[start_of(rank)..start_of(rank + 1)]));
        Ok(())
    }
}
