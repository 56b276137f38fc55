//! Who may use the server.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::{HeaderValue, Method, StatusCode, header},
    middleware::Next,
    response::Response,
};
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::state::Server;
use crate::question::Refusal;

impl Server {
    fn allows(&self, origin: &HeaderValue) -> bool {
        self.settings.origins.iter().any(|allowed| allowed == "*" || allowed == origin)
    }
}

pub fn cors(server: Arc<Server>) -> CorsLayer {
    CorsLayer::new()
        .allow_origin(AllowOrigin::predicate(move |origin, _| server.allows(origin)))
        .allow_methods([Method::GET, Method::POST])
        .allow_headers(AllowHeaders::mirror_request())
}

/// Missing CORS headers only hide the answer from a page, so its request is refused outright.
pub async fn admit(
    State(server): State<Arc<Server>>,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    let headers = request.headers();
    if headers.get(header::ORIGIN).is_some_and(|origin| !server.allows(origin)) {
        let message = "web pages may not use this server; start it with --allow-origin";
        return Err(Refusal::new(StatusCode::FORBIDDEN, "origin_not_allowed", message));
    }
    if let Some(key) = server.settings.api_key.as_ref().filter(|_| request.uri().path() != "/health") {
        let bearer =
            headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
        let bearer =
            bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map(|(_, token)| token);
        // Anthropic's clients send it so.
        let plain = headers.get("x-api-key").map(HeaderValue::as_bytes);
        if !bearer.into_iter().chain(plain).any(|token| token.ct_eq(key.as_bytes()).into()) {
            let message = "the API key is missing or wrong; send `Authorization: Bearer KEY`";
            return Err(Refusal::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message));
        }
    }
    Ok(next.run(request).await)
}
