//! Ends a stream of text just before a stop string.

use super::start_of_unfinished;
use crate::{Error, Result};

const MOST_STRINGS: usize = 64;
const LONGEST_STRING_BYTES: usize = 1024;

#[derive(Clone, Debug)]
pub struct StopStrings {
    strings: Vec<String>,
    /// Text that may turn out to start a stop string.
    held: String,
}

impl StopStrings {
    pub fn new(strings: &[String]) -> Result<Self> {
        let refuse = |problem| Err(Error::request(problem));
        if strings.len() > MOST_STRINGS {
            return refuse(format!("there are {} stop strings; the limit is {MOST_STRINGS}", strings.len()));
        }
        match strings.iter().map(String::len).find(|bytes| !(1..=LONGEST_STRING_BYTES).contains(bytes)) {
            Some(bytes) => refuse(format!("a stop string has {bytes} bytes; it must have 1 to {LONGEST_STRING_BYTES}")),
            None => Ok(Self { strings: strings.to_vec(), held: String::new() }),
        }
    }

    pub fn includes(&self, text: &str) -> bool {
        self.strings.iter().any(|string| string == text)
    }

    /// The text that is now certain, and the stop string that follows it.
    pub fn push(&mut self, text: &str, is_last: bool) -> (String, Option<String>) {
        self.held += text;
        // The match that ends first is the same however the text was cut; the one that starts first is not.
        let matches = self.strings.iter().filter_map(|stop| self.held.find(stop).map(|at| (at + stop.len(), at, stop)));
        let (stop, string) = matches.min().map(|(_, start, string)| (start, string.clone())).unzip();
        let unfinished = self.strings.iter().map(|stop| start_of_unfinished(stop, &self.held)).min();
        let certain = stop.or(unfinished.filter(|_| !is_last)).unwrap_or(self.held.len());
        (self.held.drain(..certain).collect(), string)
    }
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
