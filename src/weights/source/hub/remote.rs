//! Files on the hub that are read where they are, a range at a time. This is how a GGUF model's header is read before
//! the model is downloaded.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::ops::Range;

use super::client::Client;
use super::fetch::find_all;
use super::names::{Hash, ModelId, Revision};
use super::retry::Failure;
use super::settings::Settings;
use crate::error::Error;
use crate::weights::source::{Bytes, Pending, Source};

/// Reading blocks the calling thread, as a download does.
pub struct RemoteFiles {
    settings: Settings,
    id: ModelId,
    commit: Hash,
    lengths: BTreeMap<String, u64>,
}

impl RemoteFiles {
    pub fn find(client: &Client, commit: &Hash, files: &[String]) -> Result<Self, Failure> {
        let mut lengths = BTreeMap::new();
        for (file, remote) in find_all(client, commit, files)? {
            let unknown = || Error::Hub(format!("{} does not say how long {file} is", client.host()));
            lengths.insert(file.into(), remote.bytes.ok_or_else(unknown)?);
        }
        Ok(Self { settings: client.settings.clone(), id: client.id.clone(), commit: commit.clone(), lengths })
    }

    fn read_range(&self, file: &str, range: Range<u64>) -> Result<Vec<u8>, Failure> {
        let revision = Revision::main();
        let client = Client::new(&self.settings, &self.id, &revision, &|_| {});
        client.retrying(|| {
            // The rest of the answer is dropped with its connection.
            let mut transfer = client.get(&self.commit, file, range.start)?;
            let mut bytes = vec![0; (range.end - range.start) as usize];
            let unwanted = &mut transfer.body.by_ref().take(range.start - transfer.start);
            let outcome = io::copy(unwanted, &mut io::sink()).and_then(|_| transfer.body.read_exact(&mut bytes));
            outcome.map(|()| bytes).map_err(|cause| client.interruption(file, cause))
        })
    }
}

impl Source for RemoteFiles {
    fn length<'a>(&'a self, file: &'a str) -> Pending<'a, Option<u64>> {
        Box::pin(async move { Ok(self.lengths.get(file).copied()) })
    }

    fn read<'a>(&'a self, file: &'a str, range: Range<u64>) -> Pending<'a, Bytes> {
        Box::pin(async move { Ok(Box::new(self.read_range(file, range)?) as Bytes) })
    }

    fn names(&self) -> Pending<'_, Vec<String>> {
        Box::pin(async { Ok(self.lengths.keys().cloned().collect()) })
    }
}
