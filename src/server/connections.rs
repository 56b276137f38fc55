//! Accepts connections, and drops those whose clients neither speak nor listen.

use std::{
    collections::VecDeque,
    io,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use axum::Router;
use futures_util::future::{Either, select};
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
/// Beyond so many that have sent no request, the oldest is dropped: the engine needs files too.
const MAX_SILENT: usize = 128;
/// For the last words to reach clients when the server stops.
const FAREWELL: Duration = Duration::from_secs(2);

/// Serves until `stop`. `patience` is how long a client may stall.
pub async fn serve(socket: TcpListener, router: Router, patience: Duration, stop: impl Future) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT.min(patience));
    let shutdown = GracefulShutdown::new();
    let mut silent = VecDeque::<(AbortHandle, Arc<AtomicBool>)>::new();
    let mut stop = pin!(stop);
    while let Either::Right((accepted, _)) = select(stop.as_mut(), pin!(socket.accept())).await {
        silent.retain(|(task, has_spoken)| !task.is_finished() && !has_spoken.load(Relaxed));
        if silent.len() >= MAX_SILENT || accepted.is_err() {
            silent.pop_front().inspect(|(task, _)| task.abort());
        }
        let Ok((stream, _)) = accepted else {
            // Most likely there are no file handles left.
            sleep(Duration::from_millis(10)).await;
            continue;
        };
        stream.set_nodelay(true).ok();
        let has_spoken = Arc::new(AtomicBool::new(false));
        let routes = TowerToHyperService::new(router.clone());
        let heard = has_spoken.clone();
        let service = service_fn(move |request| {
            heard.store(true, Relaxed);
            routes.call(request)
        });
        let stream = TokioIo::new(Impatient { stream, patience, stalled: None });
        let task = tokio::spawn(shutdown.watch(http.serve_connection(stream, service)));
        silent.push_back((task.abort_handle(), has_spoken));
        // Lets a client that has spoken be heard before more are accepted.
        tokio::task::yield_now().await;
    }
    silent.iter().filter(|(_, has_spoken)| !has_spoken.load(Relaxed)).for_each(|(task, _)| task.abort());
    timeout(FAREWELL, shutdown.shutdown()).await.ok();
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
