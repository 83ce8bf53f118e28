//! `/metrics`, for Prometheus.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::Server;
use crate::runtime::pool::ModelStatus;
use crate::runtime::worker::WorkerStats;

/// The upper ends of the buckets for the time to the first token, in seconds.
const FIRST_TOKEN_BUCKETS: [f64; 7] = [0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0];

type Labels = Vec<(&'static str, String)>;
/// A metric's name, its help, and how it is read from one model's status and statistics.
type Reading = (&'static str, &'static str, fn(&ModelStatus, &WorkerStats) -> u64);

const GAUGES: [Reading; 8] = [
    ("up", "Whether the model is loaded and can answer", |status, _| {
        status.loaded.as_ref().is_some_and(|(model, _)| model.context().is_ok()).into()
    }),
    ("reserved_bytes", "The GPU memory that is set aside for the model", |status, _| {
        status.loaded.as_ref().map_or(0, |(_, residence)| residence.bytes)
    }),
    ("requests_running", "Replies in the batch", |_, it| it.occupancy.running as u64),
    ("requests_waiting", "Replies that wait for a place in the batch", |_, it| it.occupancy.waiting as u64),
    ("pages", "Pages that the KV cache has now, of 32 tokens each", |_, it| it.occupancy.pages as u64),
    ("pages_in_use", "Pages that running replies hold", |_, it| it.occupancy.pages_in_use as u64),
    ("slots_in_use", "Slots of recurrent state that running replies hold", |_, it| it.occupancy.slots_in_use as u64),
    ("snapshots", "Recurrent states that a later request could go on from", |_, it| it.occupancy.snapshots as u64),
];

/// The library appends `_total` to the name of each counter.
const COUNTERS: [Reading; 10] = [
    ("loads", "Times that the model was loaded", |status, _| status.loads),
    ("preemptions", "Replies that had to give up their pages and wait", |_, it| it.occupancy.preemptions),
    ("cache_resizes", "Times that a part of the cache grew, or the cache was given back", |_, it| it.occupancy.resizes),
    ("prompt_tokens", "Tokens in the prompts of finished replies, or embedded", |_, it| it.prompt_tokens as u64),
    ("cached_tokens", "Prompt tokens that were in the prefix cache", |_, it| it.cached_tokens as u64),
    ("generated_tokens", "Tokens generated", |_, it| it.generated_tokens as u64),
    ("drafted_tokens", "Tokens that the draft proposed", |_, it| it.occupancy.drafted),
    ("accepted_tokens", "Drafted tokens that the model accepted", |_, it| it.occupancy.accepted),
    ("cancellations", "Replies whose client hung up", |_, it| it.cancellations as u64),
    ("engine_failures", "Times that the engine had to be loaded again", |_, it| it.engine_failures as u64),
];

/// What the HTTP side counts. The workers count the rest.
pub struct Metrics {
    responses: Family<Labels, Counter>,
    first_token_seconds: Family<Labels, Histogram>,
}

impl Metrics {
    pub fn new() -> Self {
        let first_token_seconds: Family<Labels, Histogram> =
            Family::new_with_constructor(|| Histogram::new(FIRST_TOKEN_BUCKETS));
        Self { responses: Family::default(), first_token_seconds }
    }

    /// `model` is empty for a request that has reached none.
    pub fn count_response(&self, model: &str, status: StatusCode) {
        self.responses.get_or_create(&vec![("model", model.into()), ("status", status.as_str().into())]).inc();
    }

    pub fn observe_first_token(&self, model: &str, wait: Duration) {
        self.first_token_seconds.get_or_create(&vec![("model", model.into())]).observe(wait.as_secs_f64());
    }
}

pub async fn report(State(server): State<Arc<Server>>) -> impl IntoResponse {
    let mut models: Vec<(Labels, ModelStatus, WorkerStats)> = Vec::new();
    for offer in server.pool.loader().offers(false) {
        let status = server.pool.status(&offer.name);
        let stats =
            status.earlier.followed_by(status.loaded.as_ref().map(|(model, _)| model.stats()).unwrap_or_default());
        models.push((vec![("model", offer.name.clone())], status, stats));
    }
    let mut registry = Registry::with_prefix("warpweft");
    for (name, help, read) in GAUGES {
        let family = Family::<Labels, Gauge>::default();
        for (labels, status, stats) in &models {
            family.get_or_create(labels).set(read(status, stats) as i64);
        }
        registry.register(name, help, family);
    }
    for (name, help, read) in COUNTERS {
        let family = Family::<Labels, Counter>::default();
        for (labels, status, stats) in &models {
            family.get_or_create(labels).inc_by(read(status, stats));
        }
        registry.register(name, help, family);
    }
    let allocated = ConstGauge::new(crate::gpu::total_allocated_bytes() as i64);
    registry.register("gpu_allocated_bytes", "The GPU memory in the buffers of all models", allocated);
    let Metrics { responses, first_token_seconds } = &server.metrics;
    registry.register("http_responses", "Responses by their status", responses.clone());
    registry.register("time_to_first_token_seconds", "From a request to its first token", first_token_seconds.clone());

    let mut text = String::new();
    encode(&mut text, &registry).expect("writing to a string cannot fail");
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}
