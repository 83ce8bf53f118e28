//! Finds fenced code blocks as a model means them, and rewrites them as CommonMark needs them.
//!
//! A model nests one fence in another of the same length, leaves the body of a list item's block at column 0, and can
//! be stopped before the closing fence.

pub enum Piece<'a> {
    Prose(&'a str),
    /// Whole lines, from the opening fence to the closing one.
    Code(String),
}

struct Fence<'a> {
    /// What comes before the fence on its line: indentation, and the markers of quotes and lists.
    prefix: &'a str,
    character: char,
    length: usize,
    info: &'a str,
}

impl<'a> Fence<'a> {
    fn of(line: &'a str) -> Option<Self> {
        let mut rest = line.trim_start_matches([' ', '\t', '>']);
        while let Some(item) = strip_list_marker(rest) {
            rest = item.trim_start_matches([' ', '\t', '>']);
        }
        let character = rest.chars().next().filter(|first| matches!(first, '`' | '~'))?;
        let info = rest.trim_start_matches(character);
        let (prefix, length) = (&line[..line.len() - rest.len()], rest.len() - info.len());
        // The backticks of a code span come again on the same line.
        (length >= 3 && !info.contains('`')).then(|| Self { prefix, character, length, info: info.trim() })
    }
}

/// Returns what follows a bullet or a number such as `12. `.
fn strip_list_marker(text: &str) -> Option<&str> {
    let after_number = text.trim_start_matches(|character: char| character.is_ascii_digit());
    let marks: &[char] = if after_number.len() < text.len() { &['.', ')'] } else { &['-', '*', '+'] };
    after_number.strip_prefix(marks)?.strip_prefix(' ')
}

pub fn split(text: &str) -> Vec<Piece<'_>> {
    let (mut pieces, mut prose_start, mut position) = (Vec::new(), 0, 0);
    while let Some(line) = text[position..].split_inclusive('\n').next() {
        let line_start = position;
        position += line.len();
        // A longer prefix is no list's, and would be repeated on every line of the block.
        if let Some(opening) = Fence::of(line).filter(|fence| fence.prefix.len() <= 64) {
            let (body, bytes) = read_body(&opening, &text[position..]);
            pieces.extend([Piece::Prose(&text[prose_start..line_start]), Piece::Code(rewrite(&opening, &body))]);
            position += bytes;
            prose_start = position;
        }
    }
    pieces.push(Piece::Prose(&text[prose_start..]));
    pieces
}

/// Returns the block's lines without the marks of quotes, and how many bytes of `text` they and the closing fence take.
fn read_body<'a>(opening: &Fence, text: &'a str) -> (Vec<&'a str>, usize) {
    let (quotes, margin) = (opening.prefix.matches('>').count(), margin_of(opening));
    let (mut body, mut bytes, mut inner_blocks) = (Vec::new(), 0, 0);
    for whole_line in text.split_inclusive('\n') {
        let unquoted = (0..quotes).try_fold(whole_line, |rest, _| rest.trim_start_matches(' ').strip_prefix('>'));
        let Some(line) = unquoted.map(|line| line.trim_end_matches('\n')) else { break };
        bytes += whole_line.len();
        let fence = Fence::of(line).filter(|fence| {
            let is_alike = fence.character == opening.character && fence.length >= opening.length;
            is_alike && fence.prefix.trim().is_empty() && fence.prefix.len() < margin + 4
        });
        match fence {
            // Only an opening fence names a language.
            Some(fence) if !fence.info.is_empty() => inner_blocks += 1,
            Some(_) if inner_blocks == 0 => break,
            Some(_) => inner_blocks -= 1,
            None => {}
        }
        body.push(line);
    }
    (body, bytes)
}

/// Returns the width of the opening fence's prefix after its last quote mark.
fn margin_of(opening: &Fence) -> usize {
    opening.prefix.rsplit('>').next().map_or(0, str::len)
}

fn rewrite(opening: &Fence, body: &[&str]) -> String {
    let Fence { prefix, character, length, info } = *opening;
    let indentation = |line: &str| line.len() - line.trim_start_matches([' ', '\t']).len();
    let written = body.iter().filter(|line| !line.trim().is_empty());
    let shared = written.map(|line| indentation(line)).fold(margin_of(opening), usize::min);
    let inner_fences = body.iter().filter_map(|line| Fence::of(line)).filter(|inner| inner.character == character);
    let fence = character.to_string().repeat(inner_fences.map(|inner| inner.length + 1).fold(length, usize::max));
    let margin = prefix.replace(|character| !matches!(character, '>' | '\t'), " ");

    let mut code = format!("{prefix}{fence}{info}\n");
    for line in body {
        code.extend([&margin, &line[shared.min(indentation(line))..], "\n"]);
    }
    code + &margin + &fence + "\n"
}
