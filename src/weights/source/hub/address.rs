//! The ways in which users name a model on the hub.

use std::fmt;

use super::names::{ModelId, Revision, is_plain_path};
use crate::error::{Error, Result};
use crate::printable::printable;
use crate::weights::container::gguf::choice::is_gguf_name;

/// The addresses of the hub's pages start so, after any scheme.
const SITES: [&str; 3] = ["huggingface.co/", "www.huggingface.co/", "hf.co/"];

/// A repository, one of its revisions, and perhaps one of its GGUF models.
#[derive(Clone)]
pub struct Address {
    pub id: ModelId,
    pub revision: Revision,
    /// This picks a GGUF model. It is a quantisation such as `Q4_K_M`, or a path within the repository.
    pub tag: Option<String>,
}

impl Address {
    /// Reads `OWNER/REPO[@REVISION][:TAG]`, or the address of a page or a file on the hub or at `endpoint`.
    pub fn parse(text: &str, endpoint: &str) -> Result<Self> {
        let bare = text.strip_prefix("https://").or(text.strip_prefix("http://")).unwrap_or(text);
        let on_endpoint = text.strip_prefix(endpoint).and_then(|path| path.strip_prefix('/'));
        match on_endpoint.or_else(|| SITES.iter().find_map(|site| bare.strip_prefix(site))) {
            Some(path) => Self::of_page(path),
            None if bare != text => {
                let advice = "download the model and give its path, or set HF_ENDPOINT if that is a mirror";
                Err(Error::Hub(format!("{} is not an address on the hub; {advice}", printable(text))))
            }
            None => Self::of_name(text),
        }
    }

    /// Whether `text` can only be meant as the address of a page.
    #[cfg(any(feature = "cli", feature = "desktop"))]
    pub fn is_page(text: &str) -> bool {
        ["https://", "http://"].iter().chain(&SITES).any(|start| text.starts_with(start))
    }

    fn of_name(name: &str) -> Result<Self> {
        // The revision and the tag may come in either order.
        let after = |mark: char| name.split_once(mark).map(|(_, rest)| rest.split(['@', ':']).next().unwrap_or(rest));
        if name.matches('@').count() > 1 || name.matches(':').count() > 1 {
            return Err(Error::Hub(format!("`{}` does not have the form owner/name@revision:tag", printable(name))));
        }
        Self::new(name.split(['@', ':']).next().unwrap_or(name), after('@'), after(':'))
    }

    fn of_page(page: &str) -> Result<Self> {
        let page = page.split('#').next().unwrap_or(page);
        let (path, query) = page.split_once('?').unwrap_or((page, ""));
        // The hub's list of quantisations links to the repository's page with this query.
        let shown = query.split('&').find_map(|pair| pair.strip_prefix("show_file_info=")).map(unescaped);
        let segments: Vec<&str> = path.split('/').filter(|segment| !segment.is_empty()).collect();
        let id = segments[..segments.len().min(2)].join("/");
        let (revision, file) = match segments.get(2..).unwrap_or_default() {
            [] if shown.is_none() => return Self::of_name(&id),
            ["tree", revision] => (Some(unescaped(revision)), shown),
            ["tree", revision, folder @ ..] => (Some(unescaped(revision)), Some(unescaped(&folder.join("/")))),
            ["blob" | "resolve" | "raw", revision, file @ ..] => {
                (Some(unescaped(revision)), Some(unescaped(&file.join("/"))).filter(|file| is_gguf_name(file)))
            }
            _ => (None, shown),
        };
        Self::new(&id, revision.as_deref(), file.as_deref())
    }

    fn new(id: &str, revision: Option<&str>, tag: Option<&str>) -> Result<Self> {
        if let Some(tag) = tag.filter(|tag| !is_plain_path(tag)) {
            let problem = "is neither a quantisation such as Q4_K_M nor the path of a GGUF file";
            return Err(Error::Hub(format!("`{}` {problem}", printable(tag))));
        }
        let revision = revision.map_or(Ok(Revision::main()), Revision::parse)?;
        Ok(Self { id: ModelId::parse(id)?, revision, tag: tag.map(Into::into) })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.id)?;
        if !self.revision.is_main() {
            write!(formatter, "@{}", self.revision.as_str())?;
        }
        self.tag.iter().try_for_each(|tag| write!(formatter, ":{tag}"))
    }
}

/// Undoes the escapes of the few characters that a plain path may have and a URL escapes.
fn unescaped(text: &str) -> String {
    [("%2F", "/"), ("%2f", "/"), ("%2B", "+"), ("%2b", "+")]
        .iter()
        .fold(text.into(), |text, (from, to)| text.replace(from, to))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<String> {
        Address::parse(text, "http://mirror.test:8080").map(|address| address.to_string())
    }

    #[test]
    fn reads_names_and_pasted_addresses() {
        for (text, expected) in [
            ("a/b", "a/b"),
            ("a/b@main", "a/b"),
            ("a/b:Q4_K_M", "a/b:Q4_K_M"),
            ("a/b:Q4_K_M@v1.0", "a/b@v1.0:Q4_K_M"),
            ("a/b@refs/pr/3:big/m-00001-of-00002.gguf", "a/b@refs/pr/3:big/m-00001-of-00002.gguf"),
            ("hf.co/a/b:Q8_0", "a/b:Q8_0"),
            ("https://huggingface.co/a/b/", "a/b"),
            ("https://huggingface.co/a/b?library=transformers#use", "a/b"),
            ("https://huggingface.co/a/b?show_file_info=x%2Fm.gguf", "a/b:x/m.gguf"),
            ("https://huggingface.co/a/b/discussions/4", "a/b"),
            ("https://huggingface.co/a/b/tree/refs%2Fpr%2F3", "a/b@refs/pr/3"),
            ("https://huggingface.co/a/b/tree/main/Q6_K", "a/b:Q6_K"),
            ("https://huggingface.co/a/b/blob/dev/config.json", "a/b@dev"),
            ("http://mirror.test:8080/a/b/resolve/main/m.gguf?download=true", "a/b:m.gguf"),
        ] {
            assert_eq!(parse(text).unwrap(), expected);
            assert_eq!(parse(expected).unwrap(), expected);
        }
    }

    #[test]
    fn refuses_what_could_leave_the_cache_or_the_hub() {
        for text in
            ["a/b@", "a/b:", "a/b@..", "a/b@x/../y", "a/b:../m.gguf", "a/b:/m.gguf", "a/b:x\\y", "a/b:c:d", "a/b@x?y"]
        {
            assert!(parse(text).is_err(), "{text}");
        }
        for text in ["https://other.test/a/b", "http://mirror.test:80800/a/b", "https://huggingface.co.other.test/a/b"]
        {
            assert!(parse(text).unwrap_err().to_string().contains("not an address on the hub"), "{text}");
        }
    }
}
