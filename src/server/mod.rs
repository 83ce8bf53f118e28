//! The HTTP server for OpenAI's and Anthropic's APIs.
//!
//! A request passes through these modules in turn: `connection` accepts it, `access` checks its host, origin and key,
//! `body` receives it, `endpoints` has [`crate::protocol`] parse it, `batch` makes the engine's jobs for it, and
//! `generation` submits them to the [`Worker`] and sends the response. `request_log` then writes one line about it.

mod access;
mod batch;
mod body;
mod connection;
mod endpoints;
mod error;
mod generation;
mod metrics;
mod model;
mod request_log;
mod routes;
#[cfg(test)]
mod tests;

use std::net::TcpListener;
use std::sync::{Arc, OnceLock};

pub use access::Access;
pub use model::Model;
use tokio::runtime::{self, Runtime};
use tokio::sync::Semaphore;

use self::body::BodyLimits;
use self::metrics::Metrics;
use crate::protocol::responses::ItemStore;
use crate::runtime::worker::Worker;
use crate::{Error, Result};

/// Templates, tokenizers and schema compilers recurse, so their threads get as large a stack as a main thread has.
const STACK_BYTES: usize = 8 << 20;

pub struct Options {
    pub model: Model,
    pub access: Access,
    /// How many replies may wait, besides those in the engine's batch.
    pub max_queue: usize,
    pub max_body_bytes: usize,
    /// Writes the line about each request.
    pub log: fn(&str),
}

/// What all requests share.
pub struct Server {
    options: Options,
    worker: Worker,
    /// The queue's size follows that of the batch, which is known only once the model has loaded.
    queue: OnceLock<Queue>,
    body_limits: BodyLimits,
    /// Each tenant has its own, so that none can read or displace another's items.
    item_stores: Vec<ItemStore>,
    metrics: Metrics,
}

/// The replies that run or wait.
struct Queue {
    capacity: usize,
    /// Each reply holds a permit from its admission to its end.
    permits: Arc<Semaphore>,
}

impl Server {
    /// The server's replies are jobs of `worker`, which its owner may use too.
    pub fn new(options: Options, worker: Worker) -> Arc<Self> {
        Arc::new(Self {
            worker,
            queue: OnceLock::new(),
            body_limits: BodyLimits::new(options.max_body_bytes),
            item_stores: (0..options.access.tenants()).map(|_| ItemStore::default()).collect(),
            metrics: Metrics::new(),
            options,
        })
    }

    fn queue(&self, max_sequences: usize) -> &Queue {
        let capacity = max_sequences + self.options.max_queue;
        self.queue.get_or_init(|| Queue { capacity, permits: Arc::new(Semaphore::new(capacity)) })
    }
}

/// Serves until `shutdown`, and then until the open requests are done. `load` is called again after a lost device; only
/// its first failure ends the server.
#[cfg(any(feature = "server", test))]
pub fn serve(
    listener: TcpListener,
    options: Options,
    load: impl FnMut() -> Result<crate::Engine> + Send + 'static,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> Result<()> {
    let (worker, engine_thread) = Worker::start(load)?;
    let (report, mut engine_outcome) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || report.send(engine_thread.join()));

    let server = Server::new(options, worker.clone());
    new_runtime(runtime::Builder::new_multi_thread())?.block_on(async {
        tokio::select! {
            served = connection::serve(listener, routes::router(server), shutdown) => served.map_err(Error::io("the server")),
            Ok(Ok(Err(error))) = &mut engine_outcome => Err(error),
        }
    })?;
    // A driver may crash if the process exits under it, but a model that is loading is not worth waiting for.
    let is_loaded = worker.limits().is_ok();
    drop(worker);
    if is_loaded && !engine_outcome.is_terminated() {
        drop(engine_outcome.blocking_recv());
    }
    Ok(())
}

fn new_runtime(mut builder: runtime::Builder) -> Result<Runtime> {
    builder.enable_all().thread_stack_size(STACK_BYTES).build().map_err(Error::io("the server"))
}

/// A server that runs in the background. Dropping this closes its port and ends the open requests.
#[cfg(feature = "desktop")]
pub struct Listening {
    pub address: std::net::SocketAddr,
    runtime: Option<Runtime>,
}

#[cfg(feature = "desktop")]
impl Listening {
    pub fn start(server: &Arc<Server>, listener: TcpListener) -> Result<Self> {
        let address = listener.local_addr().map_err(Error::io("the server"))?;
        let mut builder = runtime::Builder::new_multi_thread();
        builder.worker_threads(1);
        let runtime = new_runtime(builder)?;
        runtime.spawn(connection::serve(listener, routes::router(server.clone()), std::future::pending()));
        Ok(Self { address, runtime: Some(runtime) })
    }
}

#[cfg(feature = "desktop")]
impl Drop for Listening {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            // This waits for the port to be free again. Only a request that is being tokenised holds it up.
            runtime.shutdown_timeout(std::time::Duration::from_millis(200));
        }
    }
}
