//! The chat in a terminal. Each turn sends the whole conversation, and the prefix cache holds the earlier turns.

use std::sync::atomic::{AtomicBool, Ordering};

use super::editor::{Editor, Input, terminal_error};
use super::printer::{Printer, dim};
use super::{RunArgs, chat_file, load_chat, stream_reply};
use crate::chat::fitting::Fitted;
use crate::chat::{Chat, ReplyStream, Settings};
use crate::cli::advice::with_advice;
use crate::cli::output::note;
use crate::runtime::conversation::{Answer, Conversation, Ending, Question, Style, now};
use crate::{Engine, Error, FinishReason, RequestError, Result};

const HELP: &str = "\
/system [TEXT]   show or set the system prompt; /system off removes it
/think on|off    let the model reason first, or not
/retry           answer the last message again
/clear           start a new conversation
/save [FILE]     save the conversation; with no file, to the desktop app's list
/load FILE       go on with one that was saved here, in the desktop app or on the web page
/exit            leave, as Ctrl-D does
Ctrl-C stops a reply. For several lines, paste them, press Alt+Enter, or put them between two \"\"\".";

/// Ctrl-C sets this during a reply. While a line is edited, the editor sees the key instead.
static INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub async fn chat(args: &RunArgs) -> Result<()> {
    let (checkpoint, _) = args.model.preview().await?;
    let chat = load_chat(&checkpoint).await?;
    let settings = args.settings.apply_to(chat.settings())?;
    let mut options = args.model.engine_options().await?;
    options.precompile = crate::Precompile::Auto;
    let engine = args.model.load(&options).await?;
    let style = Style { system_prompt: args.system.clone().unwrap_or_default(), ..Style::default() };
    let conversation = Conversation::new(style, now());
    let mut session = Session { args, model: checkpoint.name(), chat, settings, engine, conversation };

    let mut editor = Editor::new()?;
    ctrlc::set_handler(|| INTERRUPTED.store(true, Ordering::Relaxed)).map_err(terminal_error)?;
    let context = session.engine.context();
    note(format_args!(
        "{}, with a context of {context} tokens. /help lists the commands, and Ctrl-D leaves.",
        session.model
    ));
    loop {
        let outcome = match editor.read()? {
            Input::End => return Ok(()),
            Input::Command(word, _) if ["/exit", "/quit", "/bye"].contains(&&*word) => return Ok(()),
            Input::Interrupted => session.obey("/help", "").await,
            Input::Command(word, rest) => session.obey(&word, &rest).await,
            Input::Message(text) if text.trim().is_empty() => Ok(()),
            Input::Message(text) => session.answer(Question { text, files: Vec::new() }, None).await,
        };
        match outcome {
            Err(error @ (Error::Request(_) | Error::Template(_))) => {
                note(format_args!("error: {}", with_advice(&error)))
            }
            other => other?,
        }
    }
}

struct Session<'a> {
    args: &'a RunArgs,
    model: &'a str,
    chat: Chat,
    settings: Settings,
    engine: Engine,
    conversation: Conversation,
}

impl Session<'_> {
    async fn obey(&mut self, command: &str, argument: &str) -> Result<()> {
        // A file that cannot be read or written does not end the chat.
        let refusal = |error: Error| Error::request(error.to_string());
        let mut style = self.conversation.style().clone();
        match (command, argument) {
            ("/help" | "/?", _) => note(HELP),
            ("/system", "") if style.system_prompt.is_empty() => note("There is no system prompt."),
            ("/system", "") => note(&style.system_prompt),
            ("/system", text) => {
                style.system_prompt = if text == "off" { String::new() } else { text.into() };
                self.conversation.set_style(style, now());
                note(if text == "off" { "The system prompt is removed." } else { "The system prompt is set." });
            }
            ("/think", _) if !self.chat.template().can_reason() => note("This model does not reason."),
            ("/think", "on" | "off" | "") => {
                style.reasons = if argument.is_empty() { !style.reasons } else { argument == "on" };
                note(if style.reasons { "Reasoning is on." } else { "Reasoning is off." });
                self.conversation.set_style(style, now());
            }
            ("/retry", "") => {
                let last =
                    self.conversation.last_turn().cloned().ok_or_else(|| Error::request("there is no message yet"))?;
                return self.answer(last.question, Some(&last.id)).await;
            }
            ("/clear", "") => {
                self.conversation = Conversation::new(style, now());
                note("This is a new conversation.");
            }
            ("/save", _) if self.conversation.is_blank() => return Err(Error::request("there is no message yet")),
            ("/save", name) => {
                note(format_args!(
                    "Saved as {}.",
                    chat_file::save(&self.conversation, name).map_err(refusal)?.display()
                ));
            }
            ("/load", name) => {
                self.conversation = chat_file::load(name).map_err(refusal)?;
                for turn in self.conversation.branch() {
                    dim(&format!("> {}\n{}\n\n", turn.question.text.trim_end(), turn.answer.text.trim_end()));
                }
                note(format_args!("Loaded {:?}.", self.conversation.title()));
            }
            _ => {
                let advice = "/help lists the commands. To send it as a message, put it between two \"\"\"";
                return Err(Error::request(format!(
                    "{} is not a command; {advice}",
                    format!("{command} {argument}").trim()
                )));
            }
        }
        Ok(())
    }

    /// Streams the reply to `question`. The turn joins the conversation only if some of the reply came.
    async fn answer(&mut self, question: Question, instead_of: Option<&str>) -> Result<()> {
        self.settings.sampling.seed = self.settings.sampling.seed.wrapping_add(1);
        let (settings, context) = (self.conversation.style().apply_to(self.settings.clone()), self.engine.context());
        let messages = self.conversation.for_model_with(&question, instead_of);
        let Fitted { mut request, decoder, dropped } = match self.chat.prepare_fitting(&messages, &settings, context) {
            Err(Error::Request(RequestError::ContextOverflow { .. })) => {
                let problem = format!("this message alone fills the context of {context} tokens, so it was not sent");
                return Err(Error::request(format!("{problem}; shorten it, or raise --context")));
            }
            other => other?,
        };
        request.adapter = self.engine.only_adapter();
        let (prompt_tokens, dropped_turns) = (request.ids().len(), dropped / 2);
        match dropped_turns {
            0 => {}
            1 => dim("[the context is full, so the model no longer sees the oldest turn]\n"),
            turns => dim(&format!("[the context is full, so the model no longer sees the {turns} oldest turns]\n")),
        }

        INTERRUPTED.store(false, Ordering::Relaxed);
        let mut stream = ReplyStream::start(&mut self.engine, request, decoder)?;
        let interrupted = || INTERRUPTED.load(Ordering::Relaxed);
        let speed = stream_reply(&mut stream, prompt_tokens, Some(&mut Printer::new(true)), interrupted).await?;
        let (reply, cached_tokens) = (stream.reply().clone(), stream.cached_tokens());
        if reply.ids.is_empty() {
            dim("[stopped before any reply; the message was not kept]\n\n");
            return Ok(());
        }

        let used = (prompt_tokens + reply.ids.len()).min(context);
        let stopped = if reply.finish_reason.is_none() { "stopped; " } else { "" };
        let cached = cached_tokens.map(|tokens| format!(", {tokens} from the cache")).unwrap_or_default();
        dim(&format!("[{stopped}{:.1} tokens/s; {used} of {context} tokens used{cached}]\n\n", speed.decode));
        if self.args.filled_the_context(&reply) {
            log::warn!("the reply was cut short because the context is full");
        }
        let ending = match reply.finish_reason {
            None => Ending::Stopped,
            Some(FinishReason::Length) => Ending::CutShort,
            Some(FinishReason::Stop) => Ending::Complete,
        };
        let id = self.conversation.ask(question, instead_of, now());
        *self.conversation.answer_mut(&id).expect("the turn was just added") = Answer {
            model: self.model.into(),
            tokens: reply.ids.len(),
            reasoning: reply.reasoning,
            text: reply.text,
            ending,
            dropped_turns,
            prompt_tokens,
            cached_tokens,
            tokens_per_second: Some(speed.decode as f32).filter(|rate| *rate > 0.0),
            context,
        };
        Ok(())
    }
}
