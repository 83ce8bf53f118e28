//! Encodes plans, submits them, and tells when they are done.

use std::panic::{AssertUnwindSafe, catch_unwind};

use futures_channel::oneshot;

use super::collective::Exchange;
use super::pass_counter::PassCount;
use super::plan::Entry;
use super::{Buffer, FaultKind, Gpu, Group, Plan, PlannedCollective, Profile, Readback, record_fault};
use crate::{Error, Result};

/// An idle device gets its first submission after this many dispatches.
const FIRST_DISPATCHES: usize = 16;

/// A command encoder that may submit its work in parts. Consecutive plans share one compute pass.
pub struct Commands<'a> {
    pub(super) gpu: &'a Gpu,
    // The pass is declared before the encoder, so that it is dropped first.
    pass: Option<wgpu::ComputePass<'static>>,
    encoder: wgpu::CommandEncoder,
    /// The passes in the encoder that the device's pass counter counts, if it has one.
    counted_passes: u32,
    downloads: Vec<(Buffer, u64)>,
    dispatches_per_submission: usize,
    /// The count of dispatches at which the next submission is due.
    next_submission_at: usize,
    dispatches: usize,
    weight_bytes: u64,
    profile: Option<&'a mut Profile>,
    /// The collective that the encoder's segment has to wait for.
    exchange: Option<Exchange>,
    /// Why a collective has failed. Nothing is submitted after that.
    failure: Option<Error>,
}

/// A command buffer that was encoded ahead of its step, while the host was waiting for the GPU.
pub struct PreEncoded {
    encoded: wgpu::CommandBuffer,
    counted_passes: u32,
    dispatches: usize,
    weight_bytes: u64,
}

/// A fence passes when its submission has run and its downloads can be read.
pub struct Fence {
    submission: Option<wgpu::SubmissionIndex>,
    pending: Vec<oneshot::Receiver<Result<(), wgpu::BufferAsyncError>>>,
    pass_count: Option<PassCount>,
    failure: Option<Error>,
}

impl Gpu {
    pub(crate) fn commands(&self) -> Commands<'_> {
        Commands {
            gpu: self,
            pass: None,
            encoder: self.encoder(),
            counted_passes: 0,
            downloads: Vec::new(),
            dispatches_per_submission: usize::MAX,
            next_submission_at: usize::MAX,
            dispatches: 0,
            weight_bytes: 0,
            profile: None,
            exchange: None,
            failure: None,
        }
    }

    pub(super) fn encoder(&self) -> wgpu::CommandEncoder {
        self.0.device.create_command_encoder(&wgpu::CommandEncoderDescriptor::default())
    }

    /// Runs the callbacks of finished work. A browser does so by itself, and there this never blocks.
    pub(super) fn poll(&self, how: wgpu::PollType) -> Result<()> {
        #[cfg(test)]
        if matches!(self.defect(), Some(super::Defect::IsLost)) {
            record_fault(&self.0.fault, FaultKind::Lost, "the device was lost".into());
        }
        // wgpu treats polling a lost device as fatal, so look for that first.
        self.check()?;
        let how = if cfg!(target_arch = "wasm32") { wgpu::PollType::Poll } else { how };
        // It also panics if the driver resets the device during the wait.
        match catch_unwind(AssertUnwindSafe(|| self.0.device.poll(how))) {
            Ok(Ok(_)) => {}
            Ok(Err(cause)) => return Err(Error::Device(format!("the device does not answer: {cause}"))),
            Err(_) => record_fault(&self.0.fault, FaultKind::Lost, "the device was lost: the driver reset it".into()),
        }
        self.check()
    }

    /// Submits a command buffer with so many counted passes. Returns the number of those that the device has had in all.
    fn submit(&self, encoded: wgpu::CommandBuffer, counted_passes: u32) -> (Option<wgpu::SubmissionIndex>, u32) {
        let total = self.0.pass_counter.as_ref().map(|counter| counter.add(counted_passes));
        #[cfg(test)]
        if matches!(self.defect(), Some(super::Defect::DropsSubmissions)) && counted_passes > 0 {
            return (None, 0);
        }
        (self.0.queue.submit([encoded]), total.map_or(0, |total| *total))
    }
}

impl<'a> Commands<'a> {
    /// Cuts the work into submissions of at most this many dispatches, so that no driver's watchdog fires.
    pub fn in_submissions_of(self, dispatches_per_submission: usize) -> Self {
        Self { dispatches_per_submission, next_submission_at: dispatches_per_submission, ..self }
    }

    /// If the device is idle, submits the first few dispatches early, so that they run while the others are encoded.
    pub fn starting_soon(self, is_idle: bool) -> Self {
        Self {
            next_submission_at: if is_idle {
                self.next_submission_at.min(FIRST_DISPATCHES)
            } else {
                self.next_submission_at
            },
            ..self
        }
    }

    /// Times each dispatch, in a pass of its own.
    pub fn profiled(self, profile: Option<&'a mut Profile>) -> Self {
        Self { profile, ..self }
    }

    pub fn dispatches(&self) -> usize {
        self.dispatches
    }

    pub fn weight_bytes(&self) -> u64 {
        self.weight_bytes
    }

    /// Encodes a plan, with the grids that `extent` gives.
    pub fn run<E>(&mut self, plan: &Plan<E>, extent: &E) {
        assert!(plan.collectives.is_empty(), "a plan with collectives runs in a group");
        self.run_segment(&plan.entries, extent);
    }

    /// Does as [`run`](Self::run), and meets the other ranks of `group` at the plan's collectives. Each of those blocks the
    /// thread until the device has reached the one before it.
    pub fn run_in_group<E>(&mut self, plan: &Plan<E>, extent: &E, group: &Group) -> Result<()> {
        let mut start = 0;
        for PlannedCollective { position, collective, rows } in &plan.collectives {
            self.run_segment(&plan.entries[start..*position], extent);
            start = *position;
            let exchange = group.exchange(self.gpu, collective, rows(extent) as usize)?;
            exchange.encode_download(self);
            self.submit_so_far();
            self.failure.take().map_or(Ok(()), Err)?;
            exchange.encode_upload(self);
            self.exchange = Some(exchange);
            self.next_submission_at = self.dispatches.saturating_add(self.dispatches_per_submission);
        }
        self.run_segment(&plan.entries[start..], extent);
        Ok(())
    }

    fn run_segment<E>(&mut self, entries: &[Entry<E>], extent: &E) {
        for entry in entries {
            let Some([x, y, z]) = entry.dispatch.grid(extent) else { continue };
            #[cfg(test)]
            if matches!(self.gpu.defect(), Some(super::Defect::SkipsKernels(skips)) if skips(&entry.dispatch.variant)) {
                continue;
            }
            let profile = self.profile.as_mut();
            let timestamp_writes = profile.and_then(|it| it.time(&entry.dispatch.label, entry.weight_bytes()));
            if timestamp_writes.is_some() {
                self.pass = None;
            }
            let descriptor = wgpu::ComputePassDescriptor { label: None, timestamp_writes };
            let pass = self.pass.get_or_insert_with(|| self.encoder.begin_compute_pass(&descriptor).forget_lifetime());
            if !entry.early_reads.is_empty() {
                let readable = |buffer| wgpu::BufferTransition { buffer, state: wgpu::BufferUses::STORAGE_READ_ONLY };
                pass.transition_resources(entry.early_reads.iter().map(readable), std::iter::empty());
            }
            pass.set_pipeline(&entry.pipeline.raw);
            pass.set_bind_group(0, &entry.bind_group, &[]);
            pass.dispatch_workgroups(x, y, z);
            self.dispatches += 1;
            self.weight_bytes += entry.weight_bytes();
            if self.dispatches == self.next_submission_at {
                // A dispatch runs for longer than it takes to encode, so submissions can grow.
                self.next_submission_at += self.dispatches_per_submission.min(2 * self.dispatches);
                self.submit_so_far();
            }
        }
    }

    /// Finishes the command buffer without submitting it. No plan in it may have a collective.
    pub fn pre_encode(mut self) -> PreEncoded {
        self.end_pass();
        let Self { encoder, counted_passes, dispatches, weight_bytes, .. } = self;
        PreEncoded { encoded: encoder.finish(), counted_passes, dispatches, weight_bytes }
    }

    /// Submits a pre-encoded command buffer at once. Returns false, and drops it, if dispatches were encoded before it,
    /// if it exceeds the limit of a submission, or if a profile is running.
    pub fn submit_pre_encoded(&mut self, commands: PreEncoded) -> bool {
        let is_possible =
            self.dispatches == 0 && commands.dispatches <= self.dispatches_per_submission && self.profile.is_none();
        if is_possible {
            self.gpu.submit(commands.encoded, commands.counted_passes);
            (self.dispatches, self.weight_bytes) = (commands.dispatches, commands.weight_bytes);
            self.next_submission_at = self.dispatches.saturating_add(self.dispatches_per_submission);
        }
        is_possible
    }

    /// Copies all of `source` to the start of `target`.
    pub fn copy(&mut self, source: &Buffer, target: &Buffer) {
        self.encoder().copy_buffer_to_buffer(source.raw(), 0, target.raw(), 0, source.bytes());
    }

    /// Copies the first `bytes` of `source` to the host.
    pub fn download(&mut self, source: &Buffer, readback: &Readback, bytes: u64) {
        self.encoder().copy_buffer_to_buffer(source.raw(), 0, readback.0.raw(), 0, bytes);
        self.downloads.push((readback.0.clone(), bytes));
    }

    pub fn submit(mut self) -> Fence {
        let gpu = self.gpu;
        let counter = gpu.0.pass_counter.as_ref().filter(|_| !self.downloads.is_empty());
        let readback = counter.map(|counter| counter.download(&gpu.0.device, self.encoder()));
        let (submission, expected) = self.submit_so_far();
        if self.failure.is_some() {
            return Fence { submission, pending: Vec::new(), pass_count: None, failure: self.failure };
        }
        let (done, signal) = oneshot::channel();
        self.gpu.0.queue.on_submitted_work_done(move || drop(done.send(Ok(()))));
        let mut pending = vec![signal];
        let downloads = self.downloads.iter().map(|(buffer, bytes)| (buffer.raw(), *bytes));
        for (buffer, bytes) in downloads.chain(readback.iter().map(|readback| (readback, readback.size()))) {
            let (mapped, signal) = oneshot::channel();
            buffer.map_async(wgpu::MapMode::Read, ..bytes, move |outcome| drop(mapped.send(outcome)));
            pending.push(signal);
        }
        let pass_count = readback.map(|readback| PassCount { readback, expected });
        Fence { submission, pending, pass_count, failure: None }
    }

    /// Ends the compute pass, and returns the encoder.
    pub(super) fn encoder(&mut self) -> &mut wgpu::CommandEncoder {
        self.end_pass();
        &mut self.encoder
    }

    /// Returns the compute pass, which it begins if there is none.
    pub(super) fn pass(&mut self) -> &mut wgpu::ComputePass<'static> {
        self.pass.get_or_insert_with(|| self.encoder.begin_compute_pass(&Default::default()).forget_lifetime())
    }

    fn end_pass(&mut self) {
        if let (Some(mut pass), Some(counter), None) = (self.pass.take(), &self.gpu.0.pass_counter, &self.profile) {
            counter.count(&mut pass);
            self.counted_passes += 1;
        }
    }

    fn submit_so_far(&mut self) -> (Option<wgpu::SubmissionIndex>, u32) {
        let next = self.gpu.encoder();
        let encoded = std::mem::replace(self.encoder(), next);
        let (gpu, encoded, passes) = (self.gpu, encoded.finish(), std::mem::take(&mut self.counted_passes));
        let submitted = match (self.failure.take(), self.exchange.take()) {
            (Some(failure), _) => Err(failure),
            (None, Some(exchange)) => exchange.complete(gpu, || gpu.submit(encoded, passes)),
            (None, None) => Ok(gpu.submit(encoded, passes)),
        };
        submitted.map_err(|failure| self.failure = Some(failure)).unwrap_or_default()
    }
}

impl Fence {
    /// Checks the fence without blocking.
    pub fn has_passed(&mut self, gpu: &Gpu) -> Result<bool> {
        gpu.poll(wgpu::PollType::Poll)?;
        while let Some(signal) = self.pending.last_mut() {
            let Some(outcome) = signal.try_recv().transpose() else { return Ok(false) };
            self.pending.pop();
            check_signal(outcome)?;
        }
        self.check_passes(gpu).map(|()| true)
    }

    /// Waits for the fence. Outside a browser this blocks the thread, since only polling drives the device.
    pub async fn wait(&mut self, gpu: &Gpu) -> Result<()> {
        gpu.poll(wgpu::PollType::Wait { submission_index: self.submission.clone(), timeout: None })?;
        while let Some(signal) = self.pending.last_mut() {
            let outcome = signal.await;
            self.pending.pop();
            check_signal(outcome)?;
        }
        self.check_passes(gpu)
    }

    fn check_passes(&mut self, gpu: &Gpu) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)?;
        if let (Some(count), Some(counter)) = (self.pass_count.take(), &gpu.0.pass_counter)
            && !counter.is_complete(count)
        {
            let message = "it did not run all of its work, as when it is out of memory or a kernel takes too long";
            record_fault(&gpu.0.fault, FaultKind::Lost, message.into());
        }
        gpu.check()
    }
}

fn check_signal(outcome: Result<Result<(), wgpu::BufferAsyncError>, oneshot::Canceled>) -> Result<()> {
    match outcome {
        Ok(Ok(())) => Ok(()),
        _ => Err(Error::Device("the device was lost before it finished its work".into())),
    }
}
