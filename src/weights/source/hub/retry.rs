//! Which failures are tried again, and after how long.

use std::fmt;
use std::time::Duration;

use ureq::http::HeaderMap;

use crate::error::Error;

/// How often in a row a request may fail without getting any further.
const MAX_ATTEMPTS: u32 = 6;
/// The hub counts requests over five minutes. A much longer wait is reported, as it would look like a hang.
const MAX_RATE_LIMIT_WAIT: Duration = Duration::from_secs(15 * 60);

/// Why a request or a download failed.
pub enum Failure {
    /// The network or the server failed, and may not the next time.
    Transient { message: String, backoff: Backoff },
    /// Trying again would not help.
    Permanent(Error),
    /// The repository is there, but not in the Hugging Face layout. It may have GGUF files.
    OtherLayout(Error),
}

/// How long to wait before the next attempt.
#[derive(Clone, Copy)]
pub enum Backoff {
    /// The connection failed, so the pause grows by half a unit of time.
    Linear,
    /// The server is overloaded, so the pause doubles from one unit to eight.
    Exponential,
    /// The server has said how long to wait.
    RateLimit(Duration),
}

pub struct RetryPolicy<'a> {
    pub is_enabled: bool,
    /// The unit of time for pauses, which is a second except in tests.
    pub unit: Duration,
    pub on_rate_limit: &'a dyn Fn(Duration),
}

impl RetryPolicy<'_> {
    /// Waits before the next attempt, or gives up. `failures` counts those since the last advance, this one included.
    pub fn wait_after(&self, failure: Failure, failures: u32) -> Result<(), Failure> {
        let Failure::Transient { message, backoff } = &failure else { return Err(failure) };
        if !self.is_enabled || failures >= MAX_ATTEMPTS {
            return Err(failure);
        }
        match *backoff {
            Backoff::Linear => std::thread::sleep(self.unit / 2 * failures),
            Backoff::Exponential => std::thread::sleep(self.unit * (1 << (failures - 1).min(3))),
            Backoff::RateLimit(wait) if wait > MAX_RATE_LIMIT_WAIT => {
                let minutes = wait.as_secs().div_ceil(60);
                return Err(Error::Hub(format!("{message}, and asks to wait {minutes} minutes")).into());
            }
            Backoff::RateLimit(wait) => {
                // The server rounds to whole seconds, so one more is added.
                let seconds = wait.as_secs() + 1;
                log::warn!("{message}; waiting {seconds} s, as its rate limit asks");
                for seconds_left in (1..=seconds).rev() {
                    (self.on_rate_limit)(Duration::from_secs(seconds_left));
                    std::thread::sleep(self.unit);
                }
            }
        }
        Ok(())
    }
}

/// Returns how long a refusal asks the client to wait, in its `RateLimit` header or else in `Retry-After`.
pub fn requested_wait(status: u16, headers: &HeaderMap) -> Option<Duration> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let until_reset = header("ratelimit").filter(|_| status == 429).and_then(seconds_until_reset);
    let seconds = until_reset.or_else(|| retry_after_seconds(header("retry-after")?.trim()))?;
    Some(Duration::from_secs(seconds))
}

/// Reads a header such as `"resolvers";r=0;t=55`, in which each quota has `r` requests left and resets in `t` seconds.
/// Only a quota that is used up is the reason for the refusal.
fn seconds_until_reset(header: &str) -> Option<u64> {
    let reset_if_used_up = |quota: &str| {
        let parameter = |name: &str| {
            let mut pairs = quota.split(';').filter_map(|pair| pair.split_once('='));
            pairs.find(|(key, _)| key.trim() == name)?.1.trim().parse::<u64>().ok()
        };
        if parameter("r").unwrap_or(0) == 0 { parameter("t") } else { None }
    };
    header.split(',').filter_map(reset_if_used_up).max()
}

/// Reads a number of seconds or an HTTP date.
fn retry_after_seconds(header: &str) -> Option<u64> {
    if let Ok(seconds) = header.parse() {
        return Some(seconds);
    }
    let time = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(header).ok()?;
    (time.as_second() - jiff::Timestamp::now().as_second()).try_into().ok()
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Transient { message, .. } => message.fmt(formatter),
            Self::Permanent(error) | Self::OtherLayout(error) => error.fmt(formatter),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Permanent(error)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Transient { message, .. } => {
                Self::Hub(format!("{message}; the next attempt goes on from where this one stopped"))
            }
            Failure::Permanent(error) | Failure::OtherLayout(error) => error,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_is_that_of_the_quota_that_is_used_up() {
        let wait = |status, pairs: &[(&'static str, &str)]| {
            let headers = pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
            requested_wait(status, &headers).map(|wait| wait.as_secs())
        };
        let retry_after = ("retry-after", "8");
        assert_eq!(wait(429, &[("ratelimit", r#""api";r=9;t=99, "resolvers"; r=0; t=55"#), retry_after]), Some(55));
        assert_eq!(wait(429, &[("ratelimit", r#""api";r=9;t=99"#), retry_after]), Some(8));
        assert_eq!(wait(503, &[("ratelimit", r#""api";r=0;t=99"#)]), None);
        assert_eq!(wait(429, &[("retry-after", "soon")]), None);
        assert!(wait(429, &[("retry-after", "Fri, 01 Jan 2100 00:00:00 GMT")]) > Some(3600));
    }
}
