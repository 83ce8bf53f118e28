//! A model split by layers over several devices. The engine's own device has the last layers, the head and any draft.
//! Each of the others is a [`Stage`], which takes a parcel, runs its layers and passes the parcel on.

mod stage;
mod upstream;

use std::time::Duration;

use serde::{Deserialize, Serialize};
pub use stage::{Assignment, Stage};
pub use upstream::Upstream;
use web_time::Instant;

use super::cache::Copies;
use crate::Result;
use crate::kernels::Step;

/// A step on its way through the stages.
#[derive(Default, Serialize, Deserialize)]
pub struct Parcel {
    /// The round before it, with its spans cut to the rows that were kept.
    pub rewind: Option<Step>,
    pub step: Step,
    pub copies: Copies,
    /// The step's rows of each tensor that crosses to the next stage. The first stage gets only a prompt's embeddings.
    #[serde(skip)]
    pub boundary: Vec<u8>,
}

/// Takes parcels through stages, and gives them back in the same order.
pub trait Transport: Send {
    fn send(&mut self, parcel: Parcel) -> Result<()>;

    /// Does not wait.
    fn receive(&mut self) -> Result<Option<Parcel>>;
}

/// Stages in this process, of which there is at least one.
impl Transport for Vec<Stage> {
    fn send(&mut self, parcel: Parcel) -> Result<()> {
        self[0].submit(parcel)
    }

    fn receive(&mut self) -> Result<Option<Parcel>> {
        let mut passed_on = None;
        for stage in self {
            passed_on.map(|parcel| stage.submit(parcel)).transpose()?;
            passed_on = stage.collect()?;
        }
        Ok(passed_on)
    }
}

/// For a loop that has several things to wait for, and so can block on none. It adds a twentieth to a wait at most.
pub fn pause(idle_since: Instant) {
    const LONGEST_SPIN: Duration = Duration::from_millis(5);
    const LONGEST_SLEEP: Duration = Duration::from_millis(2);
    match idle_since.elapsed() {
        idle if idle < LONGEST_SPIN => std::thread::yield_now(),
        idle => std::thread::sleep(LONGEST_SLEEP.min(idle / 20)),
    }
}
