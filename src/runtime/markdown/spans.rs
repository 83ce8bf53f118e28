//! Flattens the parser's inline nodes into spans. Nothing here recurses, so no emphasis can be nested too deeply.

use comrak::Node;
use comrak::arena_tree::NodeEdge;
use comrak::nodes::NodeValue;

use super::Span;
use super::links::{find_address, is_on_the_web};
use super::masking::unmask;

pub enum Inline {
    Span(Span),
    DisplayFormula(String),
}

/// Returns the contents of a paragraph, a heading or a cell. `lines` are the document's, if indentation is to be kept.
pub fn inlines(node: Node<'_>, lines: &[&str]) -> Vec<Inline> {
    let mut reader = Reader::default();
    for edge in node.traverse() {
        match edge {
            NodeEdge::Start(node) => reader.open(node, lines),
            NodeEdge::End(node) => reader.close(node),
        }
    }
    reader.inlines.into_iter().flat_map(with_links).collect()
}

/// As [`inlines`], where a formula cannot have a line of its own.
pub fn spans(node: Node<'_>) -> Vec<Span> {
    let span = |inline| match inline {
        Inline::Span(span) => span,
        Inline::DisplayFormula(text) => Span { text, is_math: true, ..Span::default() },
    };
    inlines(node, &[]).into_iter().map(span).collect()
}

#[derive(Default)]
struct Reader {
    inlines: Vec<Inline>,
    /// This and the next two count the nodes of their kind that are open.
    bold: usize,
    italic: usize,
    struck: usize,
    links: Vec<String>,
}

impl Reader {
    fn open(&mut self, node: Node<'_>, lines: &[&str]) {
        let data = node.data();
        match &data.value {
            NodeValue::Strong(_) => self.bold += 1,
            NodeValue::Emph(_) => self.italic += 1,
            NodeValue::Strikethrough(_) => self.struck += 1,
            NodeValue::Link(link) | NodeValue::Image(link) => self.links.push(unmask(&link.url)),
            NodeValue::Text(text) => self.write(text),
            NodeValue::HtmlInline(text) => self.write(text),
            NodeValue::EscapedTag(text) => self.write(text),
            NodeValue::Code(code) => {
                self.inlines.push(Inline::Span(Span { is_code: true, ..self.span(&code.literal) }))
            }
            NodeValue::Math(math) => {
                let text = unmask(&math.literal).trim().to_owned();
                self.inlines.push(match math.display_math {
                    true => Inline::DisplayFormula(text),
                    false => Inline::Span(Span { text, is_math: true, ..self.span("") }),
                });
            }
            // Models mean their line breaks, and their indentation too: some write code with no fence.
            NodeValue::SoftBreak | NodeValue::LineBreak => {
                // Lines count from 1, so this is the next one.
                let line = lines.get(data.sourcepos.start.line).copied().unwrap_or_default();
                self.write("\n");
                self.write(&line[..line.len() - line.trim_start_matches([' ', '\t']).len()]);
            }
            _ => {}
        }
    }

    fn close(&mut self, node: Node<'_>) {
        match &node.data().value {
            NodeValue::Strong(_) => self.bold -= 1,
            NodeValue::Emph(_) => self.italic -= 1,
            NodeValue::Strikethrough(_) => self.struck -= 1,
            NodeValue::Link(link) | NodeValue::Image(link) => {
                if node.first_child().is_none() {
                    self.write(&link.url);
                }
                self.links.pop();
            }
            NodeValue::EscapedTag(text) => self.write(text),
            _ => {}
        }
    }

    fn span(&self, text: &str) -> Span {
        // Every span of a link holds its address, so a long one would be copied without bound.
        let link = self.links.last().filter(|address| is_on_the_web(address) && address.len() <= 4096).cloned();
        let (is_bold, is_italic, is_struck) = (self.bold > 0, self.italic > 0, self.struck > 0);
        Span { text: unmask(text), is_bold, is_italic, is_struck, link, ..Span::default() }
    }

    fn write(&mut self, text: &str) {
        let span = self.span(text);
        let style = |it: &Span| (it.is_bold, it.is_italic, it.is_struck, it.is_code, it.is_math);
        match self.inlines.last_mut() {
            Some(Inline::Span(last)) if style(last) == style(&span) && last.link == span.link => {
                last.text += &span.text
            }
            _ => self.inlines.push(Inline::Span(span)),
        }
    }
}

/// Splits plain text at its web addresses.
fn with_links(inline: Inline) -> Vec<Inline> {
    let mut style = match inline {
        Inline::Span(span) if span.link.is_none() && !span.is_code && !span.is_math => span,
        other => return vec![other],
    };
    let text = std::mem::take(&mut style.text);
    let (mut rest, mut parts) = (&*text, Vec::new());
    while let Some(address) = find_address(rest) {
        parts.extend([(&rest[..address.start], false), (&rest[address.clone()], true)]);
        rest = &rest[address.end..];
    }
    parts.push((rest, false));
    parts.retain(|(text, _)| !text.is_empty());
    let span = |(text, is_link): (&str, bool)| Span { text: text.into(), link: is_link.then(|| text.into()), ..style };
    parts.into_iter().map(span).map(Inline::Span).collect()
}
