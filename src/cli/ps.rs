//! `warpweft ps`

use std::time::Duration;

use serde::Deserialize;

use super::output::{note, print_table};
use super::serve::{DEFAULT_HOST, DEFAULT_PORT};
use super::{print_json, size};
use crate::{Error, Result};

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, clap::Args)]
pub struct PsArgs {
    /// The server's address
    #[arg(long, env = "WARPWEFT_HOST", default_value = DEFAULT_HOST)]
    host: String,
    /// The server's port
    #[arg(long, env = "WARPWEFT_PORT", default_value_t = DEFAULT_PORT)]
    port: u16,
    /// The server's key, if it has one
    #[arg(long, value_name = "KEY", env = "WARPWEFT_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
}

#[derive(Deserialize)]
struct Running {
    name: String,
    size_vram: u64,
    context_length: usize,
    expires_at: String,
    #[serde(default)]
    requests: usize,
}

pub fn run(args: &PsArgs, json: bool) -> Result<()> {
    let host = match &*args.host {
        "0.0.0.0" => DEFAULT_HOST.into(),
        "::" => "[::1]".into(),
        address if address.parse::<std::net::Ipv6Addr>().is_ok() => format!("[{address}]"),
        name => name.to_owned(),
    };
    let server = format!("http://{host}:{}", args.port);
    let agent = ureq::Agent::config_builder().proxy(None).max_redirects(0).timeout_global(Some(TIMEOUT)).build();
    let mut request = agent.new_agent().get(format!("{server}/api/ps"));
    if let Some(key) = &args.api_key {
        request = request.header("authorization", format!("Bearer {key}"));
    }
    let text = request.call().and_then(|response| response.into_body().read_to_string()).map_err(|cause| {
        Error::request(match cause {
            ureq::Error::StatusCode(401) => format!("the server at {server} needs its key; give --api-key"),
            _ => format!("no server answers at {server} ({cause}); start one with `warpweft serve`, or give --port"),
        })
    })?;
    let not_ours = |_| Error::request(format!("what answers at {server} is not a warpweft server"));
    let answer: serde_json::Value = text.parse().map_err(not_ours)?;
    let models = Vec::<Running>::deserialize(&answer["models"]).map_err(not_ours)?;
    if json {
        return print_json(&answer);
    }
    if models.is_empty() {
        note("no model is loaded");
        return Ok(());
    }
    let row = |it: Running| {
        [
            it.name,
            size::show(it.size_vram),
            it.context_length.to_string(),
            it.requests.to_string(),
            until(&it.expires_at),
        ]
    };
    let heading = ["NAME", "GPU MEMORY", "CONTEXT", "REQUESTS", "UNLOADED"].map(String::from);
    print_table(&Vec::from_iter([heading].into_iter().chain(models.into_iter().map(row))))
}

fn until(time: &str) -> String {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
    let left = time.parse().ok().and_then(|time| Duration::try_from(jiff::Timestamp::now().duration_until(time)).ok());
    match left.unwrap_or_default() {
        left if left > CENTURY => "never".into(),
        left => format!("in {}", indicatif::HumanDuration(left)),
    }
}
