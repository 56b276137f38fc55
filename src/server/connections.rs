//! Accepts connections, and drops those whose clients neither speak nor listen.

use std::{
    io,
    pin::{Pin, pin},
    sync::{Arc, Mutex, PoisonError},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use axum::Router;
use futures_util::{
    TryFutureExt,
    future::{Either, select},
};
use http_body_util::BodyExt;
use hyper::{
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::GracefulShutdown,
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpListener, TcpStream},
    task::AbortHandle,
    time::{Sleep, sleep, timeout},
};

/// For a request's head, and so also between two requests.
const HEAD_TIMEOUT: Duration = Duration::from_secs(15);
/// A client may open all of its connections before it writes to any.
const GRACE: Duration = Duration::from_secs(1);
pub const MAX_CONNECTIONS: usize = 4096;
const RETRY: Duration = Duration::from_millis(10);
/// For the last words to reach clients when the server stops.
const FAREWELL: Duration = Duration::from_secs(2);

/// Serves until `stop`. `patience` is how long a client may stall.
pub async fn serve(socket: TcpListener, router: Router, patience: Duration, stop: impl Future) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT.min(patience));
    let shutdown = GracefulShutdown::new();
    let mut open = Vec::new();
    let mut stop = pin!(stop);
    loop {
        let stream = match select(stop.as_mut(), pin!(admit(&socket, &mut open))).await {
            Either::Left(_) => break,
            Either::Right((stream, _)) => stream,
        };
        stream.set_nodelay(true).ok();
        let idle_since = IdleSince(Arc::new(Mutex::new(Some(Instant::now()))));
        let routes = TowerToHyperService::new(router.clone());
        let shared = idle_since.clone();
        let service = service_fn(move |request| {
            let busy = Busy::new(shared.clone());
            routes.call(request).map_ok(|response| response.map(|body| body.map_err(busy.held())))
        });
        let stream = TokioIo::new(Impatient { stream, patience, stalled: None });
        let task = tokio::spawn(shutdown.watch(http.serve_connection(stream, service)));
        open.push(Connection { task: task.abort_handle(), idle_since });
        // Lets a client that has spoken be heard before more are accepted.
        tokio::task::yield_now().await;
    }
    let is_silent =
        |connection: &&Connection| connection.idle_since.get().is_some_and(|since| since.elapsed() > GRACE);
    open.iter().filter(is_silent).for_each(|connection| connection.task.abort());
    timeout(FAREWELL, shutdown.shutdown()).await.ok();
}

/// The next client, once there is room. The connection that has been idle longest makes it.
async fn admit(socket: &TcpListener, open: &mut Vec<Connection>) -> TcpStream {
    loop {
        open.retain(|connection| !connection.task.is_finished());
        if open.len() < most_connections() {
            if let Ok((stream, _)) = socket.accept().await {
                return stream;
            }
        } else if let Some((since, task)) = longest_idle(open)
            && since.elapsed() > GRACE
        {
            task.abort();
            tokio::task::yield_now().await;
            continue;
        }
        sleep(RETRY).await;
    }
}

fn longest_idle(open: &[Connection]) -> Option<(Instant, &AbortHandle)> {
    let idle = open.iter().filter_map(|connection| Some((connection.idle_since.get()?, &connection.task)));
    idle.min_by_key(|(since, _)| *since)
}

/// Half of the file handles, since the engine needs some too.
fn most_connections() -> usize {
    #[cfg(unix)]
    {
        let mut handles = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the call only fills what it is given.
        if unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut handles) } == 0 {
            return (handles.rlim_cur / 2).min(MAX_CONNECTIONS as _) as usize;
        }
    }
    MAX_CONNECTIONS
}

struct Connection {
    task: AbortHandle,
    idle_since: IdleSince,
}

/// Nothing while a request is being answered.
#[derive(Clone)]
struct IdleSince(Arc<Mutex<Option<Instant>>>);

impl IdleSince {
    fn get(&self) -> Option<Instant> {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn set(&self, since: Option<Instant>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = since;
    }
}

/// Lives from a request's head to the end of its answer.
struct Busy(IdleSince);

impl Busy {
    fn new(idle_since: IdleSince) -> Self {
        idle_since.set(None);
        Self(idle_since)
    }

    /// A function that changes nothing, for a body to own.
    fn held<T>(self) -> impl FnMut(T) -> T {
        move |value| {
            let _owned = &self;
            value
        }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.set(Some(Instant::now()));
    }
}

/// A stream whose writes fail once the client has taken nothing for a while.
struct Impatient {
    stream: TcpStream,
    patience: Duration,
    stalled: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for Impatient {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Impatient {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(context, bytes);
        if written.is_ready() {
            self.stalled = None;
            return written;
        }
        let patience = self.patience;
        let deadline = self.stalled.get_or_insert_with(|| Box::pin(sleep(patience)));
        deadline.as_mut().poll(context).map(|()| Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
