//! From a conversation to the ids of its prompt, in which text stays text.
//!
//! A control token is read only where the template wrote it. The template [marks](super::template) the ones that its
//! source spells out. An unmarked one was either spelled by the conversation's text, in whole or in part, or built by
//! the template from pieces, as in `'<|' + role + '|>'`. To tell these apart, the conversation is rendered once more
//! with its text scrambled: what is still there is the template's. Most prompts have no unmarked control token, and
//! are rendered once.

#[cfg(test)]
mod tests;

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ops::Range;

use super::template::{Adaptation, ControlTokens, Rendered};
use super::tokenizer::{TokenFilter, TokenSpan};
use super::{Conversation, Template, Tokenizer};
use crate::{Error, Result};

/// The rendered text of a conversation, and what is needed to encode it.
pub(super) struct RenderedPrompt<'a> {
    template: &'a Template,
    conversation: &'a Conversation,
    adaptation: Adaptation,
    rendered: Rendered,
    comparison: OnceCell<Option<Comparison>>,
}

/// The tokens of a prompt.
#[derive(Default)]
pub(super) struct PromptTokens {
    pub ids: Vec<u32>,
    /// The byte of the prompt's text at which each token ends.
    pub ends: Vec<usize>,
}

/// What the rendering with scrambled text shows.
enum Comparison {
    /// It has the prompt's length, so the two can be compared byte by byte.
    Aligned(Rendered),
    /// The template acted on the text, as on a `/no_think`, so only the numbers of each unmarked token can be compared.
    Counted { real: HashMap<String, usize>, scrambled: HashMap<String, usize> },
}

impl<'a> RenderedPrompt<'a> {
    /// Renders `conversation`. The template must be paired with the tokenizer that will encode the prompt.
    pub fn new(template: &'a Template, conversation: &'a Conversation, adaptation: Adaptation) -> Result<Self> {
        let rendered = template.render_adapted(conversation, adaptation)?;
        Ok(Self { template, conversation, adaptation, rendered, comparison: OnceCell::new() })
    }

    pub fn text(&self) -> &str {
        &self.rendered.text
    }

    /// The prompt's tokens. It is refused if there are more than `context`.
    pub fn encode(&self, tokenizer: &Tokenizer, context: usize) -> Result<PromptTokens> {
        let mut tokens = PromptTokens::default();
        let count = tokenizer.encode_filtered(self.text(), self, context, &mut |TokenSpan { id, span, .. }| {
            tokens.ids.push(*id);
            tokens.ends.push(span.end);
        })?;
        if count > context { Err(Error::context_overflow(count, context)) } else { Ok(tokens) }
    }

    /// The number of the prompt's tokens. It is refused if there are far more than `limit`.
    pub fn count_tokens(&self, tokenizer: &Tokenizer, limit: usize) -> Result<usize> {
        tokenizer.encode_filtered(self.text(), self, limit, &mut |_| {})
    }

    fn compare(&self) -> Option<Comparison> {
        let scrambled = self.template.render_scrambled(self.conversation, self.adaptation).ok()?;
        if scrambled.text.len() == self.text().len() {
            return Some(Comparison::Aligned(scrambled));
        }
        let controls = &self.template.controls;
        Some(Comparison::Counted {
            real: count_unmarked(controls, &self.rendered),
            scrambled: count_unmarked(controls, &scrambled),
        })
    }
}

impl TokenFilter for RenderedPrompt<'_> {
    fn is_control(&self, id: u32) -> bool {
        self.template.controls.contains(id)
    }

    fn allows(&self, id: u32, span: Range<usize>) -> Result<bool> {
        if self.rendered.is_marked(span.end) && self.template.controls.is_proved_by_mark(id) {
            return Ok(true);
        }
        let spelling = self.text().get(span.clone()).unwrap_or_default();
        match self.comparison.get_or_init(|| self.compare()) {
            Some(Comparison::Aligned(scrambled)) => {
                // A template that sorts by the text, as by the keys of arguments, may have moved a marked token here.
                let is_marked_alike = scrambled.is_marked(span.end) == self.rendered.is_marked(span.end);
                return Ok(is_marked_alike && scrambled.text.get(span) == Some(spelling));
            }
            Some(Comparison::Counted { real, scrambled }) => {
                // A token that matches normalised text can have a space in front.
                let [real, scrambled] =
                    [real, scrambled].map(|counts| counts.get(spelling.trim()).copied().unwrap_or(0));
                if scrambled == 0 || scrambled >= real {
                    return Ok(scrambled > 0);
                }
            }
            None => {}
        }
        let problem = format!("its own {spelling:?} cannot be told from one that the conversation spells out");
        Err(Error::Template(format!("the chat template builds control tokens from pieces, and {problem}")))
    }
}

fn count_unmarked(controls: &ControlTokens, rendered: &Rendered) -> HashMap<String, usize> {
    let mut counts = HashMap::new();
    for found in controls.find(&rendered.text).filter(|found| !rendered.is_marked(found.end())) {
        *counts.entry(rendered.text[found.range()].trim().into()).or_default() += 1;
    }
    counts
}

/// The text of the prompt that a checkpoint's template makes of `conversation`, and its ids if there is a tokenizer.
///
/// This shows the template's own work, so its refusals and its way of writing tools are kept, where a
/// [`Chat`](super::Chat) would work round them. Messages that the template would silently leave out are still shown.
#[cfg(feature = "cli")]
pub(crate) async fn preview(
    checkpoint: &crate::Checkpoint,
    conversation: &Conversation,
) -> Result<(String, Option<Vec<u32>>)> {
    let mut template = Template::load(checkpoint).await?;
    let tokenizer = Tokenizer::load_if_present(checkpoint).await?;
    if let Some(tokenizer) = &tokenizer {
        template = template.paired_with(tokenizer)?;
    }
    template.render(conversation)?;
    let prompt = RenderedPrompt::new(&template, conversation, Adaptation::Messages)?;
    let tokens = tokenizer.map(|tokenizer| prompt.encode(&tokenizer, usize::MAX)).transpose()?;
    Ok((prompt.text().into(), tokens.map(|tokens| tokens.ids)))
}
