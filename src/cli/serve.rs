//! `sluice serve`: answers OpenAI-compatible HTTP requests.

use std::{
    net::TcpListener,
    time::{Duration, Instant},
};

use axum::http::HeaderValue;
use clap::builder::NonEmptyStringValueParser;

use super::{
    flags::{AnswerFlags, ModelFlags},
    outcome::{Failure, Outcome},
    output,
};
use crate::{
    engine::{Engine, Model, Options},
    error::Error,
    server::{self, Settings},
    size::Size,
};

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Clients must send this as a bearer token
    #[arg(long, value_name = "KEY", env = "SLUICE_API_KEY", hide_env_values = true, value_parser = NonEmptyStringValueParser::new())]
    api_key: Option<String>,
    /// Let web pages from this origin, or `*` for any, use the server; may be repeated
    #[arg(long, value_name = "ORIGIN", value_parser = origin)]
    allow_origin: Vec<HeaderValue>,
    /// The most requests in one pass; fewer run if the cache is too small
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=256))]
    parallel: u16,
    /// How many more may wait; any beyond them get status 429
    #[arg(long, value_name = "N", default_value_t = 48)]
    queue: u16,
    /// The largest request body; a larger one gets status 413
    #[arg(long, value_name = "SIZE", default_value = "32MiB")]
    max_body: Size,
    /// The longest silence that a waiting client gets
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    keep_alive: Duration,
    /// How long a client may take to send its body, or leave its answer unread
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    client_timeout: Duration,
    #[command(flatten)]
    answer: AnswerFlags,
    #[command(flatten)]
    model: ModelFlags,
}

fn origin(text: &str) -> Result<HeaderValue, &'static str> {
    let origin = text.trim_end_matches('/').parse().ok().filter(|_| text == "*" || text.contains("://"));
    origin.ok_or("expected `*` or an origin like http://localhost:3000")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.01..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number from 0.01 to 3600")
}

/// Service managers stop a server so. The `ctrlc` crate would take SIGHUP with it, even under `nohup`.
#[cfg(unix)]
fn take_sigterm_as_ctrl_c() {
    extern "C" fn forward(_: libc::c_int) {
        // SAFETY: `raise` may be called in a signal handler.
        unsafe { libc::raise(libc::SIGINT) };
    }
    // SAFETY: the handler has the right type, and does nothing else.
    unsafe { libc::signal(libc::SIGTERM, forward as *const () as libc::sighandler_t) };
}

pub fn run(args: &Args) -> Outcome {
    if args.answer.template.raw {
        return Err(Failure::Usage("the server takes no --raw; send raw text to /v1/completions".into()));
    }
    #[cfg(unix)]
    take_sigterm_as_ctrl_c();
    let start = Instant::now();
    let usual = args.answer.request()?;
    let host = args.host.as_str();
    let port = args.port;
    let listening = TcpListener::bind((host, port)).and_then(|socket| Ok((socket.local_addr()?, socket)));
    let (address, socket) = listening.map_err(|cause| {
        Error::InvalidInput(format!(
            "cannot listen on {host} port {port}: {cause}; choose another --host or --port"
        ))
    })?;
    if !address.ip().is_loopback() && args.api_key.is_none() {
        tracing::warn!("anyone who can reach {address} can use this server; set --api-key");
    }
    let options = Options {
        reuse_prefixes: true,
        paces_prefill: true,
        parallel: Some(args.parallel.into()),
        ..args.model.options()
    };
    let model = Model::locate(&args.model.model, &options)?;
    args.answer.template.check_against(&model.tokenizer)?;
    let mut engine = Engine::load(model, &output::open_device(&options.device_choice())?, &options, start)?;
    engine.prepare(1, 1)?;

    let settings = Settings {
        model_name: args.model.name(),
        api_key: args.api_key.clone(),
        origins: args.allow_origin.clone(),
        places: usize::from(args.parallel) + usize::from(args.queue),
        max_body_bytes: args.max_body.0 as usize,
        keep_alive: args.keep_alive,
        patience: args.client_timeout,
        system: args.answer.template.system.clone(),
        usual,
    };
    output::note(format_args!("serving {} at http://{address}/v1", settings.model_name));
    Ok(server::serve(engine, socket, settings, &options.interrupt)?)
}
