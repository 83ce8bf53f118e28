//! `warpweft logits`

use std::fs::File;
use std::io::{BufWriter, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use serde_json::json;

use super::progress::token_bar;
use super::{ModelArgs, input, print_json};
use crate::{Engine, Error, Event, Prompt, Request, Result};

#[derive(Debug, clap::Args)]
pub struct LogitsArgs {
    /// The prompt, as a JSON array of token ids
    #[arg(long, value_name = "FILE")]
    ids: PathBuf,
    /// The safetensors file to write, with `logits` as f32 [tokens, vocabulary]
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Tokens a step; 1 is the decode path [default: the engine's]
    #[arg(long, value_name = "N")]
    chunk: Option<NonZeroUsize>,
    #[command(flatten)]
    pub(super) model: ModelArgs,
}

pub async fn run(args: &LogitsArgs, json: bool) -> Result<()> {
    let (_, model) = args.model.preview().await?;
    let ids = input::ids(&args.ids, model.vocab_size)?;
    args.model.context_for(ids.len(), &model)?;
    let mut options = args.model.engine_options().await?;
    options.context.get_or_insert(ids.len());
    options.chunk = args.chunk.map_or(options.chunk, NonZeroUsize::get);
    let mut engine = args.model.load(&options).await?;

    let shape = [ids.len(), engine.vocab_size()];
    let mut file = BufWriter::new(File::create(&args.out).map_err(Error::io(&args.out))?);
    file.write_all(&safetensors_header(shape)).map_err(Error::io(&args.out))?;
    let bar = token_bar("computing logits", ids.len());
    for_each_position(&mut engine, &ids, |_, logits| {
        bar.inc(1);
        logits.iter().try_for_each(|logit| file.write_all(&logit.to_le_bytes())).map_err(Error::io(&args.out))
    })
    .await?;
    file.flush().map_err(Error::io(&args.out))?;
    drop(bar);
    if json { print_json(&json!({ "out": args.out.to_string_lossy(), "shape": shape })) } else { Ok(()) }
}

/// Reads `ids` on an idle engine, and hands over each position's logits in order, so that only a step's are held.
pub async fn for_each_position(
    engine: &mut Engine,
    ids: &[u32],
    mut visit: impl FnMut(usize, &[f32]) -> Result<()>,
) -> Result<()> {
    engine.submit(Request { adapter: engine.only_adapter(), ..Request::logits(Prompt::Ids(ids.to_vec())) })?;
    while !engine.is_idle() {
        for (_, event) in engine.next_events().await? {
            if let Event::Logits { position, logits } = event {
                visit(position, &logits)?;
            }
        }
    }
    Ok(())
}

/// The safetensors crate writes only a tensor that is wholly in memory, so the header is made here.
fn safetensors_header(shape: [usize; 2]) -> Vec<u8> {
    let data_bytes = shape[0] as u64 * shape[1] as u64 * size_of::<f32>() as u64;
    let header = json!({"logits": {"dtype": "F32", "shape": shape, "data_offsets": [0, data_bytes]}});
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    [&(header.len() as u64).to_le_bytes()[..], &header].concat()
}
