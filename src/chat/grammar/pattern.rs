//! Checks a schema's regular expressions before a reply depends on them.
//!
//! llguidance builds a pattern's automaton lazily, as tokens come. A pattern such as `a.{40}` has so many states that
//! this would fail in mid-reply. Their number doubles with each byte, whereas a long repetition such as `^.{1,9999}$`
//! adds only a few. So the start of the automaton is built here, and must stay within a limit.

use super::compiler::explore_pattern;
use super::limits::{Budget, MAX_PATTERN_BYTES};
use crate::printable::printable;

/// Parsing a pattern takes time that derivre does not count. This is in its units.
const FUEL_PER_PATTERN_BYTE: u64 = 100;

/// Refuses a pattern that llguidance cannot follow, with words that continue a sentence about the schema.
pub fn check(pattern: &str, budget: &mut Budget) -> Result<(), String> {
    let refusal = |problem: &str| format!("has a pattern that {}: {}", printable(problem), printable(pattern));
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(refusal(&format!("is longer than {MAX_PATTERN_BYTES} bytes")));
    }
    let too_complex = || refusal("is too complex; anchor it with ^ and $, or lower its repetition counts");
    budget.spend_pattern_fuel(FUEL_PER_PATTERN_BYTE * pattern.len() as u64);
    let fuel = budget.pattern_fuel();
    if fuel == 0 {
        return Err(refusal("is one too many, since the request's patterns together are too complex"));
    }

    let (is_small, used_fuel) = explore_pattern(pattern, fuel).map_err(|cause| {
        // The last line of the message names the construct, and the lines before it quote the pattern.
        let construct = cause.lines().last().unwrap_or_default().trim_start_matches("error: ");
        refusal(&format!("is not supported ({construct})"))
    })?;
    budget.spend_pattern_fuel(used_fuel);
    if is_small { Ok(()) } else { Err(too_complex()) }
}
