//! The collectives of tensor parallelism: the points in a plan at which devices meet.
//!
//! wgpu cannot copy from one device to another, so they meet in host memory. A segment of the plan ends with a copy
//! into a mapped buffer, and the next one starts with a copy out of another. That next segment is encoded while the
//! first runs, and is submitted as soon as the host has filled its buffer. The host polls for the end of a segment,
//! since waking from the driver's wait takes as long as all the rest.

use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex};

use web_time::Instant;
use wgpu::{BufferUsages, MapMode};

use super::copy_kernel::{self, CopyKernel, Transfer};
use super::{Buffer, Commands, Gpu, locked};
use crate::parallel::pause;
use crate::{Error, Result};

/// The f32 values that one rank brings to a collective. They are still in its device's mapped memory.
#[derive(Clone)]
pub struct Contribution(Arc<wgpu::BufferView>);

impl Contribution {
    pub fn values(&self) -> &[f32] {
        bytemuck::cast_slice(&self.0)
    }
}

/// Connects the ranks of a tensor-parallel group. All of them make the same calls in the same order, and a call returns
/// once no rank reads the caller's contribution any more.
pub trait Communicator: Send {
    /// Gives `write` the sum of all contributions, a piece at a time. Every rank gets the same bits.
    fn all_reduce(&mut self, own: Contribution, write: &mut dyn FnMut(&[f32])) -> Result<()>;

    /// On the first rank, gives `read` each rank's number and contribution. `lengths` has their numbers of values.
    fn gather(&mut self, own: Contribution, lengths: &[usize], read: &mut dyn FnMut(usize, &[f32])) -> Result<()>;
}

/// An operation of all ranks on tensors of `[rows, stride]` f32 values.
#[derive(Clone)]
pub enum Collective {
    /// Replaces each rank's tensor by the sum of all. That of a rank that only repeats another's work counts as zeros.
    AllReduce { tensor: Buffer, stride: usize, is_duplicate: bool },
    /// Joins the ranks' tensors side by side. Only the first rank has a `whole` tensor, and its stride.
    Gather { own: Buffer, rank: usize, parts: Vec<GatheredPart>, whole: Option<(Buffer, usize)> },
}

/// One rank's tensor in a [`Collective::Gather`].
#[derive(Clone)]
pub struct GatheredPart {
    pub stride: usize,
    /// The column of the whole tensor at which it starts.
    pub first_column: usize,
}

impl Collective {
    /// Returns the buffer that the rank contributes, unless it contributes zeros, and its stride.
    fn source(&self) -> (Option<&Buffer>, usize) {
        match self {
            Self::AllReduce { tensor, stride, is_duplicate } => ((!is_duplicate).then_some(tensor), *stride),
            Self::Gather { own, rank, parts, .. } => (Some(own), parts[*rank].stride),
        }
    }

    /// Returns the buffer that gets the result on this rank, and its stride.
    fn target(&self) -> Option<(&Buffer, usize)> {
        match self {
            Self::AllReduce { tensor, stride, .. } => Some((tensor, *stride)),
            Self::Gather { whole, .. } => whole.as_ref().map(|(buffer, stride)| (buffer, *stride)),
        }
    }
}

/// One device's membership of a tensor-parallel group. Clones share it.
#[derive(Clone)]
pub struct Group(Arc<Mutex<Member>>);

struct Member {
    communicator: Box<dyn Communicator>,
    /// These grow to the largest collective so far. Between collectives the first is unmapped, and the second is mapped
    /// or about to be.
    download: Option<Staging>,
    upload: Option<Staging>,
    copy_kernel: Option<CopyKernel>,
}

/// A buffer that the host can map, with the state of its last mapping.
#[derive(Clone)]
struct Staging {
    raw: wgpu::Buffer,
    state: Arc<AtomicU8>,
}

const MAPPED: u8 = 0;
const PENDING: u8 = 1;
const FAILED: u8 = 2;

impl Staging {
    /// Returns the buffer in `place`, after replacing it if it has fewer than `bytes`.
    fn of_size(place: &mut Option<Self>, gpu: &Gpu, bytes: u64, mode: MapMode) -> Result<Self> {
        if let Some(staging) = place.as_ref().filter(|staging| staging.raw.size() >= bytes) {
            return Ok(staging.clone());
        }
        let (usage, mapped_at_creation) = match mode {
            MapMode::Read => (BufferUsages::MAP_READ | BufferUsages::COPY_DST, false),
            MapMode::Write => (BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC, true),
        };
        let usage = if CopyKernel::is_possible(gpu) { usage | BufferUsages::STORAGE } else { usage };
        let size = bytes.next_power_of_two().min(gpu.0.device.limits().max_buffer_size).max(bytes);
        let descriptor = wgpu::BufferDescriptor { label: Some("a collective"), size, usage, mapped_at_creation };
        let raw = gpu.catching(|device| device.create_buffer(&descriptor)).map_err(|_| {
            Error::OutOfMemory(format!("{} cannot map {size} bytes for tensor parallelism", gpu.summary().name))
        })?;
        Ok(place.insert(Self { raw, state: Arc::new(AtomicU8::new(MAPPED)) }).clone())
    }

    /// Has the buffer mapped once the work submitted so far is done with it.
    fn map(&self, mode: MapMode) {
        let state = self.state.clone();
        state.store(PENDING, Ordering::Release);
        self.raw
            .map_async(mode, .., move |it| state.store(if it.is_ok() { MAPPED } else { FAILED }, Ordering::Release));
    }

    fn wait_until_mapped(&self, gpu: &Gpu) -> Result<()> {
        let start = Instant::now();
        loop {
            match self.state.load(Ordering::Acquire) {
                MAPPED => return Ok(()),
                FAILED => return Err(lost()),
                _ => pause(start),
            }
            gpu.poll(wgpu::PollType::Poll)?;
        }
    }
}

fn lost() -> Error {
    Error::Device("the device was lost before it finished its work".into())
}

/// One collective of one step, from the segment before it to the one after it.
pub(super) struct Exchange {
    group: Group,
    collective: Collective,
    rows: usize,
    download: Staging,
    upload: Option<Staging>,
}

impl Group {
    pub fn new(communicator: impl Communicator + 'static) -> Self {
        let member = Member { communicator: Box::new(communicator), download: None, upload: None, copy_kernel: None };
        Self(Arc::new(Mutex::new(member)))
    }

    pub(super) fn exchange(&self, gpu: &Gpu, collective: &Collective, rows: usize) -> Result<Exchange> {
        let member = &mut *locked(&self.0);
        let bytes = |stride: usize| 4 * (rows * stride) as u64;
        let sizes = |member: &Member| [&member.download, &member.upload].map(|it| it.as_ref().map(|it| it.raw.size()));
        let old_sizes = sizes(member);
        let download = Staging::of_size(&mut member.download, gpu, bytes(collective.source().1), MapMode::Read)?;
        let upload = |(_, stride)| Staging::of_size(&mut member.upload, gpu, bytes(stride), MapMode::Write);
        let upload = collective.target().map(upload).transpose()?;
        if sizes(member) != old_sizes {
            member.copy_kernel.iter_mut().for_each(CopyKernel::forget_buffers);
        }
        Ok(Exchange { group: self.clone(), collective: collective.clone(), rows, download, upload })
    }
}

impl Exchange {
    fn bytes(&self, stride: usize) -> u64 {
        4 * (self.rows * stride) as u64
    }

    /// Ends the segment before the collective.
    pub fn encode_download(&self, commands: &mut Commands) {
        let (source, stride) = self.collective.source();
        match source {
            Some(source) => self.encode_copy(commands, source.raw(), &self.download.raw, stride),
            None => commands.encoder().clear_buffer(&self.download.raw, 0, Some(self.bytes(stride))),
        }
    }

    /// Starts the segment after the collective. The one before it must have been submitted.
    pub fn encode_upload(&self, commands: &mut Commands) {
        self.download.map(MapMode::Read);
        if let Some(((target, stride), upload)) = self.collective.target().zip(self.upload.as_ref()) {
            self.encode_copy(commands, &upload.raw, target.raw(), stride);
        }
    }

    fn encode_copy(&self, commands: &mut Commands, source: &wgpu::Buffer, target: &wgpu::Buffer, stride: usize) {
        let (gpu, bytes) = (commands.gpu, self.bytes(stride));
        if bytes >= copy_kernel::MAX_BYTES || !CopyKernel::is_possible(gpu) {
            return commands.encoder().copy_buffer_to_buffer(source, 0, target, 0, bytes);
        }
        let transfer = Transfer { source: source.clone(), target: target.clone(), bytes };
        let kernel = &mut locked(&self.group.0).copy_kernel;
        kernel.get_or_insert_with(|| CopyKernel::new(gpu)).encode(gpu, commands.pass(), transfer);
    }

    /// Waits for the segment before the collective, meets the other ranks, and then calls `submit` for the next segment.
    pub fn complete<T>(self, gpu: &Gpu, submit: impl FnOnce() -> T) -> Result<T> {
        self.download.wait_until_mapped(gpu)?;
        let own = self.download.raw.get_mapped_range(..self.bytes(self.collective.source().1)).map_err(|_| lost())?;
        let mut result = None;
        if let Some(((_, stride), upload)) = self.collective.target().zip(self.upload.as_ref()) {
            upload.wait_until_mapped(gpu)?;
            result = Some(upload.raw.get_mapped_range_mut(..self.bytes(stride)).map_err(|_| lost())?);
        }
        self.communicate(Contribution(Arc::new(own)), move |first, values| {
            if let Some(result) = &mut result {
                result.slice(4 * first..4 * (first + values.len())).copy_from_slice(bytemuck::cast_slice(values));
            }
        })?;
        self.download.raw.unmap();
        self.upload.iter().for_each(|upload| upload.raw.unmap());
        let submitted = submit();
        self.upload.iter().for_each(|upload| upload.map(MapMode::Write));
        Ok(submitted)
    }

    /// `write` takes some values of the result, and the index of the first.
    fn communicate(&self, own: Contribution, mut write: impl FnMut(usize, &[f32])) -> Result<()> {
        let communicator = &mut locked(&self.group.0).communicator;
        let Collective::Gather { parts, whole, .. } = &self.collective else {
            let mut written = 0;
            return communicator.all_reduce(own, &mut |sums| {
                write(written, sums);
                written += sums.len();
            });
        };
        let lengths: Vec<usize> = parts.iter().map(|part| self.rows * part.stride).collect();
        let whole_stride = whole.as_ref().map_or(0, |(_, stride)| *stride);
        communicator.gather(own, &lengths, &mut |rank, values| {
            let GatheredPart { stride, first_column } = &parts[rank];
            // The last part's padding is that of the whole tensor, and the other parts have none.
            for (row, values) in values.chunks(*stride).enumerate() {
                write(row * whole_stride + first_column, values);
            }
        })
    }
}
