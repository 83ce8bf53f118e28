//! A model that is on the GPU, with its text side.

use std::sync::Arc;

use super::TextModel;
use crate::embedding::Preprocessor;
use crate::runtime::worker::{JobError, PoolingWorker, Worker, WorkerStats};
use crate::{Error, Result};

pub enum Loaded {
    Generator(Generator),
    /// An embedding model or a cross-encoder.
    Pooling(Box<Preprocessor>, PoolingWorker),
}

#[derive(Clone)]
pub struct Generator {
    pub text: Arc<TextModel>,
    pub worker: Worker,
}

impl Loaded {
    pub fn generator(&self) -> Result<&Generator> {
        let Self::Generator(generator) = self else { return Err(Error::request("this model generates no text")) };
        Ok(generator)
    }

    pub fn pooling(&self) -> Result<(&Preprocessor, &PoolingWorker)> {
        let Self::Pooling(preprocessor, worker) = self else { return Err(Error::request("this model only generates")) };
        Ok((preprocessor, worker))
    }

    /// Returns the longest input in tokens, or why the model cannot answer now.
    pub fn context(&self) -> Result<usize, JobError> {
        match self {
            Self::Generator(generator) => Ok(generator.worker.limits()?.context),
            Self::Pooling(preprocessor, _) => Ok(preprocessor.shape.context),
        }
    }

    pub fn stats(&self) -> WorkerStats {
        match self {
            Self::Generator(generator) => generator.worker.stats(),
            Self::Pooling(_, worker) => worker.stats(),
        }
    }
}
