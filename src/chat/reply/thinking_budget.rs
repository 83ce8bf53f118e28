//! Enforces a thinking budget: once the reasoning has used its tokens, the matcher allows only the closing tag.
//!
//! The matcher follows the reply with the same parser as the decoder, so the two agree on where the reasoning is. It
//! wraps the matcher of a schema, if there is one. Such a grammar leaves the reasoning free, so it accepts the tag.

use std::sync::Arc;

use super::detokenizer::Detokenizer;
use super::parser::ReplyParser;
use crate::chat::Tokenizer;
use crate::engine::{Grammar, Matcher};
use crate::{Error, Result};

#[derive(Debug)]
pub struct ThinkingBudget {
    start: BudgetState,
    inner: Option<Arc<dyn Grammar>>,
    vocabulary_size: usize,
}

impl ThinkingBudget {
    /// Limits the reasoning that `parser` finds to `tokens` tokens, not counting its tags. The model then has to write
    /// one of the texts in `closings`, none of which may start with another.
    pub fn new(
        tokens: usize,
        tokenizer: &Tokenizer,
        parser: ReplyParser,
        closings: &[String],
        inner: Option<Arc<dyn Grammar>>,
    ) -> Result<Self> {
        let mut spelled = Vec::new();
        for text in closings {
            let ids = tokenizer.encode(text)?;
            if tokenizer.decode(&ids)?.trim_start() == text {
                spelled.push(ids);
            }
        }
        let start = BudgetState {
            detokenizer: Detokenizer::after(tokenizer, &[])?,
            parser,
            tokens_left: tokens,
            closings: spelled,
            forced: Vec::new(),
        };
        Ok(Self { start, inner, vocabulary_size: tokenizer.id_bound() })
    }
}

impl Grammar for ThinkingBudget {
    fn start(&self) -> Box<dyn Matcher> {
        let inner = self.inner.as_ref().map(|grammar| grammar.start());
        Box::new(BudgetMatcher { state: Some(self.start.clone()), inner, vocabulary_size: self.vocabulary_size })
    }
}

#[derive(Clone, Debug)]
struct BudgetState {
    detokenizer: Detokenizer,
    parser: ReplyParser,
    tokens_left: usize,
    /// The tokens of each way to close the reasoning that the tokenizer can spell.
    closings: Vec<Vec<u32>>,
    /// The start of a closing, while that is being forced.
    forced: Vec<u32>,
}

impl BudgetState {
    /// Whether the next token must be part of the closing tag. The tag waits for the end of a character, and for the
    /// end of a call that the model makes from its reasoning, whose arguments it would otherwise become part of.
    fn must_close(&self) -> bool {
        let is_spent = self.tokens_left == 0 && self.parser.is_in_reasoning();
        !self.forced.is_empty() || (is_spent && !self.detokenizer.is_in_character() && !self.parser.is_in_call())
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        if self.must_close() {
            self.forced.push(token);
            if self.closings.contains(&self.forced) {
                self.forced.clear();
            }
        } else if self.parser.is_in_reasoning() {
            self.tokens_left = self.tokens_left.saturating_sub(1);
        }
        let special = self.detokenizer.tokenizer().special_text(token);
        if special.is_none_or(|text| self.parser.wants_special_token(text)) {
            self.parser.push(&self.detokenizer.push(token)?, None);
        }
        Ok(())
    }
}

struct BudgetMatcher {
    /// The state of the reasoning. It is dropped once the answer has begun.
    state: Option<BudgetState>,
    inner: Option<Box<dyn Matcher>>,
    vocabulary_size: usize,
}

impl Matcher for BudgetMatcher {
    fn mask(&mut self) -> Result<Vec<u32>> {
        if let Some(state) = self.state.as_ref().filter(|state| state.must_close()) {
            let mut mask = vec![0; self.vocabulary_size.div_ceil(32)];
            for token in state.closings.iter().filter_map(|ids| ids.strip_prefix(&state.forced[..])?.first()) {
                mask[*token as usize / 32] |= 1 << (token % 32);
            }
            if mask.iter().all(|word| *word == 0) {
                let problem = "cannot be enforced, because the tokenizer cannot spell the end of the reasoning";
                return Err(Error::invalid_param("thinking_budget", problem));
            }
            return Ok(mask);
        }
        match &mut self.inner {
            Some(inner) => inner.mask(),
            None => Ok(vec![u32::MAX; self.vocabulary_size.div_ceil(32)]),
        }
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        if let Some(state) = &mut self.state {
            state.accept(token)?;
            if state.parser.is_in_answer() {
                self.state = None;
            }
        }
        self.inner.as_mut().map_or(Ok(()), |inner| inner.accept(token))
    }

    fn free_tokens(&self) -> usize {
        let own = self.state.as_ref().map_or(usize::MAX, |state| state.tokens_left);
        self.inner.as_ref().map_or(own, |inner| inner.free_tokens().min(own))
    }

    fn fork(&self) -> Box<dyn Matcher> {
        let inner = self.inner.as_ref().map(|inner| inner.fork());
        Box::new(Self { state: self.state.clone(), inner, vocabulary_size: self.vocabulary_size })
    }
}
