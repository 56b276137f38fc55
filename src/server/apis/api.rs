//! How each API frames its objects and words its errors.

use serde_json::{Value, json};

use crate::question::Refusal;

#[derive(Clone, Copy, PartialEq)]
pub enum Api {
    OpenAi,
    Responses,
    Anthropic,
    Ollama,
}

impl Api {
    pub fn of(path: &str) -> Self {
        match path {
            _ if path.starts_with("/api/") => Self::Ollama,
            _ if path.starts_with("/v1/messages") => Self::Anthropic,
            _ if path.starts_with("/v1/responses") => Self::Responses,
            _ => Self::OpenAi,
        }
    }

    pub fn stream_type(self) -> &'static str {
        if self == Self::Ollama { "application/x-ndjson" } else { "text/event-stream" }
    }

    /// For a stream.
    pub fn frame(self, object: &Value) -> String {
        match (self, object["type"].as_str()) {
            (Self::Ollama, _) => format!("{object}\n"),
            (Self::Responses | Self::Anthropic, Some(kind)) => format!("event: {kind}\ndata: {object}\n\n"),
            _ => format!("data: {object}\n\n"),
        }
    }

    /// What a stream's clients skip. ollama's would fail on an empty line.
    pub fn filler(self) -> &'static str {
        if self == Self::Ollama { " " } else { ": keep-alive\n\n" }
    }

    pub fn stream_end(self) -> &'static str {
        if self == Self::OpenAi { "data: [DONE]\n\n" } else { "" }
    }

    pub fn error(self, refusal: &Refusal) -> Value {
        let kind = match refusal.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        match self {
            Self::OpenAi | Self::Responses => refusal.object(),
            Self::Anthropic => {
                let mut error = json!({"type": kind, "message": refusal.message});
                // Anthropic's tool runner asks for a stored thread, and on this code goes on without one.
                if refusal.parameter.as_deref() == Some("thread") {
                    error["details"] = json!({"error_code": "thread_unsupported_request"});
                }
                json!({"type": "error", "error": error})
            }
            Self::Ollama => json!({"error": refusal.message}),
        }
    }
}
