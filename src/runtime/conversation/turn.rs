//! What a conversation is made of: its style, and turns of one question and one answer.

use serde::{Deserialize, Serialize};

use crate::chat::Settings;
use crate::printable::printable;
use crate::runtime::text_file;
use crate::{Error, Result, Sampling};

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

/// The part of [`Sampling`] that the apps offer.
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
    pub id: String,
    pub(super) parent: Option<String>,
    pub(super) created: i64,
    /// This rises when a deleted turn is brought back, because another copy has continued from it.
    #[serde(default)]
    pub(super) revision: u32,
    pub question: Question,
    pub answer: Answer,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Question {
    pub text: String,
    pub files: Vec<Attachment>,
}

/// A file's text as it was when it was attached.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Attachment {
    pub name: String,
    pub text: String,
    /// The text's length for the model that was loaded then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens: Option<usize>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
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
    /// The model's context length in tokens, or 0 if it is not known.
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
    /// The question left no room for a reply in the context.
    Refused,
    Failed(String),
}

impl Default for Style {
    fn default() -> Self {
        Self { system_prompt: String::new(), sampling: None, max_tokens: None, reasons: true }
    }
}

impl Style {
    /// Returns a model's default `settings` with what this style changes.
    pub fn apply_to(&self, mut settings: Settings) -> Settings {
        if let Some(choice) = self.sampling {
            settings.sampling = choice.apply_to(settings.sampling);
        }
        settings.max_tokens = self.max_tokens.or(settings.max_tokens);
        settings
    }
}

impl SamplingChoice {
    /// The settings panel shows these values until a model is loaded. A checkpoint that says nothing gets the same.
    pub const GENERAL: Self = Self { temperature: 0.7, top_k: 40, top_p: 0.95, min_p: 0.0, repetition_penalty: 1.0 };

    /// Takes the values that the apps offer from `sampling`.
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

    /// Returns the first line that is not blank, or else the name of a file.
    pub(super) fn first_line(&self) -> &str {
        let names = self.files.iter().map(|file| file.name.as_str());
        self.text.lines().chain(names).find(|line| !line.trim().is_empty()).unwrap_or_default()
    }

    /// Returns the text of the message. The files come first, so that an edited question finds them in the prefix cache.
    pub(super) fn with_files(&self) -> String {
        let text = Some(self.text.trim_end().to_owned()).filter(|text| !text.is_empty());
        self.files.iter().map(Attachment::fenced).chain(text).collect::<Vec<_>>().join("\n\n")
    }
}

impl Attachment {
    /// Reads the contents of a text file or a PDF.
    pub fn from_bytes(name: &str, bytes: &[u8]) -> Result<Self> {
        Self::from_text(name, text_file::document(bytes, name)?)
    }

    pub fn from_text(name: &str, text: String) -> Result<Self> {
        if text.trim().is_empty() {
            return Err(Error::request(format!("{} is empty", printable(name))));
        }
        Ok(Self { name: name.into(), text, tokens: None })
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
            Ending::CutShort if self.context == 0 => Some("Cut short by the limit or the context"),
            Ending::CutShort if self.context_used() == self.context => Some("Cut short, as the context is full"),
            Ending::CutShort => Some("Cut short at the longest reply that the settings allow"),
            Ending::Refused => Some(
                "This message leaves no room for a reply, so the model does not see it. Shorten it, or load the model \
                 with a longer context",
            ),
            Ending::Failed(reason) => Some(reason),
        }
    }

    /// Whether the model never took the question up. Later prompts leave such a turn out, or it would fail them too.
    pub fn is_refusal(&self) -> bool {
        matches!(self.ending, Ending::Refused | Ending::Failed(_)) && self.text.is_empty() && self.reasoning.is_empty()
    }
}
