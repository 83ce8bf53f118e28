//! Runs a command alone, or as one rank of an MPI job.

use super::{ModelArgs, progress_bars};
use crate::{Checkpoint, Engine, EngineOptions, Gpu, Result};

/// Returns this process's place among the ranks on its machine, if a launcher started it beside others.
pub fn local_rank() -> Option<usize> {
    let number = |names: [&str; 2]| names.into_iter().find_map(|name| std::env::var(name).ok()?.parse::<usize>().ok());
    if number(["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])? <= 1 {
        return None;
    }
    Some(number(["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"]).unwrap_or(0))
}

pub fn is_split_over_ranks() -> bool {
    cfg!(feature = "mpi") && local_rank().is_some()
}

/// Runs a command that loads one model. In an MPI job only rank 0 does; the others run some layers of `checkpoint`
/// for it, with the LoRA adapters in the folders `adapters`.
#[cfg_attr(not(feature = "mpi"), expect(unused_variables))]
pub async fn run(
    model: &ModelArgs,
    checkpoint: impl Future<Output = Result<Checkpoint>>,
    adapters: &[String],
    command: impl Future<Output = Result<()>>,
) -> Result<()> {
    if local_rank().is_some() {
        #[cfg(feature = "mpi")]
        return ranks::run(model, checkpoint, adapters, command).await;
        #[cfg(not(feature = "mpi"))]
        log::warn!("this build lacks the `mpi` feature, so each rank runs the whole model");
    }
    command.await
}

/// Loads the model over the job's ranks if there is a job, and else over `gpus`.
pub async fn load(gpus: &[Gpu], checkpoint: &Checkpoint, options: &EngineOptions) -> Result<Engine> {
    #[cfg(feature = "mpi")]
    if let [gpu] = gpus
        && is_split_over_ranks()
    {
        return ranks::load(gpu, checkpoint, options).await;
    }
    Engine::load_split(gpus, checkpoint, options, &mut progress_bars()).await
}

#[cfg(feature = "mpi")]
mod ranks {
    use std::process::ExitCode;
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;
    use crate::Error;
    use crate::cli::advice::with_advice;
    use crate::cli::exit_with;
    use crate::cli::model::open_adapters;
    use crate::runtime::mpi::{MpiJob, RankStage, load_root};
    use crate::runtime::terminal::note;

    static HAS_BEGUN_LOADING: AtomicBool = AtomicBool::new(false);
    static HAS_LOADED: AtomicBool = AtomicBool::new(false);

    pub async fn run(
        model: &ModelArgs,
        checkpoint: impl Future<Output = Result<Checkpoint>>,
        adapters: &[String],
        command: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let job = MpiJob::join()?;
        if job.is_root() {
            if let Err(error) = command.await {
                end_job(error);
            }
            if !HAS_LOADED.load(Ordering::Relaxed) {
                end_job(Error::Device("the job was stopped before its model had loaded".into()));
            }
        } else if let Err(error) = run_stage(&job, model, checkpoint, adapters).await {
            end_job(Error::Device(format!("rank {}: {}", job.rank(), with_advice(&error))));
        }
        job.finish();
        Ok(())
    }

    pub async fn load(gpu: &Gpu, checkpoint: &Checkpoint, options: &EngineOptions) -> Result<Engine> {
        if HAS_BEGUN_LOADING.swap(true, Ordering::Relaxed) {
            end_job(Error::Device("a model that is split over ranks cannot be loaded again; restart the job".into()));
        }
        let engine = load_root(gpu, checkpoint, options, &mut progress_bars()).await?;
        HAS_LOADED.store(true, Ordering::Relaxed);
        Ok(engine)
    }

    async fn run_stage(
        job: &MpiJob,
        model: &ModelArgs,
        checkpoint: impl Future<Output = Result<Checkpoint>>,
        adapters: &[String],
    ) -> Result<()> {
        let (checkpoint, adapters) = (checkpoint.await?, open_adapters(adapters).await?);
        let stage = RankStage::load(model.gpu().await?, &checkpoint, &adapters).await?;
        note(format_args!("rank {} (process {}) has {}", job.rank(), std::process::id(), stage.part));
        stage.run().await
    }

    /// Reports `error` and exits at once, which makes the launcher end the other ranks.
    fn end_job(error: Error) -> ! {
        let is_failure = exit_with(Err(error)) != ExitCode::SUCCESS;
        std::process::exit(is_failure.into())
    }
}
