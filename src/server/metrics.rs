//! What `/metrics` reports, in Prometheus's text format.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::http::StatusCode;

use crate::Occupancy;

/// The upper ends of the histogram's buckets.
const WAIT_SECONDS: [f64; 8] = [0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0, f64::INFINITY];

#[derive(Debug, Default)]
pub struct Metrics {
    pub occupancy: Occupancy,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    pub cancellations: usize,
    pub engine_failures: usize,
    responses: BTreeMap<u16, usize>,
    /// How many first tokens came within each of [`WAIT_SECONDS`].
    waits: [usize; WAIT_SECONDS.len()],
    total_wait: Duration,
}

impl Metrics {
    pub fn count_response(&mut self, status: StatusCode) {
        *self.responses.entry(status.as_u16()).or_default() += 1;
    }

    pub fn count_first_token(&mut self, wait: Duration) {
        self.total_wait += wait;
        for (count, most) in self.waits.iter_mut().zip(WAIT_SECONDS) {
            *count += usize::from(wait.as_secs_f64() <= most);
        }
    }

    pub fn report(&self, is_up: bool) -> String {
        let engine = self.occupancy;
        let plain = [
            ("up", "Whether the engine can answer", is_up.into()),
            ("requests_running", "Replies in the batch", engine.running),
            ("requests_waiting", "Replies that wait for a place in it", engine.waiting),
            ("pages", "Pages of the cache, of 32 tokens each", engine.pages),
            ("pages_in_use", "Pages that running replies hold", engine.pages_in_use),
            ("slots_in_use", "Slots of recurrent state that running replies hold", engine.slots_in_use),
            ("snapshots", "Recurrent states that a later request could go on from", engine.snapshots),
            ("preemptions_total", "Replies that had to give up their pages and wait", engine.preemptions as usize),
            ("prompt_tokens_total", "Tokens in the prompts of finished replies", self.prompt_tokens),
            ("cached_tokens_total", "Those of them that were in the cache", self.cached_tokens),
            ("generated_tokens_total", "Tokens generated", self.generated_tokens),
            ("drafted_tokens_total", "Tokens that the draft proposed", engine.drafted as usize),
            ("accepted_tokens_total", "Those of them that the model accepted", engine.accepted as usize),
            ("cancellations_total", "Replies whose client hung up", self.cancellations),
            ("engine_failures_total", "Times that the engine had to be loaded again", self.engine_failures),
        ];
        let mut text = String::new();
        for (name, help, value) in plain {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            text += &family(name, kind, help, [format!(" {value}")]);
        }
        let responses = self.responses.iter().map(|(status, count)| format!("{{status=\"{status}\"}} {count}"));
        text += &family("http_responses_total", "counter", "Responses by their status", responses);
        let bucket = |(most, count): (&f64, usize)| format!("_bucket{{le=\"{most}\"}} {count}").replace("inf", "+Inf");
        let [.., count] = self.waits;
        let totals = [format!("_sum {}", self.total_wait.as_secs_f64()), format!("_count {count}")];
        let waits = WAIT_SECONDS.iter().zip(self.waits).map(bucket).chain(totals);
        text + &family("time_to_first_token_seconds", "histogram", "From a request to its first token", waits)
    }
}

/// Each of `samples` is what follows the name on a line.
fn family(name: &str, kind: &str, help: &str, samples: impl IntoIterator<Item = String>) -> String {
    let heading = format!("# HELP warpweft_{name} {help}.\n# TYPE warpweft_{name} {kind}\n");
    samples.into_iter().fold(heading, |text, sample| text + "warpweft_" + name + &sample + "\n")
}
