//! Scrolling by keyboard, and following text that grows.

use eframe::egui::scroll_area::ScrollAreaOutput;
use eframe::egui::style::ScrollAnimation;
use eframe::egui::{Key, ScrollArea, Ui, vec2};

use super::widgets;

/// The view counts as being at the end within so many points.
const END_MARGIN: f32 = 4.0;
/// A press within so many points of the right edge is one on the scroll bar.
const BAR_WIDTH: f32 = 16.0;

/// Shows a page's main area, which Page Up, Page Down, Ctrl+Home and Ctrl+End move.
pub fn page<R>(ui: &mut Ui, area: ScrollArea, contents: impl FnOnce(&mut Ui) -> R) -> ScrollAreaOutput<R> {
    let distance = key_distance(ui, 0.9 * ui.available_height());
    area.auto_shrink(false).show(ui, |ui| {
        let inner = keeping_focus_in_view(ui, contents);
        if distance != 0.0 {
            let whole = ui.min_rect().height();
            ui.scroll_with_delta_animation(vec2(0.0, distance.clamp(-whole, whole)), ScrollAnimation::none());
        }
        inner
    })
}

/// Adds the contents of a scroll area, and scrolls to any of them that the Tab key has just reached.
pub fn keeping_focus_in_view<R>(ui: &mut Ui, contents: impl FnOnce(&mut Ui) -> R) -> R {
    let inner = contents(ui);
    let focused = ui.memory(|memory| memory.focused());
    let before =
        ui.data_mut(|data| std::mem::replace(data.get_temp_mut_or_default(ui.scope_id().with("focus")), focused));
    let widget = focused
        .filter(|_| focused != before)
        .and_then(|id| ui.ctx().viewport(|it| it.this_pass.widgets.get(id).copied()));
    // A widget that is out of view has an empty area for the pointer, and the same layer and columns as the contents.
    if let Some(widget) = widget.filter(|it| it.layer_id == ui.layer_id() && it.interact_rect != it.rect)
        && ui.min_rect().contains_rect(widget.rect)
    {
        ui.scroll_to_rect_animation(widget.rect, None, ScrollAnimation::none());
    }
    inner
}

/// Returns by how many points the keys of this frame move the contents down.
fn key_distance(ui: &Ui, page: f32) -> f32 {
    let keys = [(Key::PageUp, page), (Key::PageDown, -page), (Key::Home, f32::INFINITY), (Key::End, f32::NEG_INFINITY)];
    let is_pressed =
        |key, distance: f32| ui.input(|it| it.key_pressed(key) && (distance.is_finite() || it.modifiers.command));
    keys.into_iter()
        .find(|(key, distance)| !widgets::is_covered(ui) && is_pressed(*key, *distance))
        .map_or(0.0, |it| it.1)
}

/// Keeps the end of a page in view, until the user scrolls away from it.
#[derive(Default)]
pub struct Follower {
    has_left: bool,
    /// The offset of the end, if the last frame fell short of it.
    behind: Option<f32>,
}

impl Follower {
    pub fn go_to_end(&mut self) {
        self.has_left = false;
    }

    pub fn show<R>(&mut self, ui: &mut Ui, mut area: ScrollArea, contents: impl FnOnce(&mut Ui) -> R) -> R {
        let place = ui.available_rect_before_wrap();
        let is_leaving = key_distance(ui, 1.0) > 0.0
            || ui.input(|input| {
                let press = input.pointer.press_origin().filter(|position| place.contains(*position));
                let drags =
                    press.is_some_and(|it| it.x > place.right() - BAR_WIDTH || input.pointer.is_decidedly_dragging());
                drags || input.smooth_scroll_delta.y > 0.0 || input.key_pressed(Key::Tab)
            });
        self.has_left |= is_leaving;
        if let Some(end) = self.behind.filter(|_| !self.has_left) {
            area = area.vertical_scroll_offset(end);
        }
        let shown = page(ui, area.stick_to_bottom(!self.has_left), contents);
        let end = (shown.content_size.y - shown.inner_rect.height()).max(0.0);
        self.behind = Some(end).filter(|end| shown.state.clamped_offset().y < end - END_MARGIN);
        self.has_left &= is_leaving || self.behind.is_some();
        if self.behind.is_some() && !self.has_left {
            ui.request_repaint();
        }
        shown.inner
    }
}
