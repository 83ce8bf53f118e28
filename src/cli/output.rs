//! Results go to stdout, and all else to stderr. `println!` would panic on a closed pipe, so nothing here uses it.

use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::process::ExitCode;

use super::advice::with_advice;
use crate::printable::printable;
pub(super) use crate::runtime::terminal::note;
use crate::runtime::terminal::{escape_controls, harmless};
use crate::{Error, Result};

const STDOUT: &str = "standard output";

/// Writes `text` to stdout at once. A pipe or a file gets it exactly; a terminal gets control characters spelled out.
pub fn print(text: impl Display) -> Result<()> {
    let mut stdout = io::stdout().lock();
    let text = if stdout.is_terminal() { harmless(&text.to_string()) } else { text.to_string() };
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).map_err(Error::io(STDOUT))
}

/// Writes `value` to stdout as one line.
pub fn print_json(value: &serde_json::Value) -> Result<()> {
    // serde_json leaves DEL and the C1 controls as they are, and some terminals obey those.
    print(format_args!("{}\n", escape_controls(&value.to_string())))
}

/// Writes rows as columns, of which the first row is the heading.
pub fn print_table<const COLUMNS: usize>(rows: &[[String; COLUMNS]]) -> Result<()> {
    let rows: Vec<[String; COLUMNS]> = rows.iter().map(|row| row.each_ref().map(printable)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; COLUMNS] = std::array::from_fn(width);
    for row in &rows {
        let line: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:<width$}   ")).collect();
        print(format_args!("{}\n", line.trim_end()))?;
    }
    Ok(())
}

/// Asks a question whose default answer is yes. Without a terminal, the answer is no.
pub fn confirm(question: &str) -> bool {
    if !io::stdin().is_terminal() || !io::stderr().is_terminal() {
        return false;
    }
    let _ = write!(io::stderr(), "{} [Y/n] ", harmless(question));
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).is_ok_and(|bytes| bytes > 0)
        && ["", "y", "yes"].contains(&&*answer.trim().to_lowercase())
}

/// Reports a failure on stderr, and returns the exit code. A reader that has seen enough, such as `head`, is no failure.
pub fn exit_with(result: Result<()>) -> ExitCode {
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(Error::Io { path, cause }) if cause.kind() == ErrorKind::BrokenPipe && path.as_os_str() == STDOUT => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            note(format_args!("error: {}", with_advice(&error)));
            ExitCode::FAILURE
        }
    }
}

/// Parses the program's arguments, or exits with clap's message.
pub(super) fn parse_arguments<Args: clap::Parser>() -> Args {
    Args::try_parse().unwrap_or_else(|error| {
        // clap quotes the arguments as they are, among its own colour codes.
        if !std::env::args_os().any(|argument| argument.to_string_lossy().contains(char::is_control)) {
            error.exit();
        }
        let message = harmless(&error.render().to_string());
        if error.use_stderr() {
            note(message.trim_end());
        } else {
            let _ = print(message);
        }
        std::process::exit(error.exit_code())
    })
}
