//! `warpweft logits`

use std::fs::{self, File};
use std::io::{BufWriter, IntoInnerError, Read, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::progress::token_bar;
use super::{ModelArgs, input, print_json, signals};
use crate::atomic::{self, AtomicFile};
use crate::weights::gguf_part_names;
use crate::{Engine, Error, Event, Prompt, Request, RequestId, Result};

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
    refuse_to_replace_an_input(args)?;

    // The output is opened first, so that a bad path is reported before the weights are loaded.
    let write_error = |cause| Error::io(&args.out)(cause);
    signals::remove_drafts_when_interrupted();
    let destination = atomic::follow_links(&args.out).map_err(write_error)?;
    atomic::clear_abandoned_drafts(destination.parent().unwrap_or(&destination), &destination);
    let mut file = BufWriter::new(AtomicFile::create(&args.out).map_err(write_error)?);

    let mut engine = args.model.load(&options).await?;
    let shape = [ids.len(), engine.vocab_size()];
    file.write_all(&safetensors_header(shape)).map_err(write_error)?;
    let bar = token_bar("computing logits", ids.len());
    let mut positions = PromptLogits::start(&mut engine, &ids)?;
    while let Some(logits) = positions.next().await? {
        bar.inc(1);
        logits.iter().try_for_each(|logit| file.write_all(&logit.to_le_bytes())).map_err(write_error)?;
    }
    drop(bar);
    file.into_inner().map_err(IntoInnerError::into_error).and_then(AtomicFile::commit).map_err(write_error)?;
    if json { print_json(&json!({ "out": args.out.to_string_lossy(), "shape": shape })) } else { Ok(()) }
}

/// Fails if `--out` is the prompt's file or one in a model's folder, by whatever path or link. Earlier logits may be
/// kept in that folder, and may be replaced.
fn refuse_to_replace_an_input(args: &LogitsArgs) -> Result<()> {
    let mut inputs = vec![args.ids.clone()];
    for folder in args.model.folders() {
        inputs.extend(fs::read_dir(&folder).into_iter().flatten().flatten().map(|entry| entry.path()));
        // A GGUF file stands for itself and its other parts.
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        inputs.extend(gguf_part_names(&name).into_iter().map(|part| folder.with_file_name(part)));
        // Even where there is no such file, a new one would be loaded in place of the model's shards.
        inputs.push(folder.join("model.safetensors"));
    }
    let Some(out) = real_path(&args.out) else { return Ok(()) };
    if inputs.iter().any(|input| real_path(input).as_ref() == Some(&out)) && !is_replaceable(&out) {
        let path = args.out.display();
        return Err(Error::request(format!("{path} is the prompt or one of the model's files; give another --out")));
    }
    Ok(())
}

/// Returns the one name of the file at `path`, which need not exist, without any link or `..` in it.
fn real_path(path: &Path) -> Option<PathBuf> {
    let path = atomic::follow_links(path).ok()?;
    path.canonicalize().ok().or_else(|| Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?)))
}

/// Whether the file is a device or a pipe, is empty, or has a header as [`safetensors_header`] writes it.
fn is_replaceable(path: &Path) -> bool {
    const LONGEST_HEADER_BYTES: u64 = 256;
    if path.exists() && !path.is_file() {
        return true;
    }
    let mut start = Vec::new();
    if File::open(path).and_then(|file| file.take(LONGEST_HEADER_BYTES).read_to_end(&mut start)).is_err() {
        return false;
    }
    let Some(header) = start.get(size_of::<u64>()..) else { return start.is_empty() };
    let header = serde_json::Deserializer::from_slice(header).into_iter::<Map<String, Value>>().next();
    matches!(header, Some(Ok(tensors)) if tensors.keys().eq(["logits"]))
}

/// The logits at each position of a prompt, in order. They are computed as they are asked for, so that only a step's
/// are held.
pub struct PromptLogits<'a> {
    engine: &'a mut Engine,
    events: std::vec::IntoIter<(RequestId, Event)>,
}

impl<'a> PromptLogits<'a> {
    /// Starts to prefill `ids` on an idle engine.
    pub fn start(engine: &'a mut Engine, ids: &[u32]) -> Result<Self> {
        engine.submit(Request { adapter: engine.only_adapter(), ..Request::logits(Prompt::Ids(ids.to_vec())) })?;
        Ok(Self { engine, events: Vec::new().into_iter() })
    }

    /// Returns the next position's logits. Once it has returned `None`, the engine is idle again.
    pub async fn next(&mut self) -> Result<Option<Vec<f32>>> {
        loop {
            match self.events.next() {
                Some((_, Event::Logits { logits, .. })) => return Ok(Some(logits)),
                Some(_) => {}
                None if self.engine.is_idle() => return Ok(None),
                None => self.events = self.engine.next_events().await?.into_iter(),
            }
        }
    }
}

/// The safetensors crate writes only a tensor that is wholly in memory, so the header is made here.
fn safetensors_header(shape: [usize; 2]) -> Vec<u8> {
    let data_bytes = shape[0] as u64 * shape[1] as u64 * size_of::<f32>() as u64;
    let header = json!({"logits": {"dtype": "F32", "shape": shape, "data_offsets": [0, data_bytes]}});
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    [&(header.len() as u64).to_le_bytes()[..], &header].concat()
}
