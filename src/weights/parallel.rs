//! Spreads work over the cores, where there are threads.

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

/// For jobs that read a source. Native sources answer at once, so no thread is left waiting for one.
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
