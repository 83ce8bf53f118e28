//! The HTTP server for OpenAI's, Anthropic's and Ollama's APIs.
//!
//! A request passes through these modules in turn: `connection` accepts it, `access` checks its host, origin and key,
//! `body` receives it, `choice` finds its model, and `call` has the [`Pool`] load that. For replies, `endpoints` has
//! [`crate::protocol`] parse it, `batch` makes the engine's jobs for it, and `generation` submits them and sends the
//! response. `pooling` does all that for embeddings and reranking. `request_log` then writes one line about it.

mod access;
#[cfg(feature = "desktop")]
mod background;
mod batch;
mod body;
mod call;
mod choice;
mod connection;
mod endpoints;
mod error;
mod generation;
mod listing;
mod metrics;
mod pooling;
mod request_log;
mod routes;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

pub use access::Access;
use axum::response::{IntoResponse, Response};
#[cfg(feature = "desktop")]
pub use background::Listening;
use tokio::runtime::{self, Runtime};
use tokio::sync::{Semaphore, watch};

use self::body::BodyLimits;
use self::metrics::Metrics;
use crate::protocol::responses::ItemStore;
use crate::runtime::pool::Pool;
use crate::runtime::worker::{STACK_BYTES, locked};
use crate::{Error, Result};

pub struct Options {
    pub access: Access,
    /// Whether the server is for one model, which is loaded at once. Unless that has LoRA adapters, it also answers to
    /// any name, since many clients have one built in.
    pub has_one_model: bool,
    /// How many replies may wait for each model, besides those in its batch.
    pub max_queue: usize,
    pub max_body_bytes: usize,
    /// Writes the line about each request.
    pub log: fn(&str),
}

/// What all requests share.
struct Server {
    options: Options,
    pool: Pool,
    /// Each model has a queue, whose size follows that of its batch.
    queues: Mutex<HashMap<String, Queue>>,
    body_limits: BodyLimits,
    /// Each tenant has its own, so that none can read or displace another's items.
    item_stores: Vec<ItemStore>,
    metrics: Metrics,
    is_preloading: AtomicBool,
    /// Setting this ends the open replies with an error.
    is_stopped: watch::Sender<bool>,
}

/// The replies that run or wait.
#[derive(Clone)]
struct Queue {
    capacity: usize,
    /// Each reply holds a permit from its admission to its end.
    permits: Arc<Semaphore>,
}

impl Server {
    fn new(options: Options, pool: Pool) -> Arc<Self> {
        Arc::new(Self {
            pool,
            queues: Mutex::default(),
            body_limits: BodyLimits::new(options.max_body_bytes),
            item_stores: (0..options.access.tenants()).map(|_| ItemStore::default()).collect(),
            metrics: Metrics::new(),
            is_preloading: options.has_one_model.into(),
            is_stopped: watch::Sender::new(false),
            options,
        })
    }

    fn queue(&self, model: &str, running: usize) -> Queue {
        let capacity = running + self.options.max_queue;
        let new = || Queue { capacity, permits: Arc::new(Semaphore::new(capacity)) };
        locked(&self.queues).entry(model.into()).or_insert_with(new).clone()
    }

    /// Serves until `shutdown`, and then until the open requests are done. It fails if its one model cannot be loaded.
    async fn run(self: Arc<Self>, listener: std::net::TcpListener, shutdown: impl Future<Output = ()>) -> Result<()> {
        let preload = async {
            for offer in self.pool.loader().offers(false).iter().filter(|_| self.options.has_one_model) {
                self.pool.lease(&offer.name, None).await?;
            }
            self.is_preloading.store(false, std::sync::atomic::Ordering::Relaxed);
            Ok::<_, crate::runtime::worker::JobError>(())
        };
        tokio::select! {
            served = connection::serve(listener, routes::router(self.clone()), shutdown) => served.map_err(Error::io("the server")),
            Err(error) = preload => Err(Error::Device(error.to_string())),
        }
    }
}

/// Serves the models of `pool` until `shutdown`, and then until the open requests are done.
#[cfg(any(feature = "server", test))]
pub fn serve(
    listener: std::net::TcpListener,
    options: Options,
    pool: Pool,
    shutdown: impl Future<Output = ()>,
) -> Result<()> {
    let server = Server::new(options, pool);
    new_runtime(runtime::Builder::new_multi_thread())?.block_on(server.clone().run(listener, shutdown))
}

/// Templates, tokenizers and schema compilers recurse, so their threads get as large a stack as a main thread has.
fn new_runtime(mut builder: runtime::Builder) -> Result<Runtime> {
    builder.enable_all().thread_stack_size(STACK_BYTES).build().map_err(Error::io("the server"))
}

fn json_response(body: String) -> Response {
    ([(axum::http::header::CONTENT_TYPE, "application/json")], body).into_response()
}
