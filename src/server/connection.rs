//! Accepts connections, and closes those that are idle, stalled or half-open, so that none can hold the server up.

use std::io;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{Sleep, sleep, timeout};

/// A connection may take this long to send the head of a request, from its opening or from its last response.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// A client may leave its response unread for this long.
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);
/// A client that waits for a whole reply sends nothing, so only TCP's probes can find out that its machine has gone.
const TCP_KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(5));
/// When connections are told to close, a new one has this long to deliver its first request.
const FIRST_REQUEST_GRACE: Duration = Duration::from_secs(1);
/// The pause after a connection could not be accepted.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Serves until `shutdown`, and then until the open requests are done.
pub async fn serve(
    listener: std::net::TcpListener,
    router: Router,
    shutdown: impl Future<Output = ()>,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    // A message on this channel tells the connections that exist then to close once they have no open request.
    let close_idle = watch::Sender::new(());
    let mut shutdown = pin!(shutdown);
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = &mut shutdown => break,
        };
        match accepted {
            Ok((stream, _)) => drop(tokio::spawn(serve_connection(stream, router.clone(), close_idle.subscribe()))),
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            // The process has probably run out of file descriptors, and idle connections are the ones to give theirs.
            Err(_) => {
                close_idle.send_replace(());
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }
    drop(listener);
    close_idle.send_replace(());
    close_idle.closed().await;
    Ok(())
}

async fn serve_connection(stream: TcpStream, router: Router, mut close_idle: watch::Receiver<()>) {
    // A token should not wait for the next one to fill a packet. Both calls fail only if the client has gone already.
    drop(stream.set_nodelay(true));
    drop(SockRef::from(&stream).set_tcp_keepalive(&TCP_KEEPALIVE));

    let has_had_request = AtomicBool::new(false);
    let router = TowerToHyperService::new(router);
    let service = service_fn(|request| {
        has_had_request.store(true, Ordering::Relaxed);
        router.call(request)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(WriteTimeout { stream, stall: None }), service));

    // An error of a connection concerns only its client.
    tokio::select! {
        _ = connection.as_mut() => return,
        _ = close_idle.changed() => {}
    }
    // hyper would wait for the rest of a request's head that has begun to arrive.
    if !has_had_request.load(Ordering::Relaxed) {
        let has_ended = timeout(FIRST_REQUEST_GRACE, connection.as_mut()).await.is_ok();
        if has_ended || !has_had_request.load(Ordering::Relaxed) {
            return;
        }
    }
    connection.as_mut().graceful_shutdown();
    drop(connection.await);
}

/// A stream whose writes fail once they have made no progress for [`WRITE_TIMEOUT`].
struct WriteTimeout {
    stream: TcpStream,
    /// This runs while a write waits.
    stall: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for WriteTimeout {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for WriteTimeout {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if let Poll::Ready(written) = Pin::new(&mut self.stream).poll_write(context, bytes) {
            self.stall = None;
            return Poll::Ready(written);
        }
        ready!(self.stall.get_or_insert_with(|| Box::pin(sleep(WRITE_TIMEOUT))).as_mut().poll(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
