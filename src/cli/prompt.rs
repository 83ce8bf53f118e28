//! `warpweft prompt`

use std::path::PathBuf;

use super::model::SourceArgs;
use super::{input, print, print_json};
use crate::chat::{Chat, Conversation, Template, Tokenizer};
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
        return print(text);
    }
    let mut ids = None;
    if Tokenizer::load_if_present(&checkpoint).await?.is_some() {
        // Encoding `text` would read the special tokens that a message spells out, which a chat does not.
        let chat = Chat::load(&checkpoint).await?;
        let (request, _) = chat.prepare(&conversation, &chat.settings())?;
        ids = Some(request.ids().to_vec());
    }
    print_json(&serde_json::json!({ "text": text, "ids": ids }))
}
