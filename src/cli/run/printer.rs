//! Shows a reply as it comes: the answer on stdout, the reasoning on stderr.

use std::io::{self, IsTerminal, Write};

use crate::Result;
use crate::chat::ReplyEvent;
use crate::cli::print;
use crate::runtime::terminal::harmless;

pub struct Printer {
    /// Without a tokenizer, the reply is shown as token ids.
    has_text: bool,
    shown_ids: usize,
    in_reasoning: bool,
    at_line_start: bool,
}

impl Printer {
    pub fn new(has_text: bool) -> Self {
        Self { has_text, shown_ids: 0, in_reasoning: false, at_line_start: false }
    }

    /// Shows `events` or, without a tokenizer, those of the reply's `ids` that are new.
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
                    print(text)?;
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

    /// Ends the reply's last line.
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

/// Writes to stderr. A terminal gets the text faint and harmless, and a pipe or a file gets it exactly.
pub fn dim(text: &str) {
    let mut stderr = io::stderr();
    let text = if !stderr.is_terminal() {
        text.to_owned()
    } else if std::env::var_os("NO_COLOR").is_some() {
        harmless(text)
    } else {
        format!("\u{1b}[2m{}\u{1b}[0m", harmless(text))
    };
    let _ = stderr.write_all(text.as_bytes());
}
