//! Mutation fuzzing, as ordinary tests.
//!
//! A fuzz target is a test whose name starts with `fuzz_`. It gives [`run`] some valid inputs and a function that
//! panics if the code under test misbehaves. In the test suite each target tries a few hundred mutated inputs, the same
//! ones on every run. To fuzz for ten minutes of CPU time a target:
//!
//! ```sh
//! WARPWEFT_FUZZ_SECONDS=600 cargo test --lib fuzz_ -- --nocapture
//! ```
//!
//! `WARPWEFT_FUZZ_SEED` picks another sequence of inputs. A failure prints the input, and the same seed repeats it.
//!
//! There is no coverage feedback, which would need an instrumented build. Instead the target describes what each input
//! led to, and an input with a new outcome joins the corpus, so that mutations build on each other.

mod checkpoint;
mod gguf;

use std::collections::HashSet;
use std::hash::Hash;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

/// How many inputs a target tries when no duration is set.
const QUICK_INPUTS: u64 = 300;
const MAX_CORPUS_INPUTS: usize = 4096;
const MAX_MUTATIONS_PER_INPUT: usize = 4;
/// Mutations do not grow a part beyond this size.
const MAX_PART_BYTES: usize = 1 << 18;

/// Values that tend to sit at the edge of a check or of an integer type.
const EDGE_VALUES: &str = "0 1 2 3 7 -1 64 255 256 1024 65536 16777216 2147483648 4294967295 4294967296 \
    18446744073709551615 0.5 1e-40 1e39 null true false \"\" [] {}";

/// One input: the byte strings that a target needs, such as the files of a checkpoint. Mutations keep their number.
pub type Input = Vec<Vec<u8>>;

/// Calls `target` with the `seeds`, and then with mutations of them, which insert the words of `dictionary` among
/// other things. `target` returns a coarse description of the outcome, such as the kind of error.
pub fn run<Outcome: Hash + Eq>(
    name: &str,
    seeds: Vec<Input>,
    dictionary: &[&str],
    mut target: impl FnMut(&Input) -> Outcome,
) {
    let duration = setting("WARPWEFT_FUZZ_SECONDS").map(Duration::from_secs);
    let mut mutator = Mutator { state: setting("WARPWEFT_FUZZ_SEED").unwrap_or(1), dictionary };
    let mut outcome_of = |input: &Input| {
        catch_unwind(AssertUnwindSafe(|| target(input))).unwrap_or_else(|panic| {
            for part in input {
                eprintln!("{name} failed on: b\"{}\"", part.escape_ascii());
            }
            resume_unwind(panic)
        })
    };

    let clock = CpuClock::start();
    let mut outcomes: HashSet<Outcome> = seeds.iter().map(&mut outcome_of).collect();
    let mut corpus = seeds;
    let mut inputs = 0;
    while duration.map_or(inputs < QUICK_INPUTS, |duration| clock.elapsed() < duration) {
        for _ in 0..100 {
            let input = mutator.next_input(&corpus);
            if outcomes.insert(outcome_of(&input)) && corpus.len() < MAX_CORPUS_INPUTS {
                corpus.push(input);
            }
            inputs += 1;
        }
    }
    println!("{name}: {inputs} inputs, {} outcomes, {:.0?} of CPU time", outcomes.len(), clock.elapsed());
}

/// The start of an error's message without its numbers and quotations, which makes a good outcome.
pub fn kind_of_error(error: &impl ToString) -> String {
    let message = error.to_string();
    let unquoted = message.split(['`', '"']).step_by(2).flat_map(str::chars);
    unquoted.filter(char::is_ascii_alphabetic).take(48).collect()
}

fn setting(variable: &str) -> Option<u64> {
    let text = std::env::var(variable).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{variable} must be a whole number")))
}

/// Measures this thread's CPU time on Linux, and the time that has passed elsewhere.
struct CpuClock {
    started: Instant,
    cpu_time_at_start: Duration,
}

impl CpuClock {
    fn start() -> Self {
        Self { started: Instant::now(), cpu_time_at_start: Self::cpu_time().unwrap_or_default() }
    }

    fn elapsed(&self) -> Duration {
        Self::cpu_time().map_or_else(|| self.started.elapsed(), |now| now - self.cpu_time_at_start)
    }

    fn cpu_time() -> Option<Duration> {
        // After the thread's name, the 12th and 13th fields are its user and system time in hundredths of a second.
        let status = std::fs::read_to_string("/proc/thread-self/stat").ok()?;
        let times = status.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
        let hundredths: Option<u64> = times.map(|time| time.parse::<u64>().ok()).sum();
        Some(Duration::from_millis(10 * hundredths?))
    }
}

struct Mutator<'a> {
    /// The state of a SplitMix64 generator.
    state: u64,
    dictionary: &'a [&'a str],
}

impl Mutator<'_> {
    fn next_input(&mut self, corpus: &[Input]) -> Input {
        let mut input = corpus[self.below(corpus.len())].clone();
        for _ in 0..=self.below(MAX_MUTATIONS_PER_INPUT) {
            let part = self.below(input.len());
            let donor = &corpus[self.below(corpus.len())][part];
            self.mutate(&mut input[part], donor);
            input[part].truncate(MAX_PART_BYTES);
        }
        input
    }

    /// Replaces one range of `bytes`. `donor` is the same part of another input.
    fn mutate(&mut self, bytes: &mut Vec<u8>, donor: &[u8]) {
        let span = self.span(bytes);
        let point = span.start..span.start;
        let (range, replacement) = match self.below(12) {
            0 => (span, Vec::new()),
            1 => (span.start..bytes.len(), Vec::new()),
            2 => (span.start..span.end.min(span.start + 1), vec![self.below(256) as u8]),
            3 => (point, donor[self.span(donor)].to_vec()),
            4 => {
                let copies = 1 << self.below(8);
                (point, bytes[span].repeat(copies))
            }
            5 | 6 => (point, self.word()),
            7 => (span, self.word()),
            // The other mutations keep JSON valid, and so reach the code behind the syntax.
            8 => (first_run(bytes, span.start, is_word_byte), self.word()),
            9 => {
                let donated = first_run(donor, self.below(donor.len() + 1), is_word_byte);
                (first_run(bytes, span.start, is_word_byte), donor[donated].to_vec())
            }
            _ => {
                let values: Vec<&str> = EDGE_VALUES.split(' ').collect();
                (first_run(bytes, span.start, u8::is_ascii_digit), values[self.below(values.len())].into())
            }
        };
        bytes.splice(range, replacement);
    }

    /// A range of `bytes`, which is more often short than long.
    fn span(&mut self, bytes: &[u8]) -> std::ops::Range<usize> {
        let start = self.below(bytes.len() + 1);
        let longest = 2 << self.below(7);
        start..bytes.len().min(start + 1 + self.below(longest))
    }

    fn word(&mut self) -> Vec<u8> {
        self.dictionary[self.below(self.dictionary.len())].into()
    }

    fn below(&mut self, bound: usize) -> usize {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut bits = self.state;
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((bits ^ bits >> 31) % bound as u64) as usize
    }
}

fn is_word_byte(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || *byte == b'_'
}

/// The whole of the first run of bytes that `belongs` to and that reaches past `from`. It is empty if there is none.
fn first_run(bytes: &[u8], from: usize, belongs: fn(&u8) -> bool) -> std::ops::Range<usize> {
    let Some(inside) = (from..bytes.len()).find(|&index| belongs(&bytes[index])) else { return from..from };
    let before = bytes[..inside].iter().rev().take_while(|byte| belongs(byte)).count();
    let after = bytes[inside..].iter().take_while(|byte| belongs(byte)).count();
    inside - before..inside + after
}
