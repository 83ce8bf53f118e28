//! Streams the answer to one question.
//!
//!     cargo run --release --example chat -- "Why is the sky blue?"

use std::io::Write;

use warpweft::chat::{Chat, Conversation, Message, ReplyEvent, ReplyStream, Role};
use warpweft::{Checkpoint, Engine, EngineOptions, Gpu, GpuOptions, HubFiles};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let question = std::env::args().nth(1).unwrap_or("What is the capital of France?".into());
    pollster::block_on(async {
        let gpu = Gpu::open(&GpuOptions::default()).await?;
        let checkpoint = Checkpoint::from_hub(MODEL, HubFiles::All, &mut |_| {}).await?;
        let mut engine = Engine::load(&gpu, &checkpoint, &EngineOptions::default(), &mut |_| {}).await?;
        let chat = Chat::load(&checkpoint).await?;

        let mut settings = chat.settings();
        settings.max_tokens = Some(200);
        let conversation = Conversation::new(vec![Message::new(Role::User, question)]);
        let (request, decoder) = chat.prepare(&conversation, &settings)?;

        let mut stream = ReplyStream::start(&mut engine, request, decoder)?;
        while let Some(events) = stream.next_events().await? {
            for event in events {
                if let ReplyEvent::Text(text) = event {
                    print!("{text}");
                    std::io::stdout().flush()?;
                }
            }
        }
        println!();
        Ok(())
    })
}
