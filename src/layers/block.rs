//! A transformer's layer.

use super::{Layer, Pass};
use crate::Result;
use crate::kernels::{Crossing, Tensor};

/// Two halves, each of which adds to the stream. The second treats each row by itself.
pub struct Block {
    pub attention: Box<dyn Layer>,
    pub feed_forward: Box<dyn Layer>,
}

impl Layer for Block {
    fn record(&self, pass: &mut Pass, stream: &Tensor) -> Result<()> {
        self.attention.record(pass, stream)?;
        self.feed_forward.record(pass, stream)
    }

    fn crossings(&self, pass: &mut Pass, stream: &Tensor) -> Result<Vec<Crossing>> {
        self.attention.crossings(pass, stream)
    }

    fn record_cache(&self, pass: &mut Pass, stream: &Tensor) -> Result<()> {
        self.attention.record_cache(pass, stream)
    }

    fn as_block(&self) -> Option<&Self> {
        Some(self)
    }
}
