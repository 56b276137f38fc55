//! Sends an answer as it is computed, and fills every silence with something that clients skip.

use std::{sync::Arc, time::Duration};

use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokio::{
    sync::{OwnedSemaphorePermit, mpsc::UnboundedReceiver},
    time::{Instant, timeout_at},
};

use super::{
    apis::{Api, Writer},
    record::Record,
    worker::News,
};
use crate::{engine::Report, error::Error, question::Refusal, text::Piece};

/// A stream's status waits so long for an error that it could still carry.
const STREAM_DELAY: Duration = Duration::from_secs(1);

/// How one request is answered.
pub struct Manner {
    pub api: Api,
    pub writer: Box<dyn Writer>,
    pub streams: bool,
    pub most_calls: usize,
}

/// Dropping it, as the loss of the connection does, cancels the request.
pub struct Delivery {
    pub manner: Manner,
    pub news: UnboundedReceiver<(usize, News)>,
    pub keep_alive: Duration,
    pub record: Arc<Record>,
    /// For each of the request's answers: the calls that it has made, and its report.
    pub answers: Vec<(usize, Option<Report>)>,
    pub is_over: bool,
    pub _place: Arc<OwnedSemaphorePermit>,
}

impl Delivery {
    pub async fn respond(mut self) -> Result<Response, Refusal> {
        let Manner { api, streams, .. } = self.manner;
        let opening = self.manner.writer.opening();
        let mut first = self.framed(&opening);
        first +=
            &self.next(if streams { STREAM_DELAY.min(self.keep_alive) } else { self.keep_alive }).await?;
        let body = if self.is_over {
            Body::from(first)
        } else {
            Body::from_stream(stream::iter([Ok(first)]).chain(stream::unfold(self, Self::further)))
        };
        let kind = if streams { api.stream_type() } else { "application/json" };
        Ok(([(header::CONTENT_TYPE, kind), (header::CACHE_CONTROL, "no-cache")], body).into_response())
    }

    /// Nothing, unless it streams.
    fn framed(&self, objects: &[Value]) -> String {
        objects.iter().filter(|_| self.manner.streams).map(|object| self.manner.api.frame(object)).collect()
    }

    /// What to send next, within so long.
    async fn next(&mut self, patience: Duration) -> Result<String, Refusal> {
        let deadline = Instant::now() + patience;
        while let Ok(news) = timeout_at(deadline, self.news.recv()).await {
            let (index, news) = news.ok_or(Error::Interrupted)?;
            match self.hear(index, news)? {
                text if text.is_empty() => {}
                text => return Ok(text),
            }
        }
        let Manner { api, streams, writer, .. } = &mut self.manner;
        // JSON may start with any number of blanks.
        Ok(if *streams {
            writer.heartbeat().map_or(api.filler().into(), |event| api.frame(&event))
        } else {
            "\n".into()
        })
    }

    fn hear(&mut self, index: usize, news: News) -> Result<String, Refusal> {
        let Manner { api, streams, writer, most_calls } = &mut self.manner;
        let mut objects = Vec::new();
        match news {
            News::Choices(choices) => writer.add_choices(index, choices),
            News::Embedding(vector) => writer.add_embedding(index, vector),
            News::Pieces(pieces) => {
                for mut piece in pieces {
                    if let Piece::Calls(calls, _) = &mut piece {
                        calls.truncate(*most_calls - self.answers[index].0);
                        self.answers[index].0 += calls.len();
                    }
                    objects.extend(writer.add(index, &piece));
                }
            }
            News::Finished(report) => self.answers[index].1 = Some(*report?),
        }
        if self.answers.iter().any(|answer| answer.1.is_none()) {
            return Ok(self.framed(&objects));
        }
        self.is_over = true;
        let reports = Vec::from_iter(self.answers.iter_mut().filter_map(|answer| answer.1.take()));
        self.record.add_reports(&reports);
        let last = writer.finish(&reports);
        let end = api.stream_end();
        Ok(if *streams { self.framed(&last) + end } else { last.iter().map(Value::to_string).collect() })
    }

    /// Once the status is sent, a stream can still hold an error. A whole answer can only break off,
    /// or a client would take the error object for one.
    async fn further(mut self) -> Option<(std::io::Result<String>, Self)> {
        if self.is_over {
            return None;
        }
        let text = self.next(self.keep_alive).await.or_else(|refusal| {
            self.is_over = true;
            self.record.set_status(refusal.status);
            let Manner { api, streams, writer, .. } = &mut self.manner;
            if *streams {
                return Ok(api.frame(&writer.failure(&refusal).unwrap_or_else(|| api.error(&refusal))));
            }
            tracing::warn!("an answer broke off: {}", refusal.object()["error"]["message"]);
            Err(std::io::ErrorKind::Other.into())
        });
        Some((text, self))
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        if !self.is_over {
            self.record.set_abandoned();
        }
    }
}
