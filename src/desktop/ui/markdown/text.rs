//! A paragraph, laid out. Most are one label. One with links, formulas or right-to-left text is a label for each piece,
//! since egui can place none of those within a line.

use std::sync::Arc;

use eframe::egui::text::LayoutJob;
use eframe::egui::{
    Align, Color32, CursorIcon, FontFamily, FontId, Galley, Label, Layout, Pos2, Rect, Role, Sense, Stroke, TextFormat,
    Ui, UiBuilder, Vec2, vec2,
};

use super::formula::Formula;
use super::lines;
use crate::desktop::ui::fonts;
use crate::desktop::ui::theme::Palette;
use crate::runtime::markdown::{Direction, Span};

/// The line height is a multiple of the text size. Indian scripts reach far above and below the line.
pub const LINE_HEIGHT: f32 = 1.55;
/// KaTeX's letters are small for their size, so formulas are this much larger than the text.
const FORMULA_SCALE: f32 = 1.15;

#[derive(Clone, Copy)]
pub struct Font {
    pub size: f32,
    pub is_bold: bool,
    pub colour: Color32,
}

pub struct Text {
    pub size: Vec2,
    /// The pieces in the order of reading, each with its offset.
    pieces: Vec<(Vec2, Piece)>,
}

/// A run of text or a formula, on one line unless it is the whole paragraph.
pub struct Piece {
    pub size: Vec2,
    /// The distance from the top to the baseline.
    pub ascent: f32,
    /// For a formula this is its source, unseen, which is what a selection copies and a screen reader says.
    galley: Arc<Galley>,
    formula: Option<(Arc<Formula>, Font)>,
    link: Option<String>,
}

impl Text {
    pub fn new(ui: &Ui, spans: &[Span], font: Font, direction: Direction, width: f32) -> Self {
        let is_plain = |span: &Span| !span.is_math && span.link.is_none() && !lines::has_right_to_left(&span.text);
        if direction == Direction::Ltr && spans.iter().all(is_plain) {
            let mut job = LayoutJob::default();
            job.wrap.max_width = width;
            spans.iter().for_each(|span| job.append(&span.text, 0.0, format(ui, span, font)));
            return Piece::of_job(ui, job).into();
        }
        let (size, pieces) = lines::arrange(ui, spans, font, direction, width);
        Self { size, pieces }
    }

    /// Returns `None` if the TeX is not understood.
    pub fn of_display_formula(ui: &Ui, source: &str, font: Font) -> Option<Self> {
        Piece::of_formula(ui, source, true, font).map(Self::from)
    }

    pub fn show(&self, ui: &mut Ui) {
        let (place, _) = ui.allocate_exact_size(self.size, Sense::empty());
        self.show_at(ui, place.min);
    }

    /// Shows the text in room that has been allocated for it.
    pub fn show_at(&self, ui: &mut Ui, corner: Pos2) {
        self.pieces.iter().for_each(|(offset, piece)| piece.show_at(ui, corner + *offset));
    }
}

impl From<Piece> for Text {
    fn from(piece: Piece) -> Self {
        Self { size: piece.size, pieces: vec![(Vec2::ZERO, piece)] }
    }
}

impl Piece {
    /// Lays out some of a span's text on one line.
    pub fn of_text(ui: &Ui, text: &str, span: &Span, font: Font) -> Self {
        Self {
            link: span.link.clone(),
            ..Self::of_job(ui, LayoutJob::single_section(text.into(), format(ui, span, font)))
        }
    }

    /// Returns `None` if the TeX is not understood.
    pub fn of_formula(ui: &Ui, source: &str, is_display: bool, font: Font) -> Option<Self> {
        let (formula, font) =
            (Formula::cached(ui, source, is_display)?, Font { size: FORMULA_SCALE * font.size, ..font });
        let size = font.size * formula.size;
        let text = format!("{0}{1}{0}", if is_display { "$$" } else { "$" }, source.replace('\n', " "));
        let unseen = TextFormat {
            font_id: FontId::monospace(1.0),
            extra_letter_spacing: (size.x / text.chars().count() as f32 - 0.6).max(0.0),
            line_height: Some(size.y),
            color: Color32::TRANSPARENT,
            ..TextFormat::default()
        };
        let piece = Self::of_job(ui, LayoutJob::single_section(text, unseen));
        Some(Self { size, ascent: font.size * formula.ascent, formula: Some((formula, font)), ..piece })
    }

    fn of_job(ui: &Ui, job: LayoutJob) -> Self {
        let galley = ui.fonts_mut(|fonts| fonts.layout_job(job));
        Self { size: galley.size(), ascent: baseline(&galley), galley, formula: None, link: None }
    }

    fn show_at(&self, ui: &mut Ui, corner: Pos2) {
        let place =
            UiBuilder::new().max_rect(Rect::from_min_size(corner, self.size)).layout(Layout::top_down(Align::Min));
        let label = Label::new(self.galley.clone());
        let response = ui.new_child(place).add(if self.link.is_some() { label.sense(Sense::click()) } else { label });
        if let Some((formula, font)) = self.formula.as_ref().filter(|_| ui.is_rect_visible(response.rect)) {
            formula.paint(ui, corner, font.size, font.colour);
        }
        let Some(address) = &self.link else { return };
        ui.ctx().accesskit_node_builder(response.id, |node| {
            node.set_role(Role::Link);
            node.set_label(self.galley.text());
            node.set_url(&**address);
        });
        if response.has_focus() {
            ui.painter().rect_filled(
                response.rect.expand2(vec2(2.0, 0.0)),
                4.0,
                Palette::of(ui).link.gamma_multiply(0.2),
            );
        }
        // A link's text may say anything, so its address is shown before any click.
        if response.on_hover_cursor(CursorIcon::PointingHand).on_hover_text_at_pointer(address).clicked()
            && let Err(cause) = open::that_detached(address)
        {
            log::warn!("cannot open {address}: {cause}");
        }
    }
}

/// Returns the distance from the top of a galley to the baseline of its first row.
pub fn baseline(galley: &Galley) -> f32 {
    galley.rows.first().and_then(|row| Some(row.pos.y + row.glyphs.first()?.pos.y)).unwrap_or(0.0)
}

/// A formula gets here only if it is not understood, and is then shown as code.
fn format(ui: &Ui, span: &Span, font: Font) -> TextFormat {
    let (palette, is_code) = (Palette::of(ui), span.is_code || span.is_math);
    let color = if span.link.is_some() { palette.link } else { font.colour };
    let line = |is_drawn: bool| if is_drawn { Stroke::new(1.0, color) } else { Stroke::NONE };
    let family = if span.is_bold || font.is_bold { fonts::bold() } else { FontFamily::Proportional };
    TextFormat {
        font_id: if is_code { FontId::monospace(0.9 * font.size) } else { FontId::new(font.size, family) },
        line_height: Some(LINE_HEIGHT * font.size),
        color,
        background: if is_code { palette.raised } else { Color32::TRANSPARENT },
        background_corner_radius: 4.into(),
        italics: span.is_italic,
        underline: line(span.link.is_some()),
        strikethrough: line(span.is_struck),
        valign: Align::Center,
        ..TextFormat::default()
    }
}
