//! Chooses the proxy for a URL from the environment variables, by the rules of huggingface_hub's HTTP client.
//!
//! ureq's own choice differs: it prefers `ALL_PROXY`, ignores the URL's scheme, connects directly if a variable is
//! malformed, and does not apply a `NO_PROXY` domain to its subdomains.

use ureq::Proxy;

use super::names::Origin;
use crate::error::{Error, Result};

#[derive(Clone, Default)]
pub struct ProxySettings {
    http: Option<String>,
    https: Option<String>,
    all: Option<String>,
    no_proxy: String,
}

impl ProxySettings {
    /// `variable` gives the value of a variable that is set, even to nothing. The lower-case spelling wins.
    pub fn new(variable: impl Fn(&str) -> Option<String>) -> Self {
        let read = |name: &str| variable(name).or_else(|| variable(&name.to_uppercase())).filter(|it| !it.is_empty());
        Self {
            http: read("http_proxy"),
            https: read("https_proxy"),
            all: read("all_proxy"),
            no_proxy: read("no_proxy").unwrap_or_default().to_lowercase(),
        }
    }

    /// Returns the proxy through which `origin` is reached, or `None` for a direct connection.
    pub fn proxy_for(&self, origin: &Origin) -> Result<Option<Proxy>> {
        if self.no_proxy.split(',').any(|pattern| matches(pattern.trim(), origin)) {
            return Ok(None);
        }
        let (name, url) = match (origin.is_https, &self.https, &self.http, &self.all) {
            (true, Some(url), _, _) => ("HTTPS_PROXY", url),
            (false, _, Some(url), _) => ("HTTP_PROXY", url),
            (_, _, _, Some(url)) => ("ALL_PROXY", url),
            // With no variable set, ureq reads the system's settings on Windows.
            (_, None, None, None) if cfg!(windows) => return Ok(Proxy::try_from_env()),
            _ => return Ok(None),
        };
        // A SOCKS proxy resolves the host name, since this machine may not be able to.
        let proxy = Proxy::new(&url.replacen("socks5://", "socks5h://", 1));
        // The message leaves the value out, as it may hold a password.
        proxy.map(Some).map_err(|_| Error::Hub(format!("{name} is not the address of an HTTP or SOCKS proxy")))
    }
}

/// Whether one entry of `NO_PROXY` covers `origin`. A domain includes its subdomains, and with a dot first only those.
fn matches(pattern: &str, origin: &Origin) -> bool {
    let scheme = if origin.is_https { "https://" } else { "http://" };
    let pattern = pattern.strip_prefix(scheme).unwrap_or(pattern);
    let pattern = pattern.strip_suffix(&format!(":{}", origin.port)).unwrap_or(pattern);
    let host = origin.host.trim_matches(['[', ']']);
    match pattern.trim_start_matches('*').trim_matches(['[', ']']) {
        "" => pattern == "*",
        subdomains if subdomains.starts_with('.') => host.ends_with(subdomains),
        domain => host == domain || host.ends_with(&format!(".{domain}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy_host(url: &str, variables: &[(&str, &str)]) -> Result<Option<String>> {
        let variable = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string());
        let proxy = ProxySettings::new(variable).proxy_for(&Origin::of(url).unwrap())?;
        Ok(proxy.map(|proxy| proxy.host().to_owned()))
    }

    #[test]
    fn the_variable_of_the_scheme_wins_and_lower_case_before_upper() {
        let set = [("ALL_PROXY", "socks5://all:1"), ("HTTPS_PROXY", "http://upper:1"), ("https_proxy", "lower:1")];
        assert_eq!(proxy_host("https://hub.test", &set).unwrap().unwrap(), "lower");
        assert_eq!(proxy_host("http://hub.test", &set).unwrap().unwrap(), "all");
        assert_eq!(proxy_host("https://hub.test", &[("HTTP_PROXY", "http://plain:1")]).unwrap(), None);
        assert!(proxy_host("https://hub.test", &[("HTTPS_PROXY", "gopher://a:1")]).is_err());
    }

    #[test]
    fn no_proxy_covers_subdomains() {
        let is_direct = |no_proxy| {
            proxy_host("https://cdn.hub.test", &[("ALL_PROXY", "all:1"), ("NO_PROXY", no_proxy)]).unwrap().is_none()
        };
        for no_proxy in ["*", "a, HUB.test", ".hub.test", "cdn.hub.test:443", "https://cdn.hub.test"] {
            assert!(is_direct(no_proxy), "{no_proxy}");
        }
        for no_proxy in ["", "a,", "b.test", ".cdn.hub.test", "cdn.hub.test:80", "http://cdn.hub.test"] {
            assert!(!is_direct(no_proxy), "{no_proxy}");
        }
    }
}
