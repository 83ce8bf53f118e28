//! Parses a reply in Harmony, gpt-oss's format, in which a turn is several messages.
//!
//! ```text
//! <|channel|>analysis<|message|>Why.<|end|><|start|>assistant<|channel|>final<|message|>Hello.
//! <|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n":2}
//! ```
//!
//! The prompt has opened the first header. A message to a function is a call, one in the channel `analysis` is
//! reasoning, and any other is text. The parts of a header are read in any order, since models vary it.

use std::mem::take;

use super::parser::Part;
use super::reasoning::{ReasoningTrimmer, ReplyStart};
use crate::FinishReason;
use crate::chat::calls::{CallEnding, CallSyntax, Cursor, Decided, NamedCall, Piece, Pieces};

pub const START: &str = "<|start|>";
pub const CHANNEL: &str = "<|channel|>";
pub const CONSTRAIN: &str = "<|constrain|>";
pub const MESSAGE: &str = "<|message|>";
pub const END: &str = "<|end|>";
pub const TAGS: [&str; 5] = [START, CHANNEL, CONSTRAIN, MESSAGE, END];

/// What stands between one of the assistant's messages and the header of its next.
pub const NEXT_MESSAGE: &str = "<|end|><|start|>assistant";
/// The namespace of a request's tools, which comes before their names.
pub const FUNCTIONS: &str = "functions.";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Channel {
    Analysis,
    Commentary,
    Final,
}

/// What the header has said so far.
#[derive(Clone, Debug, Default)]
struct Header {
    /// Whether any part of a header has come. If none does, the model has gone straight to its answer.
    has_begun: bool,
    channel: Option<Channel>,
    /// The function that the message calls.
    function: Option<String>,
}

#[derive(Clone, Debug)]
enum State {
    Header(Header),
    Body(Channel),
    Call(NamedCall),
    /// The rest of a malformed call goes to its arguments as it was written, so that nothing is lost.
    MalformedCall,
}

#[derive(Clone, Debug)]
pub struct HarmonyParser {
    /// This is `None` if no tool may be called.
    syntax: Option<CallSyntax>,
    /// Whether the final message follows a schema, and so lasts to the end of the turn whatever its strings spell.
    has_schema: bool,
    state: State,
    /// The text that has not been read.
    held: String,
    trimmer: ReasoningTrimmer,
    /// Whether the latest message with text has given any out.
    has_text: bool,
    /// Whether an earlier message had text, from which a line break separates the next.
    owes_line_break: bool,
}

impl HarmonyParser {
    pub fn new(start: ReplyStart, syntax: Option<&CallSyntax>, has_schema: bool) -> Self {
        let state = match start {
            ReplyStart::MayReason | ReplyStart::NoReasoning => State::Header(Header::default()),
            ReplyStart::InReasoning | ReplyStart::ContinuedReasoning => State::Body(Channel::Analysis),
            ReplyStart::ContinuedAnswer => State::Body(Channel::Final),
        };
        Self {
            syntax: syntax.cloned(),
            has_schema,
            state,
            held: String::new(),
            trimmer: ReasoningTrimmer::new(start),
            has_text: false,
            owes_line_break: false,
        }
    }

    pub fn is_in_reasoning(&self) -> bool {
        matches!(self.state, State::Body(Channel::Analysis)) && !self.held.starts_with(END)
    }

    /// Whether the message has begun with which a turn ends. More reasoning may follow a commentary.
    pub fn is_in_answer(&self) -> bool {
        matches!(self.state, State::Body(Channel::Final)) || self.is_in_call()
    }

    pub fn is_in_call(&self) -> bool {
        matches!(self.state, State::Call(_) | State::MalformedCall)
    }

    /// Takes more text. `ending` is set with the last text.
    pub fn push(&mut self, text: &str, ending: Option<FinishReason>) -> Vec<Part> {
        let text = take(&mut self.held) + text;
        let mut cursor = Cursor::new(&text, ending == Some(FinishReason::Stop));
        let mut parts = Vec::new();
        while let Ok(Some(next)) = self.read(&mut cursor, &mut parts) {
            self.state = next;
        }
        match ending {
            Some(_) => self.flush(cursor.rest(), &mut parts),
            None => self.held = cursor.rest().into(),
        }
        parts
    }

    /// Reads until the state changes, and gives the next state. It gives `None` at the end of the turn.
    fn read(&mut self, cursor: &mut Cursor, parts: &mut Vec<Part>) -> Decided<Option<State>> {
        let mut pieces = Pieces::default();
        let next = match (&mut self.state, &self.syntax) {
            (State::Header(header), syntax) => {
                header.read(cursor, syntax.as_ref())?;
                Ok(Some(match header.function.as_ref().zip(syntax.as_ref()) {
                    Some((name, syntax)) => State::Call(NamedCall::begin(name, syntax, &mut pieces)),
                    None => State::Body(header.channel.unwrap_or(Channel::Final)),
                }))
            }
            (State::Call(call), Some(syntax)) => call.read(cursor, syntax, &mut pieces).map(|ending| {
                if ending != CallEnding::Closed {
                    return Some(State::MalformedCall);
                }
                pieces.end_call(true);
                Some(State::Body(Channel::Final))
            }),
            _ => return self.read_body(cursor, parts),
        };
        parts.extend(pieces.0.into_iter().map(Part::Answer));
        next
    }

    fn read_body(&mut self, cursor: &mut Cursor, parts: &mut Vec<Part>) -> Decided<Option<State>> {
        let is_verbatim = self.has_schema && matches!(self.state, State::Body(Channel::Final));
        while !cursor.is_at_end()? {
            if !is_verbatim && eat_message_end(cursor)? {
                self.end_message(parts);
                return Ok(Some(State::Header(Header::default())));
            }
            self.give_out([cursor.take_char(), cursor.take_until_start_of(&[END])].concat(), parts);
        }
        Ok(None)
    }

    /// Gives out more of the body of the current message.
    fn give_out(&mut self, text: String, parts: &mut Vec<Part>) {
        parts.push(match self.state {
            _ if text.is_empty() => return,
            State::Body(Channel::Analysis) => Part::Reasoning(self.trimmer.push(&text)),
            State::MalformedCall => Part::Answer(Piece::Arguments(text)),
            _ => {
                self.has_text = true;
                Part::Answer(Piece::Text(if take(&mut self.owes_line_break) { format!("\n{text}") } else { text }))
            }
        });
    }

    fn end_message(&mut self, parts: &mut Vec<Part>) {
        self.owes_line_break |= take(&mut self.has_text);
        self.trimmer.begin_block();
        match self.state {
            State::Body(Channel::Analysis) => parts.push(Part::ReasoningEnd(END)),
            State::MalformedCall => parts.push(Part::Answer(Piece::CallEnd { is_closed: false })),
            _ => {}
        }
    }

    /// Gives out what is held at the end of the reply. `undecided` is text whose meaning depended on what would follow.
    fn flush(&mut self, undecided: &str, parts: &mut Vec<Part>) {
        match &self.state {
            State::Header(header) if header.has_begun => {}
            State::Call(call) => {
                let mut pieces = Pieces::default();
                call.cut(undecided, &mut pieces);
                parts.extend(pieces.0.into_iter().map(Part::Answer));
            }
            _ => {
                if !TAGS.iter().any(|tag| undecided.starts_with(tag)) {
                    self.give_out(undecided.into(), parts);
                }
                if matches!(self.state, State::MalformedCall) {
                    self.end_message(parts);
                }
            }
        }
        self.state = State::Body(Channel::Final);
    }
}

/// Moves past the end of a message. An `<|end|>` is only mentioned unless a header or the end of the turn follows it.
fn eat_message_end(cursor: &mut Cursor) -> Decided<bool> {
    let mut ahead = *cursor;
    if !ahead.eat(END)? {
        return Ok(false);
    }
    ahead.skip_gap()?;
    let has_ended = ahead.is_at_end()? || ahead.sees_any(&[START, CHANNEL])?;
    if has_ended {
        *cursor = ahead;
    }
    Ok(has_ended)
}

impl Header {
    /// Reads up to the body. That starts after `<|message|>`, or else at the first text that fits no header.
    fn read(&mut self, cursor: &mut Cursor, syntax: Option<&CallSyntax>) -> Decided<()> {
        loop {
            let mut ahead = *cursor;
            ahead.skip_gap()?;
            if ahead.eat(MESSAGE)? {
                *cursor = ahead;
                return Ok(());
            }
            if !self.read_part(&mut ahead, syntax)? {
                return Ok(());
            }
            self.has_begun = true;
            *cursor = ahead;
        }
    }

    /// Reads one part of the header, and says whether there was one.
    fn read_part(&mut self, cursor: &mut Cursor, syntax: Option<&CallSyntax>) -> Decided<bool> {
        if cursor.eat(START)? {
            cursor.eat("assistant")?;
        } else if cursor.eat(CHANNEL)? {
            cursor.skip_gap()?;
            // Of two channels, the later one counts.
            for (name, channel) in
                [("analysis", Channel::Analysis), ("commentary", Channel::Commentary), ("final", Channel::Final)]
            {
                if cursor.eat(name)? {
                    self.channel = Some(channel);
                    break;
                }
            }
        } else if cursor.eat("to=")? {
            self.function = read_recipient(cursor, syntax)?.or(self.function.take());
        } else if !cursor.eat(CONSTRAIN)? {
            // A word before a tag is the content's type, such as `json`.
            if !self.has_begun || cursor.take_name(is_in_word)?.is_none_or(str::is_empty) {
                return Ok(false);
            }
            cursor.skip_gap()?;
            return cursor.sees_any(&[MESSAGE, CHANNEL, CONSTRAIN, "to="]);
        }
        Ok(true)
    }
}

/// Reads a recipient, and gives its name if it is a function. Others, such as `browser.search`, are tools that the
/// model knows from its training and that nobody has offered.
fn read_recipient(cursor: &mut Cursor, syntax: Option<&CallSyntax>) -> Decided<Option<String>> {
    let is_function = cursor.eat(FUNCTIONS)?;
    let mut ahead = *cursor;
    let rest = ahead.take_heading(|character| !matches!(character, '<' | '{' | '\n'))?.unwrap_or_default();
    // The name of an offered tool may have spaces.
    let ends = rest.match_indices(' ').map(|(end, _)| end).chain([rest.len()]);
    let offered = ends.map(|end| &rest[..end]).filter(|name| syntax.is_some_and(|it| it.tool(name).is_some())).max();
    let name = offered.or(rest.split(' ').next()).unwrap_or_default();
    *cursor = cursor.skipping(name.len());
    Ok((offered.is_some() || (is_function && !name.is_empty())).then(|| name.into()))
}

fn is_in_word(character: char) -> bool {
    !character.is_whitespace() && character != '<'
}
