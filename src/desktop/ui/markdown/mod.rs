//! Draws a model's Markdown. HTML stays text, and no image is fetched.

mod formula;
mod lines;
mod text;

use std::sync::Arc;

use eframe::egui::cache::{ComputerMut, FrameCache};
use eframe::egui::text::LayoutSection;
use eframe::egui::{Color32, Label, Margin, Rect, ScrollArea, Sense, Stroke, Ui, UiBuilder, Vec2, pos2, vec2};
use egui_extras::syntax_highlighting::{CodeTheme, highlight};
use text::{Font, LINE_HEIGHT, Text};

use super::theme::Palette;
use super::widgets;
use crate::runtime::markdown::{self, Alignment, Block, Direction, Item, Span};

// These sizes are in points.
const TEXT_SIZE: f32 = 15.0;
const LIST_INDENT: f32 = 26.0;
const QUOTE_INDENT: f32 = 16.0;
const MARKER_GAP: f32 = 8.0;
const WIDEST_CELL: f32 = 320.0;
const CELL_MARGIN: Vec2 = vec2(10.0, 4.0);

#[derive(Default)]
struct Parser;

impl ComputerMut<&str, Arc<[Block]>> for Parser {
    fn compute(&mut self, text: &str) -> Arc<[Block]> {
        markdown::parse(text).into()
    }
}

pub fn show(ui: &mut Ui, text: &str, colour: Color32) {
    let parsed = ui.memory_mut(|memory| memory.caches.cache::<FrameCache<Arc<[Block]>, Parser>>().get(text).clone());
    blocks(ui, &parsed, Font { size: TEXT_SIZE, is_bold: false, colour });
}

/// Lays out text in the same font, with no markup.
pub fn plain(ui: &Ui, text: &str, width: f32) -> Text {
    let font = Font { size: TEXT_SIZE, is_bold: false, colour: Palette::of(ui).text };
    Text::new(ui, &[Span { text: text.into(), ..Span::default() }], font, Direction::of(text), width)
}

fn blocks(ui: &mut Ui, blocks: &[Block], font: Font) {
    for (index, content) in blocks.iter().enumerate() {
        ui.push_id(index, |ui| block(ui, content, font));
    }
}

fn block(ui: &mut Ui, block: &Block, font: Font) {
    match block {
        Block::Paragraph { direction, spans } => paragraph(ui, spans, font, *direction),
        Block::Heading { level, direction, spans } => {
            let size = TEXT_SIZE + 2.0 * f32::from(4_u8.saturating_sub(*level));
            paragraph(ui, spans, Font { size, is_bold: true, ..font }, *direction);
        }
        Block::Code { language, code } => code_block(ui, language, code),
        Block::Math { source } => display_formula(ui, source, font),
        Block::Quote { direction, blocks: inner } => {
            let margin = indented(ui, *direction, QUOTE_INDENT, |ui| blocks(ui, inner, font));
            let x = if *direction == Direction::Ltr { margin.left() + 2.0 } else { margin.right() - 2.0 };
            ui.painter().vline(x, margin.y_range(), Stroke::new(3.0, Palette::of(ui).line));
        }
        Block::List { direction, start, items } => list(ui, items, *start, font, *direction),
        Block::Table { direction, alignments, rows } => table(ui, rows, alignments, font, *direction),
        Block::Rule => drop(ui.separator()),
    }
}

fn paragraph(ui: &mut Ui, spans: &[Span], font: Font, direction: Direction) {
    let text = Text::new(ui, spans, font, direction, ui.available_width());
    let (row, _) = ui.allocate_exact_size(vec2(ui.available_width(), text.size.y), Sense::empty());
    text.show_at(ui, if direction == Direction::Ltr { row.min } else { row.right_top() - vec2(text.size.x, 0.0) });
}

fn display_formula(ui: &mut Ui, source: &str, font: Font) {
    let Some(text) = Text::of_display_formula(ui, source, font) else { return code_block(ui, "tex", source) };
    let width = ui.available_width().max(text.size.x);
    ScrollArea::horizontal().show(ui, |ui| {
        let (row, _) = ui.allocate_exact_size(vec2(width, text.size.y + 8.0), Sense::empty());
        text.show_at(ui, row.center() - text.size / 2.0);
    });
}

/// Leaves a margin at the side on which lines start, and returns its place.
fn indented(ui: &mut Ui, direction: Direction, indent: f32, contents: impl FnOnce(&mut Ui)) -> Rect {
    let space = ui.available_rect_before_wrap();
    let (margin, inside) = match direction {
        Direction::Ltr => space.split_left_right_at_x(space.left() + indent),
        Direction::Rtl => {
            let (inside, margin) = space.split_left_right_at_x(space.right() - indent);
            (margin, inside)
        }
    };
    let height = ui.scope_builder(UiBuilder::new().max_rect(inside), contents).response.rect.height();
    Rect::from_min_size(margin.min, vec2(indent, height))
}

fn list(ui: &mut Ui, items: &[Item], start: Option<usize>, font: Font, direction: Direction) {
    let marker = |(index, item): (usize, &Item)| {
        let text = match (item.checked, start) {
            (Some(is_done), _) => if is_done { "☑" } else { "☐" }.into(),
            (None, Some(start)) => format!("{}.", start + index),
            (None, None) => "•".into(),
        };
        Text::new(ui, &[Span { text, ..Span::default() }], font, direction, f32::INFINITY)
    };
    let markers: Vec<Text> = items.iter().enumerate().map(marker).collect();
    let indent = markers.iter().map(|marker| marker.size.x + MARKER_GAP).fold(LIST_INDENT, f32::max);
    for (index, (item, marker)) in items.iter().zip(markers).enumerate() {
        ui.push_id(index, |ui| {
            // The marker comes first, so that a selection has it before its item.
            let space = ui.available_rect_before_wrap();
            let x = match direction {
                Direction::Ltr => space.left() + indent - MARKER_GAP - marker.size.x,
                Direction::Rtl => space.right() - indent + MARKER_GAP,
            };
            marker.show_at(ui, pos2(x, space.top()));
            indented(ui, direction, indent, |ui| {
                ui.set_min_height(marker.size.y);
                blocks(ui, &item.blocks, font);
            });
        });
    }
}

fn code_block(ui: &mut Ui, language: &str, code: &str) {
    let frame = widgets::card(ui).fill(Palette::of(ui).side);
    frame.inner_margin(Margin { top: 4, ..Margin::same(12) }).show(ui, |ui| {
        ui.spacing_mut().item_spacing.y = 2.0;
        widgets::sides(
            ui,
            |ui| ui.add(Label::new(widgets::aside(language)).selectable(false)),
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

fn table(ui: &mut Ui, rows: &[Vec<Vec<Span>>], alignments: &[Option<Alignment>], font: Font, direction: Direction) {
    let lay_out = |(index, row): (usize, &Vec<Vec<Span>>)| {
        let cell =
            |spans: &Vec<Span>| Text::new(ui, spans, Font { is_bold: index == 0, ..font }, direction, WIDEST_CELL);
        row.iter().map(cell).collect()
    };
    let cells: Vec<Vec<Text>> = rows.iter().enumerate().map(lay_out).collect();
    let widest = |column| cells.iter().filter_map(|row| row.get(column)).map(|it: &Text| it.size.x).fold(0.0, f32::max);
    let widths: Vec<f32> = (0..alignments.len()).map(|column| widest(column) + 2.0 * CELL_MARGIN.x).collect();
    let (is_rtl, width) = (direction == Direction::Rtl, widths.iter().sum::<f32>());
    let whole_width = if is_rtl { width.max(ui.available_width()) } else { width };
    ScrollArea::horizontal().show(ui, |ui| {
        ui.spacing_mut().item_spacing.y = 0.0;
        for (index, row) in cells.iter().enumerate() {
            let height = row.iter().map(|cell| cell.size.y).fold(0.0, f32::max) + 2.0 * CELL_MARGIN.y;
            let (place, _) = ui.allocate_exact_size(vec2(whole_width, height), Sense::empty());
            if index % 2 == 0 {
                ui.painter().rect_filled(place.with_min_x(place.right() - width), 4.0, Palette::of(ui).raised);
            }
            let mut before = 0.0;
            for ((cell, width), alignment) in row.iter().zip(&widths).zip(alignments) {
                let left = if is_rtl { place.right() - before - width } else { place.left() + before };
                let share = match alignment.unwrap_or(if is_rtl { Alignment::Right } else { Alignment::Left }) {
                    Alignment::Left => 0.0,
                    Alignment::Center => 0.5,
                    Alignment::Right => 1.0,
                };
                let spare = width - 2.0 * CELL_MARGIN.x - cell.size.x;
                cell.show_at(ui, pos2(left + share * spare, place.top()) + CELL_MARGIN);
                before += width;
            }
        }
    });
}
