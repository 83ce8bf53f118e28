//! Ends a stream of text just before a stop string.

use std::sync::Arc;

use crate::{Error, Result};

const MAX_STRINGS: usize = 64;
const MAX_STRING_BYTES: usize = 1024;

#[derive(Clone, Debug)]
pub struct StopStrings {
    strings: Arc<[String]>,
    /// The text that may turn out to start a stop string.
    held: String,
}

impl StopStrings {
    pub fn new(strings: &[String]) -> Result<Self> {
        if strings.len() > MAX_STRINGS {
            let problem = format!("has {} strings; the limit is {MAX_STRINGS}", strings.len());
            return Err(Error::invalid_param("stop", problem));
        }
        if let Some(string) = strings.iter().find(|string| string.is_empty() || string.len() > MAX_STRING_BYTES) {
            let problem = format!("has a string of {} bytes; a stop string has 1 to {MAX_STRING_BYTES}", string.len());
            return Err(Error::invalid_param("stop", problem));
        }
        Ok(Self { strings: strings.into(), held: String::new() })
    }

    /// Whether `text` is exactly one of the stop strings.
    pub fn includes(&self, text: &str) -> bool {
        self.strings.iter().any(|string| string == text)
    }

    /// Gives the text that is now certain, and the stop string that follows it. `is_last` releases all that is held.
    pub fn push(&mut self, text: &str, is_last: bool) -> (String, Option<String>) {
        self.held.push_str(text);
        // The match that ends first is the same however the text was cut; the one that starts first is not.
        let matches = self.strings.iter().filter_map(|string| Some((self.held.find(string)?, string)));
        if let Some((start, string)) = matches.min_by_key(|(start, string)| (start + string.len(), *start)) {
            self.held.truncate(start);
            return (std::mem::take(&mut self.held), Some(string.clone()));
        }
        let mut certain = self.held.len();
        if !is_last {
            certain = self.strings.iter().map(|string| partial_match(string, &self.held)).min().unwrap_or(certain);
        }
        (self.held.drain(..certain).collect(), None)
    }
}

/// Where the longest ending of `text` starts that more text could turn into `string`; `text.len()` if there is none.
fn partial_match(string: &str, text: &str) -> usize {
    let earliest = text.len().saturating_sub(string.len());
    (earliest..text.len())
        .find(|&start| text.get(start..).is_some_and(|ending| string.starts_with(ending)))
        .unwrap_or(text.len())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::chat::testing::{pieces, seeded};

    /// Looks again after every character.
    fn plainly(strings: &[String], text: &str) -> (String, bool) {
        let mut seen = String::new();
        for character in text.chars() {
            seen.push(character);
            if let Some(before) = strings.iter().filter_map(|stop| seen.strip_suffix(stop)).min() {
                return (before.into(), true);
            }
        }
        (seen, false)
    }

    #[test]
    fn holds_only_what_could_start_a_stop_string() {
        let mut stop = StopStrings::new(&["DEFGHIJ".into()]).unwrap();
        let given = ["abcDEF", "G", "xDE", "FGHI", "J"].map(|text| stop.push(text, false).0);
        assert_eq!(given, ["abc", "", "DEFGx", "", ""]);
    }

    #[test]
    fn refuses_empty_long_and_countless_strings() {
        for strings in [vec![String::new()], vec!["a".repeat(1025)], vec!["a".into(); 65]] {
            assert!(StopStrings::new(&strings).is_err());
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn every_cutting_stops_at_the_same_place(
            strings in prop::collection::vec("[ab歪]{1,5}", 0..4),
            pieces in pieces("[ab歪]{0,20}"),
        ) {
            let mut stop = StopStrings::new(&strings).unwrap();
            let mut streamed = (String::new(), false);
            for (index, piece) in pieces.iter().enumerate() {
                let (text, stopped) = stop.push(piece, index + 1 == pieces.len());
                streamed = (streamed.0 + &text, stopped.is_some());
                if streamed.1 {
                    break;
                }
            }
            prop_assert_eq!(streamed, plainly(&strings, &pieces.concat()));
        }
    }
}
