//! An engine that a program shares with the API: it submits replies of its own, and turns HTTP on and off.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{self, Runtime};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::worker::{self, Job, Update};
use super::{ApiError, Options, Server, answer_requests};
use crate::chat::ReplyDecoder;
use crate::{Engine, Error, Request, Result};

/// For the port to be free again. Only a request that is being tokenised holds it up.
const CLOSING_TIME: Duration = Duration::from_millis(200);

/// The engine's thread ends once every clone, [`Listening`] and receiver of updates is dropped.
#[derive(Clone)]
pub struct Service(Arc<Server>);

/// Dropping it closes the port and ends the open requests.
pub struct Listening {
    pub address: SocketAddr,
    runtime: Option<Runtime>,
}

impl Service {
    /// `reload` is called after a lost device.
    pub fn start(
        options: Options,
        engine: Engine,
        mut reload: impl FnMut() -> Result<Engine> + Send + 'static,
    ) -> Self {
        let (server, inbox) = Server::new(options);
        let (monitor, mut first) = (server.monitor.clone(), Some(engine));
        std::thread::spawn(move || worker::run(move || first.take().map_or_else(&mut reload, Ok), &inbox, &monitor));
        Self(Arc::new(server))
    }

    /// It takes none of the API's places. Dropping the receiver cancels it.
    pub fn submit(
        &self,
        request: Request,
        decoder: ReplyDecoder,
    ) -> UnboundedReceiver<(usize, Result<Update, ApiError>)> {
        let (updates, receiver) = unbounded_channel();
        // If the worker has gone, the updates end early.
        drop(self.0.jobs.send(Job { request, decoder, choice: 0, updates, place: None }));
        receiver
    }

    /// Why the engine cannot answer, while it is being loaded again.
    pub fn failure(&self) -> Option<String> {
        self.0.monitor.failure()
    }

    pub fn listen(&self, listener: TcpListener) -> Result<Listening> {
        let address = listener.local_addr().map_err(Error::io("the server"))?;
        let runtime = runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime = runtime.map_err(Error::io("the server"))?;
        runtime.spawn(answer_requests(listener, self.0.clone(), std::future::pending()));
        Ok(Listening { address, runtime: Some(runtime) })
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_timeout(CLOSING_TIME);
        }
    }
}
