//! Turns the parser's nodes into blocks.

use comrak::Node;
use comrak::nodes::{ListType, NodeValue, TableAlignment};

use super::masking::unmask;
use super::spans::{Inline, inlines, spans};
use super::{Alignment, Block, Direction, Item, Span};

/// Deeper lists and quotes give their contents to the one at this depth, so that drawing a tree needs little stack.
const MAX_DEPTH: usize = 12;

/// Converts a document that was parsed from `source`.
pub fn blocks(document: Node<'_>, source: &str) -> Vec<Block> {
    let lines: Vec<_> = source.lines().collect();
    document.children().flat_map(|node| convert(node, 0, &lines)).collect()
}

fn children(node: Node<'_>, depth: usize) -> Vec<Block> {
    if depth < MAX_DEPTH {
        return node.children().flat_map(|child| convert(child, depth, &[])).collect();
    }
    node.descendants().flat_map(|descendant| leaf(descendant, &[])).collect()
}

fn convert(node: Node<'_>, depth: usize, lines: &[&str]) -> Vec<Block> {
    match &node.data().value {
        NodeValue::BlockQuote => vec![Block::Quote { direction: direction(node), blocks: children(node, depth + 1) }],
        NodeValue::List(list) => {
            let item = |item: Node<'_>| {
                let checked = match &item.data().value {
                    NodeValue::TaskItem(task) => Some(task.symbol.is_some()),
                    _ => None,
                };
                Item { checked, blocks: children(item, depth + 1) }
            };
            let start = (list.list_type == ListType::Ordered).then_some(list.start);
            vec![Block::List { direction: direction(node), start, items: node.children().map(item).collect() }]
        }
        _ => leaf(node, lines),
    }
}

/// Converts a block that holds no other. Any other node gives nothing.
fn leaf(node: Node<'_>, lines: &[&str]) -> Vec<Block> {
    let block = match &node.data().value {
        NodeValue::Paragraph => return paragraphs(inlines(node, lines), direction(node)),
        NodeValue::Heading(heading) => {
            Block::Heading { level: heading.level, direction: direction(node), spans: spans(node) }
        }
        NodeValue::CodeBlock(block) => {
            let code = unmask(block.literal.strip_suffix('\n').unwrap_or(&block.literal));
            match block.info.split_whitespace().next().unwrap_or_default() {
                "math" => Block::Math { source: code },
                language => Block::Code { language: unmask(language), code },
            }
        }
        NodeValue::MathBlock(math) => Block::Math { source: unmask(math.literal.trim()) },
        NodeValue::HtmlBlock(html) => {
            let text = unmask(html.literal.trim_end());
            Block::Paragraph { direction: Direction::of(&text), spans: vec![Span { text, ..Span::default() }] }
        }
        NodeValue::Table(table) => Block::Table {
            direction: direction(node),
            alignments: table.alignments.iter().map(alignment).collect(),
            rows: node.children().map(|row| row.children().map(cell).collect()).collect(),
        },
        NodeValue::ThematicBreak(_) => Block::Rule,
        _ => return Vec::new(),
    };
    vec![block]
}

/// Splits a paragraph at its display formulas.
fn paragraphs(inlines: Vec<Inline>, direction: Direction) -> Vec<Block> {
    let mut blocks = Vec::new();
    for inline in inlines {
        match (inline, blocks.last_mut()) {
            (Inline::Span(span), Some(Block::Paragraph { spans, .. })) => spans.push(span),
            (Inline::Span(mut span), _) => {
                if !span.is_code {
                    span.text = span.text.trim_start().into();
                }
                blocks.extend((!span.text.is_empty()).then(|| Block::Paragraph { direction, spans: vec![span] }));
            }
            (Inline::DisplayFormula(source), last) => {
                if let Some(Block::Paragraph { spans, .. }) = last
                    && let Some(span) = spans.last_mut()
                {
                    span.text.truncate(span.text.trim_end().len());
                }
                blocks.push(Block::Math { source });
            }
        }
    }
    blocks
}

/// A cell can break a line only with a tag, so there that tag is not text.
fn cell(node: Node<'_>) -> Vec<Span> {
    let mut spans = spans(node);
    for span in spans.iter_mut().filter(|span| !span.is_code && !span.is_math) {
        for tag in ["<br>", "<br/>", "<br />", "<BR>"] {
            span.text = span.text.replace(tag, "\n");
        }
    }
    spans
}

fn alignment(alignment: &TableAlignment) -> Option<Alignment> {
    match alignment {
        TableAlignment::None => None,
        TableAlignment::Left => Some(Alignment::Left),
        TableAlignment::Center => Some(Alignment::Center),
        TableAlignment::Right => Some(Alignment::Right),
    }
}

/// Returns the direction of the prose in `node`. Code and formulas have no say in it.
fn direction(node: Node<'_>) -> Direction {
    let mut prose = String::new();
    for descendant in node.descendants() {
        if let NodeValue::Text(text) = &descendant.data().value {
            prose.extend([&unmask(text), " "]);
        }
    }
    Direction::of(&prose)
}
