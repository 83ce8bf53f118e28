//! Looks for markers in text that arrives in pieces.

use crate::chat::reply::start_of_unfinished;

#[derive(Clone, Debug, Default)]
pub struct Scanner {
    text: String,
    /// The bytes of `text` that have been taken.
    taken: usize,
    /// No more text will come.
    pub is_last: bool,
}

impl Scanner {
    pub fn feed(&mut self, text: &str, is_last: bool) {
        self.text.drain(..std::mem::take(&mut self.taken));
        self.text += text;
        self.is_last = is_last;
    }

    pub fn rest(&self) -> &str {
        &self.text[self.taken..]
    }

    pub fn take(&mut self, bytes: usize) -> &str {
        self.taken += bytes;
        &self.text[self.taken - bytes..self.taken]
    }

    /// Gives the character after the white space, if it has come.
    pub fn skip_space(&mut self) -> Option<char> {
        self.take(self.rest().len() - self.rest().trim_start().len());
        self.rest().chars().next()
    }

    /// Takes the text that is sure to stand before all `markers`; and the first of them, if it has come.
    pub fn until<'a>(&mut self, markers: &[&'a str]) -> (String, Option<&'a str>) {
        let rest = self.rest();
        let found = markers.iter().filter_map(|marker| Some((rest.find(marker)?, *marker))).min();
        let unfinished = markers.iter().map(|marker| start_of_unfinished(marker, rest)).min().filter(|_| !self.is_last);
        let certain = found.map(|(start, _)| start).or(unfinished).unwrap_or(rest.len());
        let text = self.take(certain).into();
        (text, found.map(|(_, marker)| marker).inspect(|marker| self.taken += marker.len()))
    }

    /// The same for one marker, which the white space before it is part of. An empty one never comes.
    pub fn until_spaced(&mut self, marker: &str) -> (String, Option<String>) {
        if marker.is_empty() {
            return (self.take(self.rest().len()).into(), None);
        }
        let (mut text, found) = self.until(&[marker]);
        if found.is_none() && self.is_last {
            return (text, None);
        }
        let space = text.split_off(text.trim_end().len());
        if found.is_none() {
            self.taken -= space.len();
        }
        (text, found.map(|marker| space + marker))
    }
}
