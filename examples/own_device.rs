//! Answers two questions at once on the application's own wgpu device, from a frame loop that never waits for the GPU.
//!
//!     cargo run --release --example own_device

use std::collections::HashMap;
use std::time::Duration;

use warpweft::chat::{Chat, Conversation, Message, Role};
use warpweft::{Checkpoint, Engine, EngineOptions, Event, Gpu, HubFiles, wgpu};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (mut engine, chat) = pollster::block_on(load())?;
    let mut settings = chat.settings();
    settings.max_tokens = Some(16);

    let mut decoders = HashMap::new();
    for question in ["What is the capital of France?", "What colour is grass?"] {
        let conversation = Conversation::new(vec![Message::new(Role::User, question)]);
        let (request, decoder) = chat.prepare(&conversation, &settings)?;
        decoders.insert(engine.submit(request)?, decoder);
    }

    let mut frames = 0;
    while !engine.is_idle() {
        for (request, event) in engine.step()? {
            let Some(decoder) = decoders.get_mut(&request) else { continue };
            match event {
                Event::Token { id, .. } => decoder.push(id)?,
                Event::Finished { reason, .. } => decoder.finish(reason)?,
                _ => continue,
            };
            if decoder.is_done() {
                println!("frame {frames}: {}", decoder.reply().text);
                // After a stop string the engine would go on.
                engine.cancel(request);
                decoders.remove(&request);
            }
        }
        // An application draws its frame here.
        std::thread::sleep(Duration::from_millis(16));
        frames += 1;
    }
    Ok(())
}

async fn load() -> Result<(Engine, Chat), Box<dyn std::error::Error>> {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    let adapter = instance.request_adapter(&wgpu::RequestAdapterOptions::default()).await?;
    // The descriptor asks for what the fast kernels use. Add the application's own features and limits to it.
    let (device, queue) = adapter.request_device(&Gpu::device_descriptor(&adapter)).await?;
    let gpu = Gpu::from_device(&adapter, device, queue);

    let checkpoint = Checkpoint::from_hub(MODEL, HubFiles::All, &mut |_| {}).await?;
    let mut options = EngineOptions::default();
    options.context = Some(256);
    options.max_sequences = 2;
    // Small steps leave the GPU free for drawing in between.
    options.chunk = 32;
    Ok((Engine::load(&gpu, &checkpoint, &options, &mut |_| {}).await?, Chat::load(&checkpoint).await?))
}
