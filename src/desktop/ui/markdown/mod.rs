//! Draws a model's Markdown. HTML stays text, and no image is fetched.

mod blocks;

use std::sync::Arc;

use blocks::{Block, Content, Span};
use eframe::egui::cache::{ComputerMut, FrameCache};
use eframe::egui::text::{LayoutJob, LayoutSection};
use eframe::egui::{
    Align, Color32, CursorIcon, FontFamily, FontId, Galley, Grid, Label, Margin, Rect, ScrollArea, Sense, Stroke,
    TextFormat, Ui, vec2,
};
use egui_extras::syntax_highlighting::{CodeTheme, highlight};

use super::theme::Palette;
use super::{fonts, widgets};

// These three sizes are in points.
const TEXT_SIZE: f32 = 15.0;
const INDENT: f32 = 26.0;
const WIDEST_CELL: f32 = 320.0;
/// The line height is a multiple of the text size. Indian scripts reach far above and below the line.
const LINE_HEIGHT: f32 = 1.55;
/// Deeper lists and quotes are drawn at this depth, so that their text keeps some room.
const DEEPEST: usize = 8;

#[derive(Default)]
struct Parser;

impl ComputerMut<&str, Arc<[Block]>> for Parser {
    fn compute(&mut self, text: &str) -> Arc<[Block]> {
        blocks::parse(text).into()
    }
}

pub fn show(ui: &mut Ui, text: &str, colour: Color32) {
    let blocks = ui.memory_mut(|memory| memory.caches.cache::<FrameCache<Arc<[Block]>, Parser>>().get(text).clone());
    for (index, block) in blocks.iter().enumerate() {
        let (quotes, lists) = (block.quotes.min(DEEPEST), block.lists.min(DEEPEST));
        let row = ui.horizontal_top(|ui| {
            ui.add_space((quotes as f32 * 0.6 + lists as f32) * INDENT);
            ui.push_id(index, |ui| ui.vertical(|ui| content(ui, &block.content, colour))).response.rect
        });
        margin(ui, row.inner, quotes, block.marker.as_deref(), colour);
    }
}

/// Lays out text in the same font, with no markup.
pub fn plain(ui: &Ui, text: &str, width: f32) -> Arc<Galley> {
    layout(ui, &[Span { text: text.into(), ..Span::default() }], Font::body(Palette::of(ui).text), width)
}

#[derive(Clone, Copy)]
struct Font {
    size: f32,
    is_bold: bool,
    colour: Color32,
}

impl Font {
    fn body(colour: Color32) -> Self {
        Self { size: TEXT_SIZE, is_bold: false, colour }
    }
}

/// Draws the bars of quotes and the marker of a list's item, to the left of `block`.
fn margin(ui: &Ui, block: Rect, quotes: usize, marker: Option<&str>, colour: Color32) {
    for level in 0..quotes {
        let x = ui.max_rect().left() + level as f32 * 0.6 * INDENT + 2.0;
        ui.painter().vline(x, block.y_range().expand(4.0), Stroke::new(3.0, Palette::of(ui).line));
    }
    if let Some(marker) = marker {
        let marker = plain(ui, marker, f32::INFINITY);
        ui.painter().galley_with_override_text_color(block.min - vec2(marker.size().x + 8.0, 0.0), marker, colour);
    }
}

fn content(ui: &mut Ui, content: &Content, colour: Color32) {
    let (body, width) = (Font::body(colour), ui.available_width());
    match content {
        Content::Paragraph(spans) => paragraph(ui, spans, body, width),
        Content::Heading(level, spans) => {
            let size = TEXT_SIZE + 2.0 * f32::from(4_u8.saturating_sub(*level));
            paragraph(ui, spans, Font { size, is_bold: true, colour }, width);
        }
        Content::Code { language, code } => code_block(ui, language, code.trim_end_matches('\n')),
        Content::Table(rows) => table(ui, rows, body),
        Content::Rule => {
            ui.separator();
        }
    }
}

fn paragraph(ui: &mut Ui, spans: &[Span], font: Font, width: f32) {
    let galley = layout(ui, spans, font, width);
    let response = ui.add(Label::new(galley.clone()).sense(Sense::CLICK));
    let Some(pointer) = response.hover_pos() else { return };
    let character = galley.cursor_from_pos(pointer - response.rect.min).index.0;
    let mut links = spans.iter().flat_map(|span| span.text.chars().map(|_| &span.link));
    // A link's text may say anything, so its address is shown before any click.
    if let Some(Some(address)) = links.nth(character)
        && response.on_hover_cursor(CursorIcon::PointingHand).on_hover_text_at_pointer(address).clicked()
        && let Err(cause) = open::that_detached(address)
    {
        log::warn!("cannot open {address}: {cause}");
    }
}

fn layout(ui: &Ui, spans: &[Span], font: Font, width: f32) -> Arc<Galley> {
    let (palette, mut job) = (Palette::of(ui), LayoutJob::default());
    job.wrap.max_width = width;
    for span in spans {
        let color = if span.link.is_some() { palette.link } else { font.colour };
        let line = |is_drawn: bool| if is_drawn { Stroke::new(1.0, color) } else { Stroke::NONE };
        let family = if span.is_bold || font.is_bold { fonts::bold() } else { FontFamily::Proportional };
        let format = TextFormat {
            font_id: if span.is_code { FontId::monospace(0.9 * font.size) } else { FontId::new(font.size, family) },
            line_height: Some(LINE_HEIGHT * font.size),
            color,
            background: if span.is_code { palette.raised } else { Color32::TRANSPARENT },
            background_corner_radius: 4.into(),
            italics: span.is_italic,
            underline: line(span.link.is_some()),
            strikethrough: line(span.is_struck),
            valign: Align::Center,
            ..TextFormat::default()
        };
        job.append(&span.text, 0.0, format);
    }
    ui.fonts_mut(|fonts| fonts.layout_job(job))
}

fn code_block(ui: &mut Ui, language: &str, code: &str) {
    let frame = widgets::card(ui).fill(Palette::of(ui).side);
    frame.inner_margin(Margin { top: 4, ..Margin::same(12) }).show(ui, |ui| {
        ui.spacing_mut().item_spacing.y = 2.0;
        widgets::sides(
            ui,
            |ui| ui.label(widgets::aside(language)),
            |ui| widgets::copy_button(ui, "Copy the code", code),
        );
        let mut job = highlight(ui.ctx(), ui.style(), &CodeTheme::from_style(ui.style()), code, language);
        for LayoutSection { format, .. } in &mut job.sections {
            // The theme's own colours are too bright to read on white.
            format.color = format.color.lerp_to_gamma(Palette::of(ui).text, 0.35);
            format.line_height = Some(LINE_HEIGHT * format.font_id.size);
        }
        ScrollArea::horizontal().auto_shrink([false, true]).show(ui, |ui| ui.add(Label::new(job).extend()));
    });
}

fn table(ui: &mut Ui, rows: &[Vec<Vec<Span>>], font: Font) {
    ScrollArea::horizontal().show(ui, |ui| {
        let grid = Grid::new("table").striped(true).spacing([0.0, 0.0]).edge_margin(true);
        grid.cell_margin(Margin::symmetric(10, 4)).show(ui, |ui| {
            for (index, row) in rows.iter().enumerate() {
                for cell in row {
                    paragraph(ui, cell, Font { is_bold: index == 0, ..font }, WIDEST_CELL);
                }
                ui.end_row();
            }
        });
    });
}
