//! Why a request to the hub failed, whether to try again, and what to tell the user.

use std::{fmt::Display, time::Duration};

use ureq::{Body, http::Response};

use crate::error::Error;

pub enum Failure {
    /// The network or the server faltered, so another try may work.
    Passing(String),
    /// The server said how long to stay away.
    Busy {
        cause: String,
        wait: Duration,
    },
    Final(Error),
}

impl Failure {
    pub fn lost(id: &str, cause: impl Display) -> Self {
        Self::Passing(format!("cannot reach the hub for {id} ({cause})"))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Passing(cause) => Self::Hub(format!(
                "{cause}; check the connection (and HF_ENDPOINT or HTTPS_PROXY, if set) and run this again: \
                 downloads resume where they stopped"
            )),
            Failure::Busy { cause, wait } => Self::Hub(format!(
                "{cause}; run this again in {} seconds (with HF_TOKEN set, the hub allows more requests)",
                wait.as_secs()
            )),
            Failure::Final(error) => error,
        }
    }
}

/// Turns a refusal into advice. `file_name` is what was asked for, if not the repository itself.
pub fn explain(response: &Response<Body>, id: &str, file_name: Option<&str>, token: Option<&str>) -> Failure {
    let status = response.status();
    let said = quotation(response, token);
    let sign_in = match token {
        Some(_) => "check that the token in HF_TOKEN (or from `hf auth login`) is valid and may read it",
        None => "set HF_TOKEN to an access token, or run `hf auth login`",
    };
    let problem = match (status.as_u16(), text(response, "x-error-code"), file_name) {
        (408 | 429 | 500.., ..) => {
            return match requested_wait(response) {
                Some(wait) => {
                    Failure::Busy { cause: format!("the hub answered {status} for {id}{said}"), wait }
                }
                None => Failure::lost(id, format_args!("it answered {status}{said}")),
            };
        }
        (_, Some("GatedRepo"), _) => {
            format!("{id} is gated: accept its terms at https://huggingface.co/{id}, then {sign_in}")
        }
        (_, Some("RevisionNotFound"), _) => {
            format!("{id} has no such branch, tag or commit; check --revision")
        }
        (401 | 404, _, None) => format!(
            "there is no folder {id}, and no model of that name on the hub; check the spelling, or if it is \
             private, {sign_in}"
        ),
        (404, _, Some(name)) => {
            format!("{id} has no file {name}, so it is incomplete; try another --revision")
        }
        (401 | 403, ..) => format!("the hub refuses access to {id} ({status}); {sign_in}"),
        _ => format!("the hub answered {status} for {} of {id}", file_name.unwrap_or("the files")),
    };
    Error::Hub(problem + &said).into()
}

/// The hub's own words, to append to ours.
pub fn quotation(response: &Response<Body>, token: Option<&str>) -> String {
    let Some(message) = response.headers().get("x-error-message") else { return String::new() };
    let message = String::from_utf8_lossy(message.as_bytes());
    let message = token.map_or(message.to_string(), |token| message.replace(token, "***"));
    format!(" (the hub says: {message})")
}

/// `RateLimit: "api";r=0;t=55` is on every reply, and is the reason only if no requests remain.
fn requested_wait(response: &Response<Body>) -> Option<Duration> {
    let limits = text(response, "ratelimit").filter(|_| response.status() == 429).unwrap_or_default();
    let reset = limits.split(',').find_map(|limit| {
        let field = |key| limit.split(';').find_map(|field| field.trim().strip_prefix(key));
        field("t=").filter(|_| field("r=") == Some("0"))
    });
    reset.or_else(|| text(response, "retry-after"))?.parse().ok().map(Duration::from_secs)
}

pub fn text<'a>(response: &'a Response<Body>, header: &str) -> Option<&'a str> {
    response.headers().get(header)?.to_str().ok()
}
