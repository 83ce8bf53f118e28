//! Looks ahead in text that is still arriving.
//!
//! Every question to a [`Cursor`] has three answers: yes, no, and [`NeedsText`]. A parser that passes `NeedsText` on
//! with `?`, before it changes its state, gives the same result however the text is cut. To look ahead, it copies the
//! cursor, and assigns the copy back if it takes what it saw. Each look is bounded, so parsing takes linear time.

/// The most white space that may stand between two tags which belong together, in bytes.
const MAX_GAP_BYTES: usize = 64;

/// The longest name of a function or of a parameter, in bytes.
pub const MAX_NAME_BYTES: usize = 256;

/// The answer depends on text that has not come yet.
#[derive(Debug)]
pub struct NeedsText;

pub type Decided<T> = Result<T, NeedsText>;

/// A position in the text that has come so far.
#[derive(Clone, Copy, Debug)]
pub struct Cursor<'a> {
    rest: &'a str,
    /// Whether the model ended its turn after this text. It is false if the token limit cut the text short.
    is_final: bool,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str, is_final: bool) -> Self {
        Self { rest: text, is_final }
    }

    /// The position `bytes` further on.
    pub fn skipping(mut self, bytes: usize) -> Self {
        self.take(bytes);
        self
    }

    /// The text after the cursor.
    pub fn rest(self) -> &'a str {
        self.rest
    }

    /// The text between an `earlier` copy of this cursor and this one.
    pub fn since(self, earlier: Self) -> &'a str {
        &earlier.rest[..earlier.rest.len() - self.rest.len()]
    }

    /// The next character, or `None` at the end of the turn.
    pub fn peek(self) -> Decided<Option<char>> {
        match self.rest.chars().next() {
            None if !self.is_final => Err(NeedsText),
            next => Ok(next),
        }
    }

    pub fn is_at_end(self) -> Decided<bool> {
        Ok(self.peek()?.is_none())
    }

    /// Whether `literal` comes next. An empty literal stands for a tag that a format lacks, and never comes.
    pub fn sees(self, literal: &str) -> Decided<bool> {
        if literal.is_empty() {
            Ok(false)
        } else if self.rest.starts_with(literal) {
            Ok(true)
        } else if !self.is_final && literal.starts_with(self.rest) {
            Err(NeedsText)
        } else {
            Ok(false)
        }
    }

    pub fn sees_any(mut self, literals: &[&str]) -> Decided<bool> {
        self.eat_any(literals)
    }

    /// Moves past `literal`, if it comes next.
    pub fn eat(&mut self, literal: &str) -> Decided<bool> {
        let is_next = self.sees(literal)?;
        if is_next {
            self.take(literal.len());
        }
        Ok(is_next)
    }

    /// Moves past the first of `literals` that comes next.
    pub fn eat_any(&mut self, literals: &[&str]) -> Decided<bool> {
        for literal in literals {
            if self.eat(literal)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Moves past the white space between two tags, unless there is too much of it.
    pub fn skip_gap(&mut self) -> Decided<()> {
        self.bounded_run(MAX_GAP_BYTES, char::is_whitespace).map(drop)
    }

    /// Takes a whole run of characters that `belongs` to, unless it is too long for a name.
    pub fn take_name(&mut self, belongs: impl Fn(char) -> bool) -> Decided<Option<&'a str>> {
        self.bounded_run(MAX_NAME_BYTES, belongs)
    }

    /// As [`Cursor::take_name`], with room for the tags and the id that may stand around a name.
    pub fn take_heading(&mut self, belongs: impl Fn(char) -> bool) -> Decided<Option<&'a str>> {
        self.bounded_run(2 * MAX_NAME_BYTES, belongs)
    }

    /// Takes the characters that have come so far, up to the first with which one of `literals` starts.
    pub fn take_until_start_of(&mut self, literals: &[&str]) -> &'a str {
        self.take_while(|character| !literals.iter().any(|literal| literal.starts_with(character)))
    }

    /// Takes as much of a run of characters as has come so far.
    pub fn take_while(&mut self, belongs: impl Fn(char) -> bool) -> &'a str {
        self.take(self.rest.find(|character| !belongs(character)).unwrap_or(self.rest.len()))
    }

    /// Takes the next character, which must have come.
    pub fn take_char(&mut self) -> &'a str {
        self.take(self.rest.chars().next().map_or(0, char::len_utf8))
    }

    fn bounded_run(&mut self, max_bytes: usize, belongs: impl Fn(char) -> bool) -> Decided<Option<&'a str>> {
        let end = self.rest.char_indices().find(|&(offset, character)| offset > max_bytes || !belongs(character));
        let bytes = end.map_or(self.rest.len(), |(offset, _)| offset);
        if bytes > max_bytes {
            Ok(None)
        } else if end.is_none() && !self.is_final {
            Err(NeedsText)
        } else {
            Ok(Some(self.take(bytes)))
        }
    }

    fn take(&mut self, bytes: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(bytes);
        self.rest = rest;
        taken
    }
}
