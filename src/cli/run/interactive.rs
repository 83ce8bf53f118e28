//! The chat in a terminal. Each turn sends the whole conversation, and the prefix cache holds the earlier turns.

use std::sync::atomic::{AtomicBool, Ordering};

use rustyline::config::Behavior;
use rustyline::error::ReadlineError;
use rustyline::{Config, DefaultEditor};

use super::printer::{Printer, dim};
use super::{RunArgs, load_chat, stream_reply};
use crate::chat::{Chat, Conversation, Message, ReplyStream, Role, Settings};
use crate::cli::advice::with_advice;
use crate::cli::output::note;
use crate::{Engine, Error, Result};

const HELP: &str = "Ctrl-C stops a reply, /clear starts a new conversation, Ctrl-D or /exit leaves.";

/// Ctrl-C sets this during a reply. While a line is edited, the editor sees the key instead.
static INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub async fn chat(args: &RunArgs) -> Result<()> {
    let (checkpoint, _) = args.model.preview().await?;
    let chat = load_chat(&checkpoint).await?;
    let settings = args.settings.apply_to(chat.settings())?;
    let mut options = args.model.engine_options().await?;
    options.precompile = crate::Precompile::Auto;
    let engine = args.model.load(&options).await?;
    let mut session = Session { args, chat, settings, engine, conversation: args.empty_conversation() };

    let config = Config::builder().auto_add_history(true).behavior(Behavior::PreferTerm).build();
    let mut editor = DefaultEditor::with_config(config).map_err(terminal_error)?;
    ctrlc::set_handler(|| INTERRUPTED.store(true, Ordering::Relaxed)).map_err(terminal_error)?;
    note(format_args!("{}, with a context of {} tokens.\n{HELP}", checkpoint.name(), session.engine.context()));
    loop {
        let line = match editor.readline("> ") {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => "/help".into(),
            Err(ReadlineError::Eof) => return Ok(()),
            Err(cause) => return Err(terminal_error(cause)),
        };
        match line.trim() {
            "" => {}
            "/exit" => return Ok(()),
            "/help" => note(HELP),
            "/clear" => {
                session.conversation = args.empty_conversation();
                note("This is a new conversation.");
            }
            _ => match session.answer(&line).await {
                Err(error @ (Error::Request(_) | Error::Template(_))) => {
                    note(format_args!("error: {}", with_advice(&error)))
                }
                other => other?,
            },
        }
    }
}

struct Session<'a> {
    args: &'a RunArgs,
    chat: Chat,
    settings: Settings,
    engine: Engine,
    conversation: Conversation,
}

impl Session<'_> {
    /// Streams the reply to `text`. The turn joins the conversation only if some of the reply came.
    async fn answer(&mut self, text: &str) -> Result<()> {
        let mut conversation = self.conversation.clone();
        conversation.messages.push(Message::new(Role::User, text));
        self.settings.sampling.seed = self.settings.sampling.seed.wrapping_add(1);
        let (mut request, decoder) = self.chat.prepare(&conversation, &self.settings)?;
        request.adapter = self.engine.only_adapter();
        let (prompt_tokens, context) = (request.ids().len(), self.engine.context());
        if prompt_tokens >= context {
            return Err(Error::request(format!(
                "with this message the conversation has {prompt_tokens} tokens and the context holds {context}, so it \
                 was not sent; shorten it, or start again with /clear"
            )));
        }

        INTERRUPTED.store(false, Ordering::Relaxed);
        let mut stream = ReplyStream::start(&mut self.engine, request, decoder)?;
        let interrupted = || INTERRUPTED.load(Ordering::Relaxed);
        let speed = stream_reply(&mut stream, prompt_tokens, Some(&mut Printer::new(true)), interrupted).await?;
        let reply = stream.reply().clone();
        if reply.ids.is_empty() {
            dim("[stopped before any reply; the message was not kept]\n\n");
            return Ok(());
        }

        let used = (prompt_tokens + reply.ids.len()).min(context);
        let stopped = if reply.finish_reason.is_none() { "stopped; " } else { "" };
        let cached = stream.cached_tokens().map(|tokens| format!(", {tokens} from the cache")).unwrap_or_default();
        dim(&format!("[{stopped}{:.1} tokens/s; {used} of {context} tokens used{cached}]\n\n", speed.decode));
        if self.args.filled_the_context(&reply) {
            log::warn!("the reply was cut short because the context is full; start again with /clear");
        }
        conversation.messages.push(reply.into());
        self.conversation = conversation;
        Ok(())
    }
}

fn terminal_error(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::io("the terminal")(std::io::Error::other(cause))
}
