//! `sluice serve`: answers HTTP requests.

use std::{
    net::TcpListener,
    path::PathBuf,
    time::{Duration, Instant},
};

use axum::http::HeaderValue;
use clap::builder::NonEmptyStringValueParser;

use super::{
    flags::{AnswerFlags, LoadingFlags, PromptCacheFlags, public_name},
    outcome::{Failure, Outcome},
    output,
};
use crate::{
    checkpoint::hub::LocalModel,
    engine::{Engine, Model, Options},
    error::{Error, Result},
    server::{self, Models, Offer, Settings},
    size::Size,
};

/// Where several models take turns.
const USUAL_IDLE_TIME: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
pub struct Args {
    /// A folder, a GGUF file, or a Hugging Face id with :QUANT for GGUF [default: the downloaded model that a request names]
    model: Option<String>,
    /// Also offer the model folders and GGUF files in this folder; may be repeated
    #[arg(long, value_name = "DIR", conflicts_with = "model")]
    models_dir: Vec<PathBuf>,
    /// Free the memory of a model that has not been used for so long, such as 90s, 5m or never [default: 5m, or never with a MODEL]
    #[arg(long, value_name = "TIME", value_parser = idle_time)]
    unload_after: Option<Duration>,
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
    loading: LoadingFlags,
    #[command(flatten)]
    prompt_cache: PromptCacheFlags,
}

fn origin(text: &str) -> Result<HeaderValue, &'static str> {
    let origin = text.trim_end_matches('/').parse().ok().filter(|_| text == "*" || text.contains("://"));
    origin.ok_or("expected `*` or an origin like http://localhost:3000")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.01..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number from 0.01 to 3600")
}

fn idle_time(text: &str) -> Result<Duration, &'static str> {
    let span =
        || format!("{text}s").parse::<jiff::SignedDuration>().or_else(|_| text.parse()).ok()?.try_into().ok();
    (text == "never")
        .then_some(Duration::MAX)
        .or_else(span)
        .ok_or("expected a time such as 90s, 5m or 2h, or never")
}

fn load(model: Model, options: &Options, start: Instant) -> Result<Engine> {
    let mut engine = Engine::load(model, &output::open_device(&options.device_choice())?, options, start)?;
    engine.prepare(1, 1).map(|()| engine)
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
        prompt_cache: args.prompt_cache.choice(),
        ..args.loading.options()
    };
    let mut first = None;
    let (offer, offered) = if let Some(address) = &args.model {
        let model = Model::locate(address, &options)?;
        args.answer.template.check_against(&model.tokenizer)?;
        let engine = load(model, &options, start)?;
        let local = engine.model.as_local(public_name(address), address.clone());
        first = Some((local.clone(), engine));
        (Offer::One(local), public_name(address))
    } else {
        if options.lora.is_some() || options.mtp_from.is_some() || options.revision.is_some() {
            return Err(Failure::Usage(
                "--lora, --mtp-from and --revision belong to one model; name it".into(),
            ));
        }
        let offer = Offer::Many(args.models_dir.clone());
        let count = offer.list(&options)?.len();
        if count == 0 {
            tracing::warn!("no model is downloaded yet; `sluice pull` adds one, even while the server runs");
        }
        (offer, format!("{count} model{}", if count == 1 { "" } else { "s" }))
    };
    // No request may start a download.
    let options = Options { offline: true, ..options };
    let open = &|local: &LocalModel| {
        let start = Instant::now();
        load(Model::locate(&local.address, &options)?, &options, start)
    };

    let settings = Settings {
        unload_after: args.unload_after.or(args.model.is_none().then_some(USUAL_IDLE_TIME)),
        api_key: args.api_key.clone(),
        origins: args.allow_origin.clone(),
        places: usize::from(args.parallel) + usize::from(args.queue),
        max_body_bytes: args.max_body.0 as usize,
        keep_alive: args.keep_alive,
        patience: args.client_timeout,
        system: args.answer.template.system.clone(),
        usual,
    };
    output::note(format_args!("serving {offered} at http://{address}/v1"));
    Ok(server::serve(Models { offer, options: options.clone(), open, first }, socket, settings)?)
}
