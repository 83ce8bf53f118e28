//! Replaces buffers with larger or smaller ones that start with the same bytes, without ever blocking.
//!
//! A buffer and its replacement both exist until the copy has run. Where memory is short, buffers are therefore
//! replaced a few at a time, and each group waits until the one before it has given its memory back. The copies are
//! queued behind all earlier work, so steps that are in flight need not finish first.

use std::collections::{HashMap, VecDeque};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use super::buffer::padded_size;
use super::{Buffer, Fence, Gpu, Spares};
use crate::Result;

/// Unless there is room for all new buffers at once, a group has at most this, or else a single buffer.
const GROUP_BYTES: u64 = 256 << 20;
/// Growth that can wait leaves this much of the driver's free memory. wgpu loses the device if one of its own
/// allocations fails.
const DRIVER_MARGIN_BYTES: u64 = 256 << 20;

/// Tells whether some buffers were really allocated, which a browser knows only later.
#[cfg(not(target_arch = "wasm32"))]
type Verdict = Pin<Box<dyn Future<Output = bool> + Send>>;
#[cfg(target_arch = "wasm32")]
type Verdict = Pin<Box<dyn Future<Output = bool>>>;

/// The new buffer for each one that has been replaced, and that must not be used again.
#[derive(Default)]
pub struct Replacements(pub(super) HashMap<wgpu::Buffer, Buffer>);

impl Replacements {
    /// Swaps a buffer for its replacement, and says whether it had one.
    pub fn apply(&self, buffer: &mut Buffer) -> bool {
        self.0.get(buffer.raw()).map(|new| *buffer = new.clone()).is_some()
    }
}

/// New buffers, each beside the one that it is to replace.
struct Group {
    pairs: Vec<(Buffer, Buffer)>,
    verdict: Verdict,
}

/// A change of some buffers' sizes that is under way.
pub struct Resizing {
    /// The buffers that have not been taken up yet, with their new sizes.
    remaining: VecDeque<(Buffer, u64)>,
    /// The most new bytes in one group, or `None` if there is room for all of them beside the old ones.
    group_bytes: Option<u64>,
    group: Option<Group>,
    fence: Option<Fence>,
    has_failed: bool,
    pub replacements: Replacements,
    /// New buffers are taken from here first. Where there is room, the old ones are left here to be freed later.
    pub spares: Spares,
}

impl Gpu {
    /// The bytes that both the memory budget and the driver have for growth that can wait, if either tells.
    pub(super) fn room_to_grow(&self) -> Option<u64> {
        let driver_bytes = self.driver_free_bytes().map(|free| free.saturating_sub(DRIVER_MARGIN_BYTES));
        [self.free_bytes(), driver_bytes].into_iter().flatten().min()
    }
}

impl Resizing {
    /// Plans to give each buffer so many bytes. If the memory budget has no room for that, it fails with no buffer
    /// changed. So it does if the driver reports too little free memory, unless the change `is_essential`.
    pub fn new(
        gpu: &Gpu,
        buffers: impl Iterator<Item = (Buffer, u64)>,
        is_essential: bool,
        mut spares: Spares,
    ) -> Self {
        let padded = buffers.map(|(buffer, bytes)| (buffer, padded_size(bytes)));
        let mut changes: Vec<(Buffer, u64)> = padded.filter(|(buffer, bytes)| buffer.bytes() != *bytes).collect();
        // The buffers that shrink go first, and make room for the others.
        changes.sort_by_key(|(buffer, bytes)| *bytes > buffer.bytes());
        let old_bytes: u64 = changes.iter().map(|(buffer, _)| buffer.bytes()).sum();
        let new_bytes: u64 = changes.iter().map(|(_, bytes)| bytes).sum();
        let growing = changes.iter().filter(|(buffer, bytes)| *bytes > buffer.bytes());
        let largest_copy = growing.map(|(buffer, _)| buffer.bytes()).max().unwrap_or(0);

        spares.keep_only(changes.iter().map(|(_, bytes)| *bytes));
        let ready_bytes = spares.bytes();
        let with_spares = |free: u64| free + ready_bytes;
        let has_plenty = |room: Option<u64>| new_bytes > old_bytes && room.is_some_and(|room| new_bytes <= room / 2);
        if !has_plenty(gpu.room_to_grow().map(with_spares)) {
            spares.free_retired();
        }
        let room = gpu.room_to_grow().map(with_spares);
        let growth = new_bytes.saturating_sub(old_bytes);
        let limit = if is_essential { gpu.free_bytes().map(with_spares) } else { room };
        let has_failed = growth > 0 && limit.is_some_and(|limit| growth + largest_copy > limit);
        let group_bytes = room.map_or(GROUP_BYTES, |room| GROUP_BYTES.min(room.saturating_sub(growth)));
        Self {
            remaining: if has_failed { VecDeque::new() } else { changes.into() },
            group_bytes: (!has_plenty(room)).then_some(group_bytes),
            group: None,
            fence: None,
            has_failed,
            replacements: Replacements::default(),
            spares,
        }
    }

    /// Does what can be done now. At the end it says whether every buffer has its new size; the others have their old.
    pub fn poll(&mut self, gpu: &Gpu) -> Result<Option<bool>> {
        loop {
            if let Some(fence) = &mut self.fence
                && !fence.has_passed(gpu)?
            {
                return Ok(None);
            }
            self.fence = None;
            let Some(mut group) = self.group.take().or_else(|| self.allocate_group(gpu)) else {
                return Ok(Some(!self.has_failed));
            };
            match group.verdict.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(true) => self.replace(gpu, group.pairs),
                Poll::Ready(false) => {
                    for (_, new) in &group.pairs {
                        new.raw().destroy();
                    }
                    self.has_failed = true;
                    self.remaining.clear();
                }
                Poll::Pending => {
                    // An empty submission gives the caller something to wait for.
                    self.group = Some(group);
                    self.fence = Some(gpu.commands().submit());
                    return Ok(None);
                }
            }
        }
    }

    /// Returns once it is worth polling again.
    pub async fn wait(&mut self, gpu: &Gpu) -> Result<()> {
        match &mut self.fence {
            Some(fence) => fence.wait(gpu).await,
            None => Ok(()),
        }
    }

    fn allocate_group(&mut self, gpu: &Gpu) -> Option<Group> {
        if self.remaining.is_empty() {
            return None;
        }
        // Without these scopes, a browser would report a failure as a fault of the whole device.
        let validation = gpu.0.device.push_error_scope(wgpu::ErrorFilter::Validation);
        let memory = gpu.0.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let mut pairs = Vec::new();
        let mut is_complete = true;
        let mut bytes_left = self.group_bytes.unwrap_or(u64::MAX);
        while is_complete
            && let Some((old, bytes)) =
                self.remaining.pop_front_if(|(_, bytes)| pairs.is_empty() || *bytes <= bytes_left)
        {
            bytes_left = bytes_left.saturating_sub(bytes);
            match self.spares.take(bytes).map_or_else(|| gpu.buffer("the cache", bytes), Ok) {
                Ok(new) => pairs.push((old, new)),
                Err(_) => is_complete = false,
            }
        }
        let (memory, validation) = (memory.pop(), validation.pop());
        let verdict = async move { is_complete && memory.await.is_none() && validation.await.is_none() };
        Some(Group { pairs, verdict: Box::pin(verdict) })
    }

    fn replace(&mut self, gpu: &Gpu, pairs: Vec<(Buffer, Buffer)>) {
        let mut commands = gpu.commands();
        for (old, new) in &pairs {
            commands.encoder().copy_buffer_to_buffer(old.raw(), 0, new.raw(), 0, old.bytes().min(new.bytes()));
        }
        let fence = commands.submit();
        self.fence = self.group_bytes.map(|_| fence);
        for (old, new) in pairs {
            self.replacements.0.insert(old.raw().clone(), new);
            self.spares.retire(old);
        }
        if self.group_bytes.is_some() {
            // The memory is freed once the copy has run, although bind groups still name the buffers.
            self.spares.free_retired();
        }
    }
}

#[cfg(test)]
mod tests {
    use pollster::block_on;

    use super::*;
    use crate::GpuOptions;

    const WORDS: usize = 1000;

    fn resize(gpu: &Gpu, buffers: &mut [Buffer], words: usize) -> bool {
        let mut resizing = Resizing::new(
            gpu,
            buffers.iter().map(|buffer| (buffer.clone(), 4 * words as u64)),
            false,
            Spares::default(),
        );
        loop {
            if let Some(has_succeeded) = resizing.poll(gpu).unwrap() {
                for buffer in buffers {
                    resizing.replacements.apply(buffer);
                }
                return has_succeeded;
            }
            block_on(resizing.wait(gpu)).unwrap();
        }
    }

    #[test]
    fn buffers_keep_their_start_and_need_room_for_only_one_copy() {
        let memory = Some(4 * WORDS as u64 * (3 * 2 + 1));
        let gpu = &block_on(Gpu::open(&GpuOptions { memory, ..GpuOptions::default() })).unwrap();
        let mut buffers = [1u32, 2, 3].map(|value| gpu.buffer_with("the test", &[value; WORDS]).unwrap());
        assert!(!resize(gpu, &mut buffers, 2 * WORDS + 4));
        assert!(resize(gpu, &mut buffers, 2 * WORDS));
        for (buffer, value) in buffers.iter().zip(1u32..) {
            assert_eq!(block_on(gpu.read::<u32>(buffer, 2 * WORDS)).unwrap(), [[value; WORDS], [0; WORDS]].concat());
        }
        assert!(resize(gpu, &mut buffers, 4));
        assert_eq!(gpu.allocated_bytes(), 3 * 16);
    }
}
