//! The system's fonts for the interface, and for the scripts that models write in.
//!
//! egui finds a font for any character that these lack, but by that one character. A font that has only some of a
//! script's letters may then be chosen, and vowel signs go missing; so these scripts' fonts are named here.

use std::sync::Arc;

use eframe::egui::{Context, FontData, FontDefinitions, FontFamily, FontTweak};
use eframe::epaint::text::VariationCoords;
use fontique::{Collection, CollectionOptions, FontStyle, FontWeight, FontWidth, SourceCache};
use lucide_icons::LUCIDE_FONT_BYTES;

/// Names of font families, of which the first that is installed is taken.
type Candidates = &'static [&'static str];

const INTERFACE: Candidates = &["Inter", "Segoe UI", "Helvetica Neue", "Noto Sans", "Cantarell", "DejaVu Sans"];

/// Each script has a row, with the usual font of Linux, of Windows and of macOS.
const SCRIPTS: &[Candidates] = &[
    &["Noto Sans Devanagari", "Nirmala UI", "Kohinoor Devanagari", "Lohit Devanagari"],
    &["Noto Sans Tamil", "Nirmala UI", "Tamil Sangam MN", "Lohit Tamil"],
    &["Noto Sans Bengali", "Nirmala UI", "Kohinoor Bangla"],
    &["Noto Sans Telugu", "Nirmala UI", "Kohinoor Telugu"],
    &["Noto Sans Kannada", "Nirmala UI", "Kannada Sangam MN"],
    &["Noto Sans Malayalam", "Nirmala UI", "Malayalam Sangam MN"],
    &["Noto Sans Gujarati", "Nirmala UI", "Kohinoor Gujarati"],
    &["Noto Sans Gurmukhi", "Nirmala UI", "Gurmukhi Sangam MN"],
    &["Noto Sans Oriya", "Nirmala UI", "Oriya Sangam MN"],
    &["Noto Sans Arabic", "Segoe UI", "Geeza Pro"],
    &["Noto Sans Hebrew", "Segoe UI", "Arial Hebrew"],
    &["Noto Sans CJK SC", "Microsoft YaHei", "Hiragino Sans GB", "WenQuanYi Micro Hei"],
];

/// KaTeX's fonts, by the names that a formula's layout has for them.
const FORMULA_FONTS: [&str; 19] = [
    "AMS-Regular",
    "Caligraphic-Regular",
    "Fraktur-Bold",
    "Fraktur-Regular",
    "Main-Bold",
    "Main-BoldItalic",
    "Main-Italic",
    "Main-Regular",
    "Math-BoldItalic",
    "Math-Italic",
    "SansSerif-Bold",
    "SansSerif-Italic",
    "SansSerif-Regular",
    "Script-Regular",
    "Size1-Regular",
    "Size2-Regular",
    "Size3-Regular",
    "Size4-Regular",
    "Typewriter-Regular",
];

/// Any other name stands for text that KaTeX has no glyphs for.
pub fn formula(name: &str) -> FontFamily {
    if FORMULA_FONTS.contains(&name) { FontFamily::Name(name.into()) } else { FontFamily::Proportional }
}

pub fn bold() -> FontFamily {
    FontFamily::Name("bold".into())
}

/// The icons have a family of their own, since text fonts use the same private code points.
pub fn icons() -> FontFamily {
    FontFamily::Name("icons".into())
}

pub fn install(context: &Context) {
    let mut system = SystemFonts {
        collection: Collection::new(CollectionOptions { shared: false, system_fonts: true }),
        files: SourceCache::default(),
        definitions: FontDefinitions::default(),
    };
    let built_in = system.definitions.families.clone();
    for (family, weight, interface, built_in) in [
        (FontFamily::Proportional, FontWeight::NORMAL, INTERFACE, &built_in[&FontFamily::Proportional]),
        (bold(), FontWeight::SEMI_BOLD, INTERFACE, &built_in[&FontFamily::Proportional]),
        (FontFamily::Monospace, FontWeight::NORMAL, &[], &built_in[&FontFamily::Monospace]),
    ] {
        let mut names = Vec::from_iter(system.load(interface, weight));
        names.extend_from_slice(built_in);
        names.extend(SCRIPTS.iter().filter_map(|script| system.load(script, weight)));
        system.definitions.families.insert(family, names);
    }
    let mut definitions = system.definitions;
    let level_with_text = FontTweak { y_offset_factor: 0.07, ..FontTweak::default() };
    definitions
        .font_data
        .insert("lucide".into(), FontData::from_static(LUCIDE_FONT_BYTES).tweak(level_with_text).into());
    definitions.families.insert(icons(), vec!["lucide".into()]);
    for name in FORMULA_FONTS {
        let bytes = ratex_katex_fonts::ttf_bytes(&format!("KaTeX_{name}.ttf")).expect("the crate has every font");
        definitions.font_data.insert(name.into(), FontData::from_owned(bytes.into_owned()).into());
        let with_fallbacks = [&[name.into()], &definitions.families[&FontFamily::Proportional][..]].concat();
        definitions.families.insert(formula(name), with_fallbacks);
    }
    context.set_fonts(definitions);
}

struct SystemFonts {
    collection: Collection,
    files: SourceCache,
    definitions: FontDefinitions,
}

impl SystemFonts {
    /// Maps the font's file, and gives its name among the definitions.
    fn load(&mut self, candidates: Candidates, weight: FontWeight) -> Option<String> {
        let family = candidates.iter().find_map(|name| self.collection.family_by_name(name))?;
        let font = family.match_font(FontWidth::NORMAL, FontStyle::Normal, weight, false)?;
        let (bytes, _) = font.load(Some(&mut self.files))?.into_raw_parts();
        // A variable font has all weights in one face; any other ignores this.
        let tweak = FontTweak { coords: VariationCoords::new([(b"wght", weight.value())]), ..FontTweak::default() };
        let name = format!("{} {}", family.name(), weight.value());
        self.definitions
            .font_data
            .insert(name.clone(), Arc::new(FontData::from_blob(bytes, font.index()).tweak(tweak)));
        Some(name)
    }
}

#[cfg(test)]
mod tests {
    use eframe::egui::{Color32, FontId};
    use egui_kittest::Harness;

    use super::*;

    /// On Debian this needs the packages fonts-noto-core and fonts-noto-cjk.
    #[test]
    fn devanagari_and_tamil_are_shaped_and_chinese_has_glyphs() {
        let window = Harness::builder().with_context_setup(install).build_ui(|_| {});
        for family in [FontFamily::Proportional, bold(), FontFamily::Monospace] {
            let font = FontId::new(20.0, family);
            window.ctx.fonts_mut(|fonts| {
                assert!(fonts.has_glyphs(&font, "हिन्दी தமிழ் 中文，かな"), "the system lacks a font for these scripts");
                let mut width = |text: &str| fonts.layout_no_wrap(text.into(), font.clone(), Color32::RED).size().x;
                // Shaped, each is one ligature, far narrower than its two letters.
                assert!(width("क्ष") < 0.7 * (width("क") + width("ष")));
                assert!(width("கு") < 0.9 * (width("க") + width("க")));
                // A vowel sign must survive a bare letter that was drawn before it.
                assert!(width("வ") < width("வி"));
            });
        }
    }
}
