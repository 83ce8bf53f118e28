//! What a check of a GPU has found, as data and as text for a bug report.

use std::fmt;

use serde::Serialize;

use crate::{ArithmeticRates, DeviceSummary};

/// The outcome of [`check`](super::check). It displays as a report that can be pasted into a bug report.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CheckReport {
    /// The GPU's name.
    pub adapter: String,
    /// Whether every case has passed.
    pub passed: bool,
    /// Each case, in the order in which they ran.
    pub checks: Vec<CheckResult>,
    /// The time that the whole check took.
    pub seconds: f64,
    /// The GPU's driver and the features that were used.
    pub device: DeviceSummary,
    /// The timing of the GPU's arithmetic, which decides the features that are used.
    pub multiply_adds_per_second: Option<ArithmeticRates>,
    /// The bytes that a kernel which only copies reads and writes in a second.
    pub copy_bytes_per_second: Option<f64>,
    /// The version of warpweft.
    pub version: &'static str,
    /// The operating system and the processor's architecture.
    pub system: String,
}

/// The outcome of one case. It displays as a line of the report.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CheckResult {
    /// The weight format or the model family, or `sampling`.
    pub name: String,
    /// Whether the results were right.
    pub passed: bool,
    /// The time that the case took. The formats' kernels are compiled before that.
    pub seconds: f64,
    /// What went wrong, if anything did.
    pub problem: Option<String>,
}

impl fmt::Display for CheckResult {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let verdict = if self.passed { "ok" } else { "FAILED" };
        write!(formatter, "{verdict:<7}{:<24}{:>6.2} s", self.name, self.seconds)?;
        self.problem.iter().try_for_each(|problem| write!(formatter, "  {problem}"))
    }
}

impl fmt::Display for CheckReport {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let DeviceSummary { name, kind, driver, backend, memory, features, kernels, .. } = &self.device;
        writeln!(formatter, "warpweft {} on {}", self.version, self.system)?;
        writeln!(formatter, "adapter     {name} ({kind})")?;
        writeln!(formatter, "driver      {}", format!("{driver} on {backend}").trim_start_matches(" on "))?;
        if let Some(bytes) = memory {
            writeln!(formatter, "memory      {:.1} GB", *bytes as f64 / 1e9)?;
        }
        writeln!(formatter, "features    {}", if features.is_empty() { "none".into() } else { features.join(", ") })?;
        writeln!(formatter, "kernels     {}", kernels.join(", "))?;
        if let Some(ArithmeticRates { f32, f16, int8, matrices, is_noisy }) = self.multiply_adds_per_second {
            let timed = [("f32", f32), ("f16", f16), ("int8", int8), ("matrices", matrices)].into_iter();
            let caveat = if is_noisy { " (noisy)" } else { "" };
            // A multiply-add is two operations.
            let rates =
                timed.filter(|(_, rate)| *rate > 0.0).map(|(kind, rate)| format!("{kind} {:.1}", rate / 0.5e12));
            writeln!(formatter, "arithmetic  {} TOP/s{caveat}", rates.collect::<Vec<_>>().join(", "))?;
        }
        if let Some(rate) = self.copy_bytes_per_second {
            writeln!(formatter, "bandwidth   {:.0} GB/s", rate / 1e9)?;
        }
        writeln!(formatter)?;
        self.checks.iter().try_for_each(|check| writeln!(formatter, "{check}"))?;
        let passes = self.checks.iter().filter(|check| check.passed).count();
        writeln!(formatter, "\n{passes} of {} checks passed in {:.1} s", self.checks.len(), self.seconds)
    }
}
