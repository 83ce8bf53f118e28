//! Finds a checkpoint's chat templates, and the names that they use.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;

use super::lexer::{Piece, lex};
use crate::chat::files;
use crate::printable::printable;
use crate::{Checkpoint, Error, Result};

pub const DEFAULT: &str = "default";
/// The name of the template that some checkpoints keep for conversations with tools.
pub const TOOL_USE: &str = "tool_use";

/// The largest templates in use have about 20 kB.
const MAX_SOURCE_BYTES: usize = 1 << 20;

/// One template's name and source.
#[derive(Clone, Debug, Deserialize)]
pub struct Source {
    pub name: String,
    pub template: String,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or a list of objects with `name` and `template`")]
enum ChatTemplateEntry {
    One(String),
    List(Vec<Source>),
    Map(BTreeMap<String, String>),
}

/// The templates that transformers chooses from by itself: the default one and the one for tools. Template files take
/// the place of everything in the JSON files, and a `replacement` takes the place of them all.
pub async fn load(checkpoint: &Checkpoint, replacement: Option<&str>) -> Result<Vec<Source>> {
    let mut sources = Vec::from_iter(replacement.map(|text| Source { name: DEFAULT.into(), template: text.into() }));
    for (name, file) in [(DEFAULT, "chat_template.jinja"), (TOOL_USE, "additional_chat_templates/tool_use.jinja")] {
        if replacement.is_none() {
            sources.extend(files::text(checkpoint, file).await?.map(|template| Source { name: name.into(), template }));
        }
    }
    for file in ["tokenizer_config.json", "chat_template.json"] {
        if sources.is_empty() {
            sources = match checkpoint.optional_config(file).await?.get("chat_template")? {
                Some(ChatTemplateEntry::One(template)) => vec![Source { name: DEFAULT.into(), template }],
                Some(ChatTemplateEntry::List(sources)) => sources,
                Some(ChatTemplateEntry::Map(map)) => {
                    map.into_iter().map(|(name, template)| Source { name, template }).collect()
                }
                None => Vec::new(),
            };
        }
    }
    let model = printable(checkpoint.name());
    if sources.is_empty() {
        let advice = "take an instruction-tuned model";
        return Err(Error::Template(format!("{model} has no chat template; {advice}")));
    }

    // Of two templates with one name, the later one counts.
    let last_named = |name: &str| sources.iter().rfind(|source| source.name == name).cloned();
    let mut chosen: Vec<Source> = [DEFAULT, TOOL_USE].into_iter().filter_map(last_named).collect();
    for Source { template, .. } in &mut chosen {
        if template.trim().is_empty() {
            return Err(Error::Template(format!("the chat template of {model} is empty")));
        }
        if template.len() > MAX_SOURCE_BYTES {
            let bytes = template.len();
            return Err(Error::Template(format!(
                "the chat template has {bytes} bytes; the limit is {MAX_SOURCE_BYTES}"
            )));
        }
        // Jinja2 reads every kind of line end as a newline.
        *template = template.replace("\r\n", "\n").replace('\r', "\n");
    }
    Ok(chosen)
}

/// The names in the templates' code.
#[derive(Debug, Default)]
pub struct Names {
    /// The names that are read as variables somewhere.
    pub variables: HashSet<String>,
    /// The attribute names and string literals, in lower case: the keys that the templates look up and the words that
    /// they test for.
    pub words: HashSet<String>,
}

impl Names {
    pub fn of(sources: &[Source]) -> Self {
        let mut names = Self::default();
        // The fallback tool prompt reads a call by these keys.
        names.words.extend(["id", "type", "function", "name", "arguments"].map(String::from));
        for piece in sources.iter().flat_map(|source| lex(&source.template)) {
            let Piece::Tag(tag) = piece else { continue };
            let text_at = |index: Option<usize>| index.and_then(|index| tag.tokens.get(index)).map(|token| token.text);
            for (index, token) in tag.tokens.iter().enumerate() {
                let (previous, next) = (text_at(index.checked_sub(1)), text_at(Some(index + 1)));
                if token.is_string() {
                    names.words.insert(token.text.trim_matches(['"', '\'']).to_ascii_lowercase());
                } else if token.is_name() && previous == Some(".") {
                    names.words.insert(token.text.to_ascii_lowercase());
                } else if token.is_name() && previous != Some("|") && next != Some("=") {
                    names.variables.insert(token.text.into());
                }
            }
        }
        names
    }
}
