//! `/metrics`, for Prometheus.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::Server;

/// The upper ends of the buckets for the time to the first token, in seconds.
const FIRST_TOKEN_BUCKETS: [f64; 7] = [0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0];

/// What the HTTP side counts. The worker counts the rest.
pub struct Metrics {
    responses: Family<[(&'static str, u16); 1], Counter>,
    first_token_seconds: Histogram,
}

impl Metrics {
    pub fn new() -> Self {
        Self { responses: Family::default(), first_token_seconds: Histogram::new(FIRST_TOKEN_BUCKETS) }
    }

    pub fn count_response(&self, status: StatusCode) {
        self.responses.get_or_create(&[("status", status.as_u16())]).inc();
    }

    pub fn observe_first_token(&self, wait: Duration) {
        self.first_token_seconds.observe(wait.as_secs_f64());
    }
}

pub async fn report(State(server): State<Arc<Server>>) -> impl IntoResponse {
    let stats = server.worker.stats();
    let engine = stats.occupancy;
    let mut registry = Registry::with_prefix("warpweft");
    for (name, help, value) in [
        ("up", "Whether the engine can answer", server.worker.limits().is_ok().into()),
        ("requests_running", "Replies in the batch", engine.running),
        ("requests_waiting", "Replies that wait for a place in the batch", engine.waiting),
        ("pages", "Pages that the KV cache has now, of 32 tokens each", engine.pages),
        ("pages_in_use", "Pages that running replies hold", engine.pages_in_use),
        ("slots_in_use", "Slots of recurrent state that running replies hold", engine.slots_in_use),
        ("snapshots", "Recurrent states that a later request could go on from", engine.snapshots),
    ] {
        registry.register(name, help, ConstGauge::new(value as i64));
    }
    // The library appends `_total` to the name of each counter.
    for (name, help, value) in [
        ("preemptions", "Replies that had to give up their pages and wait", engine.preemptions),
        ("cache_resizes", "Times that a part of the cache grew, or the cache was given back", engine.resizes),
        ("prompt_tokens", "Tokens in the prompts of finished replies", stats.prompt_tokens as u64),
        ("cached_tokens", "Prompt tokens that were in the prefix cache", stats.cached_tokens as u64),
        ("generated_tokens", "Tokens generated", stats.generated_tokens as u64),
        ("drafted_tokens", "Tokens that the draft proposed", engine.drafted),
        ("accepted_tokens", "Drafted tokens that the model accepted", engine.accepted),
        ("cancellations", "Replies whose client hung up", stats.cancellations as u64),
        ("engine_failures", "Times that the engine had to be loaded again", stats.engine_failures as u64),
    ] {
        registry.register(name, help, ConstCounter::new(value));
    }
    let Metrics { responses, first_token_seconds } = &server.metrics;
    registry.register("http_responses", "Responses by their status", responses.clone());
    registry.register("time_to_first_token_seconds", "From a request to its first token", first_token_seconds.clone());

    let mut text = String::new();
    encode(&mut text, &registry).expect("writing to a string cannot fail");
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}
