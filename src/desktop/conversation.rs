//! A conversation as it is saved.
//!
//! Its turns form a tree. Regenerating a reply or editing a question adds a sibling, so neither loses anything; what
//! is shown, and what the model sees, is the branch that ends at the current turn.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::storage::versioned::Versioned;
use crate::chat::{self, Message, Role};
use crate::runtime::text_file;
use crate::{Error, Result, Sampling};

const LONGEST_TITLE_CHARS: usize = 80;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Conversation {
    /// The title is empty until the first question, or until the user gives one.
    pub title: String,
    /// When the last question was asked, in Unix seconds.
    pub updated: i64,
    pub style: Style,
    /// The question that is typed and not yet sent.
    pub draft: Question,
    /// The turns of every branch. A parent comes before its children.
    pub turns: Vec<Turn>,
    /// The index in `turns` of the last turn that is shown.
    current: Option<usize>,
}

/// How the model is to answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Style {
    pub system_prompt: String,
    /// The user's sampling, or `None` for the model's defaults.
    pub sampling: Option<SamplingChoice>,
    pub max_tokens: Option<usize>,
    /// Whether a model that can reason first may do so.
    pub reasons: bool,
}

/// The part of [`Sampling`] that the window offers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SamplingChoice {
    pub temperature: f32,
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Turn {
    parent: Option<usize>,
    pub question: Question,
    pub answer: Answer,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Question {
    pub text: String,
    pub files: Vec<Attachment>,
}

/// A text file as it was when it was attached.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Attachment {
    pub name: String,
    pub text: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Answer {
    pub model: String,
    pub reasoning: String,
    pub text: String,
    pub ending: Ending,
    /// How many of the oldest turns were left out to fit the context.
    pub dropped_turns: usize,
    pub prompt_tokens: usize,
    /// How many of the prompt's tokens were in the prefix cache. It is known only if the reply ran to its end.
    pub cached_tokens: Option<usize>,
    pub tokens: usize,
    pub tokens_per_second: Option<f32>,
    /// The model's context length, in tokens.
    pub context: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// The reply is being written, or was when the program ended.
    #[default]
    Unfinished,
    Complete,
    Stopped,
    /// The reply reached `max_tokens` or the end of the context.
    CutShort,
    Failed(String),
}

impl Versioned for Conversation {
    const VERSION: u64 = 1;

    fn check(&self) -> Result<(), String> {
        let is_tree = self.turns.iter().enumerate().all(|(index, turn)| turn.parent < Some(index));
        let is_sound = is_tree && self.current < Some(self.turns.len());
        if is_sound { Ok(()) } else { Err("it points to a turn that is not there".into()) }
    }
}

impl Conversation {
    pub fn new(style: Style) -> Self {
        Self { style, updated: jiff::Timestamp::now().as_second(), ..Self::default() }
    }

    /// Whether the conversation has nothing worth saving.
    pub fn is_blank(&self) -> bool {
        self.turns.is_empty() && self.draft.is_empty()
    }

    pub fn title(&self) -> &str {
        if self.title.is_empty() { "Untitled" } else { &self.title }
    }

    /// Returns the indices of the turns that are shown, the oldest first.
    pub fn branch(&self) -> Vec<usize> {
        let mut branch: Vec<_> = std::iter::successors(self.current, |index| self.turns[*index].parent).collect();
        branch.reverse();
        branch
    }

    pub fn last_turn(&self) -> Option<&Turn> {
        self.current.map(|index| &self.turns[index])
    }

    /// Returns the turns that stand in the place of `turn`, itself included, the oldest first.
    pub fn versions(&self, turn: usize) -> Vec<usize> {
        (0..self.turns.len()).filter(|other| self.turns[*other].parent == self.turns[turn].parent).collect()
    }

    /// Switches to `turn` and the latest of what followed it.
    pub fn show_version(&mut self, turn: usize) {
        let latest_child = |parent: &usize| self.turns.iter().rposition(|child| child.parent == Some(*parent));
        self.current = std::iter::successors(Some(turn), latest_child).last();
    }

    /// Adds a turn with no answer yet, `instead_of` another or else at the end, and gives its index.
    pub fn ask(&mut self, question: Question, instead_of: Option<usize>) -> usize {
        if self.title.is_empty() {
            let names = question.files.iter().map(|file| file.name.as_str());
            let line = question.text.lines().chain(names).map(str::trim).find(|line| !line.is_empty());
            self.title = line.unwrap_or_default().chars().take(LONGEST_TITLE_CHARS).collect();
        }
        let (index, parent) = (self.turns.len(), instead_of.map_or(self.current, |turn| self.turns[turn].parent));
        self.turns.push(Turn { parent, question, answer: Answer::default() });
        self.current = Some(index);
        self.updated = jiff::Timestamp::now().as_second();
        index
    }

    /// Deletes `turn` and all that followed it, and shows the latest version that is left in its place.
    pub fn delete(&mut self, turn: usize) {
        let parent = self.turns[turn].parent;
        let mut new_indices: Vec<Option<usize>> = Vec::new();
        for (index, old) in std::mem::take(&mut self.turns).into_iter().enumerate() {
            let new_parent = old.parent.and_then(|parent| new_indices[parent]);
            let has_lost_its_parent = old.parent.is_some() && new_parent.is_none();
            if index == turn || has_lost_its_parent {
                new_indices.push(None);
            } else {
                new_indices.push(Some(self.turns.len()));
                self.turns.push(Turn { parent: new_parent, ..old });
            }
        }
        // What came before it has kept its index.
        self.current = parent;
        if let Some(version) = self.turns.iter().rposition(|other| other.parent == parent) {
            self.show_version(version);
        }
    }

    /// Returns what the model is to answer: the branch, up to its last question.
    pub fn for_model(&self) -> chat::Conversation {
        let mut messages = Vec::new();
        let system_prompt = self.style.system_prompt.trim();
        if !system_prompt.is_empty() {
            messages.push(Message::new(Role::System, system_prompt));
        }
        for Turn { question, answer, .. } in self.branch().into_iter().map(|index| &self.turns[index]) {
            let mut reply = Message::new(Role::Assistant, &answer.text);
            reply.reasoning = Some(answer.reasoning.clone()).filter(|reasoning| !reasoning.is_empty());
            messages.extend([Message::new(Role::User, question.with_files()), reply]);
        }
        messages.pop();
        let mut conversation = chat::Conversation::new(messages);
        // Some templates, such as Gemma 4's, leave reasoning off unless it is asked for.
        conversation.thinking = Some(self.style.reasons);
        conversation
    }

    /// Exports the branch that is shown.
    pub fn to_markdown(&self) -> String {
        let mut parts = vec![format!("# {}", self.title())];
        if !self.style.system_prompt.trim().is_empty() {
            parts.extend(["## System prompt".into(), self.style.system_prompt.trim().into()]);
        }
        for Turn { question, answer, .. } in self.branch().into_iter().map(|index| &self.turns[index]) {
            let reasoning: Vec<_> = answer.reasoning.lines().map(|line| format!("> {line}")).collect();
            parts.extend(["## You".into(), question.with_files(), format!("## {}", answer.model)]);
            parts.extend([reasoning.join("\n"), answer.text.clone()]);
            if let Some(remark) = answer.remark() {
                parts.push(format!("*{remark}*"));
            }
        }
        parts.retain(|part| !part.is_empty());
        parts.join("\n\n") + "\n"
    }
}

impl Default for Style {
    fn default() -> Self {
        Self { system_prompt: String::new(), sampling: None, max_tokens: None, reasons: true }
    }
}

impl SamplingChoice {
    /// The settings panel shows these values until a model is loaded. A checkpoint that says nothing gets the same.
    pub const GENERAL: Self = Self { temperature: 0.7, top_k: 40, top_p: 0.95, min_p: 0.0, repetition_penalty: 1.0 };

    /// Takes the values that the window offers from `sampling`.
    pub fn of(sampling: &Sampling) -> Self {
        let Sampling { temperature, top_k, top_p, min_p, repetition_penalty, .. } = *sampling;
        Self { temperature, top_k, top_p, min_p, repetition_penalty }
    }

    /// Returns `defaults` with these values in their place.
    pub fn apply_to(self, defaults: Sampling) -> Sampling {
        let Self { temperature, top_k, top_p, min_p, repetition_penalty } = self;
        Sampling { temperature, top_k, top_p, min_p, repetition_penalty, ..defaults }
    }
}

impl Question {
    pub fn is_empty(&self) -> bool {
        self.text.trim().is_empty() && self.files.is_empty()
    }

    /// Returns the text of the message. The files come first, so that an edited question finds them in the prefix cache.
    fn with_files(&self) -> String {
        let text = Some(self.text.trim_end().to_owned()).filter(|text| !text.is_empty());
        self.files.iter().map(Attachment::fenced).chain(text).collect::<Vec<_>>().join("\n\n")
    }
}

impl Attachment {
    pub fn read(path: &Path) -> Result<Self> {
        // Opening a pipe would wait for ever.
        if !path.metadata().map_err(Error::io(path))?.is_file() {
            return Err(Error::request(format!("{} is not a file; only text files can be attached", path.display())));
        }
        let name = path.file_name().unwrap_or_default().to_string_lossy().into();
        Ok(Self { name, text: text_file::read(path)? })
    }

    /// Returns the name and the text, in a Markdown fence that nothing in the file can close.
    fn fenced(&self) -> String {
        let longest_run = self.text.split(|character| character != '`').map(str::len).max().unwrap_or(0);
        let fence = "`".repeat(longest_run.max(2) + 1);
        format!("{}:\n\n{fence}\n{}\n{fence}", self.name, self.text.trim_end_matches('\n'))
    }
}

impl Answer {
    pub fn context_used(&self) -> usize {
        self.prompt_tokens.saturating_add(self.tokens).min(self.context)
    }

    /// Says why a reply that has ended is not whole.
    pub fn remark(&self) -> Option<&str> {
        match &self.ending {
            Ending::Complete => None,
            Ending::Unfinished => Some("Interrupted before the reply was done"),
            Ending::Stopped => Some("Stopped"),
            Ending::CutShort if self.context_used() == self.context => Some("Cut short, as the context is full"),
            Ending::CutShort => Some("Cut short at the longest reply that the settings allow"),
            Ending::Failed(reason) => Some(reason),
        }
    }
}
