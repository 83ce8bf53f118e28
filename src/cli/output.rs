//! Results to stdout, all else to stderr. `println!` would panic on a closed pipe, so nothing here uses it.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use crate::{Error, Result};

const STDOUT: &str = "standard output";

/// Writes `text` to stdout at once, as it is.
pub fn print(text: impl Display) -> Result<()> {
    let mut stdout = io::stdout().lock();
    write!(stdout, "{text}").and_then(|()| stdout.flush()).map_err(Error::io(STDOUT))
}

/// Writes `value` to stdout as one line.
pub fn print_json(value: &serde_json::Value) -> Result<()> {
    // serde_json leaves DEL and the C1 controls as they are, and some terminals obey those.
    print(format_args!("{}\n", escape_controls(&value.to_string())))
}

/// Writes a line to stderr. If that fails, there is nowhere left to say so.
pub(super) fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", harmless(&text.to_string()));
}

/// `text` without the power to command a terminal: carriage returns are dropped, other controls are spelled out.
pub(super) fn harmless(text: &str) -> String {
    escape_controls(&text.replace('\r', ""))
}

/// Spells out every control character but newline and tab, as JSON would.
fn escape_controls(text: &str) -> String {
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

/// Reports a failure on stderr. A reader that has seen enough, such as `head`, is not one.
pub fn exit_with(result: Result<()>) -> ExitCode {
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(Error::Io { path, cause }) if cause.kind() == ErrorKind::BrokenPipe && path.as_os_str() == STDOUT => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            note(format_args!("error: {error}"));
            ExitCode::FAILURE
        }
    }
}

/// Sends this crate's warnings to stderr.
pub fn init_logger() {
    if log::set_logger(&Warnings).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}

struct Warnings;

impl log::Log for Warnings {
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
