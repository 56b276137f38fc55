//! The routes, and what every request goes through.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, Request, State},
    http::{StatusCode, header},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{MethodRouter, get, post},
};
use serde_json::{Value, json};

use super::{
    access,
    answering::{self, Task},
    apis::Api,
    listing,
    record::Record,
    state::Server,
};
use crate::question::Refusal;

const ONE_MODEL: &str = "/v1/models/{*name}";

type Shared = State<Arc<Server>>;

fn routes() -> Vec<(&'static str, MethodRouter<Arc<Server>>)> {
    let answers = |task| post(move |intake| answering::answer(task, intake));
    vec![
        ("/", get(|| async { "Sluice is running\n" })),
        ("/health", get(health)),
        ("/metrics", get(metrics)),
        ("/tokenize", post(answering::tokenize)),
        ("/v1/models", get(listing::models)),
        (ONE_MODEL, get(listing::model)),
        ("/v1/chat/completions", answers(Task::Chat)),
        ("/v1/completions", answers(Task::Text)),
        ("/v1/responses", answers(Task::Chat)),
        ("/v1/embeddings", answers(Task::Embed)),
        ("/v1/messages", answers(Task::Chat)),
        ("/v1/messages/count_tokens", post(answering::count_tokens)),
        ("/api/chat", answers(Task::Chat)),
        ("/api/generate", answers(Task::Text)),
        ("/api/embed", answers(Task::Embed)),
        ("/api/tags", get(listing::tags)),
        ("/api/show", post(listing::show)),
        ("/api/ps", get(listing::running)),
        ("/api/version", get(listing::version)),
    ]
}

pub fn router(server: Arc<Server>) -> Router {
    let paths: Arc<[&str]> = routes().iter().map(|route| route.0).collect();
    let unknown =
        Refusal::new(StatusCode::NOT_FOUND, "unknown_url", format!("the routes are {}", paths.join(", ")));
    let wrong_method = || async {
        let message = "the routes that have a body take POST, and the others GET";
        Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
    };
    let router = routes().into_iter().fold(Router::new(), |router, (path, route)| router.route(path, route));
    router
        .fallback(|| async { unknown })
        .method_not_allowed_fallback(wrong_method)
        .layer(DefaultBodyLimit::max(server.settings.max_body_bytes))
        .layer(middleware::from_fn_with_state(server.clone(), access::admit))
        .layer(middleware::from_fn_with_state((server.clone(), paths), record))
        .layer(access::cors(server.clone()))
        .with_state(server)
}

/// Also words a refusal as the route's API does.
async fn record(
    State((server, paths)): State<(Arc<Server>, Arc<[&'static str]>)>,
    mut request: Request,
    next: Next,
) -> Response {
    let path = request.uri().path();
    let api = Api::of(path);
    let other = if path.starts_with("/v1/models/") { ONE_MODEL } else { "other" };
    let route = paths.iter().find(|known| **known == path).map_or(other, |known| known);
    let record = Arc::new(Record::new(server.metrics.clone(), route));
    request.extensions_mut().insert(record.clone());
    let mut response = next.run(request).await;
    record.set_status(response.status());
    let Some(refusal) = response.extensions_mut().remove::<Refusal>() else { return response };
    let advice = match refusal.status {
        StatusCode::TOO_MANY_REQUESTS => Some([(header::RETRY_AFTER, "5")]),
        StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
        _ => None,
    };
    (refusal.status, advice, Json(api.error(&refusal))).into_response()
}

/// [`record`] gives it its body.
impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.status, axum::Extension(self)).into_response()
    }
}

async fn health(State(server): Shared) -> Result<Json<Value>, Refusal> {
    server.host.loaded().iter().try_for_each(|loaded| server.check_health(loaded))?;
    Ok(Json(json!({"status": "ok"})))
}

async fn metrics(State(server): Shared) -> impl IntoResponse {
    let gauges = [
        (
            "requests_in_flight",
            "Requests that run or wait.",
            server.settings.places - server.places.available_permits(),
        ),
        ("models_loaded", "Models that hold memory.", usize::from(server.host.loaded().is_some())),
    ];
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], server.metrics.text(&gauges))
}
