//! The hub's HTTP interface, for one repository.
//!
//! This uses ureq directly. hf-hub 0.5 fixes its own certificate store, has no timeouts, cannot be
//! interrupted, locks other files than Python does, and sends the token on to the download host.
//! Version 1.0 does not resume.

use std::{
    io::Read,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use serde::Deserialize;
use ureq::{
    Agent, Body,
    http::{HeaderValue, Method, Request, Response, Uri, header},
};

use super::{
    refusal::{self, Failure, text},
    settings::Settings,
};
use crate::error::{Error, Result};

const MAX_REDIRECTS: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A repository at one commit.
pub struct Listing {
    pub commit: String,
    pub file_names: Vec<String>,
}

/// A file on the hub.
pub struct RemoteFile {
    pub name: String,
    /// The hash of its content, which names it in the cache.
    pub etag: String,
    /// A mirror that answers in chunks may not say.
    pub bytes: Option<u64>,
}

pub struct Client {
    agent: Agent,
    is_token_refused: AtomicBool,
    pub settings: Settings,
    pub id: String,
}

impl Client {
    pub fn new(id: &str, settings: Settings) -> Self {
        let config = Agent::config_builder()
            .user_agent(concat!("sluice/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT));
        #[cfg(feature = "https")]
        #[allow(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but is far lighter to build than aws-lc"
        )]
        let config = config.tls_config(
            ureq::tls::TlsConfig::builder()
                .root_certs(ureq::tls::RootCerts::PlatformVerifier)
                .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into())
                .build(),
        );
        Self { agent: config.build().into(), is_token_refused: false.into(), settings, id: id.to_owned() }
    }

    pub fn list(&self, revision: &str) -> Result<Listing, Failure> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }

        let path = format!("/api/models/{}/revision/{}", self.id, escape(revision));
        let response = self.send(Method::GET, &path, None)?;
        let body = self.check(response, None)?.body_mut().read_to_vec().map_err(|cause| self.lost(cause))?;
        let info = serde_json::from_slice(&body).ok().filter(|info: &Info| is_commit(&info.sha));
        let Info { sha, siblings } = info.ok_or_else(|| self.nonsense("list of files"))?;
        Ok(Listing { commit: sha, file_names: siblings.into_iter().map(|file| file.rfilename).collect() })
    }

    pub fn describe(&self, commit: &str, name: &str) -> Result<RemoteFile, Failure> {
        let response = self.send(Method::HEAD, &self.file_path(commit, name), None)?;
        let response = self.check(response, Some(name))?;
        let either = |linked, own| text(&response, linked).or_else(|| text(&response, own));
        let etag =
            either("x-linked-etag", "etag").map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let etag = etag
            .filter(|etag| !etag.is_empty() && etag.chars().all(|c| c.is_ascii_alphanumeric() || c == '-'));
        let bytes = either("x-linked-size", "content-length").and_then(|bytes| bytes.parse().ok());
        let etag = etag.ok_or_else(|| self.nonsense(&format!("hash of {name}")))?;
        Ok(RemoteFile { name: name.to_owned(), etag: etag.to_owned(), bytes })
    }

    /// A file's bytes in a range that is not empty, and the whole file's length if the reply gives it.
    /// A range that ends at `u64::MAX` is the rest of the file, which may be nothing.
    pub fn open(
        &self,
        commit: &str,
        name: &str,
        range: std::ops::Range<u64>,
    ) -> Result<(impl Read + use<>, Option<u64>), Failure> {
        let is_open = range.end == u64::MAX;
        let last = if is_open { String::new() } else { (range.end - 1).to_string() };
        let wanted = format!("bytes={}-{last}", range.start);
        let response = self.send(Method::GET, &self.file_path(commit, name), Some(&wanted))?;
        if is_open && response.status() == 416 {
            return Ok((response.into_body().into_reader().take(0), None));
        }
        let response = self.check(response, Some(name))?;
        let extent = if response.status() == 206 {
            text(&response, "content-range").and_then(|extent| {
                let (start, rest) = extent.strip_prefix("bytes ")?.split_once('-')?;
                Some((start.parse().ok()?, rest.split_once('/')?.1.parse().ok()))
            })
        } else {
            Some((0, response.body().content_length()))
        };
        let extent = extent.filter(|&(start, _)| start <= range.start);
        let (start, file_bytes) = extent.ok_or_else(|| self.nonsense(&format!("range of {name}")))?;
        let mut body = response.into_body().into_reader();
        // A mirror may ignore the range and send the whole file.
        std::io::copy(&mut body.by_ref().take(range.start - start), &mut std::io::sink())
            .map_err(|cause| self.lost(cause))?;
        Ok((body.take(range.end - range.start), file_bytes))
    }

    pub fn lost(&self, cause: impl std::fmt::Display) -> Failure {
        Failure::lost(&self.id, cause)
    }

    pub fn nonsense(&self, what: &str) -> Error {
        Error::Hub(format!("the hub sent no valid {what} for {}; check HF_ENDPOINT and any proxy", self.id))
    }

    fn file_path(&self, commit: &str, name: &str) -> String {
        let name = name.split('/').map(escape).collect::<Vec<_>>().join("/");
        format!("/{}/resolve/{commit}/{name}", self.id)
    }

    /// The hub refuses an expired token even for a public model, so that is asked for again without.
    fn send(&self, method: Method, path: &str, range: Option<&str>) -> Result<Response<Body>, Failure> {
        let token = self.settings.token.as_deref().filter(|_| !self.is_token_refused.load(Ordering::Relaxed));
        let response = self.follow(&method, path, range, token)?;
        if token.is_none() || response.status() != 401 {
            return Ok(response);
        }
        let anonymous = self.follow(&method, path, range, None)?;
        if anonymous.status() == 401 {
            return Ok(response);
        }
        if !self.is_token_refused.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                "going on without the access token, which the hub refuses{}; renew HF_TOKEN, or run `hf auth login`",
                refusal::quotation(&response, token)
            );
        }
        Ok(anonymous)
    }

    /// Follows redirects itself, so that the token goes to the hub's own scheme, host and port alone.
    fn follow(
        &self,
        method: &Method,
        path: &str,
        range: Option<&str>,
        token: Option<&str>,
    ) -> Result<Response<Body>, Failure> {
        let settings = &self.settings;
        if settings.offline {
            return Err(Error::Hub(format!(
                "{} is not wholly in the cache at {}, and offline mode is on; run once without --offline \
                 and HF_HUB_OFFLINE to download it",
                self.id,
                settings.cache.display()
            ))
            .into());
        }
        let mut url = parse_url(&format!("{}{path}", settings.endpoint))?;
        let hub = origin(&url);
        let timeout = if range.is_some() { settings.download_timeout } else { settings.metadata_timeout };
        for _ in 0..MAX_REDIRECTS {
            let mut request =
                Request::builder().method(method).uri(&url).header(header::ACCEPT_ENCODING, "identity");
            if let Some(range) = range {
                request = request.header(header::RANGE, range);
            }
            if let Some(token) = token.filter(|_| origin(&url) == hub) {
                request = request.header(header::AUTHORIZATION, bearer(token)?);
            }
            let request = request.body(()).map_err(|cause| self.lost(cause))?;
            let proxy = settings.proxies.for_url(&url)?;
            let request =
                self.agent.configure_request(request).proxy(proxy).timeout_per_read(Some(timeout)).build();
            let response = self.agent.run(request).map_err(|cause| self.lost(cause))?;
            // For a large file it is the redirect that carries the hash and size.
            let describes = method == Method::HEAD && text(&response, "x-linked-size").is_some();
            if !response.status().is_redirection() || describes {
                return Ok(response);
            }
            url = match text(&response, "location").ok_or_else(|| self.nonsense("redirect"))? {
                path if path.starts_with('/') => parse_url(&(origin(&url) + path))?,
                absolute => parse_url(absolute)?,
            };
        }
        Err(self.nonsense("redirect").into())
    }

    fn check(&self, response: Response<Body>, file_name: Option<&str>) -> Result<Response<Body>, Failure> {
        match response.status().as_u16() {
            ..400 => Ok(response),
            _ => Err(refusal::explain(&response, &self.id, file_name, self.settings.token.as_deref())),
        }
    }
}

pub fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.chars().all(|c| c.is_ascii_hexdigit())
}

/// Errors never show the address, which may hold a password or a signature.
fn parse_url(url: &str) -> Result<Uri> {
    let url = url.parse::<Uri>().ok().filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
    match url {
        Some(url) if url.scheme_str() == Some("https") && cfg!(not(feature = "https")) => Err(Error::Hub(
            "this build cannot download over HTTPS; build with the default features, or give a folder".into(),
        )),
        Some(url) => Ok(url),
        None => Err(Error::Hub("the hub's address is no http:// or https:// URL; check HF_ENDPOINT".into())),
    }
}

fn origin(url: &Uri) -> String {
    format!("{}://{}", url.scheme_str().unwrap_or_default(), url.authority().map_or("", |host| host.as_str()))
}

fn bearer(token: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("Bearer {token}")).map_err(|_| {
        Error::Hub("the access token holds a line break or control character; check HF_TOKEN".into())
    })?;
    value.set_sensitive(true);
    Ok(value)
}

/// One segment of a URL's path.
fn escape(segment: &str) -> String {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
    segment
        .bytes()
        .map(|byte| if plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") })
        .collect()
}
