//! Messages on stderr, written so that no text in them can command a terminal.

use std::fmt::Display;
use std::io::{self, Write};

/// Writes a line to stderr. `eprintln!` would panic on a closed pipe, where there is nobody left to tell.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", harmless(&text.to_string()));
}

/// Returns `text` with carriage returns dropped and the other control characters spelled out.
pub fn harmless(text: &str) -> String {
    escape_controls(&text.replace('\r', ""))
}

/// Spells out every control character but newline and tab, as JSON would.
pub fn escape_controls(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() && !matches!(character, '\n' | '\t') {
            escaped += &format!("\\u{:04x}", u32::from(character));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Sends this crate's warnings to stderr.
pub fn init_logger() {
    if log::set_logger(&StderrLogger).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}

struct StderrLogger;

impl log::Log for StderrLogger {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("warpweft")
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            note(format_args!("warning: {}", record.args()));
        }
    }

    fn flush(&self) {}
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_control_reaches_the_terminal() {
        let shown = super::harmless("a\u{1b}]52;c\u{7}\u{9b}2J\r\n\té");
        assert_eq!(shown, "a\\u001b]52;c\\u0007\\u009b2J\n\té");
    }
}
