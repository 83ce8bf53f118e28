//! The collectives of ranks that are threads of one process. Each reads the others' mapped memory in place.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use web_time::Instant;

use crate::gpu::{Communicator, Contribution};
use crate::parallel::pause;
use crate::{Error, Result};

/// So many values are summed at a time, which stay in the processor's cache.
const SUMMED_VALUES: usize = 4096;

/// Tells all threads of an engine why it has stopped, so that none goes on waiting for another. Clones share the cause.
#[derive(Clone, Default)]
pub struct Shutdown(Arc<OnceLock<String>>);

impl Shutdown {
    /// Only the first cause is kept.
    pub fn begin(&self, cause: String) {
        self.0.get_or_init(|| cause);
    }

    pub fn check(&self) -> Result<()> {
        self.0.get().map_or(Ok(()), |cause| Err(Error::Device(cause.clone())))
    }
}

struct MeetingPoint {
    contributions: Vec<Mutex<Option<Contribution>>>,
    /// How often any rank has come to a barrier.
    arrivals: AtomicUsize,
}

pub struct ThreadCommunicator {
    rank: usize,
    point: Arc<MeetingPoint>,
    /// The barriers that this rank has come to.
    barriers: usize,
    shutdown: Shutdown,
}

impl ThreadCommunicator {
    /// Makes the communicators of one group, in the order of their ranks.
    pub fn group(ranks: usize, shutdown: &Shutdown) -> impl Iterator<Item = Self> {
        let contributions = (0..ranks).map(|_| Mutex::default()).collect();
        let point = Arc::new(MeetingPoint { contributions, arrivals: AtomicUsize::new(0) });
        (0..ranks).map(move |rank| Self { rank, point: point.clone(), barriers: 0, shutdown: shutdown.clone() })
    }

    fn barrier(&mut self) -> Result<()> {
        self.barriers += 1;
        self.point.arrivals.fetch_add(1, Ordering::AcqRel);
        let start = Instant::now();
        while self.point.arrivals.load(Ordering::Acquire) < self.barriers * self.point.contributions.len() {
            self.shutdown.check()?;
            pause(start);
        }
        Ok(())
    }

    /// Gives `read` the contributions of all ranks.
    fn meet(&mut self, own: Contribution, read: impl FnOnce(&[&[f32]])) -> Result<()> {
        let point = self.point.clone();
        let place = |rank: usize| point.contributions[rank].lock().unwrap_or_else(PoisonError::into_inner);
        *place(self.rank) = Some(own);
        self.barrier()?;
        let all: Vec<Contribution> = (0..point.contributions.len()).filter_map(|rank| place(rank).clone()).collect();
        read(&Vec::from_iter(all.iter().map(Contribution::values)));
        drop(all);
        self.barrier()?;
        *place(self.rank) = None;
        Ok(())
    }
}

impl Communicator for ThreadCommunicator {
    fn all_reduce(&mut self, own: Contribution, write: &mut dyn FnMut(&[f32])) -> Result<()> {
        self.meet(own, |all| write_sums(all, write))
    }

    fn gather(&mut self, own: Contribution, _: &[usize], read: &mut dyn FnMut(usize, &[f32])) -> Result<()> {
        let is_first = self.rank == 0;
        self.meet(own, |all| all.iter().enumerate().filter(|_| is_first).for_each(|(rank, values)| read(rank, values)))
    }
}

/// Adds the contributions in the order of their ranks, so that every rank rounds alike.
fn write_sums(all: &[&[f32]], write: &mut dyn FnMut(&[f32])) {
    let mut sums = Vec::new();
    for (index, first) in all[0].chunks(SUMMED_VALUES).enumerate() {
        first.clone_into(&mut sums);
        for other in &all[1..] {
            sums.iter_mut().zip(&other[index * SUMMED_VALUES..]).for_each(|(sum, value)| *sum += value);
        }
        write(&sums);
    }
}

/// Lets the first rank of a group be timed alone. The others contribute zeros, which the host reads as it would their
/// values.
#[cfg(feature = "cli")]
pub struct AbsentRanks {
    /// There is one vector for each absent rank.
    zeros: Vec<Vec<f32>>,
}

#[cfg(feature = "cli")]
impl AbsentRanks {
    pub fn new(ranks: usize) -> Self {
        Self { zeros: vec![Vec::new(); ranks - 1] }
    }

    fn beside<'a>(&'a mut self, own: &'a Contribution, length_of: impl Fn(usize) -> usize) -> Vec<&'a [f32]> {
        let absent = self.zeros.iter_mut().zip(1..).map(|(zeros, rank)| {
            // A vector of positive zeros could be one page of memory, mapped many times.
            zeros.resize(zeros.len().max(length_of(rank)), -0.0);
            &zeros[..length_of(rank)]
        });
        std::iter::once(own.values()).chain(absent).collect()
    }
}

#[cfg(feature = "cli")]
impl Communicator for AbsentRanks {
    fn all_reduce(&mut self, own: Contribution, write: &mut dyn FnMut(&[f32])) -> Result<()> {
        write_sums(&self.beside(&own, |_| own.values().len()), write);
        Ok(())
    }

    fn gather(&mut self, own: Contribution, lengths: &[usize], read: &mut dyn FnMut(usize, &[f32])) -> Result<()> {
        self.beside(&own, |rank| lengths[rank]).into_iter().enumerate().for_each(|(rank, values)| read(rank, values));
        Ok(())
    }
}
