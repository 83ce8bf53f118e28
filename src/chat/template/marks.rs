//! Keeps track of which control tokens in a prompt the template wrote.
//!
//! *Control tokens* are the tokenizer's special tokens, and the other added tokens that the template uses as tags,
//! such as `<tool_response>`. Rendering loses track of where each character came from. So before rendering, a mark is
//! put after every control token in the template's source and in variables such as `eos_token`, and after the tags in
//! system and assistant messages. After rendering, the marks are removed and their positions are kept.
//!
//! Users' and tools' text is not changed, so the template trims, splits and escapes it as it always would. It has no
//! marks, so a test such as `'</think>' in content` does not find a tag in it, and whatever it spells, even across a
//! seam, stays unmarked. [`crate::chat::prompt`] decides what becomes of the unmarked control tokens.

use std::collections::HashSet;

use aho_corasick::{AhoCorasick, Match, MatchKind};
use serde_json::{Map, Value};

use super::values::MAX_DEPTH;
use crate::chat::reply::ReasoningTags;
use crate::chat::{ContentPart, Conversation, Message, Role, Tokenizer};
use crate::{Error, Result};

const THINK: ReasoningTags = ReasoningTags::THINK;

// These two are signs of ancient Greek music. They are rare, and printable, so that no quoting escapes them.
const MARK: char = '\u{1d200}';
const ESCAPE: char = '\u{1d201}';
/// What stands for `MARK` and for `ESCAPE` where a text has them itself.
const ESCAPED_MARK: &str = "\u{1d201}0";
const ESCAPED_ESCAPE: &str = "\u{1d201}1";
/// Shows where a message that is to be continued ends. No marked text can contain it otherwise.
pub const END_OF_CONTINUED_MESSAGE: &str = "\u{1d201}2";

/// A rendered prompt without its marks.
pub struct Rendered {
    pub text: String,
    /// The bytes at which the marked control tokens end, in order.
    marked_ends: Vec<usize>,
}

impl Rendered {
    pub fn from_marked(marked: &str) -> Self {
        let mut rendered = Self { text: String::with_capacity(marked.len()), marked_ends: Vec::new() };
        let mut rest = marked;
        while let Some(index) = rest.find([MARK, ESCAPE]) {
            rendered.text += &rest[..index];
            rest = &rest[index..];
            if let Some(after) = rest.strip_prefix(MARK) {
                rendered.marked_ends.push(rendered.text.len());
                rest = after;
            } else if let Some(after) = rest.strip_prefix(ESCAPED_MARK) {
                rendered.text.push(MARK);
                rest = after;
            } else {
                rendered.text.push(ESCAPE);
                rest = rest.strip_prefix(ESCAPED_ESCAPE).unwrap_or(&rest[ESCAPE.len_utf8()..]);
            }
        }
        rendered.text += rest;
        rendered
    }

    /// Whether a marked control token ends at this byte.
    pub fn is_marked(&self, end: usize) -> bool {
        self.marked_ends.binary_search(&end).is_ok()
    }
}

/// The control tokens of one template and tokenizer. The default has none.
#[derive(Debug, Default)]
pub struct ControlTokens {
    automaton: Option<AhoCorasick>,
    /// What is known of each of the automaton's patterns.
    patterns: Vec<Pattern>,
    ids: HashSet<u32>,
    /// The tokens that end in another control token, whose mark they could pass off as their own.
    ambiguous_ids: HashSet<u32>,
    has_special_think_tags: bool,
}

#[derive(Debug)]
struct Pattern {
    is_special: bool,
    /// Marking a token such as `user` or `?` would break the template's ordinary comparisons.
    is_markable: bool,
}

impl ControlTokens {
    /// The tokenizer's special tokens, and those of its tags that occur in `template_text`.
    pub fn new(tokenizer: &Tokenizer, template_text: &str) -> Result<Self> {
        let too_many = |cause| Error::Checkpoint(format!("the tokenizer has too many added tokens: {cause}"));
        let (mut tokens, mut tags) = (Vec::new(), Vec::new());
        for (id, token) in tokenizer.added_tokens() {
            if token.special {
                tokens.push((id, token));
            } else if looks_like_tag(&token.content) {
                tags.push((id, token));
            }
        }
        let tag_finder = AhoCorasick::new(tags.iter().map(|(_, token)| &token.content)).map_err(too_many)?;
        let used: HashSet<_> = tag_finder.find_overlapping_iter(template_text).map(|found| found.pattern()).collect();
        tokens.extend(used.into_iter().map(|pattern| tags[pattern]));

        let spellings: Vec<&str> = tokens.iter().map(|(_, token)| token.content.as_str()).collect();
        let markable: HashSet<&str> = spellings.iter().copied().filter(|text| looks_like_tag(text)).collect();
        let ends_in_another =
            |text: &str| text.char_indices().skip(1).any(|(index, _)| markable.contains(&text[index..]));
        let automaton = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(&spellings);
        Ok(Self {
            automaton: Some(automaton.map_err(too_many)?),
            patterns: Vec::from_iter(
                tokens.iter().map(|(_, token)| Pattern {
                    is_special: token.special,
                    is_markable: looks_like_tag(&token.content),
                }),
            ),
            ids: tokens.iter().map(|(id, _)| *id).collect(),
            ambiguous_ids: tokens
                .iter()
                .filter(|(_, token)| ends_in_another(&token.content))
                .map(|(id, _)| *id)
                .collect(),
            has_special_think_tags: tokens.iter().any(|(_, token)| token.special && token.content == THINK.close),
        })
    }

    pub fn contains(&self, id: u32) -> bool {
        self.ids.contains(&id)
    }

    /// Whether a mark after this token proves that the template wrote all of it.
    pub fn is_proved_by_mark(&self, id: u32) -> bool {
        !self.ambiguous_ids.contains(&id)
    }

    /// The places at which `text` spells a control token.
    pub fn find<'a>(&'a self, text: &'a str) -> impl Iterator<Item = Match> + 'a {
        self.automaton.iter().flat_map(move |automaton| automaton.find_iter(text))
    }

    /// Marks every control token in text that the checkpoint or this crate wrote.
    pub fn mark_template_text(&self, text: &str) -> String {
        self.mark(text, |_| true, false)
    }

    /// Marks the control tokens that `is_trusted` accepts, and escapes the rest of the text or scrambles it.
    fn mark(&self, text: &str, is_trusted: impl Fn(&Pattern) -> bool, scrambles: bool) -> String {
        let mut marked = String::with_capacity(text.len());
        let mut position = 0;
        for found in self.find(text) {
            let pattern = &self.patterns[found.pattern()];
            if pattern.is_markable && is_trusted(pattern) {
                push_escaped(&mut marked, &text[position..found.start()], scrambles);
                push_escaped(&mut marked, &text[found.range()], false);
                marked.push(MARK);
                position = found.end();
            }
        }
        push_escaped(&mut marked, &text[position..], scrambles);
        marked
    }
}

/// Whether an added token looks like markup, rather than like a word or white space that was added to the vocabulary.
fn looks_like_tag(text: &str) -> bool {
    let is_punctuation = |character: char| !character.is_alphanumeric() && !character.is_whitespace();
    text.starts_with(is_punctuation)
        && (text.contains(char::is_alphanumeric) || (text.starts_with('<') && text.ends_with('>')))
        && !text.ends_with(char::is_whitespace)
        && !text.contains('\\')
}

fn push_escaped(marked: &mut String, text: &str, scrambles: bool) {
    if !scrambles && !text.contains([MARK, ESCAPE]) {
        return marked.push_str(text);
    }
    for character in text.chars() {
        match if scrambles { scramble(character) } else { character } {
            MARK => marked.push_str(ESCAPED_MARK),
            ESCAPE => marked.push_str(ESCAPED_ESCAPE),
            other => marked.push(other),
        }
    }
}

/// Another character of the same length in UTF-8, unless templates trim or escape this one. Words stay distinct, and
/// punctuation collapses so that no text can be chosen to scramble into a tag.
fn scramble(character: char) -> char {
    let neighbour = |step: fn(u32) -> u32| char::from_u32(step(character.into())).unwrap_or(character);
    match character {
        '"' | '\'' | '\\' => character,
        _ if character.is_whitespace() || character.is_control() => character,
        'z' => 'a',
        'Z' => 'A',
        '9' => '0',
        '_' => '-',
        _ if character.is_ascii_alphanumeric() => neighbour(|code| code + 1),
        _ if character.is_alphanumeric() => neighbour(|code| code ^ 1),
        _ => ['_', 'ß', '中', '𐐀'][character.len_utf8() - 1],
    }
}

/// Where a text of the conversation comes from.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    /// A system or an assistant message, which may use the template's tags but not special tokens.
    SystemOrAssistant,
    /// A user's message, a tool's result or description, or a document.
    Outside,
    /// A template variable. It is like outside text, except that a template may build a token from a plain word in it,
    /// as in `'<|effort_' ~ reasoning_effort ~ '|>'`.
    Variable,
}

/// Prepares a conversation for rendering.
pub struct ConversationMarker<'a> {
    pub controls: &'a ControlTokens,
    /// If this is set, all text is scrambled except for these words, which give the conversation its structure.
    pub scramble_except: Option<&'a HashSet<String>>,
}

impl ConversationMarker<'_> {
    pub fn conversation(&self, conversation: &Conversation) -> Result<Conversation> {
        let mut messages = Vec::with_capacity(conversation.messages.len());
        for (index, message) in conversation.messages.iter().enumerate() {
            let is_continued = conversation.continue_final_message && index + 1 == conversation.messages.len();
            messages.push(self.message(message, is_continued)?);
        }
        let tools = conversation.tools.iter().map(|tool| self.json(tool, Origin::Outside, 0));
        let origin_of = |name: &str| if name == "documents" { Origin::Outside } else { Origin::Variable };
        let variables = self.entries(&conversation.variables, origin_of)?;
        Ok(Conversation { messages, tools: tools.collect::<Result<_>>()?, variables, ..*conversation })
    }

    fn message(&self, message: &Message, is_continued: bool) -> Result<Message> {
        let origin = match message.role {
            Role::System | Role::Assistant => Origin::SystemOrAssistant,
            Role::User | Role::Tool => Origin::Outside,
        };
        let (mut reasoning, mut content) = (message.reasoning.as_deref(), message.content.as_str());
        // Some clients send a reply back with its reasoning inline. If the tags are special tokens, the template cannot
        // see them there, so it is given the reasoning in the proper field.
        let hides_reasoning = self.controls.has_special_think_tags && message.role == Role::Assistant && !is_continued;
        let inline = content.trim_start().strip_prefix(THINK.open).and_then(|rest| rest.split_once(THINK.close));
        if let Some((thought, answer)) = inline.filter(|_| hides_reasoning && reasoning.is_none()) {
            (reasoning, content) = (Some(thought.trim()), answer.trim_start());
        }
        let scrambles = self.scramble_except.is_some();
        let part = |part: &ContentPart| match part {
            ContentPart::Text(text) => ContentPart::Text(self.text(text, origin, scrambles)),
            ContentPart::Thinking(text) => ContentPart::Thinking(self.text(text, origin, scrambles)),
        };
        Ok(Message {
            role: message.role,
            content: self.text(content, origin, scrambles),
            reasoning: reasoning.map(|reasoning| self.text(reasoning, origin, scrambles)),
            extra: self.entries(&message.extra, |_| origin)?,
            parts: message.parts.iter().map(part).collect(),
        })
    }

    /// Marks the values of a map whose keys the template only looks up.
    fn entries(&self, entries: &Map<String, Value>, origin_of: impl Fn(&str) -> Origin) -> Result<Map<String, Value>> {
        let entry = |(key, value): (&String, &Value)| {
            let scrambles = self.scramble_except.is_some() && !self.is_plain_word(key);
            Ok((self.text(key, Origin::Outside, scrambles), self.json(value, origin_of(key), 0)?))
        };
        entries.iter().map(entry).collect()
    }

    fn json(&self, value: &Value, origin: Origin, depth: usize) -> Result<Value> {
        // The list of messages and the message around this value need their levels too.
        const MAX_JSON_DEPTH: usize = MAX_DEPTH - 16;
        if depth > MAX_JSON_DEPTH {
            return Err(Error::request(format!("the conversation has JSON that is nested over {MAX_JSON_DEPTH} deep")));
        }
        let string = |text: &str| {
            let is_kept = |words: &HashSet<String>| {
                self.is_plain_word(text) && (origin == Origin::Variable || words.contains(&text.to_ascii_lowercase()))
            };
            self.text(text, origin, self.scramble_except.is_some_and(|words| !is_kept(words)))
        };
        Ok(match value {
            Value::String(text) => string(text).into(),
            Value::Array(items) => {
                items.iter().map(|item| self.json(item, origin, depth + 1)).collect::<Result<_>>()?
            }
            Value::Object(entries) => {
                let entries = entries.iter().map(|(key, item)| Ok((string(key), self.json(item, origin, depth + 1)?)));
                Value::Object(entries.collect::<Result<_>>()?)
            }
            scalar => scalar.clone(),
        })
    }

    fn is_plain_word(&self, text: &str) -> bool {
        text.chars().all(|character| character.is_ascii_alphanumeric() || matches!(character, '_' | '-' | '.'))
            && self.controls.find(text).next().is_none()
    }

    fn text(&self, text: &str, origin: Origin, scrambles: bool) -> String {
        self.controls.mark(text, |pattern| origin == Origin::SystemOrAssistant && !pattern.is_special, scrambles)
    }
}
