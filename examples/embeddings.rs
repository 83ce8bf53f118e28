//! Starts from vectors in place of token ids, as a soft prompt or the output of an image encoder would.
//!
//!     cargo run --release --example embeddings -- tests/fixtures/llama

use warpweft::{Checkpoint, Engine, EngineOptions, Event, Gpu, GpuOptions, Prompt, Request};

const POSITIONS: usize = 4;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = std::env::args().nth(1).ok_or("give a checkpoint folder")?;
    pollster::block_on(async {
        let gpu = Gpu::open(&GpuOptions::default()).await?;
        let checkpoint = Checkpoint::open(folder).await?;
        let mut options = EngineOptions::default();
        options.context = Some(64);
        let mut engine = Engine::load(&gpu, &checkpoint, &options, &mut |_| {}).await?;

        // [positions, hidden size]: each row stands where a row of the embedding table would.
        let rows = (0..POSITIONS * engine.hidden_size()).map(|index| (index as f32).sin()).collect();
        engine.submit(Request::generate(Prompt::Embeddings(rows), 8))?;
        while !engine.is_idle() {
            for (_, event) in engine.next_events().await? {
                if let Event::Token { id, .. } = event {
                    println!("token {id}");
                }
            }
        }
        Ok(())
    })
}
