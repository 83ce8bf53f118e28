//! The line editor of the terminal chat, with a history that outlasts it.

use std::path::PathBuf;

use rustyline::config::Behavior;
use rustyline::error::ReadlineError;
use rustyline::{Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};

use crate::runtime::store::data_folder;
use crate::{Error, Result};

/// A message of several lines stands between two of these.
const QUOTES: &str = "\"\"\"";
const HISTORY_ENTRIES: usize = 1000;

pub enum Input {
    Message(String),
    /// A line that starts with a slash: its first word, and the rest.
    Command(String, String),
    /// Ctrl-C.
    Interrupted,
    /// Ctrl-D.
    End,
}

pub struct Editor {
    editor: DefaultEditor,
    history_file: Option<PathBuf>,
}

impl Editor {
    pub fn new() -> Result<Self> {
        let config = Config::builder().behavior(Behavior::PreferTerm).history_ignore_space(true);
        let config = config.max_history_size(HISTORY_ENTRIES).map_err(terminal_error)?.build();
        let mut editor = DefaultEditor::with_config(config).map_err(terminal_error)?;
        editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        let folder = data_folder().ok().filter(|folder| std::fs::create_dir_all(folder).is_ok());
        let history_file = folder.map(|folder| folder.join("history.txt"));
        if let Some(file) = history_file.as_ref().filter(|file| file.exists())
            && let Err(cause) = editor.load_history(file)
        {
            log::warn!("cannot read {}: {cause}", file.display());
        }
        Ok(Self { editor, history_file })
    }

    pub fn read(&mut self) -> Result<Input> {
        let entry = match self.read_entry() {
            Ok(entry) => entry,
            Err(ReadlineError::Interrupted) => return Ok(Input::Interrupted),
            Err(ReadlineError::Eof) => return Ok(Input::End),
            Err(cause) => return Err(terminal_error(cause)),
        };
        self.remember(&entry);
        let trimmed = entry.trim();
        if !trimmed.starts_with('/') {
            return Ok(Input::Message(unquoted(&entry).into()));
        }
        let (word, rest) = trimmed.split_once(char::is_whitespace).unwrap_or((trimmed, ""));
        Ok(Input::Command(word.into(), unquoted(rest.trim()).into()))
    }

    /// Reads a line or, if that opens quotes, the lines up to the one that closes them.
    fn read_entry(&mut self) -> rustyline::Result<String> {
        let mut entry = self.editor.readline("> ")?;
        let is_open = |entry: &str| {
            let quoted = entry.trim().trim_start_matches("/system").trim_start().strip_prefix(QUOTES);
            quoted.is_some_and(|rest| !rest.ends_with(QUOTES))
        };
        while is_open(&entry) {
            entry = format!("{entry}\n{}", self.editor.readline(". ")?);
        }
        Ok(entry)
    }

    fn remember(&mut self, entry: &str) {
        if self.editor.add_history_entry(entry).unwrap_or(false)
            && let Some(file) = &self.history_file
            && let Err(cause) = self.editor.append_history(file)
        {
            log::warn!("the history is not saved, since {} cannot be written: {cause}", file.display());
            self.history_file = None;
        }
    }
}

fn unquoted(text: &str) -> &str {
    let inside = text.trim().strip_prefix(QUOTES).and_then(|rest| rest.strip_suffix(QUOTES));
    inside.map_or(text, |inside| inside.trim_matches('\n'))
}

pub fn terminal_error(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::io("the terminal")(std::io::Error::other(cause))
}
