//! The benchmark's result, as JSON and as text.

use std::fmt;

use crate::engine::KernelTime;
use crate::runtime::size;

/// The benchmark's figures. What was not measured is null in JSON.
#[derive(serde::Serialize)]
pub struct Report {
    pub adapter: String,
    pub batch: usize,
    pub prefill_tps: Option<f64>,
    pub decode_tps: Option<f64>,
    pub verify_step_s: Option<f64>,
    pub round_s: Option<f64>,
    /// The share of draft tokens that were accepted while decoding.
    pub acceptance: Option<f64>,
    pub dispatches_per_token: Option<usize>,
    /// The bytes of weights that are read for each token; a batch shares them.
    pub bytes_per_token: Option<u64>,
    pub copy_bytes_per_s: f64,
    pub gpu_bytes: u64,
    pub load_s: f64,
    pub all_reduce: Option<AllReduce>,
    pub prefill_profile: Option<Vec<KernelTime>>,
    pub decode_profile: Option<Vec<KernelTime>>,
    pub verify_profile: Option<Vec<KernelTime>>,
}

/// The round trip of one all-reduce, for one of so many ranks of tensor parallelism that was timed alone.
#[derive(serde::Serialize)]
pub struct AllReduce {
    pub ranks: usize,
    /// For a row of each sequence.
    pub decode_s: f64,
    /// For a whole chunk of prefill.
    pub prefill_s: f64,
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "adapter  {}, copying at {:.0} GB/s", self.adapter, self.copy_bytes_per_s / 1e9)?;
        writeln!(out, "load     {:.2} s, {} of GPU memory", self.load_s, size::show(self.gpu_bytes))?;
        if self.batch > 1 {
            writeln!(out, "batch    {} sequences", self.batch)?;
        }
        if let Some(AllReduce { ranks, decode_s, prefill_s }) = self.all_reduce {
            let [decode, prefill] = [decode_s, prefill_s].map(|seconds| seconds * 1e6);
            writeln!(
                out,
                "rank     1 of {ranks}, alone; an all-reduce takes {decode:.0} µs in decode, {prefill:.0} µs in prefill"
            )?;
        }
        if let Some(tps) = self.prefill_tps {
            writeln!(out, "prefill  {tps:.1} tokens/s")?;
        }
        if let (Some(tps), Some(dispatches), Some(bytes)) =
            (self.decode_tps, self.dispatches_per_token, self.bytes_per_token)
        {
            let share = 100.0 * tps * bytes as f64 / self.copy_bytes_per_s;
            writeln!(
                out,
                "decode   {tps:.1} tokens/s, {dispatches} dispatches a step, {share:.0}% of the copy bandwidth"
            )?;
        }
        if let Some(seconds) = self.verify_step_s {
            writeln!(out, "verify   {:.3} ms a step", seconds * 1e3)?;
        }
        if let Some(seconds) = self.round_s {
            writeln!(out, "round    {:.3} ms, with the draft", seconds * 1e3)?;
        }
        if let Some(share) = self.acceptance {
            writeln!(out, "draft    {:.1}% of its proposals accepted", 100.0 * share)?;
        }
        for (phase, kernels) in
            [("prefill", &self.prefill_profile), ("decode", &self.decode_profile), ("verify", &self.verify_profile)]
        {
            if let Some(kernels) = kernels {
                write!(out, "{}", ProfileTable { phase, kernels })?;
            }
        }
        Ok(())
    }
}

/// The kernels of one phase, as text.
pub struct ProfileTable<'a> {
    pub phase: &'a str,
    pub kernels: &'a [KernelTime],
}

impl fmt::Display for ProfileTable<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let total: f64 = self.kernels.iter().map(|kernel| kernel.seconds).sum();
        writeln!(out, "\n{:<40}{:>8}{:>12}{:>8}{:>8}", self.phase, "calls", "µs each", "share", "GB/s")?;
        for KernelTime { kernel, dispatches, seconds, weight_bytes } in self.kernels {
            let (each, share) = (seconds * 1e6 / f64::from(*dispatches), 100.0 * seconds / total);
            let rate =
                if *weight_bytes > 0 { format!("{:.0}", *weight_bytes as f64 / seconds / 1e9) } else { "".into() };
            writeln!(out, "{kernel:<40}{dispatches:>8}{each:>12.1}{share:>7.1}%{rate:>8}")?;
        }
        Ok(())
    }
}
