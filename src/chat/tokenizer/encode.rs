//! Turns text into token ids, in bounded memory and with a say over each added token.
//!
//! The stages are those of the `tokenizers` library, and so are the ids. Added tokens are cut out of the raw text.
//! Each gap between them is normalised, searched for the added tokens that match normalised text, split into words and
//! given to the model. The stages are driven from here for two reasons:
//!
//! - The library reads every added token that it finds. Here a [`TokenFilter`] can leave one as ordinary text, which
//!   then merges with its neighbours like any other text.
//! - The library needs some 350 bytes for each byte of its input. Here a long gap is encoded in overlapping windows,
//!   which are joined where both have the same tokens, and an over-long text is abandoned early.

use std::ops::Range;
use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, Input, MatchKind};
use regex::Regex;
use tokenizers::normalizer::Range as SliceRange;
use tokenizers::{
    AddedToken, Model, NormalizedString, Normalizer, OffsetType, PreTokenizedString, PreTokenizer, Token,
};

use super::{catch_panic, failure};
use crate::{Error, Result};

/// The bytes that are encoded at once.
const WINDOW_BYTES: usize = 64 << 10;
/// The bytes that two windows share. Their tokens are compared in the middle half of these.
const OVERLAP_BYTES: usize = 4 << 10;
/// A window grows up to this size while it cannot be joined to the next, as in a long run of one character.
const MAX_WINDOW_BYTES: usize = 1 << 20;
/// A text that is over the limit is still counted to its end if only this much is left, so that the error is exact.
const EXACT_COUNT_BYTES: usize = 256 << 10;

static WORD_CHARACTER: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\w").expect("the pattern is valid"));

/// Decides where control tokens are read. Other added tokens are read wherever they are found.
pub trait TokenFilter {
    fn is_control(&self, id: u32) -> bool;

    /// Whether the control token that these bytes of the text spell is read as that token.
    fn allows(&self, id: u32, span: Range<usize>) -> Result<bool>;
}

/// The filter of raw prompts, which reads every token.
pub struct AllowAll;

impl TokenFilter for AllowAll {
    fn is_control(&self, _: u32) -> bool {
        false
    }

    fn allows(&self, _: u32, _: Range<usize>) -> Result<bool> {
        Ok(true)
    }
}

/// A token and the bytes of the text that it stands for.
#[derive(Clone, Debug)]
pub struct TokenSpan {
    pub id: u32,
    pub span: Range<usize>,
    starts_word: bool,
}

/// Finds one of the two kinds of added tokens: those that match raw text, or those that match normalised text.
pub struct AddedTokenMatcher {
    automaton: AhoCorasick,
    /// The id and the options of each of the automaton's patterns.
    tokens: Vec<(u32, AddedToken)>,
}

impl AddedTokenMatcher {
    pub fn new(tokenizer: &tokenizers::Tokenizer, normalized: bool) -> Result<Self> {
        let added = tokenizer.get_added_vocabulary();
        let mut entries: Vec<_> = added.get_added_tokens_decoder().iter().collect();
        entries.sort_unstable_by_key(|(id, _)| **id);
        let (mut patterns, mut tokens) = (Vec::new(), Vec::new());
        for (&id, token) in entries {
            let pattern = added.simple_id_to_token(id).unwrap_or_default();
            if token.normalized == normalized && !pattern.is_empty() {
                patterns.push(pattern);
                tokens.push((id, token.clone()));
            }
        }
        let automaton = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(patterns);
        Ok(Self { automaton: automaton.map_err(|cause| failure("has too many added tokens")(cause.into()))?, tokens })
    }

    /// The first token from byte `start` on that `allows` accepts. Its span includes the white space that it strips.
    fn next(
        &self,
        text: &str,
        start: usize,
        allows: impl Fn(u32, &AddedToken, Range<usize>) -> Result<bool>,
    ) -> Result<Option<(u32, Range<usize>)>> {
        let is_word = |character: Option<char>| character.is_some_and(|it| WORD_CHARACTER.is_match(&it.to_string()));
        let mut search_from = start;
        while let Some(found) = self.automaton.find(Input::new(text).range(search_from..)) {
            let (id, token) = &self.tokens[found.pattern()];
            let mut span = found.range();
            let (before, after) = (&text[..span.start], &text[span.end..]);
            if token.single_word && (is_word(before.chars().next_back()) || is_word(after.chars().next())) {
                search_from = span.end;
            } else if !allows(*id, token, span.clone())? {
                // A token of the template may begin inside the refused one.
                search_from = span.start + 1;
            } else {
                if token.lstrip {
                    span.start = start + before[start..].trim_end().len();
                }
                if token.rstrip {
                    span.end = text.len() - after.trim_start().len();
                }
                return Ok(Some((*id, span)));
            }
        }
        Ok(None)
    }
}

/// The encoding of one text.
pub struct Encoder<'a> {
    pub shared: &'a super::Shared,
    pub text: &'a str,
    pub filter: &'a dyn TokenFilter,
    /// The number of tokens after which encoding may be abandoned.
    pub limit: usize,
    /// Receives the tokens in order, up to the limit.
    pub sink: &'a mut dyn FnMut(&TokenSpan),
    /// The number of tokens so far.
    pub count: usize,
}

impl Encoder<'_> {
    /// Returns the number of tokens, which may be over the limit. It fails if the text is abandoned before its end.
    pub fn run(mut self) -> Result<usize> {
        let mut position = 0;
        loop {
            let allows = |id, token: &AddedToken, span| self.allows(id, token, span);
            let Some((id, span)) = self.shared.raw_matcher.next(self.text, position, allows)? else { break };
            self.encode_gap(position..span.start)?;
            position = span.end;
            self.emit(&[TokenSpan { id, span, starts_word: true }])?;
        }
        self.encode_gap(position..self.text.len())?;
        Ok(self.count)
    }

    fn allows(&self, id: u32, token: &AddedToken, span: Range<usize>) -> Result<bool> {
        if token.special && self.shared.split_special_tokens {
            return Ok(false);
        }
        if self.filter.is_control(id) { self.filter.allows(id, span) } else { Ok(true) }
    }

    fn emit(&mut self, tokens: &[TokenSpan]) -> Result<()> {
        for token in tokens {
            self.count += 1;
            if self.count <= self.limit {
                (self.sink)(token);
            }
        }
        match tokens.last() {
            Some(last) if self.count > self.limit && self.text.len() - last.span.end > EXACT_COUNT_BYTES => {
                Err(Error::context_overflow_at_least(self.count, self.limit))
            }
            _ => Ok(()),
        }
    }

    /// Encodes the text between two added tokens.
    fn encode_gap(&mut self, gap: Range<usize>) -> Result<()> {
        let text = self.text;
        let window_at = |start: usize, bytes: usize| start..text.floor_char_boundary(gap.end.min(start + bytes));
        let mut window = window_at(gap.start, WINDOW_BYTES);
        let mut tokens = self.encode_window(window.clone())?;
        // The tokens that start before this byte have been emitted.
        let mut emitted_to = gap.start;
        let count_before = |tokens: &[TokenSpan], byte: usize| tokens.partition_point(|token| token.span.start < byte);

        while window.end < gap.end {
            let overlap = &tokens[count_before(&tokens, window.end - OVERLAP_BYTES)..];
            let compared = window.end - OVERLAP_BYTES * 3 / 4..window.end - OVERLAP_BYTES / 4;
            let in_comparison = |tokens: &[TokenSpan]| {
                let tokens = &tokens[count_before(tokens, compared.start)..count_before(tokens, compared.end)];
                tokens.iter().map(|token| (token.id, token.span.clone())).collect::<Vec<_>>()
            };
            // Starting at a word, or at least at a token, keeps the two windows in step in repetitive text.
            let candidates = &overlap[..count_before(overlap, compared.start)];
            if let Some(first) = candidates.iter().find(|token| token.starts_word).or(candidates.first()) {
                let next_window = window_at(first.span.start, WINDOW_BYTES);
                let next_tokens = self.encode_window(next_window.clone())?;
                if in_comparison(&tokens) == in_comparison(&next_tokens) {
                    self.emit(&tokens[count_before(&tokens, emitted_to)..count_before(&tokens, compared.start)])?;
                    (window, tokens, emitted_to) = (next_window, next_tokens, compared.start);
                    continue;
                }
            }

            let settled = count_before(&tokens, compared.start) - count_before(&tokens, emitted_to);
            if self.count + settled > self.limit {
                return Err(Error::context_overflow_at_least(self.count + settled, self.limit));
            }
            if window.len() + OVERLAP_BYTES > MAX_WINDOW_BYTES {
                let problem =
                    format!("has a stretch of over {MAX_WINDOW_BYTES} bytes that the tokenizer cannot divide");
                return Err(Error::request(format!("the prompt {problem}")));
            }
            window = window_at(window.start, MAX_WINDOW_BYTES.min(2 * window.len()));
            tokens = self.encode_window(window.clone())?;
        }
        self.emit(&tokens[count_before(&tokens, emitted_to)..])
    }

    /// Runs the stages that follow the search for raw added tokens on these bytes of the text.
    fn encode_window(&self, window: Range<usize>) -> Result<Vec<TokenSpan>> {
        if window.is_empty() {
            return Ok(Vec::new());
        }
        // Metaspace's `first` scheme asks whether a piece starts at offset 0, so a later window is sliced out of a
        // string that has one more character in front.
        let origin = self.text.floor_char_boundary(window.start.saturating_sub(1));
        let tokenizer = &self.shared.inner;
        let encoding = catch_panic(|| {
            let mut pieces = PreTokenizedString::from(&self.text[origin..window.end]);
            pieces.split(|_, whole| {
                let mut piece = whole.slice(SliceRange::Original(window.start - origin..)).ok_or("bad offsets")?;
                if let Some(normalizer) = tokenizer.get_normalizer() {
                    normalizer.normalize(&mut piece)?;
                }
                self.split_at_normalized_tokens(piece, window.start)
            })?;
            if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut pieces)?;
            }
            pieces.tokenize(|word| self.tokenize_word(word.get()))?;
            pieces.into_encoding(None, 0, OffsetType::Byte)
        });
        // The filter's errors have passed through the library in a box.
        let encoding = encoding.map_err(|cause| match cause.downcast::<Error>() {
            Ok(error) => *error,
            Err(cause) => failure("cannot encode the text")(cause),
        })?;

        let words = encoding.get_word_ids();
        let in_text = |offset: usize| self.text.floor_char_boundary((origin + offset).clamp(window.start, window.end));
        let tokens = encoding.get_ids().iter().zip(encoding.get_offsets()).enumerate();
        let tokens = tokens.map(|(index, (&id, &(start, end)))| TokenSpan {
            id,
            span: in_text(start)..in_text(end),
            starts_word: index == 0 || words[index - 1] != words[index],
        });
        Ok(tokens.collect())
    }

    /// Cuts the added tokens that match normalised text out of `piece`, which starts at byte `offset` of the text.
    fn split_at_normalized_tokens(
        &self,
        piece: NormalizedString,
        offset: usize,
    ) -> tokenizers::Result<Vec<(NormalizedString, Option<Vec<Token>>)>> {
        let allows = |id, token: &AddedToken, span| match piece.convert_offsets(SliceRange::Normalized(span)) {
            Some(original) => self.allows(id, token, offset + original.start..offset + original.end),
            None => Ok(false),
        };
        let slice = |span: Range<usize>| piece.slice(SliceRange::Normalized(span)).ok_or("bad offsets");
        let mut splits = Vec::new();
        let mut position = 0;
        while let Some((id, span)) = self.shared.normalized_matcher.next(piece.get(), position, allows)? {
            if position < span.start {
                splits.push((slice(position..span.start)?, None));
            }
            position = span.end;
            splits.push((slice(span.clone())?, Some(vec![Token::new(id, String::new(), (0, span.len()))])));
        }
        if position == 0 {
            return Ok(vec![(piece, None)]);
        }
        if position < piece.len() {
            splits.push((slice(position..piece.len())?, None));
        }
        Ok(splits)
    }

    /// Runs the model on one word. A vocabulary that holds a control token can produce it from ordinary text, by a
    /// merge or by looking up the whole word. Such a token is spelled out character by character instead.
    fn tokenize_word(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        let model = self.shared.inner.get_model();
        let tokens = model.tokenize(word)?;
        if !tokens.iter().any(|token| self.filter.is_control(token.id)) {
            return Ok(tokens);
        }
        let mut spelled_out = Vec::new();
        for token in tokens {
            // The unknown token is special too, but it stands for text that does not spell it.
            let is_forged = self.filter.is_control(token.id)
                && word.contains(&token.value)
                && model.token_to_id(&token.value) == Some(token.id);
            if !is_forged {
                spelled_out.push(token);
                continue;
            }
            for character in token.value.chars() {
                let parts = model.tokenize(&character.to_string())?;
                spelled_out.extend(parts.into_iter().map(|part| Token { offsets: token.offsets, ..part }));
            }
        }
        Ok(spelled_out)
    }
}
