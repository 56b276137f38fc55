//! Sends an answer as it is computed, and fills every silence with something that clients skip.

use std::time::Duration;

use axum::{
    Json,
    body::Body,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokio::{
    sync::mpsc::UnboundedReceiver,
    time::{Instant, timeout_at},
};

use super::{transcript::Transcript, worker::News};
use crate::{error::Error, question::Refusal};

/// A stream's status waits so long for an error that it could still carry.
const STREAM_DELAY: Duration = Duration::from_secs(1);

/// Dropping it, as the loss of the connection does, cancels the request.
struct Delivery {
    transcript: Transcript,
    news: UnboundedReceiver<News>,
    keep_alive: Duration,
    is_over: bool,
}

pub async fn respond(
    transcript: Transcript,
    news: UnboundedReceiver<News>,
    keep_alive: Duration,
) -> Result<Response, Refusal> {
    let streams = transcript.streams();
    let mut delivery = Delivery { transcript, news, keep_alive, is_over: false };
    let mut first = delivery.framed(delivery.transcript.opening());
    first += &delivery.next(if streams { STREAM_DELAY.min(keep_alive) } else { keep_alive }).await?;
    let body = if delivery.is_over {
        Body::from(first)
    } else {
        Body::from_stream(stream::iter([Ok(first)]).chain(stream::unfold(delivery, Delivery::further)))
    };
    let kind = if streams { "text/event-stream" } else { "application/json" };
    Ok(([(header::CONTENT_TYPE, kind), (header::CACHE_CONTROL, "no-cache")], body).into_response())
}

impl Delivery {
    fn framed(&self, objects: Vec<Value>) -> String {
        let frame = |object: &Value| match self.transcript.streams() {
            true => format!("data: {object}\n\n"),
            false => object.to_string(),
        };
        objects.iter().map(frame).collect()
    }

    /// What to send next, within so long.
    async fn next(&mut self, patience: Duration) -> Result<String, Refusal> {
        let deadline = Instant::now() + patience;
        let streams = self.transcript.streams();
        while let Ok(news) = timeout_at(deadline, self.news.recv()).await {
            match news.ok_or(Error::Interrupted)? {
                News::Choices(choices) => self.transcript.add_choices(choices),
                News::Pieces(pieces) => match self.transcript.add_pieces(pieces) {
                    chunks if chunks.is_empty() => {}
                    chunks => return Ok(self.framed(chunks)),
                },
                News::Finished(report) => {
                    let objects = self.transcript.finish(&*report?);
                    self.is_over = true;
                    return Ok(self.framed(objects) + if streams { "data: [DONE]\n\n" } else { "" });
                }
            }
        }
        // JSON may start with any number of blanks.
        Ok(if streams { ": keep-alive\n\n" } else { "\n" }.into())
    }

    /// Once the status is sent, a stream can still hold an error. A whole answer can only break off,
    /// or a client would take the error object for one.
    async fn further(mut self) -> Option<(std::io::Result<String>, Self)> {
        if self.is_over {
            return None;
        }
        let text = self.next(self.keep_alive).await.or_else(|refusal| {
            self.is_over = true;
            if self.transcript.streams() {
                return Ok(self.framed(vec![refusal.object()]));
            }
            tracing::warn!("an answer broke off: {}", refusal.object()["error"]["message"]);
            Err(std::io::ErrorKind::Other.into())
        });
        Some((text, self))
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let advice = match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some([(header::RETRY_AFTER, "5")]),
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            _ => None,
        };
        (self.status, advice, Json(self.object())).into_response()
    }
}
