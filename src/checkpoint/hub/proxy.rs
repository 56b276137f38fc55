//! Chooses a request's proxy as Python does. ureq's own choice ignores the scheme, and passes over a
//! variable that it cannot parse.

use ureq::{Proxy, ProxyProtocol, http::Uri};

use crate::error::{Error, Result};

/// The values of the four variables. Not `Debug`, since they may hold passwords.
pub struct Proxies {
    http: Option<String>,
    https: Option<String>,
    all: Option<String>,
    exceptions: String,
}

impl Proxies {
    /// A name in lower case wins, even if its value is empty.
    pub fn new(variable: impl Fn(&str) -> Option<String>) -> Self {
        let either_case = |name: &str| {
            let value = variable(name).or_else(|| variable(&name.to_uppercase()))?;
            Some(value.trim().to_owned()).filter(|value| !value.is_empty())
        };
        Self {
            http: either_case("http_proxy"),
            https: either_case("https_proxy"),
            all: either_case("all_proxy"),
            exceptions: either_case("no_proxy").unwrap_or_default(),
        }
    }

    pub fn for_url(&self, url: &Uri) -> Result<Option<Proxy>> {
        let (variable, address) = match (url.scheme_str(), &self.http, &self.https, &self.all) {
            (Some("http"), Some(address), _, _) => ("HTTP_PROXY", address),
            (Some("https"), _, Some(address), _) => ("HTTPS_PROXY", address),
            (.., Some(address)) => ("ALL_PROXY", address),
            _ => return Ok(None),
        };
        if self.is_exception(url) {
            return Ok(None);
        }
        // Python leaves names to a SOCKS5 proxy, behind which they often cannot be resolved.
        let proxy = Proxy::new(&address.replacen("socks5://", "socks5h://", 1));
        proxy.map(Some).map_err(|_| {
            Error::Hub(format!(
                "{variable} is no http://, https:// or socks5:// address; correct or unset it"
            ))
        })
    }

    fn is_exception(&self, url: &Uri) -> bool {
        let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
        let entries = self.exceptions.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        let hosts = entries.map(|entry| entry.strip_suffix(&port).unwrap_or(entry));
        // A name also stands for its subdomains, and an IPv6 address has brackets in a URL.
        let patterns = hosts.flat_map(|host| [host.to_owned(), format!(".{host}"), format!("[{host}]")]);
        let matcher = patterns.fold(Proxy::builder(ProxyProtocol::Http), |all, one| all.no_proxy(&one));
        matcher.build().is_ok_and(|matcher| matcher.is_no_proxy(url))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(variables: &[(&str, &str)], url: &str) -> Result<Option<String>> {
        let proxies =
            Proxies::new(|name| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into()));
        Ok(proxies.for_url(&url.parse().unwrap())?.map(|proxy| proxy.host().to_owned()))
    }

    #[test]
    fn the_schemes_variable_comes_first_and_lower_case_before_upper() {
        let variables = [
            ("https_proxy", "lower:1"),
            ("HTTPS_PROXY", "http://upper:1"),
            ("all_proxy", "socks5://all:1"),
            ("HTTP_PROXY", "plain:1"),
        ];
        for (first, proxy) in [Some("lower"), Some("upper"), Some("all"), None].into_iter().enumerate() {
            assert_eq!(choose(&variables[first..], "https://hub.test").unwrap().as_deref(), proxy);
        }
        assert_eq!(choose(&variables, "http://hub.test").unwrap().as_deref(), Some("plain"));
    }

    #[test]
    fn exceptions_take_blanks_subdomains_and_ports() {
        for (exceptions, url, is_direct) in [
            ("a.test, b.test", "https://b.test", true),
            ("b.test", "https://cdn.B.test", true),
            ("b.test,", "https://hub.test", false),
            (".b.test", "https://b.test", false),
            ("b.test:8080", "http://b.test:8080", true),
            ("b.test:8080", "http://b.test:9090", false),
            ("::1", "http://[::1]:8080", true),
            ("a.test, *", "https://b.test", true),
        ] {
            let proxy = choose(&[("ALL_PROXY", "proxy:1"), ("NO_PROXY", exceptions)], url).unwrap();
            assert_eq!(proxy.is_none(), is_direct, "{exceptions} for {url}");
        }
    }

    #[test]
    fn a_proxy_that_cannot_be_used_is_not_bypassed_nor_its_password_shown() {
        let error = choose(&[("all_proxy", "ftp://me:secret@proxy")], "https://hub.test").unwrap_err();
        assert!(error.to_string().contains("ALL_PROXY") && !error.to_string().contains("secret"), "{error}");
    }
}
