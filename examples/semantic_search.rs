//! Scores some notes by how near they are in meaning to a question.
//!
//!     cargo run --release --example semantic_search -- "What is our pet called?"

use warpweft::embedding::{EmbedOptions, Embedder};
use warpweft::{Checkpoint, EngineOptions, Gpu, GpuOptions, HubFiles};

const MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";
const NOTES: [&str; 3] = ["The boiler was serviced in March.", "The cat is Juniper.", "Taxes are due on Friday."];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let question = std::env::args().nth(1).unwrap_or("What is our pet called?".into());
    pollster::block_on(async {
        let gpu = Gpu::open(&GpuOptions::default()).await?;
        let checkpoint = Checkpoint::from_hub(MODEL, HubFiles::All, &mut |_| {}).await?;
        let mut embedder = Embedder::load(&gpu, &checkpoint, &EngineOptions::default(), &mut |_| {}).await?;

        let notes = embedder.embed(&NOTES, &EmbedOptions::default()).await?;
        let query = embedder.embed(&[question], &EmbedOptions::default()).await?.remove(0);
        for (note, vector) in NOTES.iter().zip(notes) {
            // This model's vectors have length 1, so their dot product is the cosine of their angle.
            let similarity: f32 = vector.iter().zip(&query).map(|(a, b)| a * b).sum();
            println!("{similarity:5.2}  {note}");
        }
        Ok(())
    })
}
