//! `warpweft prompt`

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use super::model::SourceArgs;
use super::output::harmless;
use super::{input, print, print_json};
use crate::chat::{Conversation, Template, Tokenizer};
use crate::{HubFiles, Result};

#[derive(Debug, clap::Args)]
pub struct PromptArgs {
    /// The JSON body of an OpenAI chat request
    #[arg(long, value_name = "FILE")]
    request: PathBuf,
    #[command(flatten)]
    source: SourceArgs,
}

pub async fn run(args: &PromptArgs, json: bool) -> Result<()> {
    let conversation = Conversation::from_openai(&input::json(&args.request)?)?;
    let checkpoint = args.source.checkpoint(HubFiles::Text).await?;
    let text = Template::load(&checkpoint).await?.render(&conversation)?;
    if !json {
        return print(if io::stdout().is_terminal() { harmless(&text) } else { text });
    }
    let ids = Tokenizer::load_if_present(&checkpoint).await?.map(|tokenizer| tokenizer.encode(&text)).transpose()?;
    print_json(&serde_json::json!({ "text": text, "ids": ids }))
}
