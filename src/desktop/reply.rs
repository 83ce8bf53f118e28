//! One reply on its way from the model.

use std::sync::Arc;
use std::time::Instant;

use eframe::egui::Context;

use super::history::ConversationId;
use super::models::Loaded;
use super::task::{Reporter, Task};
use crate::chat::{self, ReplyEvent, Settings};
use crate::protocol::Update;
use crate::runtime::conversation::{Answer, Conversation, Ending};
use crate::runtime::speed::ReplyTimer;
use crate::runtime::worker::{Job, Worker};
use crate::{Error, FinishReason, RequestError, Result, Sampling};

/// A reply that is being generated. Dropping it stops the model.
pub struct Reply {
    pub conversation: ConversationId,
    /// The id of the turn that it answers.
    pub turn: String,
    /// When what had come of it was last saved.
    pub saved: Instant,
    task: Task<Ending, ReplyUpdate>,
}

/// What the generating thread tells the window.
enum ReplyUpdate {
    Started { prompt_tokens: usize, dropped_turns: usize },
    Token { events: Vec<ReplyEvent>, tokens_per_second: Option<f64> },
    Done { events: Vec<ReplyEvent>, cached_tokens: usize },
}

impl Reply {
    /// Answers `turn`, which is the conversation's last.
    pub fn start(window: &Context, model: &Loaded, id: ConversationId, saved: &mut Conversation, turn: String) -> Self {
        let (worker, context, messages) = (model.generator.worker.clone(), model.context, saved.for_model());
        let mut settings = saved.style().apply_to(model.chat.settings());
        settings.sampling.seed = Sampling::random_seed();
        if let Some(answer) = saved.answer_mut(&turn) {
            *answer = Answer { model: model.plan.source.name(), context, ..Answer::default() };
        }
        let chat = Arc::clone(&model.chat);
        let task = Task::spawn(window, async move |reporter| {
            generate(&worker, &chat, &messages, &settings, context, reporter).await
        });
        Self { conversation: id, turn, saved: Instant::now(), task }
    }

    /// Adds what has come to `answer`, and says whether that was all.
    pub fn write_to(&mut self, answer: &mut Answer) -> bool {
        let Some(outcome) = self.task.poll(|update| record(update, answer)) else { return false };
        answer.ending = outcome.unwrap_or_else(|error| match error {
            Error::Request(RequestError::ContextOverflow { .. }) => Ending::Refused,
            _ => Ending::Failed(error.to_string()),
        });
        true
    }
}

async fn generate(
    worker: &Worker,
    chat: &chat::Chat,
    messages: &chat::Conversation,
    settings: &Settings,
    context: usize,
    reporter: &Reporter<ReplyUpdate>,
) -> Result<Ending> {
    let fitted = chat.prepare_fitting(messages, settings, context)?;
    reporter
        .update(ReplyUpdate::Started { prompt_tokens: fitted.request.ids().len(), dropped_turns: fitted.dropped / 2 });
    let (sender, mut updates) = tokio::sync::mpsc::unbounded_channel();
    worker.submit(Job { request: fitted.request, decoder: fitted.decoder, index: 0, updates: sender, permit: None });
    let mut timer = ReplyTimer::start();
    let mut tokens = 0;
    loop {
        let update = tokio::select! {
            update = updates.recv() => update.ok_or_else(|| Error::Device("the engine has stopped".into()))?,
            () = reporter.cancellation() => return Ok(Ending::Stopped),
        };
        match update.1.map_err(|error| Error::Device(error.to_string()))? {
            Update::Prompt(_) => {}
            Update::Token { events, .. } => {
                tokens += 1;
                timer.record(tokens);
                reporter.update(ReplyUpdate::Token { events, tokens_per_second: timer.decode_rate() });
            }
            Update::Done { events, reply, cached_tokens } => {
                reporter.update(ReplyUpdate::Done { events, cached_tokens });
                let is_cut_short = reply.finish_reason == Some(FinishReason::Length);
                return Ok(if is_cut_short { Ending::CutShort } else { Ending::Complete });
            }
        }
    }
}

fn record(update: ReplyUpdate, answer: &mut Answer) {
    let events = match update {
        ReplyUpdate::Started { prompt_tokens, dropped_turns } => {
            answer.prompt_tokens = prompt_tokens;
            answer.dropped_turns = dropped_turns;
            Vec::new()
        }
        ReplyUpdate::Token { events, tokens_per_second } => {
            answer.tokens_per_second = tokens_per_second.map(|rate| rate as f32);
            answer.tokens += 1;
            events
        }
        ReplyUpdate::Done { events, cached_tokens } => {
            answer.cached_tokens = Some(cached_tokens);
            events
        }
    };
    for event in events {
        match event {
            ReplyEvent::Text(text) => answer.text += &text,
            ReplyEvent::Reasoning(text) => answer.reasoning += &text,
            _ => {}
        }
    }
}
