//! `warpweft run`

mod chat_file;
mod editor;
mod interactive;
mod printer;
mod settings;

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use clap::error::ErrorKind;
use printer::Printer;
use settings::SettingsArgs;

use super::output::note;
use super::{ModelArgs, input, job, print_json};
use crate::chat::{Chat, Conversation, Message, Reply, ReplyDecoder, ReplyStream, Role, Settings, Tokenizer};
use crate::runtime::speed::ReplyTimer;
use crate::runtime::store::Store;
use crate::runtime::text_file;
use crate::weights::HubAddress;
use crate::{Checkpoint, Error, FinishReason, Inspection, Precompile, Request, Result};

#[derive(Debug, clap::Args)]
pub struct RunArgs {
    /// The model, in place of --model. A single argument that does not look like a model's name is the prompt
    #[arg(value_name = "MODEL")]
    first: Option<String>,
    /// What to ask. Piped input is added to it; with neither, chats in the terminal
    prompt: Option<String>,
    /// A system message
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["raw", "ids"])]
    system: Option<String>,
    /// Continue the prompt as plain text, without the chat template
    #[arg(long)]
    raw: bool,
    /// Take the prompt from a JSON array of token ids; needs no tokenizer
    #[arg(long, value_name = "FILE")]
    ids: Option<PathBuf>,
    #[command(flatten)]
    settings: SettingsArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub async fn run_in_job(mut args: RunArgs, json: bool) -> Result<()> {
    let has_model = args.model.source.model.is_some();
    match args.first.take() {
        Some(first) if !has_model && names_a_model(&first) => args.model.source.model = Some(first),
        Some(_) if args.prompt.is_some() => bad_usage("the prompt must be one argument; put it in quotes"),
        first => args.prompt = first,
    }
    if args.prompt.is_some() && args.ids.is_some() {
        bad_usage("--ids takes the place of a prompt");
    }
    args.model.in_job(run(&args, json)).await
}

/// Whether an argument is meant as a model, which need not exist, and not as a prompt.
fn names_a_model(argument: &str) -> bool {
    let path = Path::new(argument);
    if path.exists() {
        return path.is_dir() || path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"));
    }
    if HubAddress::is_page(argument) {
        let endpoint = std::env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        return HubAddress::parse(argument, endpoint.trim_end_matches('/')).is_ok();
    }
    let is_name_like = argument.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-/:@+\\~".contains(&byte));
    let has_parts = argument.trim_matches(':').contains(['/', ':']);
    let is_known = || Store::from_environment().is_ok_and(|store| store.resolve(argument).is_some());
    !argument.contains(char::is_whitespace)
        && (argument.ends_with(".gguf") || (is_name_like && (has_parts || is_known())))
}

fn bad_usage(message: &str) -> ! {
    clap::Error::raw(ErrorKind::ArgumentConflict, format!("{message}\n")).exit()
}

async fn run(args: &RunArgs, json: bool) -> Result<()> {
    if args.prompt.is_none() && args.ids.is_none() && io::stdin().is_terminal() {
        if json || args.raw {
            bad_usage("--json and --raw need a prompt");
        }
        return interactive::chat(args).await;
    }
    let PreparedPrompt { request, decoder, has_text, model } = PreparedPrompt::new(args).await?;
    let prompt_tokens = request.ids().len();
    let longest = args.model.context_for(prompt_tokens, &model)?;
    let mut options = args.model.engine_options().await?;
    // A context that is cut to what fits suits an open-ended reply; a bounded one needs only its own length.
    let needed = prompt_tokens.saturating_add(request.max_tokens);
    if options.context.is_none() && needed <= longest {
        options.context = Some(needed);
    }
    options.precompile = Precompile::OnePrompt(prompt_tokens);
    let mut engine = args.model.load(&options).await?;

    let context = engine.context();
    let request = Request { adapter: engine.only_adapter(), ..request };
    let mut stream = ReplyStream::start(&mut engine, request, decoder)?;
    let mut printer = (!json).then(|| Printer::new(has_text));
    let speed = stream_reply(&mut stream, prompt_tokens, printer.as_mut(), || false).await?;
    let reply = stream.reply().clone();
    drop(stream);
    if args.filled_the_context(&reply) {
        log::warn!("the reply was cut short because the context of {context} tokens is full");
    }
    if !json {
        return Ok(());
    }
    print_json(&serde_json::json!({
        "text": reply.text,
        "reasoning": reply.reasoning,
        "ids": reply.ids,
        "prompt_tokens": prompt_tokens,
        "finish_reason": if reply.finish_reason == Some(FinishReason::Stop) { "stop" } else { "length" },
        "prefill_tps": speed.prefill,
        "decode_tps": speed.decode,
        "drafted": engine.occupancy().drafted,
        "accepted": engine.occupancy().accepted,
    }))
}

/// All that one reply needs but the engine, so that bad input is refused before the weights load.
struct PreparedPrompt {
    request: Request,
    decoder: ReplyDecoder,
    /// Whether there is a tokenizer.
    has_text: bool,
    model: Inspection,
}

impl PreparedPrompt {
    async fn new(args: &RunArgs) -> Result<Self> {
        if let Some(path) = &args.ids {
            let (checkpoint, model) = args.model.preview().await?;
            let ids = input::ids(path, model.vocab_size)?;
            let tokenizer = Tokenizer::load_if_present(&checkpoint).await?;
            return Self::continuation(args, &checkpoint, model, tokenizer.as_ref(), ids).await;
        }
        let text = args.prompt_text()?;
        let (checkpoint, model) = args.model.preview().await?;
        if args.raw {
            let tokenizer = Tokenizer::load(&checkpoint).await?;
            let ids = tokenizer.encode_document(&text)?;
            return Self::continuation(args, &checkpoint, model, Some(&tokenizer), ids).await;
        }
        let chat = load_chat(&checkpoint).await?;
        let system = args.system.iter().map(|text| Message::new(Role::System, text));
        let conversation = Conversation::new(system.chain([Message::new(Role::User, text)]).collect());
        let (request, decoder) = chat.prepare(&conversation, &args.settings.apply_to(chat.settings())?)?;
        Ok(Self { request, decoder, has_text: true, model })
    }

    async fn continuation(
        args: &RunArgs,
        checkpoint: &Checkpoint,
        model: Inspection,
        tokenizer: Option<&Tokenizer>,
        ids: Vec<u32>,
    ) -> Result<Self> {
        let settings = args.settings.apply_to(Settings::load_for_continuation(checkpoint, tokenizer).await?)?;
        let decoder = ReplyDecoder::for_continuation(tokenizer, &ids, &settings)?;
        Ok(Self { request: settings.request(ids)?, decoder, has_text: tokenizer.is_some(), model })
    }
}

impl RunArgs {
    /// Returns the argument, then a blank line, then what is piped in.
    fn prompt_text(&self) -> Result<String> {
        let stdin = io::stdin();
        // `mpirun` passes a terminal on as a pipe, which would never end.
        let is_left_alone = self.prompt.is_some() && job::is_split_over_ranks();
        if is_left_alone {
            note("under MPI, standard input is not added to a prompt that is given as an argument");
        }
        let piped = if stdin.is_terminal() || is_left_alone {
            String::new()
        } else {
            text_file::read_from(stdin, Path::new("standard input"))?
        };
        // A last newline is an accident of `echo` in a message, but matters in a text to continue.
        let piped = if self.raw { &piped } else { piped.trim_end_matches('\n') };
        let parts = [self.prompt.as_deref().unwrap_or_default(), piped];
        let text = parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n");
        if text.trim().is_empty() {
            return Err(Error::request("the prompt is empty; give one as an argument or on standard input"));
        }
        Ok(text)
    }

    fn filled_the_context(&self, reply: &Reply) -> bool {
        reply.finish_reason == Some(FinishReason::Length) && Some(reply.ids.len()) != self.settings.max_tokens
    }
}

/// Loads the checkpoint's text side. If its chat template is missing or broken, the error points to `--raw`.
async fn load_chat(checkpoint: &Checkpoint) -> Result<Chat> {
    Chat::load(checkpoint).await.map_err(|error| match error {
        Error::Template(message) => Error::Template(format!("{message}; run --raw needs no template")),
        other => other,
    })
}

/// A reply's speed in tokens a second. A rate is 0 if its phase had no tokens.
struct Speed {
    prefill: f64,
    decode: f64,
}

/// Runs `stream` until it is done or `interrupted`, and shows it if there is a printer.
async fn stream_reply(
    stream: &mut ReplyStream<'_>,
    prompt_tokens: usize,
    mut printer: Option<&mut Printer>,
    interrupted: impl Fn() -> bool,
) -> Result<Speed> {
    let mut timer = ReplyTimer::start();
    while !interrupted() {
        let Some(events) = stream.next_events().await? else { break };
        let ids = &stream.reply().ids;
        timer.record(ids.len());
        if let Some(printer) = &mut printer {
            printer.show(&events, ids)?;
        }
    }
    if let Some(printer) = printer {
        printer.end()?;
    }
    let computed_tokens = prompt_tokens - stream.cached_tokens().unwrap_or(0);
    Ok(Speed {
        prefill: timer.prefill_rate(computed_tokens).unwrap_or(0.0),
        decode: timer.decode_rate().unwrap_or(0.0),
    })
}

#[cfg(test)]
mod tests {
    use super::names_a_model;

    #[test]
    fn a_name_is_told_from_a_prompt() {
        for name in [
            "a/b",
            "a/b@refs/pr/1:Q4_K_M",
            "smollm2-135m",
            "llama3.2:3b",
            "./gone",
            "m.gguf",
            "https://hf.co/a/b?c=d",
            "tests",
        ] {
            assert!(names_a_model(name), "{name}");
        }
        for prompt in [
            "Hi",
            "Why?",
            "Explain TCP/IP",
            "TCP/IP?",
            "Summary:",
            "Qwen3 0.6B",
            "https://example.com",
            "README.md",
            "",
        ] {
            assert!(!names_a_model(prompt), "{prompt}");
        }
    }
}
