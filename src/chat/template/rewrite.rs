//! Checks and edits a template's source before minijinja compiles it.
//!
//! minijinja limits the work that a template does, but not the stack that it needs. Its parser and compiler recurse
//! once for each operator in a chain and for each `elif`, so those are limited here. Printing, comparing and dropping
//! a value recurse once for each level of its nesting, and a loop can nest a value without end. Every value that is
//! bound to a name, and every product, therefore passes through a filter of [`super::values`], which is inserted here.
//!
//! A few pieces of Jinja2's syntax that minijinja lacks are translated too. No edit adds a line, so errors keep their
//! line numbers.

use std::ops::Range;

use super::lexer::{Piece, Tag, Token, lex};
use super::marks::ControlTokens;
use super::python::PERCENT_FILTER;
use super::values::{BOUNDED_FILTER, STORED_FILTER};
use crate::{Error, Result};

/// The most tokens on a path from the root of an expression to a leaf. Real templates stay under 200.
const MAX_CHAIN_TOKENS: usize = 512;
/// The most `if` and `elif` branches that may be open at once.
const MAX_OPEN_BRANCHES: usize = 256;

/// The tokens that bind less tightly than `*`, and so end a product.
const PRODUCT_ENDS: [&str; 18] =
    ["+", "-", "~", "==", "!=", "<", ">", "<=", ">=", ",", ":", "=", "and", "or", "not", "in", "if", "else"];

/// Returns the source to compile: with the filters above, and with the control tokens in its text marked.
pub fn rewrite(source: &str, controls: &ControlTokens) -> Result<String> {
    let pieces = lex(source);
    check_limits(source, &pieces)?;
    let mut edits = Edits::default();
    for piece in &pieces {
        match piece {
            Piece::Text(range) => edits.replace(range.clone(), controls.mark_template_text(&source[range.clone()])),
            Piece::Tag(tag) => {
                for token in tag.tokens.iter().filter(|token| token.is_string()) {
                    let inside_quotes = token.start + 1..token.end() - 1;
                    if let Some(text) = source.get(inside_quotes.clone()) {
                        edits.replace(inside_quotes, controls.mark_template_text(text));
                    }
                }
                // Where two wrappers open at one place, the outer one must be added first.
                edit_statement(tag, &mut edits);
                bound_recursive_calls(tag, &mut edits);
                bound_products(tag, &mut edits);
                translate_percent_formats(tag, &mut edits);
                if let Some(colon) = tag.final_colon {
                    edits.replace(colon.start..colon.end(), " ".into());
                }
            }
        }
    }
    Ok(edits.apply(source))
}

fn check_limits(source: &str, pieces: &[Piece]) -> Result<()> {
    let tags = || pieces.iter().filter_map(|piece| if let Piece::Tag(tag) = piece { Some(tag) } else { None });
    let has_recursive_loop = tags().any(is_recursive_loop);
    // For each open `if`, the number of branches that were open before it.
    let mut branches_before = Vec::new();
    let mut open_branches = 0;
    // The keywords of the open blocks that have a scope of their own.
    let mut scopes = Vec::new();
    for tag in tags() {
        match tag.keyword() {
            "if" => {
                branches_before.push(open_branches);
                open_branches += 1;
            }
            "elif" => open_branches += 1,
            "endif" => open_branches = branches_before.pop().unwrap_or(0),
            "for" | "with" | "generation" => scopes.push(tag.keyword()),
            "endfor" | "endwith" | "endgeneration" => drop(scopes.pop()),
            _ => {}
        }
        let problem = if tag.tokens.iter().any(|token| token.depth < 0) {
            "syntax error: a bracket is closed that was not opened".into()
        } else if open_branches > MAX_OPEN_BRANCHES {
            format!("more than {MAX_OPEN_BRANCHES} `if` and `elif` branches are open")
        } else if longest_chain(&tag.tokens) > MAX_CHAIN_TOKENS {
            format!("an expression has more than {MAX_CHAIN_TOKENS} operators and operands in a chain")
        } else if matches!(tag.keyword(), "break" | "continue")
            && matches!(scopes.last(), Some(&("with" | "generation")))
        {
            // minijinja would leave the wrong scope, and panic.
            format!("`{}` cannot leave a `with` or a `generation` block", tag.keyword())
        } else if tag.tokens.windows(3).any(|call| call.iter().map(|token| token.text).eq(["cycle", "(", ")"])) {
            // minijinja would divide by the number of items.
            "`cycle` needs at least one item".into()
        } else if has_recursive_loop && passes_loop_on(tag) {
            // Under another name, the recursive call would escape `bound_recursive_calls`.
            "a template with a recursive loop may not pass `loop` on as a value".into()
        } else {
            continue;
        };
        let line = 1 + source[..tag.tokens[0].start].matches('\n').count();
        return Err(Error::Template(format!("the chat template failed at line {line}: {problem}")));
    }
    Ok(())
}

fn is_recursive_loop(tag: &Tag) -> bool {
    tag.keyword() == "for" && tag.tokens.last().is_some_and(|token| token.text == "recursive")
}

fn passes_loop_on(tag: &Tag) -> bool {
    let is_used_in_place = |next: &Token| matches!(next.text, "." | "(");
    let mut uses = (0..tag.tokens.len()).filter(|index| tag.tokens[*index].text == "loop");
    uses.any(|index| !tag.tokens.get(index + 1).is_some_and(is_used_in_place))
}

/// An upper bound on the depth of the tag's syntax tree. The items of a list are siblings, so a comma starts a new
/// chain, and the deepest bracket in a chain adds to its length.
fn longest_chain(tokens: &[Token]) -> usize {
    #[derive(Default)]
    struct Level {
        chain: usize,
        deepest_child: usize,
        longest: usize,
    }

    let mut outer_levels: Vec<Level> = Vec::new();
    let mut level = Level::default();
    let mut longest = 0;
    for token in tokens {
        if token.text == "," {
            level = Level { longest: level.longest, ..Level::default() };
        } else if token.closes_bracket() {
            let child = std::mem::replace(&mut level, outer_levels.pop().unwrap_or_default());
            level.deepest_child = level.deepest_child.max(child.longest);
        } else {
            level.chain += 1;
        }
        level.longest = level.longest.max(level.chain + level.deepest_child);
        longest = longest.max(level.longest);
        if token.opens_bracket() {
            outer_levels.push(std::mem::take(&mut level));
        }
    }
    // Brackets that are never closed have not been added to their parents, and the parser recurses into them too.
    longest.max(level.longest + outer_levels.iter().map(|outer| outer.chain).sum::<usize>())
}

/// Bounds the values that a statement binds, and translates `generation`.
fn edit_statement(tag: &Tag, edits: &mut Edits) {
    let tokens = &tag.tokens[..];
    // The index of the first of `words` that is outside all brackets, or else the end of the tag.
    let find = |from: usize, words: &[&str]| {
        let is_match = |index: &usize| tokens[*index].depth == 0 && words.contains(&tokens[*index].text);
        (from..tokens.len()).find(is_match).unwrap_or(tokens.len())
    };
    match tag.keyword() {
        "set" => {
            let equals = find(0, &["="]);
            let is_attribute = tokens[..equals].iter().any(|token| token.text == ".");
            edits.wrap(tokens, equals + 1..tokens.len(), if is_attribute { STORED_FILTER } else { BOUNDED_FILTER });
        }
        "with" => {
            let mut equals = find(0, &["="]);
            while equals < tokens.len() {
                let end = find(equals, &[","]);
                edits.wrap(tokens, equals + 1..end, BOUNDED_FILTER);
                equals = find(end, &["="]);
            }
        }
        "for" => {
            let start = find(0, &["in"]) + 1;
            edits.wrap(tokens, start..find(start + 1, &["if", "recursive"]), BOUNDED_FILTER);
        }
        "macro" => bound_parameters(tokens, 2, edits),
        "call" => bound_parameters(tokens, 1, edits),
        // `generation` marks the assistant's text for training. It renders its body in a scope, as `with` does.
        "generation" | "endgeneration" => {
            edits.replace(tokens[0].start..tokens[0].end(), tokens[0].text.replace("generation", "with"));
        }
        _ => {}
    }
}

/// Makes a macro begin by binding each parameter again. The parameter list, if there is one, opens at token `open`.
/// The last new tag takes over the original's closing delimiter, and with it the control of white space.
fn bound_parameters(tokens: &[Token], open: usize, edits: &mut Edits) {
    if tokens.get(open).is_none_or(|token| token.text != "(") {
        return;
    }
    let end = tokens[tokens.len() - 1].end();
    for pair in tokens[open..].windows(2).take_while(|pair| pair[1].depth > 0) {
        if pair[1].depth == 1 && pair[1].is_name() && matches!(pair[0].text, "(" | ",") {
            let name = pair[1].text;
            edits.replace(end..end, format!(" %}}{{% set {name} = {name}|{BOUNDED_FILTER} "));
        }
    }
}

/// Bounds the argument of `loop(…)`, which a recursive loop iterates over next.
fn bound_recursive_calls(tag: &Tag, edits: &mut Edits) {
    let tokens = &tag.tokens[..];
    for open in (1..tokens.len()).filter(|index| tokens[*index].text == "(" && tokens[index - 1].text == "loop") {
        if let Some(close) = (open + 1..tokens.len()).find(|index| tokens[*index].depth == tokens[open].depth) {
            edits.wrap(tokens, open + 1..close, BOUNDED_FILTER);
        }
    }
}

/// Bounds each product. minijinja repeats a list lazily and for free, so `[[0] * n] * n` can be of any size.
fn bound_products(tag: &Tag, edits: &mut Edits) {
    /// The term that is being read at one level of brackets.
    struct Term {
        start: usize,
        is_product: bool,
    }

    let tokens = &tag.tokens[..];
    let first = usize::from(tag.is_statement);
    let mut outer_terms = Vec::new();
    let mut term = Term { start: first, is_product: false };
    for (index, token) in tokens.iter().enumerate().skip(first) {
        // A `-` or a `*` that follows no operand is a sign, or unpacks arguments.
        let previous = if index == term.start { "" } else { tokens[index - 1].text };
        let follows_operand = !matches!(previous, "" | "*" | "/" | "//" | "%" | "**" | "-" | "is");
        let ends_term = PRODUCT_ENDS.contains(&token.text) && (follows_operand || token.text != "-");
        if token.opens_bracket() {
            outer_terms.push(std::mem::replace(&mut term, Term { start: index + 1, is_product: false }));
        } else if token.text == "*" && follows_operand {
            term.is_product = true;
        } else if token.text == "*" {
            term.start = index + 1;
        } else if ends_term || token.closes_bracket() || (token.text == "recursive" && index + 1 == tokens.len()) {
            if term.is_product {
                edits.wrap(tokens, term.start..index, BOUNDED_FILTER);
            }
            let outer = if token.closes_bracket() { outer_terms.pop() } else { None };
            term = outer.unwrap_or(Term { start: index + 1, is_product: false });
        }
    }
    if term.is_product {
        edits.wrap(tokens, term.start..tokens.len(), BOUNDED_FILTER);
    }
}

/// Turns `'format' % arguments`, which minijinja lacks, into a call of a filter.
fn translate_percent_formats(tag: &Tag, edits: &mut Edits) {
    let tokens = &tag.tokens[..];
    for index in (1..tokens.len()).filter(|index| tokens[*index].text == "%" && tokens[index - 1].is_string()) {
        let operator = tokens[index];
        let is_in_operand = |token: &&Token| {
            let is_operator = PRODUCT_ENDS.contains(&token.text) || matches!(token.text, "*" | "/" | "//" | "%");
            token.depth > operator.depth || (token.depth == operator.depth && !is_operator)
        };
        let operand_tokens = tokens[index + 1..].iter().take_while(is_in_operand).count();
        // The operand's wrapper provides the parentheses of the call.
        edits.replace(operator.start..operator.end(), format!("|{PERCENT_FILTER}"));
        edits.wrap(tokens, index + 1..index + 1 + operand_tokens, BOUNDED_FILTER);
    }
}

/// Replacements of ranges of the source, which do not overlap. Insertions at one place keep their order.
#[derive(Default)]
struct Edits(Vec<(Range<usize>, String)>);

impl Edits {
    fn replace(&mut self, range: Range<usize>, text: String) {
        self.0.push((range, text));
    }

    /// Passes the expression in this range of `tokens`, unless it is empty, through `filter`.
    fn wrap(&mut self, tokens: &[Token], range: Range<usize>, filter: &str) {
        let expression = tokens.get(range).unwrap_or_default();
        if let (Some(first), Some(last)) = (expression.first(), expression.last()) {
            self.replace(first.start..first.start, " ((".into());
            self.replace(last.end()..last.end(), format!(")|{filter}) "));
        }
    }

    fn apply(mut self, source: &str) -> String {
        self.0.sort_by_key(|(range, _)| (range.start, range.end));
        let mut edited = String::with_capacity(source.len());
        let mut position = 0;
        for (range, text) in self.0 {
            edited += &source[position..range.start];
            edited += &text;
            position = range.end;
        }
        edited + &source[position..]
    }
}
