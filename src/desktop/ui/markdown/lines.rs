//! Breaks a paragraph into lines, and orders each line by the Unicode bidirectional algorithm.

use std::ops::Range;

use eframe::egui::{Ui, Vec2, vec2};
use unicode_bidi::{BidiClass, BidiInfo, Level, bidi_class};

use super::text::{Font, LINE_HEIGHT, Piece};
use crate::runtime::markdown::{Direction, Span};

/// In right-to-left text, each of a pair is drawn as the other.
const BRACKETS: [[char; 2]; 5] = [['(', ')'], ['[', ']'], ['{', '}'], ['<', '>'], ['«', '»']];
/// A word with more characters, such as a web address, may break after so many.
const LONGEST_WORD: usize = 24;

/// A part of one span that has one direction, and within which no line breaks.
struct Run {
    span: usize,
    /// The bytes of the span's text.
    bytes: Range<usize>,
    level: Level,
    /// Whether a line may break before it.
    starts_word: bool,
    piece: Piece,
}

pub fn has_right_to_left(text: &str) -> bool {
    !text.is_ascii() && text.chars().any(|character| matches!(bidi_class(character), BidiClass::R | BidiClass::AL))
}

/// Returns the size of the paragraph, and its pieces in the order of reading, each with its offset.
pub fn arrange(ui: &Ui, spans: &[Span], font: Font, direction: Direction, width: f32) -> (Vec2, Vec<(Vec2, Piece)>) {
    let lines: Vec<Vec<Run>> = break_lines(runs(ui, spans, font, direction), spans, width);
    let lines: Vec<Vec<Run>> = lines.into_iter().map(|line| joined(ui, line, spans, font)).collect();
    let width_of = |line: &[Run]| line.iter().map(|run| run.piece.size.x).sum::<f32>();
    let (mut size, mut pieces) = (vec2(lines.iter().map(|line| width_of(line)).fold(0.0, f32::max), 0.0), Vec::new());
    for line in lines {
        let mut x = if direction == Direction::Rtl { size.x - width_of(&line) } else { 0.0 };
        let mut lefts = vec![0.0; line.len()];
        for index in BidiInfo::reorder_visual(&Vec::from_iter(line.iter().map(|run| run.level))) {
            lefts[index] = x;
            x += line[index].piece.size.x;
        }
        let ascent = line.iter().map(|run| run.piece.ascent).fold(0.0, f32::max);
        let descent = line.iter().map(|run| run.piece.size.y - run.piece.ascent).fold(0.0, f32::max);
        pieces.extend(
            line.into_iter().zip(lefts).map(|(run, x)| (vec2(x, size.y + ascent - run.piece.ascent), run.piece)),
        );
        size.y += (ascent + descent).max(LINE_HEIGHT * font.size);
    }
    (size, pieces)
}

fn runs(ui: &Ui, spans: &[Span], font: Font, direction: Direction) -> Vec<Run> {
    // Code and formulas run from left to right as a whole, whatever signs they start or end with.
    let for_levels = |span: &Span| match (span.is_code || span.is_math) && !has_right_to_left(&span.text) {
        true => "x".repeat(span.text.len()),
        false => span.text.clone(),
    };
    let whole: String = spans.iter().map(for_levels).collect();
    let levels =
        BidiInfo::new(&whole, Some(if direction == Direction::Rtl { Level::rtl() } else { Level::ltr() })).levels;
    let (mut runs, mut span_start, mut previous) = (Vec::new(), 0, ' ');
    for (index, span) in spans.iter().enumerate() {
        let levels = &levels[span_start..span_start + span.text.len()];
        span_start += span.text.len();
        let formula = span.is_math.then(|| Piece::of_formula(ui, &span.text, false, font)).flatten();
        if let (Some(piece), Some(level)) = (formula, levels.first()) {
            runs.push(Run { span: index, bytes: 0..0, level: *level, starts_word: may_break(previous, 'x'), piece });
            previous = 'x';
            continue;
        }
        let (mut starts, mut length): (Vec<(usize, bool)>, usize) = (Vec::new(), 0);
        for (at, character) in span.text.char_indices() {
            let starts_word = may_break(previous, character) || (length >= LONGEST_WORD && character.is_ascii());
            // egui reverses the letters of a right-to-left word by itself, but not the signs around them.
            let is_sign = |character| {
                !matches!(bidi_class(character), BidiClass::R | BidiClass::AL | BidiClass::NSM | BidiClass::BN)
            };
            let stands_alone = |character| character == '\n' || (levels[at].is_rtl() && is_sign(character));
            if at == 0
                || starts_word
                || levels[at] != levels[at - 1]
                || stands_alone(character)
                || stands_alone(previous)
            {
                starts.push((at, starts_word));
                length = 0;
            }
            (previous, length) = (character, length + 1);
        }
        let ends = starts.iter().skip(1).map(|(at, _)| *at).chain([span.text.len()]);
        for (&(start, starts_word), end) in starts.iter().zip(ends) {
            let (text, level) = (&span.text[start..end], levels[start]);
            let shown: String = text
                .chars()
                .filter(|it| *it != '\n')
                .map(|it| if level.is_rtl() { mirrored(it) } else { it })
                .collect();
            runs.push(Run {
                span: index,
                bytes: start..end,
                level,
                starts_word,
                piece: Piece::of_text(ui, &shown, span, font),
            });
        }
    }
    runs
}

/// Chinese and Japanese have no spaces, and break between any two letters.
fn may_break(before: char, after: char) -> bool {
    let is_ideograph = |character| matches!(character, '\u{3040}'..='\u{30ff}' | '\u{3400}'..='\u{9fff}');
    !after.is_whitespace() && (before.is_whitespace() || is_ideograph(after))
}

fn mirrored(character: char) -> char {
    let other =
        |[open, close]: [char; 2]| (character == open).then_some(close).or((character == close).then_some(open));
    BRACKETS.into_iter().find_map(other).unwrap_or(character)
}

fn break_lines(runs: Vec<Run>, spans: &[Span], width: f32) -> Vec<Vec<Run>> {
    let (mut lines, mut line, mut used) = (Vec::new(), Vec::<Run>::new(), 0.0);
    for run in runs {
        if &spans[run.span].text[run.bytes.clone()] == "\n" {
            lines.push(std::mem::take(&mut line));
            used = 0.0;
            continue;
        }
        used += run.piece.size.x;
        line.push(run);
        if used > width
            && let Some(last_word @ 1..) = line.iter().rposition(|run| run.starts_word)
        {
            let rest = line.split_off(last_word);
            lines.push(std::mem::replace(&mut line, rest));
            used = line.iter().map(|run| run.piece.size.x).sum();
        }
    }
    lines.push(line);
    lines
}

/// Makes one piece of the neighbouring left-to-right runs of each span.
fn joined(ui: &Ui, line: Vec<Run>, spans: &[Span], font: Font) -> Vec<Run> {
    let mut joined: Vec<(Run, bool)> = Vec::new();
    for run in line {
        match joined.last_mut() {
            Some((last, has_grown)) if last.span == run.span && last.level == run.level && run.level.is_ltr() => {
                (last.bytes.end, *has_grown) = (run.bytes.end, true);
            }
            _ => joined.push((run, false)),
        }
    }
    let lay_out = |(run, has_grown): (Run, bool)| {
        let span = &spans[run.span];
        if has_grown {
            Run { piece: Piece::of_text(ui, &span.text[run.bytes.clone()], span, font), ..run }
        } else {
            run
        }
    };
    joined.into_iter().map(lay_out).collect()
}
