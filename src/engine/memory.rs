//! The engine's side of a cache that grows and is given back. The scheduler decides on sizes and the runner changes
//! them; this module passes their messages on, and keeps the time.

use std::time::Duration;

use web_time::Instant;

use super::Engine;
use crate::Result;

/// After a failure, the cache tries to grow again this much later.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// The buffers that a growth has left over, or that wait for the next, are freed in a pause of this length.
const SPARES_IDLE_TIME: Duration = Duration::from_secs(1);
/// While nothing can run for lack of memory, waiting for a step takes this long.
#[cfg(not(target_arch = "wasm32"))]
const BLOCKED_PAUSE: Duration = Duration::from_millis(20);

pub struct CacheClock {
    /// See [`EngineOptions::cache_idle`](super::EngineOptions::cache_idle).
    pub idle_time: Duration,
    pub retry_pause: Duration,
    last_busy: Instant,
    last_aged: Instant,
    failed_at: Option<Instant>,
    /// Whether the log says that requests wait for memory.
    has_warned: bool,
}

impl CacheClock {
    pub fn new(idle_time: Duration) -> Self {
        let now = Instant::now();
        Self { idle_time, retry_pause: RETRY_PAUSE, last_busy: now, last_aged: now, failed_at: None, has_warned: false }
    }

    pub fn note_busy(&mut self) {
        self.last_busy = Instant::now();
    }
}

impl Engine {
    /// Gives the cache's memory back at once, down to what the engine started with, if no request is under way. If the
    /// cache had grown, its cached prefixes are lost.
    pub async fn release_memory(&mut self) -> Result<()> {
        // Steps that ran past the end of the last request go first.
        while self.scheduler.is_idle() && !self.runner.is_idle() {
            self.runner.wait().await?;
            self.collect_steps()?;
            self.submit_steps()?;
        }
        self.scheduler.release_cache();
        self.submit_steps()?;
        while self.scheduler.is_idle() && self.runner.is_resizing() {
            self.runner.wait().await?;
            self.submit_steps()?;
        }
        self.runner.drop_spares();
        Ok(())
    }

    /// Tells the scheduler what the passing of time means for the cache.
    pub(super) fn keep_time(&mut self) {
        let (clock, now) = (&mut self.cache_clock, Instant::now());
        if !self.scheduler.is_idle() {
            clock.last_busy = now;
        } else if now - clock.last_busy >= clock.idle_time {
            self.scheduler.release_cache();
        }
        let is_ageing = now - clock.last_aged >= clock.idle_time;
        if is_ageing || now - clock.last_busy >= SPARES_IDLE_TIME {
            self.runner.drop_spares();
        }
        if is_ageing {
            clock.last_aged = now;
            self.scheduler.age_cache();
        }
        if clock.failed_at.take_if(|failed_at| now - *failed_at >= clock.retry_pause).is_some() {
            self.scheduler.resume_growth();
        }
    }

    /// Uses the wait for a step to allocate for the cache's next growth. A browser allocates in another process anyway.
    pub(super) fn prepare_growth(&mut self) {
        if !cfg!(target_arch = "wasm32") {
            self.runner.tend_spares(self.scheduler.expected_size());
        }
    }

    /// Starts the resize that the scheduler asks for, and says whether there is one.
    pub(super) fn start_resize(&mut self) -> bool {
        self.scheduler.next_resize().map(|resize| self.runner.start_resize(resize)).is_some()
    }

    /// Goes on with a resize, and tells the scheduler of its end.
    pub(super) fn poll_resize(&mut self) -> Result<()> {
        if let Some(has_succeeded) = self.runner.poll_resize()? {
            self.scheduler.resized(has_succeeded);
            self.cache_clock.failed_at = self.scheduler.has_failed_to_grow().then(Instant::now);
        }
        Ok(())
    }

    /// Lets some time pass if nothing can run for lack of memory, so that a caller's loop does not spin.
    pub(super) async fn wait_for_memory(&mut self) -> Result<()> {
        if !self.scheduler.is_out_of_memory() {
            self.cache_clock.has_warned &= self.scheduler.occupancy().running == 0;
            return Ok(());
        }
        if !std::mem::replace(&mut self.cache_clock.has_warned, true) {
            log::warn!(
                "{} has too little free memory for the next request, which waits",
                self.runner.gpu.summary().name
            );
        }
        #[cfg(not(target_arch = "wasm32"))]
        std::thread::sleep(BLOCKED_PAUSE);
        // In a browser, this is what lets the page go on.
        self.runner.gpu.finish().await
    }
}
