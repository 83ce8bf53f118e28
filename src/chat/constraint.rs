//! The output constraint of one turn: what its reply may consist of.
//!
//! The grammar that limits the model's tokens and the decoder that reads them are both made from it, so they agree.

use std::sync::Arc;

use super::calls::{CallFormat, CallSyntax, Tool, Tools};
use super::reply::{ReasoningTags, ReplyDecoder, ReplyParser, ReplyStart, ThinkingBudget, harmony};
use super::{Settings, Tokenizer, ToolChoice};
use crate::engine::Grammar;
use crate::{Error, Result};

pub struct OutputConstraint<'a> {
    pub start: ReplyStart,
    pub reasoning: ReasoningTags,
    pub format: CallFormat,
    /// The tools that may be called.
    pub tools: Tools,
    pub settings: &'a Settings,
}

impl OutputConstraint<'_> {
    /// The grammar that the reply has to follow, or `None` if any tokens will do.
    pub fn grammar(&self, tokenizer: &Tokenizer) -> Result<Option<Arc<dyn Grammar>>> {
        let grammar = if self.needs_schema_grammar() { Some(self.schema_grammar(tokenizer)?) } else { None };
        let can_be_spent = |budget: &usize| {
            self.start != ReplyStart::ContinuedAnswer && self.settings.max_tokens.is_none_or(|max| *budget < max)
        };
        match self.settings.thinking_budget.filter(can_be_spent) {
            Some(budget) => {
                let closings = self.reasoning_closings();
                Ok(Some(Arc::new(ThinkingBudget::new(budget, tokenizer, self.parser(), &closings, grammar)?)))
            }
            None => Ok(grammar),
        }
    }

    /// The decoder of the reply to the tokens `prompt`.
    pub fn decoder(&self, tokenizer: &Tokenizer, prompt: &[u32]) -> Result<ReplyDecoder> {
        // A new turn is decoded as a text of its own, so SentencePiece drops its first space. A continuation keeps it.
        let is_continued = matches!(self.start, ReplyStart::ContinuedReasoning | ReplyStart::ContinuedAnswer);
        let context = if is_continued { prompt } else { &[] };
        let decoder = ReplyDecoder::for_continuation(Some(tokenizer), context, self.settings)?;
        Ok(decoder.with_parser(self.parser(), self.allows_parallel_calls()))
    }

    pub fn must_call(&self) -> bool {
        must_call(self.settings)
    }

    pub fn allows_parallel_calls(&self) -> bool {
        let is_named = matches!(self.settings.tool_choice, ToolChoice::Named(_));
        self.settings.parallel_calls && !is_named && self.format.allows_parallel_calls()
    }

    fn parser(&self) -> ReplyParser {
        let is_plain_answer = self.settings.schema.is_none() || self.format.open.is_empty();
        let syntax = CallSyntax {
            format: self.format,
            tools: self.tools.clone(),
            is_constrained: self.needs_schema_grammar(),
            reads_untagged_calls: is_plain_answer && (self.must_call() || self.start != ReplyStart::ContinuedAnswer),
        };
        let has_schema = self.settings.schema.is_some() && !self.must_call();
        ReplyParser::new(self.start, self.reasoning, Some(&syntax).filter(|_| !self.tools.is_empty()), has_schema)
    }

    /// The texts with which the reasoning may end once its budget is spent.
    fn reasoning_closings(&self) -> Vec<String> {
        if self.reasoning != ReasoningTags::HARMONY {
            return vec![self.reasoning.close.into()];
        }
        // The next message's channel is forced too, or the model could go on reasoning in a new message.
        let channels = [(!self.must_call()).then_some("final"), (!self.tools.is_empty()).then_some("commentary")];
        channels.into_iter().flatten().map(|name| [harmony::NEXT_MESSAGE, harmony::CHANNEL, name].concat()).collect()
    }

    fn needs_schema_grammar(&self) -> bool {
        needs_schema_grammar(self.settings, &self.tools)
    }

    #[cfg(feature = "grammar")]
    fn schema_grammar(&self, tokenizer: &Tokenizer) -> Result<Arc<dyn Grammar>> {
        if self.settings.schema.is_some() && self.start == ReplyStart::ContinuedAnswer {
            return Err(Error::invalid_param("schema", "cannot apply to an answer that has already begun"));
        }
        tokenizer.vocabulary()?.compile(self)
    }

    #[cfg(not(feature = "grammar"))]
    fn schema_grammar(&self, _: &Tokenizer) -> Result<Arc<dyn Grammar>> {
        Err(Error::request("a schema or a forced call needs warpweft's `grammar` feature"))
    }
}

/// Whether a reply that may call `tools` has to follow a schema, its own or a tool's.
pub fn needs_schema_grammar(settings: &Settings, tools: &[Tool]) -> bool {
    settings.schema.is_some() || must_call(settings) || tools.iter().any(|tool| tool.strict)
}

fn must_call(settings: &Settings) -> bool {
    matches!(settings.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
}
