//! Whether the program is one rank of an MPI job.

use super::{ModelArgs, progress_bars};
use crate::{Checkpoint, Engine, EngineOptions, Gpu, Result};

/// Its place among the ranks on its machine, if a launcher started it beside others.
pub fn local_rank() -> Option<usize> {
    let number = |names: [&str; 2]| names.into_iter().find_map(|name| std::env::var(name).ok()?.parse::<usize>().ok());
    number(["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"]).filter(|ranks| *ranks > 1)?;
    Some(number(["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"]).unwrap_or(0))
}

pub fn is_split_over_ranks() -> bool {
    cfg!(feature = "mpi") && local_rank().is_some()
}

/// Runs a command that loads one model, with the adapters in these folders.
#[cfg_attr(not(feature = "mpi"), expect(unused_variables))]
pub async fn run(
    model: &ModelArgs,
    checkpoint: impl Future<Output = Result<Checkpoint>>,
    adapters: &[String],
    command: impl Future<Output = Result<()>>,
) -> Result<()> {
    if local_rank().is_some() {
        #[cfg(feature = "mpi")]
        return super::ranks::run(
            model,
            async { Ok((checkpoint.await?, super::model::open_adapters(adapters).await?)) },
            command,
        )
        .await;
        #[cfg(not(feature = "mpi"))]
        log::warn!("this build lacks the `mpi` feature, so each rank runs the whole model");
    }
    command.await
}

/// Over the job's ranks if there is one, and else over `gpus`.
pub async fn load(gpus: &[Gpu], checkpoint: &Checkpoint, options: &EngineOptions) -> Result<Engine> {
    #[cfg(feature = "mpi")]
    if let ([own], true) = (gpus, is_split_over_ranks()) {
        return super::ranks::load(own, checkpoint, options, &mut progress_bars()).await;
    }
    Engine::load_split(gpus, checkpoint, options, &mut progress_bars()).await
}
