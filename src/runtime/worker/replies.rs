//! The thread that turns the engine's events into the jobs' updates. Detokenising, stop strings and the parsing of
//! tool calls run here, so that the engine's thread has only the GPU to feed.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, Sender};

use super::{Job, JobError, Status, describe_panic, locked};
use crate::chat::ReplyEvent;
use crate::protocol::Update;
use crate::{Event, RequestId};

/// What the engine's thread tells this one.
pub(super) enum Message {
    Started(RequestId, Box<Job>),
    /// The events of one step. There may be none.
    Events(Vec<(RequestId, Event)>),
    /// The engine has ended a request as it was asked to.
    Cancelled {
        request: RequestId,
        cached_tokens: usize,
    },
}

pub(super) struct Replies<'a> {
    running: HashMap<RequestId, Job>,
    /// Asks the engine's thread to end a request.
    cancellations: Sender<RequestId>,
    status: &'a Status,
}

impl<'a> Replies<'a> {
    pub fn new(cancellations: Sender<RequestId>, status: &'a Status) -> Self {
        Self { running: HashMap::new(), cancellations, status }
    }

    /// Runs until the engine's thread hangs up. Any job that is left by then is told why the engine has failed.
    pub fn run(mut self, messages: Receiver<Message>) {
        for message in messages {
            match message {
                Message::Started(request, job) => drop(self.running.insert(request, *job)),
                Message::Cancelled { request, cached_tokens } => self.finish(request, Vec::new(), cached_tokens),
                Message::Events(events) => self.pass_on_step(events),
            }
        }
        for job in self.running.values() {
            self.status.turn_away(job);
        }
    }

    fn pass_on_step(&mut self, events: Vec<(RequestId, Event)>) {
        for (request, _) in self.running.extract_if(|_, job| job.updates.is_closed()) {
            _ = self.cancellations.send(request);
            locked(&self.status.stats).cancellations += 1;
        }
        for (request, event) in events {
            // A fault in decoding one reply must not end the others.
            let outcome = catch_unwind(AssertUnwindSafe(|| self.pass_on(request, event)));
            if let Err(error) = outcome.unwrap_or_else(|panic| Err(JobError::Failed(describe_panic(&*panic)))) {
                _ = self.cancellations.send(request);
                if let Some(job) = self.running.remove(&request) {
                    job.send(Err(error));
                }
            }
        }
    }

    /// Decodes one of the engine's events, and sends the update to its job.
    fn pass_on(&mut self, request: RequestId, event: Event) -> Result<(), JobError> {
        let Some(job) = self.running.get_mut(&request) else { return Ok(()) };
        match event {
            Event::PromptLogprobs { logprobs, .. } => job.send(Ok(Update::Prompt(logprobs))),
            Event::Token { id, logprobs } if !job.decoder.is_done() => {
                locked(&self.status.stats).generated_tokens += 1;
                let events = job.decoder.push(id)?;
                job.send(Ok(Update::Token { id, logprobs, events }));
                // The job ends when the engine answers or, if that has ended the request itself, with its last event.
                if job.decoder.is_done() {
                    _ = self.cancellations.send(request);
                }
            }
            Event::Finished { reason, cached_tokens } => {
                let events = job.decoder.finish(reason)?;
                self.finish(request, events, cached_tokens);
            }
            // The engine runs on for a moment after a stop string, and what it meets there is not the reply's fault.
            Event::Failed { .. } if job.decoder.is_done() => self.finish(request, Vec::new(), 0),
            Event::Failed { message } => return Err(JobError::Failed(message)),
            _ => {}
        }
        Ok(())
    }

    fn finish(&mut self, request: RequestId, events: Vec<ReplyEvent>, cached_tokens: usize) {
        let Some(mut job) = self.running.remove(&request) else { return };
        let mut stats = locked(&self.status.stats);
        stats.prompt_tokens += job.request.ids().len();
        stats.cached_tokens += cached_tokens;
        drop(stats);
        // The client may ask again as soon as it has the end, and its place must be free by then.
        job.permit = None;
        job.send(Ok(Update::Done { events, reply: job.decoder.reply().clone(), cached_tokens }));
    }
}
