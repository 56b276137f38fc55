//! OpenAI's error objects.

use axum::{
    Json,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};

use crate::error::Error;

#[derive(Clone, Debug)]
pub struct Refusal {
    status: StatusCode,
    code: &'static str,
    message: String,
    parameter: Option<String>,
}

impl Refusal {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into(), parameter: None }
    }

    pub fn invalid(parameter: &str, problem: impl std::fmt::Display) -> Self {
        let refusal = Self::new(StatusCode::BAD_REQUEST, "invalid_value", format!("`{parameter}` {problem}"));
        Self { parameter: Some(parameter.into()), ..refusal }
    }

    pub fn unsupported(parameter: &str, remedy: impl std::fmt::Display) -> Self {
        Self {
            code: "unsupported_parameter",
            ..Self::invalid(parameter, format!("is not supported; {remedy}"))
        }
    }

    pub fn object(&self) -> Value {
        let kind = match self.status.as_u16() {
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.parameter, "code": self.code}})
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let (status, code) = match error {
            Error::PromptTooLong { .. } | Error::BudgetTooSmall { .. } => {
                (StatusCode::BAD_REQUEST, "context_length_exceeded")
            }
            _ if error.is_about_the_request() => (StatusCode::BAD_REQUEST, "invalid_value"),
            Error::Device(_) | Error::Interrupted => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "engine_error"),
        };
        Self::new(status, code, error.to_string())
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
