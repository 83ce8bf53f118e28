//! `warpweft prompt`

use std::path::PathBuf;

use super::source::SourceArgs;
use super::{input, print, print_json};
use crate::chat::{self, Conversation};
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
    let (text, ids) = chat::preview(&checkpoint, &conversation).await?;
    if !json {
        return print(text);
    }
    print_json(&serde_json::json!({ "text": text, "ids": ids }))
}
