//! The limits that a request meets before anything is made of it.

use std::sync::Arc;

use axum::{
    body::Bytes,
    extract::{FromRequest, Request},
    http::{StatusCode, header},
};
use tokio::sync::OwnedSemaphorePermit;

use super::{
    apis::{Api, Fields},
    host::in_background,
    record::Record,
    state::{Server, Settings},
};
use crate::{
    error::Error,
    question::{Refusal, parse_object},
    size::Size,
};

/// A request that has its place, and whose body is a JSON object.
pub struct Intake {
    pub server: Arc<Server>,
    pub api: Api,
    pub fields: Fields,
    pub place: Arc<OwnedSemaphorePermit>,
    pub record: Arc<Record>,
}

impl FromRequest<Arc<Server>> for Intake {
    type Rejection = Refusal;

    async fn from_request(mut request: Request, server: &Arc<Server>) -> Result<Self, Refusal> {
        // Taken before the body is read, so that the places bound the memory too.
        let place = server.places.clone().try_acquire_owned().map_err(|_| {
            let message = format!("all {} places are taken; try again soon", server.settings.places);
            Refusal::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
        })?;
        let place = Arc::new(place);
        let api = Api::of(request.uri().path());
        let record = request.extensions_mut().remove().ok_or(Error::Interrupted)?;
        let body = read_body(request, &server.settings).await?;
        let held = place.clone();
        let fields = in_background(move || {
            let _place = held;
            parse_object(&body).map_err(|problem| {
                Refusal::new(StatusCode::BAD_REQUEST, "invalid_json", format!("the body {problem}"))
            })
        });
        Ok(Self { fields: Fields(fields.await?), server: server.clone(), api, place, record })
    }
}

impl Intake {
    pub fn model_name(&self) -> Option<&str> {
        self.fields.0.get("model")?.as_str()
    }
}

async fn read_body(request: Request, settings: &Settings) -> Result<Bytes, Refusal> {
    let limit = settings.max_body_bytes;
    let too_large = || {
        let message = format!("the request is larger than the limit of {}", Size(limit as u64));
        Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
    };
    let claimed =
        request.headers().get(header::CONTENT_LENGTH).and_then(|bytes| bytes.to_str().ok()?.parse().ok());
    if claimed.is_some_and(|bytes: usize| bytes > limit) {
        return Err(too_large());
    }
    match tokio::time::timeout(settings.patience, Bytes::from_request(request, &())).await {
        Ok(Ok(body)) => Ok(body),
        Ok(Err(cause)) if cause.status() == StatusCode::PAYLOAD_TOO_LARGE => Err(too_large()),
        Ok(Err(cause)) => Err(Refusal::new(cause.status(), "invalid_body", cause.body_text())),
        Err(_) => {
            let message = format!("the body did not arrive within {} s", settings.patience.as_secs_f64());
            Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, "timeout", message))
        }
    }
}
