//! Colours, sizes and spacing.

use eframe::egui::style::HandleShape;
use eframe::egui::{self, Color32, Context, CornerRadius, FontId, Margin, Shadow, Stroke, Style, TextStyle, Ui, vec2};

use super::fonts;
use crate::desktop::preferences::Theme;

pub const RADIUS: u8 = 8;
/// This colour stands behind white text, in either theme.
pub const DANGER: Color32 = rgb(0xc22f35);

pub struct Palette {
    pub page: Color32,
    pub side: Color32,
    /// The background of cards, code, and the user's messages.
    pub raised: Color32,
    pub hovered: Color32,
    pub line: Color32,
    pub text: Color32,
    pub weak: Color32,
    /// The background of white text.
    pub accent: Color32,
    pub link: Color32,
    pub good: Color32,
    pub warning: Color32,
    pub bad: Color32,
}

const fn rgb(hex: u32) -> Color32 {
    Color32::from_rgb((hex >> 16) as u8, (hex >> 8) as u8, hex as u8)
}

const LIGHT: Palette = Palette {
    page: rgb(0xffffff),
    side: rgb(0xf7f7f9),
    raised: rgb(0xf1f1f5),
    hovered: rgb(0xe5e5ec),
    line: rgb(0xdddee5),
    text: rgb(0x1c1d22),
    weak: rgb(0x656977),
    accent: rgb(0x5058dc),
    link: rgb(0x4048cc),
    good: rgb(0x187a43),
    warning: rgb(0x9a5b00),
    bad: rgb(0xc22f35),
};

const DARK: Palette = Palette {
    page: rgb(0x1b1c21),
    side: rgb(0x141519),
    raised: rgb(0x26282f),
    hovered: rgb(0x33353f),
    line: rgb(0x33353e),
    text: rgb(0xe4e5ea),
    weak: rgb(0x989caa),
    accent: rgb(0x5b63e6),
    link: rgb(0x9ba1ff),
    good: rgb(0x5ecb8d),
    warning: rgb(0xe8b45a),
    bad: rgb(0xf4858a),
};

impl Palette {
    pub fn of(ui: &Ui) -> &'static Self {
        if ui.visuals().dark_mode { &DARK } else { &LIGHT }
    }
}

pub fn install(context: &Context) {
    context.style_mut_of(egui::Theme::Light, |style| dress(style, &LIGHT));
    context.style_mut_of(egui::Theme::Dark, |style| dress(style, &DARK));
}

pub fn apply(context: &Context, theme: Theme) {
    context.set_theme(match theme {
        Theme::System => egui::ThemePreference::System,
        Theme::Light => egui::ThemePreference::Light,
        Theme::Dark => egui::ThemePreference::Dark,
    });
}

fn dress(style: &mut Style, palette: &Palette) {
    style.text_styles.extend([
        (TextStyle::Small, FontId::proportional(12.0)),
        (TextStyle::Body, FontId::proportional(14.0)),
        (TextStyle::Button, FontId::proportional(14.0)),
        (TextStyle::Monospace, FontId::monospace(13.0)),
        (TextStyle::Heading, FontId::new(20.0, fonts::bold())),
    ]);
    let spacing = &mut style.spacing;
    (spacing.item_spacing, spacing.button_padding) = (vec2(8.0, 8.0), vec2(10.0, 5.0));
    (spacing.interact_size.y, spacing.slider_rail_height, spacing.menu_margin) = (26.0, 4.0, Margin::same(6));
    (spacing.icon_width, spacing.icon_spacing) = (16.0, 8.0);

    let visuals = &mut style.visuals;
    visuals.handle_shape = HandleShape::Circle;
    visuals.popup_shadow = Shadow { offset: [0, 4], blur: 20, spread: 0, color: Color32::from_black_alpha(48) };
    (visuals.panel_fill, visuals.window_fill, visuals.extreme_bg_color) = (palette.page, palette.page, palette.page);
    (visuals.faint_bg_color, visuals.weak_text_color) = (palette.raised, Some(palette.weak));
    (visuals.hyperlink_color, visuals.window_stroke) = (palette.link, Stroke::new(1.0, palette.line));
    (visuals.menu_corner_radius, visuals.slider_trailing_fill) = (CornerRadius::same(RADIUS), true);
    visuals.selection.bg_fill = palette.page.lerp_to_gamma(palette.accent, 0.45);
    visuals.selection.stroke = Stroke::new(1.0, palette.text);
    let widgets = &mut visuals.widgets;
    for (state, fill, outline) in [
        (&mut widgets.noninteractive, palette.page, palette.line),
        (&mut widgets.inactive, palette.raised, palette.line),
        (&mut widgets.hovered, palette.hovered, palette.line),
        (&mut widgets.active, palette.hovered, palette.accent),
        (&mut widgets.open, palette.hovered, palette.line),
    ] {
        (state.bg_fill, state.weak_bg_fill, state.bg_stroke) = (palette.hovered, fill, Stroke::new(1.0, outline));
        (state.fg_stroke.color, state.corner_radius, state.expansion) = (palette.text, CornerRadius::same(6), 0.0);
    }
}
