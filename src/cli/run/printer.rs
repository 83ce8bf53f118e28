//! Shows a reply as it comes: the answer on stdout, the reasoning on stderr.

use std::io::{self, IsTerminal, Write};

use crate::Result;
use crate::chat::ReplyEvent;
use crate::cli::output::{harmless, print};

pub struct Printer {
    /// Without text, the reply is shown as token ids.
    has_text: bool,
    shown_ids: usize,
    in_reasoning: bool,
    at_line_start: bool,
}

impl Printer {
    pub fn new(has_text: bool) -> Self {
        Self { has_text, shown_ids: 0, in_reasoning: false, at_line_start: false }
    }

    /// Shows what is new. `ids` are all of the reply's so far.
    pub fn show(&mut self, events: &[ReplyEvent], ids: &[u32]) -> Result<()> {
        for event in events {
            match event {
                ReplyEvent::Reasoning(text) => {
                    self.in_reasoning = true;
                    dim(text);
                }
                ReplyEvent::Text(text) => {
                    self.end_reasoning();
                    self.at_line_start = text.ends_with('\n');
                    print(harmless(text))?;
                }
                ReplyEvent::Call(_) | ReplyEvent::Arguments(_) | ReplyEvent::Done(_) => {}
            }
        }
        if !self.has_text {
            for (index, id) in ids.iter().enumerate().skip(self.shown_ids) {
                print(format_args!("{}{id}", if index == 0 { "" } else { " " }))?;
            }
            self.shown_ids = ids.len();
        }
        Ok(())
    }

    pub fn end(&mut self) -> Result<()> {
        self.end_reasoning();
        if self.at_line_start { Ok(()) } else { print("\n") }
    }

    fn end_reasoning(&mut self) {
        if std::mem::take(&mut self.in_reasoning) {
            dim("\n\n");
        }
    }
}

/// Writes to stderr, faintly if that is a terminal.
pub fn dim(text: &str) {
    let is_styled = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let (faint, normal) = if is_styled { ("\u{1b}[2m", "\u{1b}[0m") } else { ("", "") };
    let _ = io::stderr().write_all(format!("{faint}{}{normal}", harmless(text)).as_bytes());
}
