//! Encodes plans, submits them, and tells when they are done.

use futures_channel::oneshot;

use super::{Buffer, Gpu, Plan, Profile, Readback};
use crate::{Error, Result};

/// An idle device gets its first submission after this many dispatches.
const FIRST_DISPATCHES: usize = 16;

/// A command encoder that may submit its work in parts. Consecutive plans share one compute pass.
pub struct Commands<'a> {
    gpu: &'a Gpu,
    // The pass is declared before the encoder, so that it is dropped first.
    pass: Option<wgpu::ComputePass<'static>>,
    encoder: wgpu::CommandEncoder,
    downloads: Vec<(Buffer, u64)>,
    dispatches_per_submission: usize,
    /// The count of dispatches at which the next submission is due.
    next_submission_at: usize,
    dispatches: usize,
    weight_bytes: u64,
    profile: Option<&'a mut Profile>,
}

/// A command buffer that was encoded ahead of its step, while the host was waiting for the GPU.
pub struct PreEncoded {
    encoded: wgpu::CommandBuffer,
    dispatches: usize,
    weight_bytes: u64,
}

/// A fence passes when its submission has run and its downloads can be read.
pub struct Fence {
    submission: Option<wgpu::SubmissionIndex>,
    pending: Vec<oneshot::Receiver<Result<(), wgpu::BufferAsyncError>>>,
}

impl Gpu {
    pub(crate) fn commands(&self) -> Commands<'_> {
        Commands {
            gpu: self,
            pass: None,
            encoder: self.encoder(),
            downloads: Vec::new(),
            dispatches_per_submission: usize::MAX,
            next_submission_at: usize::MAX,
            dispatches: 0,
            weight_bytes: 0,
            profile: None,
        }
    }

    pub(super) fn encoder(&self) -> wgpu::CommandEncoder {
        self.0.device.create_command_encoder(&wgpu::CommandEncoderDescriptor::default())
    }

    /// Runs the callbacks of finished work. A browser does so by itself, and there this never blocks.
    fn poll(&self, how: wgpu::PollType) -> Result<()> {
        // wgpu treats polling a lost device as fatal, so look for that first.
        self.check()?;
        let how = if cfg!(target_arch = "wasm32") { wgpu::PollType::Poll } else { how };
        self.0.device.poll(how).map_err(|cause| Error::Device(format!("the device does not answer: {cause}")))?;
        self.check()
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
        for entry in &plan.entries {
            let Some([x, y, z]) = entry.dispatch.grid(extent) else { continue };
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

    /// Finishes the command buffer without submitting it.
    pub fn pre_encode(mut self) -> PreEncoded {
        self.pass = None;
        PreEncoded { encoded: self.encoder.finish(), dispatches: self.dispatches, weight_bytes: self.weight_bytes }
    }

    /// Submits a pre-encoded command buffer at once. Returns false, and drops it, if dispatches were encoded before it,
    /// if it exceeds the limit of a submission, or if a profile is running.
    pub fn submit_pre_encoded(&mut self, commands: PreEncoded) -> bool {
        let is_possible =
            self.dispatches == 0 && commands.dispatches <= self.dispatches_per_submission && self.profile.is_none();
        if is_possible {
            self.gpu.0.queue.submit([commands.encoded]);
            (self.dispatches, self.weight_bytes) = (commands.dispatches, commands.weight_bytes);
            self.next_submission_at = self.dispatches.saturating_add(self.dispatches_per_submission);
        }
        is_possible
    }

    /// Copies the first `bytes` of `source` to the host.
    pub fn download(&mut self, source: &Buffer, readback: &Readback, bytes: u64) {
        self.encoder().copy_buffer_to_buffer(source.raw(), 0, readback.0.raw(), 0, bytes);
        self.downloads.push((readback.0.clone(), bytes));
    }

    pub fn submit(mut self) -> Fence {
        let submission = self.submit_so_far();
        let (done, signal) = oneshot::channel();
        self.gpu.0.queue.on_submitted_work_done(move || drop(done.send(Ok(()))));
        let mut pending = vec![signal];
        for (buffer, bytes) in &self.downloads {
            let (mapped, signal) = oneshot::channel();
            buffer.raw().map_async(wgpu::MapMode::Read, ..*bytes, move |outcome| drop(mapped.send(outcome)));
            pending.push(signal);
        }
        Fence { submission, pending }
    }

    /// Ends the compute pass, and returns the encoder.
    pub(super) fn encoder(&mut self) -> &mut wgpu::CommandEncoder {
        self.pass = None;
        &mut self.encoder
    }

    fn submit_so_far(&mut self) -> Option<wgpu::SubmissionIndex> {
        let next = self.gpu.encoder();
        let encoded = std::mem::replace(self.encoder(), next);
        self.gpu.0.queue.submit([encoded.finish()])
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
        Ok(true)
    }

    /// Waits for the fence. Outside a browser this blocks the thread, since only polling drives the device.
    pub async fn wait(&mut self, gpu: &Gpu) -> Result<()> {
        gpu.poll(wgpu::PollType::Wait { submission_index: self.submission.clone(), timeout: None })?;
        while let Some(signal) = self.pending.last_mut() {
            let outcome = signal.await;
            self.pending.pop();
            check_signal(outcome)?;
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
