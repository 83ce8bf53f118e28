//! Numbers and choices as the window spells them.

use std::time::Duration;

use indicatif::{HumanCount, HumanDuration};

use crate::Quant;
use crate::desktop::models::{Meter, Plan};
use crate::runtime::size::show_rounded;

pub fn number(number: usize) -> String {
    HumanCount(number as u64).to_string()
}

/// Spells a count, such as `1 token` or `8,192 tokens`.
pub fn count(count: usize, noun: &str) -> String {
    format!("{} {noun}{}", number(count), if count == 1 { "" } else { "s" })
}

pub fn format(quant: Quant) -> &'static str {
    match quant {
        Quant::None => "As stored",
        Quant::Q8 => "8-bit",
        Quant::Q4 => "4-bit",
    }
}

/// Spells a plan, such as `8-bit · 8,192 tokens`.
pub fn plan(plan: &Plan) -> String {
    let format = Some(format(plan.quant).to_owned()).filter(|_| plan.quant != Quant::None);
    dotted([format, Some(count(plan.context, "token"))])
}

pub fn progress(meter: &Meter) -> String {
    let left = meter.time_left().map(|left| format!("{} left", HumanDuration(left.max(Duration::from_secs(1)))));
    dotted([Some(format!("{} of {}", show_rounded(meter.done), show_rounded(meter.total))), left])
}

/// Joins the parts that are there, with dots between them.
pub fn dotted(parts: impl IntoIterator<Item = Option<String>>) -> String {
    parts.into_iter().flatten().collect::<Vec<_>>().join(" · ")
}

/// Capitalises the first word, unless it may be a name or a path.
pub fn sentence(text: &str) -> String {
    match text.split(' ').next().filter(|word| !word.is_empty() && word.bytes().all(|it| it.is_ascii_lowercase())) {
        Some(_) => text[..1].to_uppercase() + &text[1..],
        None => text.into(),
    }
}
