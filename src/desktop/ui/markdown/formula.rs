//! Typesets TeX with RaTeX, which follows KaTeX, and paints the result. Lengths here are in em.

use std::sync::Arc;

use eframe::egui::cache::{ComputerMut, FrameCache};
use eframe::egui::epaint::{CubicBezierShape, QuadraticBezierShape};
use eframe::egui::{Color32, FontId, Mesh, Pos2, Rect, Shape, Stroke, Ui, Vec2, pos2, vec2};
use ratex_layout::LayoutOptions;
use ratex_types::{DisplayItem, MathStyle, PathCommand};

use super::text::baseline;
use crate::desktop::ui::fonts;

/// A longer formula is shown as its source.
const LONGEST_SOURCE_BYTES: usize = 8 << 10;
/// Neither side of a formula may be longer. TeX can ask for any length.
const LARGEST_EM: f32 = 500.0;
/// Curves become lines that stray from them by at most this.
const CURVE_TOLERANCE: f32 = 0.003;
/// The width of a line that is stroked, such as that of `\cancel`.
const STROKE_WIDTH: f32 = 0.05;

pub struct Formula {
    pub size: Vec2,
    /// The distance from the top to the baseline.
    pub ascent: f32,
    marks: Vec<Mark>,
}

enum Mark {
    /// `origin` is on the baseline.
    Glyph {
        origin: Pos2,
        scale: f32,
        font: String,
        character: char,
    },
    Rule(Rect),
    /// A sign that is stretched, such as a root. One that is only stroked has no trapezoids.
    Outline {
        contours: Vec<Vec<Pos2>>,
        trapezoids: Vec<[Pos2; 4]>,
    },
}

#[derive(Default)]
struct Typesetter;

impl ComputerMut<(&str, bool), Option<Arc<Formula>>> for Typesetter {
    fn compute(&mut self, (source, is_display): (&str, bool)) -> Option<Arc<Formula>> {
        // A model's text must not be able to close the window.
        std::panic::catch_unwind(|| Formula::new(source, is_display)).ok().flatten().map(Arc::new)
    }
}

impl Formula {
    /// Returns `None` if the TeX is not understood.
    pub fn cached(ui: &Ui, source: &str, is_display: bool) -> Option<Arc<Self>> {
        type Cache = FrameCache<Option<Arc<Formula>>, Typesetter>;
        ui.memory_mut(|memory| memory.caches.cache::<Cache>().get((source, is_display)).clone())
    }

    fn new(source: &str, is_display: bool) -> Option<Self> {
        let nodes = ratex_parser::parse(Some(source).filter(|it| it.len() <= LONGEST_SOURCE_BYTES)?).ok()?;
        let style = if is_display { MathStyle::Display } else { MathStyle::Text };
        let boxes = ratex_layout::layout(&nodes, &LayoutOptions::default().with_style(style));
        ratex_layout::validate_layout(&boxes).ok()?;
        let list = ratex_layout::to_display_list(&boxes);
        let size = vec2(list.width as f32, list.total_height() as f32);
        let is_sane = [size.x, size.y].iter().all(|side| (0.0..LARGEST_EM).contains(side));
        is_sane.then(|| Self {
            size,
            ascent: list.height as f32,
            marks: list.items.into_iter().map(Mark::new).collect(),
        })
    }

    /// Paints the formula with its top left at `corner`, with an em of so many points.
    pub fn paint(&self, ui: &Ui, corner: Pos2, em: f32, colour: Color32) {
        let painter = ui.painter_at(Rect::from_min_size(corner, em * self.size).expand(em));
        let (place, pixel) = (|point: Pos2| corner + em * point.to_vec2(), ui.pixels_per_point().recip());
        for mark in &self.marks {
            match mark {
                Mark::Glyph { origin, scale, font, character } => {
                    let font = FontId::new((em * scale).clamp(1.0, 200.0), fonts::formula(font));
                    let galley = painter.layout_no_wrap(character.to_string(), font, colour);
                    painter.galley(place(*origin) - vec2(0.0, baseline(&galley)), galley, colour);
                }
                Mark::Rule(rect) => {
                    let size = (em * rect.size()).max(Vec2::splat(pixel));
                    painter.rect_filled(Rect::from_center_size(place(rect.center()), size), 0.0, colour);
                }
                Mark::Outline { contours, trapezoids } => {
                    let mut mesh = Mesh::default();
                    for (first, corners) in (0..).step_by(4).zip(trapezoids) {
                        corners.iter().for_each(|corner| mesh.colored_vertex(place(*corner), colour));
                        mesh.indices.extend([0, 1, 2, 0, 2, 3].map(|index: u32| first + index));
                    }
                    painter.add(mesh);
                    // A mesh has hard edges, and a hairline around it smooths them.
                    let stroke =
                        Stroke::new(if trapezoids.is_empty() { em * STROKE_WIDTH } else { 0.5 * pixel }, colour);
                    let segments = contours.iter().flat_map(|contour| contour.windows(2));
                    painter.extend(segments.map(|ends| Shape::line_segment([place(ends[0]), place(ends[1])], stroke)));
                }
            }
        }
    }
}

impl Mark {
    fn new(item: DisplayItem) -> Self {
        match item {
            DisplayItem::GlyphPath { x, y, scale, font, char_code, .. } => {
                let in_katex =
                    ratex_font::FontId::parse(&font).map(|id| ratex_font::katex_ttf_glyph_char(id, char_code));
                let character = in_katex.or(char::from_u32(char_code)).unwrap_or(char::REPLACEMENT_CHARACTER);
                Self::Glyph { origin: point(x, y), scale: scale as f32, font, character }
            }
            DisplayItem::Line { x, y, width, thickness, .. } => {
                Self::Rule(Rect::from_min_size(point(x, y - thickness / 2.0), point(width, thickness).to_vec2()))
            }
            DisplayItem::Rect { x, y, width, height, .. } => {
                Self::Rule(Rect::from_min_size(point(x, y), point(width, height).to_vec2()))
            }
            DisplayItem::Path { x, y, commands, fill, .. } => {
                let contours = flatten(&commands, point(x, y).to_vec2());
                Self::Outline { trapezoids: if fill { trapezoids(&contours) } else { Vec::new() }, contours }
            }
        }
    }
}

fn point(x: f64, y: f64) -> Pos2 {
    pos2(x as f32, y as f32)
}

fn flatten(commands: &[PathCommand], offset: Vec2) -> Vec<Vec<Pos2>> {
    let (mut contours, at) = (Vec::<Vec<Pos2>>::new(), |x, y| point(x, y) + offset);
    for command in commands {
        if let PathCommand::MoveTo { x, y } = *command {
            contours.push(vec![at(x, y)]);
        }
        let Some(contour) = contours.last_mut() else { continue };
        let (last, tolerance) = (contour[contour.len() - 1], Some(CURVE_TOLERANCE));
        match *command {
            PathCommand::MoveTo { .. } => {}
            PathCommand::LineTo { x, y } => contour.push(at(x, y)),
            PathCommand::Close => contour.push(contour[0]),
            PathCommand::QuadTo { x1, y1, x, y } => {
                let points = [last, at(x1, y1), at(x, y)];
                contour.extend(
                    QuadraticBezierShape::from_points_stroke(points, false, Color32::TRANSPARENT, Stroke::NONE)
                        .flatten(tolerance),
                );
            }
            PathCommand::CubicTo { x1, y1, x2, y2, x, y } => {
                let points = [last, at(x1, y1), at(x2, y2), at(x, y)];
                contour.extend(
                    CubicBezierShape::from_points_stroke(points, false, Color32::TRANSPARENT, Stroke::NONE)
                        .flatten(tolerance),
                );
            }
        }
    }
    contours
}

/// Cuts the inside of the contours at the height of every point, since egui fills only convex shapes.
fn trapezoids(contours: &[Vec<Pos2>]) -> Vec<[Pos2; 4]> {
    let edges = || contours.iter().flat_map(|contour| contour.iter().zip(contour.iter().cycle().skip(1)));
    let mut heights: Vec<f32> = contours.iter().flatten().map(|point| point.y).collect();
    heights.sort_by(f32::total_cmp);
    heights.dedup();
    let mut trapezoids = Vec::new();
    for (&top, &bottom) in heights.iter().zip(heights.iter().skip(1)) {
        let crossing = edges().filter(|(from, to)| from.y.min(to.y) <= top && from.y.max(to.y) >= bottom);
        let clip = |(from, to): (&Pos2, &Pos2)| [top, bottom].map(|y| from.lerp(*to, (y - from.y) / (to.y - from.y)));
        let mut sides: Vec<[Pos2; 2]> = crossing.map(clip).collect();
        sides.sort_by(|a, b| (a[0].x + a[1].x).total_cmp(&(b[0].x + b[1].x)));
        trapezoids.extend(sides.as_chunks().0.iter().map(|[left, right]| [left[0], right[0], right[1], left[1]]));
    }
    trapezoids
}
