//! The routes, and the limits that a request meets before it reaches the engine.

use std::sync::{Arc, atomic::Ordering};

use axum::{
    Json, Router,
    body::Bytes,
    extract::{DefaultBodyLimit, FromRequest, Path, Request, State},
    http::{StatusCode, header},
    middleware,
    response::Response,
    routing::{get, post},
};
use serde_json::{Value, json};

use super::{
    access, delivery,
    state::{Server, Settings},
    transcript::Transcript,
    worker::Order,
};
use crate::{
    engine,
    error::Error,
    question::{Defaults, Endpoint, Question, Refusal, parse_object},
    size::Size,
};

/// OpenAI's default for /v1/completions.
const TEXT_TOKENS: usize = 16;

type Shared = State<Arc<Server>>;

pub fn router(server: Arc<Server>) -> Router {
    let no_route = || async {
        let message = "the routes are /v1/chat/completions, /v1/completions, /v1/models and /health";
        Refusal::new(StatusCode::NOT_FOUND, "unknown_url", message)
    };
    let wrong_method = || async {
        let message = "completions take POST, and the other routes GET";
        Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
    };
    Router::new()
        .route("/health", get(health))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/v1/chat/completions", post(|server, request| complete(server, Endpoint::Chat, request)))
        .route("/v1/completions", post(|server, request| complete(server, Endpoint::Text, request)))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(DefaultBodyLimit::max(server.settings.max_body_bytes))
        .layer(middleware::from_fn_with_state(server.clone(), access::admit))
        .layer(access::cors(server.clone()))
        .with_state(server)
}

/// Fails if no request could be answered.
fn check_health(server: &Server) -> Result<(), Refusal> {
    server.device.check()?;
    let files = server.model.identity.check_files();
    if let (false, Err(error)) = (server.has_lost_files.swap(files.is_err(), Ordering::Relaxed), &files) {
        tracing::warn!("{error}");
    }
    Ok(files?)
}

async fn health(State(server): Shared) -> Result<Json<Value>, Refusal> {
    check_health(&server)?;
    Ok(Json(json!({"status": "ok"})))
}

fn description(server: &Server) -> Value {
    json!({
        "id": server.settings.model_name,
        "object": "model",
        "created": server.started,
        "owned_by": "sluice",
        "max_model_len": server.model.context,
    })
}

async fn models(State(server): Shared) -> Json<Value> {
    Json(json!({"object": "list", "data": [description(&server)]}))
}

async fn model(State(server): Shared, Path(name): Path<String>) -> Result<Json<Value>, Refusal> {
    let own = &server.settings.model_name;
    let unknown =
        || Refusal::new(StatusCode::NOT_FOUND, "model_not_found", format!("the only model is {own}"));
    (name == *own).then(|| Json(description(&server))).ok_or_else(unknown)
}

async fn complete(State(server): Shared, endpoint: Endpoint, request: Request) -> Result<Response, Refusal> {
    check_health(&server)?;
    // Taken before the body is read, so that the places bound the memory too.
    let place = server.places.clone().try_acquire_owned().map_err(|_| {
        let message = format!("all {} places are taken; try again soon", server.settings.places);
        Refusal::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
    })?;
    let place = Arc::new(place);
    let body = read_body(request, &server.settings).await?;
    // Closed once the client has left, which drops this function.
    let (sender, news) = tokio::sync::mpsc::unbounded_channel();
    let client = sender.clone();
    let heed = move || if client.is_closed() { Err(Error::Interrupted) } else { Ok(()) };

    let shared = server.clone();
    let held = place.clone();
    let is_wanted = heed.clone();
    let (question, mut prompt) = in_background(move || {
        let _place = held;
        is_wanted()?;
        let question = read_question(&shared, endpoint, body)?;
        let prompt = shared.model.encode_text(&question.request)?;
        Ok((question, prompt))
    })
    .await?;
    let Question { mut request, form, .. } = question;
    if !request.media().is_empty() {
        let turn = server.picture_turn.clone().acquire_owned().await;
        let model = server.model.clone();
        let held = place.clone();
        (prompt, request) = in_background(move || {
            let _kept = (turn, held);
            Ok((model.add_pictures(&request, prompt, &heed)?, request))
        })
        .await?;
    } else {
        // The worker's end must be the last, so that its loss is noticed.
        drop(heed);
    }
    let transcript = Transcript::new(&server, form, place.clone());
    server.orders.send(Order { request, prompt, sender, _place: place }).map_err(|_| Error::Interrupted)?;
    delivery::respond(transcript, news, server.settings.keep_alive).await
}

async fn in_background<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Refusal> {
    tokio::task::spawn_blocking(work).await.map_err(|_| Error::Interrupted)?
}

fn read_question(server: &Server, endpoint: Endpoint, body: Bytes) -> Result<Question, Refusal> {
    let fields = parse_object(&body);
    drop(body);
    let fields = fields.map_err(|problem| {
        Refusal::new(StatusCode::BAD_REQUEST, "invalid_json", format!("the body {problem}"))
    })?;
    let Settings { usual, system, .. } = &server.settings;
    let max_tokens = usual.max_tokens.or((endpoint == Endpoint::Text).then_some(TEXT_TOKENS));
    let usual = &engine::Request { max_tokens, ..usual.clone() };
    let defaults = Defaults { model: &server.model, usual, system: system.as_deref(), is_trusted: false };
    let question = Question::read(endpoint, fields, defaults)?;
    match question.unsupported.first() {
        Some((_, refusal)) => Err(refusal.clone()),
        None => Ok(question),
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
