//! Reads version 1, in which the desktop app and the page each had a format of their own.
//!
//! The result depends on the text alone, so two tabs that migrate one record get turns that merge as the same ones.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::{Answer, Attachment, ChangeTimes, Conversation, Ending, Question, Style, Turn};

/// The desktop app's file. Its turns point to one another by index.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DesktopFile {
    title: String,
    /// This is in seconds.
    updated: i64,
    style: Style,
    draft: Question,
    turns: Vec<DesktopTurn>,
    current: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DesktopTurn {
    parent: Option<usize>,
    question: Question,
    answer: Answer,
}

/// The page's record, which has one branch.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PageRecord {
    id: String,
    saved_at: i64,
    system: String,
    messages: Vec<PageMessage>,
}

#[derive(Deserialize)]
#[serde(tag = "role", rename_all = "lowercase")]
enum PageMessage {
    User { content: String, files: Vec<Attachment> },
    Assistant(PageReply),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PageReply {
    content: String,
    reasoning: String,
    model: String,
    ending: Option<String>,
    /// This counts messages, not turns.
    dropped: usize,
    prompt_tokens: usize,
    cached_tokens: usize,
    tokens: usize,
    tokens_per_second: Option<f32>,
}

pub fn read(fields: Map<String, Value>) -> Result<Conversation, String> {
    let read = if fields.contains_key("messages") {
        serde_json::from_value(fields.into()).map(from_page)
    } else {
        let fields = Value::from(fields);
        let id = format!("{:016x}", fnv1a(fields.to_string().as_bytes()));
        serde_json::from_value(fields).map(|file| from_desktop(file, id))
    };
    let changed = ChangeTimes { title: 1, style: 1, draft: 1, current: 1 };
    read.map(|conversation| Conversation { changed, ..conversation }).map_err(|cause| cause.to_string())
}

/// The 64-bit FNV-1a hash. Unlike the standard library's hashers, it is the same in every release.
fn fnv1a(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3))
}

/// Version 1 kept no turn's time, so its index stands in for both that and its id.
fn turn(index: usize, parent: Option<usize>, question: Question, answer: Answer) -> Turn {
    let parent = parent.map(|parent| parent.to_string());
    Turn { id: index.to_string(), parent, created: index as i64, revision: 0, question, answer }
}

fn from_desktop(file: DesktopFile, id: String) -> Conversation {
    let DesktopFile { title, updated, style, draft, turns, current } = file;
    let turns = turns.into_iter().enumerate().map(|(index, old)| turn(index, old.parent, old.question, old.answer));
    let (updated, current) = (updated.saturating_mul(1000), current.map(|index| index.to_string()));
    Conversation { id, title, updated, style, draft, turns: turns.collect(), current, ..Conversation::default() }
}

fn from_page(record: PageRecord) -> Conversation {
    let mut pairs: Vec<(Question, Option<Answer>)> = Vec::new();
    for message in record.messages {
        match (message, pairs.last_mut()) {
            (PageMessage::User { content, files }, _) => pairs.push((Question { text: content, files }, None)),
            (PageMessage::Assistant(reply), Some((_, answer @ None))) => *answer = Some(reply.into()),
            (PageMessage::Assistant(reply), _) => pairs.push((Question::default(), Some(reply.into()))),
        }
    }
    let style = Style { system_prompt: record.system, ..Style::default() };
    let mut conversation = Conversation { id: record.id, updated: record.saved_at, style, ..Conversation::default() };
    conversation.rename(pairs.first().map_or("", |(question, _)| question.first_line()), 0);
    for (index, (question, answer)) in pairs.into_iter().enumerate() {
        // The page kept no reply that had failed before its first word.
        let unanswered = || Answer { ending: Ending::Failed("The model did not reply".into()), ..Answer::default() };
        conversation.turns.push(turn(index, index.checked_sub(1), question, answer.unwrap_or_else(unanswered)));
    }
    conversation
}

impl From<PageReply> for Answer {
    fn from(reply: PageReply) -> Self {
        let ending = match reply.ending.as_deref() {
            None => Ending::Unfinished,
            Some("length") => Ending::CutShort,
            Some("stopped") => Ending::Stopped,
            Some("failed") => Ending::Failed("Cut short by an error".into()),
            Some(_) => Ending::Complete,
        };
        Self {
            model: reply.model,
            reasoning: reply.reasoning,
            text: reply.content,
            ending,
            dropped_turns: reply.dropped.div_ceil(2),
            prompt_tokens: reply.prompt_tokens,
            cached_tokens: Some(reply.cached_tokens),
            tokens: reply.tokens,
            tokens_per_second: reply.tokens_per_second.filter(|rate| *rate > 0.0),
            context: 0,
        }
    }
}
