//! Progress bars on stderr.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::Progress;
use crate::runtime::size;
use crate::runtime::terminal::{harmless, note};

const BYTES_STYLE: &str = "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes}, {eta} left";
const TOKENS_STYLE: &str = "{msg} {wide_bar} {pos}/{len} tokens, {eta} left";

/// Where stderr is not a terminal, a task this large gets a line, so that a log explains the wait.
const NOTABLE_BYTES: u64 = 100_000_000;

/// Returns a callback that draws a bar for each task in turn, and clears it when the task ends.
pub fn progress_bars() -> impl FnMut(Progress) {
    let mut current: Option<(String, ProgressBar)> = None;
    move |Progress { what, done, total }| {
        current.take_if(|(task, _)| task != what || done >= total);
        if done >= total {
            return;
        }
        let (_, bar) = current.get_or_insert_with(|| {
            let bar = new_bar(what, total, BYTES_STYLE).with_position(done);
            if bar.is_hidden() && total >= NOTABLE_BYTES {
                note(format_args!("{what} ({})", size::show(total)));
            }
            (what.into(), bar)
        });
        bar.set_position(done);
    }
}

/// Returns a bar that counts tokens, and is cleared when dropped.
pub(super) fn token_bar(what: &str, total: usize) -> ProgressBar {
    new_bar(what, total as u64, TOKENS_STYLE)
}

fn new_bar(what: &str, total: u64, style: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(style).expect("the styles are valid");
    ProgressBar::new(total).with_style(style).with_message(harmless(what)).with_finish(ProgressFinish::AndClear)
}
