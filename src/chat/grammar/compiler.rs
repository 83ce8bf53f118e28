//! The calls of llguidance that compile a grammar and follow it.
//!
//! Of the crate, this file uses only [`limits`](super::limits), because `wasm/` builds the two into a module of their
//! own. `imported.rs` has the same interface, and calls that module.

use std::collections::HashSet;
use std::sync::Arc;

use llguidance::api::{ParserLimits, TopLevelGrammar};
use llguidance::derivre::{Regex, RegexBuilder};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory, regex_to_lark};

use super::limits::{MAX_BRANCHES, MAX_PATTERN_FUEL, MAX_PATTERN_STATES, PATTERN_PREFIX_BYTES};

/// Following one transition takes time that derivre does not count. This is in its units.
const FUEL_PER_TRANSITION: u64 = 1;

/// Compiles grammars for one vocabulary.
pub struct Compiler(ParserFactory);

impl Compiler {
    /// `spellings` has the bytes of each token. Requests differ in their end tokens, so one more token, whose id is
    /// the number of spellings, stands for all of them.
    pub fn new(spellings: &[Vec<u8>]) -> Result<Self, String> {
        let words = [spellings, &[vec![TokTrie::SPECIAL_TOKEN_MARKER, b'.']]].concat();
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, spellings.len() as u32), &words);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment).map_err(|cause| cause.to_string())?;
        *factory.quiet().limits_mut() = parser_limits();
        Ok(Self(factory))
    }

    pub fn compile(&self, lark: String) -> Result<Parser, String> {
        let mut parser = Parser(Matcher::new(self.0.create_parser(TopLevelGrammar::from_lark(lark))));
        // Some faults show only when the first mask is made.
        parser.mask()?;
        Ok(parser)
    }
}

/// A position in a grammar. Clones share the grammar and the lexer's automaton, which are nearly all of the memory.
#[derive(Clone)]
pub struct Parser(Matcher);

impl Parser {
    /// Returns a bit for each token that may come next.
    pub fn mask(&mut self) -> Result<Vec<u32>, String> {
        self.0.compute_mask_or_eos().map(|mask| mask.as_slice().into()).map_err(|cause| cause.to_string())
    }

    pub fn accept(&mut self, token: u32) -> Result<(), String> {
        self.0.consume_token(token).map_err(|cause| cause.to_string())
    }
}

/// llguidance's own limits. Those that apply to each token would end a reply in the middle, so they lie above what our
/// limits let a schema need.
fn parser_limits() -> ParserLimits {
    ParserLimits {
        max_items_in_row: 8 * MAX_BRANCHES,
        step_max_items: 2_000_000,
        // A string with a `maxLength` takes about four states for each of its characters, of 500 bytes each.
        max_lexer_states: 500_000,
        initial_lexer_fuel: 10_000_000,
        step_lexer_fuel: MAX_PATTERN_FUEL,
        verbose_errors: false,
        ..ParserLimits::default()
    }
}

/// Builds the start of a pattern's automaton. It says whether that was possible within the limits, and how much of
/// `fuel` it took. An error says why the pattern cannot be parsed.
pub fn explore_pattern(pattern: &str, fuel: u64) -> Result<(bool, u64), String> {
    let mut builder = RegexBuilder::new();
    // JSON Schema's `\d` and `\w` are ASCII, as in JavaScript.
    let expression = builder.mk_regex_for_serach(&regex_to_lark(pattern, "dw")).map_err(|cause| cause.to_string())?;
    Ok(builder.into_regex_limited(expression, fuel).map_or((false, fuel), |mut regex| explore(&mut regex, fuel)))
}

/// Visits the states near the start.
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
