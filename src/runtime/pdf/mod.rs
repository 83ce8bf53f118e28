//! Extracts the text of a PDF.

mod extract;
#[cfg(test)]
pub mod tests;

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use extract::{DAMAGED, extract};

use crate::printable::printable;
use crate::{Error, Result};

pub fn text(bytes: &[u8], name: &str) -> Result<String> {
    let text = catch_quietly(|| extract(bytes)).unwrap_or(Err(DAMAGED));
    text.map_err(|problem| Error::request(format!("{} {problem}", printable(name))))
}

/// Returns `None` if `work` panics, and keeps that panic's message off the terminal.
fn catch_quietly<T>(work: impl FnOnce() -> T) -> Option<T> {
    thread_local!(static IS_QUIET: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_QUIET.get() {
                report(info);
            }
        }));
    });
    IS_QUIET.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    IS_QUIET.set(false);
    outcome.ok()
}
