//! A config that is part of the program.

use std::ops::Range;

use crate::config::CONFIG_FILE;
use crate::weights::checkpoint::{Checkpoint, Contents};
use crate::weights::source::{Bytes, Pending, Source};

impl Checkpoint {
    /// Makes a model of the shape in the text `config`, with no weights of its own: enough to inspect it.
    pub(crate) fn of_shape(name: &str, config: &'static str) -> Self {
        Self::new(name, Embedded(config.as_bytes()), Contents::Random { config_file: CONFIG_FILE.into(), layers: None })
    }
}

/// A random checkpoint reads nothing but its config.
struct Embedded(&'static [u8]);

impl Source for Embedded {
    fn length<'a>(&'a self, _: &'a str) -> Pending<'a, Option<u64>> {
        Box::pin(async move { Ok(Some(self.0.len() as u64)) })
    }

    fn read<'a>(&'a self, _: &'a str, range: Range<u64>) -> Pending<'a, Bytes> {
        Box::pin(async move { Ok(Box::new(&self.0[range.start as usize..range.end as usize]) as Bytes) })
    }

    fn names(&self) -> Pending<'_, Vec<String>> {
        Box::pin(async { Ok(vec![CONFIG_FILE.into()]) })
    }
}
