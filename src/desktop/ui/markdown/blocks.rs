//! Markdown as a flat list of blocks. Nesting is only counted, so no text can be too deep to draw or to drop.

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

#[derive(Debug, PartialEq)]
pub struct Block {
    pub content: Content,
    /// How many quotes it is in.
    pub quotes: usize,
    /// How many lists it is in.
    pub lists: usize,
    /// The marker, such as `•` or `3.`, if the block starts an item of a list.
    pub marker: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Content {
    Paragraph(Vec<Span>),
    /// A heading, with its level from 1 to 6.
    Heading(u8, Vec<Span>),
    Code {
        language: String,
        code: String,
    },
    /// The cells as `[row][column]`, with the heading first.
    Table(Vec<Vec<Vec<Span>>>),
    Rule,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Span {
    pub text: String,
    pub is_bold: bool,
    pub is_italic: bool,
    pub is_struck: bool,
    pub is_code: bool,
    /// A web address. Any other link could start a program, and is spelled out as text.
    pub link: Option<String>,
}

/// Parses Markdown. The text may stop anywhere, as a reply that is being written does.
pub fn parse(text: &str) -> Vec<Block> {
    let mut builder = Builder::default();
    let options = Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH;
    for (event, place) in Parser::new_ext(text, options).into_offset_iter() {
        match event {
            Event::Start(tag) => builder.open(tag),
            Event::End(tag) => builder.close(tag),
            Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => builder.write(&text, false),
            Event::Code(text) => builder.write(&text, true),
            Event::SoftBreak | Event::HardBreak => builder.break_line(&text[place.end..]),
            Event::Rule => {
                builder.end_paragraph();
                builder.add(Content::Rule);
            }
            _ => {}
        }
    }
    builder.blocks
}

#[derive(Default)]
struct Builder {
    blocks: Vec<Block>,
    /// The spans of the paragraph, heading, code or cell that is open.
    spans: Vec<Span>,
    quotes: usize,
    /// The number of the next item of each open list that has numbers.
    lists: Vec<Option<u64>>,
    marker: Option<String>,
    /// This and the next two count the tags of their kind that are open.
    bold: usize,
    italic: usize,
    struck: usize,
    links: Vec<String>,
    language: String,
    rows: Vec<Vec<Vec<Span>>>,
    cells: Vec<Vec<Span>>,
}

impl Builder {
    fn open(&mut self, tag: Tag) {
        match tag {
            Tag::Strong => self.bold += 1,
            Tag::Emphasis => self.italic += 1,
            Tag::Strikethrough => self.struck += 1,
            Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. } => self.links.push(dest_url.into_string()),
            block => {
                // The text of a tight list's item has no paragraph of its own to end it.
                self.end_paragraph();
                self.open_block(block);
            }
        }
    }

    fn open_block(&mut self, tag: Tag) {
        match tag {
            Tag::BlockQuote(_) => self.quotes += 1,
            Tag::List(first) => {
                self.end_item();
                self.lists.push(first);
            }
            Tag::Item => {
                let number =
                    self.lists.last_mut().and_then(Option::as_mut).map(|next| std::mem::replace(next, *next + 1));
                self.marker = Some(number.map_or("•".into(), |number| format!("{number}.")));
            }
            Tag::CodeBlock(CodeBlockKind::Fenced(info)) => {
                self.language = info.split_whitespace().next().unwrap_or_default().into();
            }
            _ => {}
        }
    }

    fn close(&mut self, tag: TagEnd) {
        use std::mem::take;
        match tag {
            TagEnd::Strong => self.bold -= 1,
            TagEnd::Emphasis => self.italic -= 1,
            TagEnd::Strikethrough => self.struck -= 1,
            TagEnd::Link | TagEnd::Image => {
                if let Some(address) = self.links.pop().filter(|address| !is_on_the_web(address)) {
                    self.write(&format!(" ({address})"), false);
                }
            }
            TagEnd::Paragraph | TagEnd::HtmlBlock => self.end_paragraph(),
            TagEnd::Item => self.end_item(),
            TagEnd::List(_) => {
                self.lists.pop();
            }
            TagEnd::BlockQuote(_) => self.quotes -= 1,
            TagEnd::Heading(level) => {
                let spans = take(&mut self.spans);
                self.add(Content::Heading(level as u8, spans));
            }
            TagEnd::CodeBlock => {
                let (language, code) = (take(&mut self.language), self.spans.drain(..).map(|it| it.text).collect());
                self.add(Content::Code { language, code });
            }
            TagEnd::TableCell => self.cells.push(take(&mut self.spans)),
            TagEnd::TableHead | TagEnd::TableRow => self.rows.push(take(&mut self.cells)),
            TagEnd::Table => {
                let rows = take(&mut self.rows);
                self.add(Content::Table(rows));
            }
            _ => {}
        }
    }

    fn write(&mut self, text: &str, is_code: bool) {
        self.spans.push(Span {
            text: text.into(),
            is_bold: self.bold > 0,
            is_italic: self.italic > 0,
            is_struck: self.struck > 0,
            is_code,
            link: self.links.last().filter(|address| is_on_the_web(address)).cloned(),
        });
    }

    /// Models mean their line breaks, and their indentation too: some write code with no fence.
    fn break_line(&mut self, rest: &str) {
        let is_nested = self.quotes > 0 || !self.lists.is_empty();
        let indentation = rest.chars().take_while(|character| !is_nested && matches!(character, ' ' | '\t'));
        self.write(&std::iter::once('\n').chain(indentation).collect::<String>(), false);
    }

    fn end_paragraph(&mut self) {
        if let Some(last) = self.spans.last_mut() {
            last.text.truncate(last.text.trim_end_matches('\n').len());
            let spans = std::mem::take(&mut self.spans);
            self.add(Content::Paragraph(spans));
        }
    }

    /// An item with no text still shows its marker: a reply of `42.` is one.
    fn end_item(&mut self) {
        self.end_paragraph();
        if self.marker.is_some() {
            self.add(Content::Paragraph(Vec::new()));
        }
    }

    fn add(&mut self, content: Content) {
        self.blocks.push(Block { content, quotes: self.quotes, lists: self.lists.len(), marker: self.marker.take() });
    }
}

fn is_on_the_web(address: &str) -> bool {
    address.starts_with("https://") || address.starts_with("http://")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::chat::testing::seeded;

    fn text_of(block: &Block) -> String {
        let join = |spans: &Vec<Span>| spans.iter().map(|span| &*span.text).collect::<String>();
        match &block.content {
            Content::Paragraph(spans) | Content::Heading(_, spans) => join(spans),
            Content::Code { language, code } => format!("{language}|{code}"),
            Content::Table(rows) => rows.iter().flatten().map(join).collect::<Vec<_>>().join("|"),
            Content::Rule => "---".into(),
        }
    }

    fn outline(markdown: &str) -> Vec<String> {
        let line =
            |it: &Block| format!("{}{} {}{}", it.quotes, it.lists, it.marker.as_deref().unwrap_or(""), text_of(it));
        parse(markdown).iter().map(line).collect()
    }

    #[test]
    fn blocks_keep_their_order_depth_and_numbers() {
        let markdown = "# T\n\n3. a\n   - b\n4. c\n\n> q\nr\n\n---\n\n|x|y|\n|-|-|\n|1|2|\n\n```rust\nlet a";
        let expected = ["00 T", "01 3.a", "02 •b", "01 4.c", "10 q\nr", "00 ---", "00 x|y|1|2", "00 rust|let a"];
        assert_eq!(outline(markdown), expected);
        assert_eq!(outline("42."), ["01 42."]);
        assert_eq!(outline("def f():\n    pass"), ["00 def f():\n    pass"]);
    }

    #[test]
    fn html_stays_text_and_only_web_addresses_are_links() {
        for html in ["<img src=x onerror=alert(1)>", "a Vec<T> b", "<script>\nx\n</script>"] {
            assert_eq!(outline(html), [format!("00 {html}")]);
        }
        let blocks = parse("[a](file:///b) **[c](https://d)**");
        let [Block { content: Content::Paragraph(spans), .. }] = &blocks[..] else { panic!("{blocks:?}") };
        assert_eq!(text_of(&blocks[0]), "a (file:///b) c");
        let links: Vec<_> = spans.iter().filter_map(|it| Some((&*it.text, it.is_bold, it.link.as_deref()?))).collect();
        assert_eq!(links, [("c", true, "https://d")]);
    }

    #[test]
    fn depth_is_no_danger() {
        assert_eq!(outline(&(">".repeat(100_000) + "a")), ["1000000 a"]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn no_letter_of_the_text_is_lost(text in "(क|[ \n*_~#><-]|\n\n|1\\. |- |`){0,40}") {
            let shown: String = parse(&text).iter().map(text_of).collect();
            // Words after the first on a fence's line are not the text's.
            prop_assume!(!text.contains("```") && !text.contains("~~~"));
            prop_assert_eq!(shown.matches('क').count(), text.matches('क').count());
        }
    }
}
