//! Writes a conversation as Markdown, for people to read.

use super::{Conversation, Turn};
use crate::runtime::markdown::with_closed_fences;

impl Conversation {
    /// Exports the branch that is shown. No code block runs on past its message, and a reply that is not whole says so.
    pub fn to_markdown(&self) -> String {
        let mut parts = vec![format!("# {}", self.title())];
        if !self.style.system_prompt.trim().is_empty() {
            parts.extend(["## System prompt".into(), with_closed_fences(self.style.system_prompt.trim())]);
        }
        for Turn { question, answer, .. } in self.branch() {
            let reasoning = with_closed_fences(&answer.reasoning).lines().map(|line| format!("> {line}\n")).collect();
            let model = if answer.model.is_empty() { "Assistant" } else { &answer.model };
            parts.extend(["## You".into(), with_closed_fences(&question.with_files()), format!("## {model}")]);
            parts.extend([reasoning, with_closed_fences(&answer.text)]);
            parts.extend(answer.remark().map(|remark| format!("*{remark}*")));
        }
        let parts: Vec<_> = parts.iter().map(|part| part.trim_end()).filter(|part| !part.is_empty()).collect();
        parts.join("\n\n") + "\n"
    }
}
