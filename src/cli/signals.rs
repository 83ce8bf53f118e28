//! Cleans up when a command that writes files is interrupted.

use crate::atomic::remove_open_drafts;

/// Makes SIGINT and SIGTERM remove the unfinished output before they end the program. Should that fail to be set up,
/// the next run removes it.
#[cfg(unix)]
pub fn remove_drafts_when_interrupted() {
    use signal_hook::consts::{SIGINT, SIGTERM};

    let Ok(mut signals) = signal_hook::iterator::Signals::new([SIGINT, SIGTERM]) else { return };
    std::thread::spawn(move || {
        if let Some(signal) = signals.forever().next() {
            remove_open_drafts();
            // A shell breaks out of a loop only if the program died of the signal. That cannot end process 1.
            if std::process::id() != 1 {
                let _ = signal_hook::low_level::emulate_default_handler(signal);
            }
            std::process::exit(128 + signal);
        }
    });
}

/// Makes Ctrl-C remove the unfinished output before it ends the program. Should that fail to be set up, the next run
/// removes it.
#[cfg(not(unix))]
pub fn remove_drafts_when_interrupted() {
    let _ = ctrlc::set_handler(|| {
        remove_open_drafts();
        std::process::exit(130);
    });
}
