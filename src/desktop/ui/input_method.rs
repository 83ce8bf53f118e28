//! While an input method composes a word, the keys are its own. Some systems deliver them to the window as well, where
//! the Enter that confirms the word would send the message, and Backspace would eat finished text.

use eframe::egui::{Event, ImeEvent};

#[derive(Default)]
pub struct InputMethod {
    is_composing: bool,
}

impl InputMethod {
    /// Takes the key presses out of a frame that is part of a composition, wherever in the frame they stand.
    pub fn withhold_keys(&mut self, events: &mut Vec<Event>) {
        let mut is_part = self.is_composing;
        for event in events.iter() {
            match event {
                Event::Ime(ImeEvent::Preedit { text, .. }) => self.is_composing = !text.is_empty(),
                Event::Ime(ImeEvent::Commit(text)) => {
                    self.is_composing = false;
                    is_part |= !text.is_empty();
                }
                // An input method that goes away says nothing.
                Event::Text(_) | Event::PointerButton { .. } | Event::WindowFocused(false) => self.is_composing = false,
                _ => {}
            }
            is_part |= self.is_composing;
        }
        if is_part {
            events.retain(|event| !matches!(event, Event::Key { pressed: true, .. }));
        }
    }
}
