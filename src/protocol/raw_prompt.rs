//! Input that goes through no chat template, as completions and embeddings take it.

use serde::Deserialize;

#[derive(Debug, PartialEq, Deserialize)]
#[serde(untagged)]
pub enum RawPrompt {
    Text(String),
    Ids(Vec<u32>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it is not a prompt, expected a string, a list of token ids, or a list of either")]
pub enum Prompts {
    One(RawPrompt),
    Several(Vec<RawPrompt>),
}

impl Prompts {
    pub fn into_list(self) -> Vec<RawPrompt> {
        match self {
            Self::One(prompt) => vec![prompt],
            Self::Several(prompts) => prompts,
        }
    }
}
