//! Where the hub and its cache are, by the variables that Python's `huggingface_hub` reads.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use super::{options::HubOptions, proxy::Proxies};
use crate::error::{Error, Result};

/// Not `Debug`, since it holds the token.
pub struct Settings {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
    /// How long to wait for an answer about a repository or file.
    pub metadata_timeout: Duration,
    /// How long a download may stall.
    pub download_timeout: Duration,
    /// The wait before a broken download is taken up again.
    pub retry_pause: Duration,
    pub proxies: Proxies,
}

impl Settings {
    pub fn from_environment(options: &HubOptions) -> Result<Self> {
        Self::new(options, dirs::home_dir().as_deref(), |name| std::env::var_os(name))
    }

    pub fn new(
        options: &HubOptions,
        home: Option<&Path>,
        variable: impl Fn(&str) -> Option<OsString>,
    ) -> Result<Self> {
        let text = |name| variable(name).and_then(|value| nonblank(&value.to_string_lossy()));
        let path = |name| {
            let path = PathBuf::from(variable(name).filter(|value| !value.is_empty())?);
            Some(path.strip_prefix("~").ok().zip(home).map_or(path.clone(), |(rest, home)| home.join(rest)))
        };
        let is_set =
            |name| text(name).is_some_and(|on| ["1", "ON", "YES", "TRUE"].contains(&&*on.to_uppercase()));
        let seconds = |name, default| {
            let seconds = text(name).and_then(|seconds| seconds.parse().ok()).unwrap_or(default);
            Duration::from_secs(u64::clamp(seconds, 1, 3600))
        };

        // Python uses ~/.cache on Windows and macOS too.
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(home?.join(".cache")));
        let hf_home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let cache = (options.cache_dir.clone())
            .or_else(|| path("HF_HUB_CACHE"))
            .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| Some(hf_home.as_ref()?.join("hub")))
            .ok_or_else(|| {
                Error::Hub("there is no home folder to keep models in; give --cache-dir".into())
            })?;
        let token_file = path("HF_TOKEN_PATH").or_else(|| Some(hf_home?.join("token")));
        let token = text("HF_TOKEN")
            .or_else(|| text("HUGGING_FACE_HUB_TOKEN"))
            .or_else(|| nonblank(&fs::read_to_string(token_file?).ok()?));
        Ok(Self {
            endpoint: text("HF_ENDPOINT")
                .as_deref()
                .unwrap_or("https://huggingface.co")
                .trim_end_matches('/')
                .into(),
            cache,
            token: token.filter(|_| !is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            offline: options.offline || is_set("HF_HUB_OFFLINE") || is_set("TRANSFORMERS_OFFLINE"),
            metadata_timeout: seconds("HF_HUB_ETAG_TIMEOUT", 10),
            download_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT", 10),
            retry_pause: Duration::from_secs(2),
            proxies: Proxies::new(|name| Some(variable(name)?.to_string_lossy().into())),
        })
    }
}

fn nonblank(text: &str) -> Option<String> {
    Some(text.trim_start_matches('\u{feff}').trim().to_owned()).filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(options: &HubOptions, home: &Path, variables: &[(&str, &str)]) -> Settings {
        let variable = |name: &str| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into());
        Settings::new(options, Some(home), variable).unwrap()
    }

    #[test]
    fn the_cache_is_where_python_has_it() {
        let home = Path::new("home");
        let variables = [("HF_HUB_CACHE", "~/c"), ("HF_HOME", "h"), ("XDG_CACHE_HOME", "x"), ("HF_HOME", "")];
        let caches = ["home/c", "h/hub", "x/huggingface/hub", "home/.cache/huggingface/hub"];
        for (first, cache) in caches.into_iter().enumerate() {
            assert_eq!(settings(&HubOptions::default(), home, &variables[first..]).cache, Path::new(cache));
        }
        let options = HubOptions { cache_dir: Some("flag".into()), ..HubOptions::default() };
        assert_eq!(settings(&options, home, &variables).cache, Path::new("flag"));
    }

    #[test]
    fn the_token_variable_comes_before_the_stored_token() {
        let home = tempfile::tempdir().unwrap();
        fs::write(home.path().join("token"), "\u{feff}stored\r\n").unwrap();
        let token = |extra| settings(&HubOptions::default(), home.path(), &[("HF_HOME", "~"), extra]).token;
        assert_eq!(token(("HF_TOKEN", "given")).as_deref(), Some("given"));
        assert_eq!(token(("HF_TOKEN", "")).as_deref(), Some("stored"));
        assert_eq!(token(("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")), None);
    }

    #[test]
    fn offline_takes_the_words_that_python_takes() {
        for (value, offline) in [("1", true), ("yes", true), ("True", true), ("0", false), ("", false)] {
            let variables = [("HF_HUB_OFFLINE", value)];
            assert_eq!(settings(&HubOptions::default(), Path::new("home"), &variables).offline, offline);
        }
    }
}
