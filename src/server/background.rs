//! A server beside another front end, for a model that the other has loaded.

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use tokio::runtime::{self, Runtime};

use super::{Options, Server, new_runtime};
use crate::protocol::ollama::KeepAlive;
use crate::runtime::pool::{Generator, Loaded, Loader, Offer, Plan, Pool};
use crate::{Error, Result};

/// Open requests have this long to send their last event.
const CLOSING_TIME: Duration = Duration::from_millis(300);

/// A server that runs in the background. Dropping this closes its port, and ends the open requests with an error.
pub struct Listening {
    pub address: SocketAddr,
    server: Arc<Server>,
    /// This hangs up once the last connection is closed.
    closed: mpsc::Receiver<()>,
    runtime: Option<Runtime>,
}

struct LoadedModel(Arc<Offer>, Generator);

impl Loader for LoadedModel {
    fn offers(&self, _: bool) -> Vec<Arc<Offer>> {
        vec![self.0.clone()]
    }

    fn budget(&self) -> Result<u64> {
        Ok(u64::MAX)
    }

    fn plan(&self, _: &str, _: u64) -> Result<Plan> {
        let (bytes, model) = (self.0.description.weight_bytes, Loaded::Generator(self.1.clone()));
        Ok(Plan { bytes, keep_alive: KeepAlive::Forever, load: Box::new(|| Ok((model, None))) })
    }

    fn explain(&self, error: &Error) -> String {
        error.to_string()
    }
}

impl Listening {
    /// The server's replies are jobs of the model's worker, which its owner may use too.
    pub fn start(listener: TcpListener, options: Options, offer: Arc<Offer>, model: Generator) -> Result<Self> {
        let address = listener.local_addr().map_err(Error::io("the server"))?;
        let server = Server::new(options, Pool::new(LoadedModel(offer, model), 1)?);
        let mut builder = runtime::Builder::new_multi_thread();
        builder.worker_threads(1);
        let (runtime, (open, closed)) = (new_runtime(builder)?, mpsc::channel());
        let mut is_stopped = server.is_stopped.subscribe();
        let serving = server.clone().run(listener, async move { drop(is_stopped.wait_for(|it| *it).await) });
        runtime.spawn(async move { drop((serving.await, open)) });
        Ok(Self { address, server, closed, runtime: Some(runtime) })
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.server.is_stopped.send_replace(true);
        _ = self.closed.recv_timeout(CLOSING_TIME);
        if let Some(runtime) = self.runtime.take() {
            // Only a request that is being tokenised holds this up.
            runtime.shutdown_timeout(CLOSING_TIME);
        }
    }
}
