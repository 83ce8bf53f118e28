//! Checks a schema's regular expressions before a reply depends on them.
//!
//! llguidance builds a pattern's automaton lazily, as tokens come. A pattern such as `a.{40}` has so many states that
//! this would fail in mid-reply. Their number doubles with each byte, whereas a long repetition such as `^.{1,9999}$`
//! adds only a few. So the start of the automaton is built here, and must stay within a limit.

use std::collections::HashSet;

use llguidance::derivre::{Regex, RegexBuilder};
use llguidance::regex_to_lark;

use super::limits::{Budget, MAX_PATTERN_BYTES, MAX_PATTERN_STATES, PATTERN_PREFIX_BYTES};
use crate::printable::printable;

/// Parsing a pattern and following one transition take time that derivre does not count. These are in its units.
const FUEL_PER_PATTERN_BYTE: u64 = 100;
const FUEL_PER_TRANSITION: u64 = 1;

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

    let mut builder = RegexBuilder::new();
    // JSON Schema's `\d` and `\w` are ASCII, as in JavaScript.
    let expression = builder.mk_regex_for_serach(&regex_to_lark(pattern, "dw")).map_err(|cause| {
        // The last line of the message names the construct, and the lines before it quote the pattern.
        let cause = cause.to_string();
        let construct = cause.lines().last().unwrap_or_default().trim_start_matches("error: ");
        refusal(&format!("is not supported ({construct})"))
    })?;
    let Ok(mut regex) = builder.into_regex_limited(expression, fuel) else {
        budget.spend_pattern_fuel(fuel);
        return Err(too_complex());
    };
    let (is_small, used_fuel) = explore(&mut regex, fuel);
    budget.spend_pattern_fuel(used_fuel);
    if is_small { Ok(()) } else { Err(too_complex()) }
}

/// Visits the states near the start. It says whether that was possible within the limits, and how much fuel it took.
fn explore(regex: &mut Regex, fuel: u64) -> (bool, u64) {
    // Bytes that the pattern treats alike lead to the same state, so one of each class is enough.
    let mut classes = HashSet::new();
    let bytes: Vec<u8> = (0..=255).filter(|byte| classes.insert(regex.alpha().map(*byte))).collect();

    let mut frontier = vec![regex.initial_state()];
    let mut seen = HashSet::new();
    let mut used_fuel = 0;
    let mut transitions = 0;
    for _ in 0..PATTERN_PREFIX_BYTES {
        for state in std::mem::take(&mut frontier) {
            for &byte in &bytes {
                let next = regex.transition(state, byte);
                if !next.is_dead() && seen.insert(next.as_u32()) {
                    frontier.push(next);
                }
                transitions += 1;
                used_fuel = regex.cost() + FUEL_PER_TRANSITION * transitions;
                if seen.len() > MAX_PATTERN_STATES || used_fuel > fuel {
                    return (false, used_fuel);
                }
            }
        }
    }
    (true, used_fuel)
}
