//! OpenAI's error objects.

use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::error::Error;

#[derive(Clone, Debug)]
pub struct Refusal {
    pub status: StatusCode,
    code: &'static str,
    pub message: String,
    pub parameter: Option<String>,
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

    /// Only the log gets the cause, which may hold a path.
    pub fn unloadable(model: &str, cause: &Error) -> Self {
        tracing::warn!("cannot load {model}: {cause}");
        Self::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "unavailable",
            format!("{model} cannot be loaded; the server's log says why"),
        )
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
        let too_long = |message| Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message);
        let unavailable = |message| Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", message);
        match error {
            // Clients look for the words "prompt is too long", and then compact the conversation.
            Error::PromptTooLong { .. } => too_long(error.to_string()),
            Error::BudgetTooSmall { .. } => too_long(format!("the prompt is too long: {error}")),
            _ if error.is_about_the_request() => {
                Self::new(StatusCode::BAD_REQUEST, "invalid_value", error.to_string())
            }
            Error::Interrupted => unavailable("the server is stopping".into()),
            Error::Device(_) => unavailable(error.to_string()),
            // Where the files lie is no client's business.
            Error::Io { .. } | Error::Checkpoint { .. } => unavailable(
                "a file of the model has changed or cannot be read; see the server's log, and restart it"
                    .into(),
            ),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, "engine_error", error.to_string()),
        }
    }
}
