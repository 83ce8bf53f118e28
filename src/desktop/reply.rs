//! One reply on its way from the model.

use std::sync::Arc;
use std::time::{Duration, Instant};

use eframe::egui::Context;

use super::conversation::{Answer, Conversation, Ending};
use super::history::ConversationId;
use super::models::Loaded;
use super::task::{Reporter, Task};
use crate::chat::{self, ReplyEvent, Settings};
use crate::protocol::Update;
use crate::runtime::worker::{Job, Worker};
use crate::{Error, FinishReason, Result};

/// Dropping it stops the model.
pub struct Reply {
    pub conversation: ConversationId,
    /// The index of the turn that it answers.
    pub turn: usize,
    task: Task<Ending, News>,
}

enum News {
    Started { prompt_tokens: usize, dropped_turns: usize },
    Token { events: Vec<ReplyEvent>, since_first: Duration },
    Done { events: Vec<ReplyEvent>, cached_tokens: usize },
}

impl Reply {
    /// Answers `turn`, which is the conversation's last.
    pub fn start(window: &Context, model: &Loaded, id: ConversationId, saved: &mut Conversation, turn: usize) -> Self {
        let (worker, context, messages) = (model.worker.clone(), model.context, saved.for_model());
        let mut settings = model.chat.settings();
        settings.sampling = saved.style.sampling.unwrap_or_else(|| model.recommended_sampling()).sampling();
        settings.max_tokens = saved.style.max_tokens;
        saved.turns[turn].answer = Answer { model: model.plan.source.name(), context, ..Answer::default() };
        let chat = Arc::clone(&model.chat);
        let task = Task::spawn(window, async move |reporter| {
            generate(&worker, &chat, &messages, &settings, context, reporter).await
        });
        Self { conversation: id, turn, task }
    }

    /// Adds what has come to `answer`, and says whether that was all.
    pub fn write_to(&mut self, answer: &mut Answer) -> bool {
        let Some(outcome) = self.task.poll(|news| record(news, answer)) else { return false };
        answer.ending = outcome.unwrap_or_else(|error| Ending::Failed(error.to_string()));
        true
    }
}

async fn generate(
    worker: &Worker,
    chat: &chat::Chat,
    messages: &chat::Conversation,
    settings: &Settings,
    context: usize,
    reporter: &Reporter<News>,
) -> Result<Ending> {
    let fitted = chat.prepare_fitting(messages, settings, context)?;
    reporter.update(News::Started { prompt_tokens: fitted.request.ids().len(), dropped_turns: fitted.dropped / 2 });
    let (sender, mut updates) = tokio::sync::mpsc::unbounded_channel();
    worker.submit(Job { request: fitted.request, decoder: fitted.decoder, index: 0, updates: sender, permit: None });
    let mut first_token = None;
    loop {
        let update = tokio::select! {
            update = updates.recv() => update.ok_or_else(|| Error::Device("the engine has stopped".into()))?,
            () = reporter.cancellation() => return Ok(Ending::Stopped),
        };
        match update.1.map_err(|error| Error::Device(error.to_string()))? {
            Update::Prompt(_) => {}
            Update::Token { events, .. } => {
                let since_first = first_token.get_or_insert_with(Instant::now).elapsed();
                reporter.update(News::Token { events, since_first });
            }
            Update::Done { events, reply, cached_tokens } => {
                reporter.update(News::Done { events, cached_tokens });
                let is_cut_short = reply.finish_reason == Some(FinishReason::Length);
                return Ok(if is_cut_short { Ending::CutShort } else { Ending::Complete });
            }
        }
    }
}

fn record(news: News, answer: &mut Answer) {
    let events = match news {
        News::Started { prompt_tokens, dropped_turns } => {
            (answer.prompt_tokens, answer.dropped_turns) = (prompt_tokens, dropped_turns);
            Vec::new()
        }
        News::Token { events, since_first } => {
            // The first token's time goes to reading the prompt.
            let speed = answer.tokens as f32 / since_first.as_secs_f32();
            answer.tokens_per_second = speed.is_normal().then_some(speed);
            answer.tokens += 1;
            events
        }
        News::Done { events, cached_tokens } => {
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
