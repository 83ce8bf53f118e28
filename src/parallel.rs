//! Spreads work over the cores, where there are threads, and over their vector lanes.

use std::time::Duration;

use web_time::Instant;

/// Pauses a loop that polls several things and so can block on none. It lengthens a wait by a twentieth at most.
pub fn pause(idle_since: Instant) {
    const LONGEST_SPIN: Duration = Duration::from_millis(5);
    const LONGEST_SLEEP: Duration = Duration::from_millis(2);
    let idle = idle_since.elapsed();
    if idle < LONGEST_SPIN {
        std::thread::yield_now();
    } else {
        std::thread::sleep(LONGEST_SLEEP.min(idle / 20));
    }
}

/// Whether `job` returns true for every task. Tasks may be left undone once one has returned false.
pub fn all<T: Send>(tasks: impl Iterator<Item = T>, job: impl Fn(T) -> bool + Send + Sync) -> bool {
    #[cfg(not(target_arch = "wasm32"))]
    use rayon::iter::{IntoParallelIterator, ParallelIterator};

    #[cfg(not(target_arch = "wasm32"))]
    let tasks = tasks.collect::<Vec<_>>().into_par_iter();
    #[cfg(target_arch = "wasm32")]
    let mut tasks = tasks;
    tasks.all(job)
}

pub fn for_each<T: Send>(tasks: impl Iterator<Item = T>, job: impl Fn(T) + Send + Sync) {
    all(tasks, |task| {
        job(task);
        true
    });
}

/// Runs jobs that read a source, and stops at the first error. Native sources answer at once, so no thread is left
/// waiting for one.
pub async fn try_each<T: Send, F>(tasks: Vec<T>, job: impl Fn(T) -> F + Send + Sync) -> crate::Result<()>
where
    F: Future<Output = crate::Result<()>>,
{
    #[cfg(not(target_arch = "wasm32"))]
    {
        use rayon::iter::{IntoParallelIterator, ParallelIterator};
        tasks.into_par_iter().try_for_each(|task| pollster::block_on(job(task)))?;
    }
    #[cfg(target_arch = "wasm32")]
    for task in tasks {
        job(task).await?;
    }
    Ok(())
}

/// Runs `job` with the widest SIMD instructions that the processor has. Rust otherwise uses only those that every x86
/// processor has. The results are the same.
pub fn on_widest_vectors<T>(job: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512bw")]
        fn on_avx512<T>(job: impl FnOnce() -> T) -> T {
            job()
        }
        #[target_feature(enable = "avx2")]
        fn on_avx2<T>(job: impl FnOnce() -> T) -> T {
            job()
        }
        if is_x86_feature_detected!("avx512bw") {
            // SAFETY: the processor has the feature.
            return unsafe { on_avx512(job) };
        } else if is_x86_feature_detected!("avx2") {
            // SAFETY: likewise.
            return unsafe { on_avx2(job) };
        }
    }
    job()
}
