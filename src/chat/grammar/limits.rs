//! The limits on what one request may have compiled into a grammar. The manual states them.

/// The most properties that one object may have. llguidance's time grows with their square.
pub const MAX_OBJECT_PROPERTIES: usize = 1000;

/// The most ways in which one value may go on: the optional properties of all its alternatives, and the alternatives
/// themselves. The parser keeps them all alive at once, and the time for each mask grows with their square.
pub const MAX_BRANCHES: usize = 2500;

/// The most properties of all objects together. llguidance numbers a grammar's symbols with 16 bits, and a property
/// takes up to four.
const MAX_TOTAL_PROPERTIES: usize = 10_000;

/// The most parts of all schemas together. A part is a subschema or a value of an `enum`. Long strings, patterns and
/// formats count as several, and so does whatever an intersection repeats.
const MAX_TOTAL_PARTS: usize = 200_000;

/// A string counts as one more part for every so many bytes.
pub const BYTES_PER_PART: usize = 32;

pub const MAX_ENUM_VALUES: usize = 10_000;

/// The most levels that following every `$ref` once can lead down, which bounds llguidance's recursion. Each definition
/// adds the depth at which its deepest `$ref` stands.
pub const MAX_REFERENCE_LEVELS: usize = 4096;

/// The most levels of subschemas that may have to be merged, or passed before a value starts.
pub const MAX_EXPANSION_DEPTH: usize = 256;

/// The largest `minLength`, `minItems` or `minProperties`.
pub const MAX_MINIMUM_COUNT: u64 = 10_000;

/// The largest `multipleOf`, read without its decimal point. Its automaton has a state for each remainder.
pub const MAX_DIVISOR: usize = 100_000;

pub const MAX_PATTERN_BYTES: usize = 4096;

/// The most states that a pattern's automaton may reach within the first [`PATTERN_PREFIX_BYTES`] of a string.
pub const MAX_PATTERN_STATES: usize = 20_000;
pub const PATTERN_PREFIX_BYTES: usize = 32;

/// The most work to spend on the automata of one pattern and of all patterns, in derivre's units.
pub const MAX_PATTERN_FUEL: u64 = 5_000_000;
const MAX_TOTAL_PATTERN_FUEL: u64 = 4 * MAX_PATTERN_FUEL;

/// The stack on which a grammar is compiled. Only the pages that are used take memory. It leaves 32 KiB for each of
/// [`MAX_REFERENCE_LEVELS`], several times what an optimised build takes, because a debug build takes more.
#[cfg(not(target_arch = "wasm32"))]
pub const COMPILER_STACK_BYTES: usize = 128 << 20;

/// What the schemas of one request have used so far. An error continues a sentence about the schema.
#[derive(Debug, Default)]
pub struct Budget {
    parts: usize,
    properties: usize,
    pattern_fuel: u64,
}

impl Budget {
    pub fn spend_parts(&mut self, parts: usize) -> Result<(), String> {
        self.parts = self.parts.saturating_add(parts);
        if self.parts > MAX_TOTAL_PARTS {
            return Err(format!("is too large: a request's schemas may expand to {MAX_TOTAL_PARTS} parts in all"));
        }
        Ok(())
    }

    /// Counts the properties of one object.
    pub fn spend_properties(&mut self, properties: usize) -> Result<(), String> {
        if properties > MAX_OBJECT_PROPERTIES {
            return Err(format!("has an object with {properties} properties; the limit is {MAX_OBJECT_PROPERTIES}"));
        }
        self.properties += properties;
        if self.properties > MAX_TOTAL_PROPERTIES {
            return Err(format!("is too large: a request's schemas may have {MAX_TOTAL_PROPERTIES} properties in all"));
        }
        Ok(())
    }

    /// The fuel that the next pattern may use.
    pub fn pattern_fuel(&self) -> u64 {
        MAX_TOTAL_PATTERN_FUEL.saturating_sub(self.pattern_fuel).min(MAX_PATTERN_FUEL)
    }

    pub fn spend_pattern_fuel(&mut self, fuel: u64) {
        self.pattern_fuel += fuel;
    }
}
