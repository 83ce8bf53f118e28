//! The engine's end of a transport: the steps that are in earlier stages.

use std::collections::VecDeque;

use super::{Parcel, Transport};
use crate::Result;
use crate::engine::batch::StepOutput;
use crate::engine::flight::Flight;
use crate::kernels::{Sampler, Step, TOKEN_FED};

pub struct Upstream {
    transport: Box<dyn Transport>,
    pub stages: usize,
    flights: VecDeque<Flight>,
    /// The parcel of the oldest.
    arrived: Option<Parcel>,
    /// The last round. It goes with the next parcel, by when its spans have been cut.
    round: Option<Step>,
}

impl Upstream {
    pub fn new(transport: impl Transport + 'static, stages: usize) -> Self {
        Self { transport: Box::new(transport), stages, flights: VecDeque::new(), arrived: None, round: None }
    }

    pub fn steps(&self) -> usize {
        self.flights.len()
    }

    /// `stride` is that of the stream. Only this device has the tokens that were proposed, so they are filled in.
    pub(in crate::engine) fn send(&mut self, flight: Flight, stride: usize) -> Result<()> {
        let (batch, mut step) = (&flight.batch, flight.batch.step.clone());
        for row in step.rows.iter_mut().filter(|row| row.token == TOKEN_FED) {
            row.token = flight.recent[Sampler::recent_index(step.spans[row.span as usize].seat, row.position as usize)];
        }
        let rewind = std::mem::replace(&mut self.round, batch.is_verify_step().then(|| step.clone()));
        self.transport.send(Parcel {
            rewind,
            step,
            copies: batch.copies.clone(),
            boundary: batch.embedded_rows(stride),
        })?;
        self.flights.push_back(flight);
        Ok(())
    }

    pub fn has_arrival(&mut self) -> Result<bool> {
        if self.arrived.is_none() && !self.flights.is_empty() {
            self.arrived = self.transport.receive()?;
        }
        Ok(self.arrived.is_some())
    }

    /// The oldest step and its boundary, if it has passed all earlier stages.
    pub(in crate::engine) fn receive(&mut self) -> Result<Option<(Flight, Vec<u8>)>> {
        self.has_arrival()?;
        Ok(self.arrived.take().and_then(|parcel| Some((self.flights.pop_front()?, parcel.boundary))))
    }

    /// Learns how many of a round's rows were kept.
    pub(in crate::engine) fn note(&mut self, results: &StepOutput) {
        let spans = self.round.iter_mut().filter(|_| results.is_verify_step()).flat_map(|round| &mut round.spans);
        spans
            .zip(&results.sequences)
            .for_each(|(span, claim)| span.rows = claim.accepted_tokens(&results.sampled).len() as u32);
    }
}
