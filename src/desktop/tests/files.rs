//! What is saved, attached and exported.

use std::fs;

use eframe::egui::{Event, Key, OutputCommand, ViewportCommand, ViewportEvent, ViewportId};
use egui_kittest::kittest::Queryable;
use proptest::prelude::*;

use super::super::conversation::{Attachment, Conversation, Ending, Question};
use super::super::preferences::{Preferences, Theme};
use super::super::storage::DataFolder;
use super::super::storage::versioned::{Versioned, decode, encode};
use super::desk::Desk;
use crate::chat::testing::seeded;

/// Every later release must read these two.
const CONVERSATION_1: &str = include_str!("conversation-1.json");
const SETTINGS_1: &str = include_str!("settings-1.json");

fn desk_with(files: &[(&str, &str)]) -> Desk {
    let desk = Desk::new();
    fs::create_dir_all(desk.path("data/conversations")).unwrap();
    files.iter().for_each(|(name, text)| fs::write(desk.path("data").join(name), text).unwrap());
    desk
}

#[test]
fn version_1_is_read_also_as_windows_saves_it() {
    let from_windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let conversation: Conversation = decode(&from_windows(CONVERSATION_1)).unwrap();
    assert_eq!((conversation.branch(), conversation.versions(1)), (vec![0, 2], vec![1, 2]));
    assert_eq!(conversation.turns[1].answer.ending, Ending::Failed("the device was lost".into()));
    let settings: Preferences = decode(&from_windows(SETTINGS_1)).unwrap();
    assert_eq!((settings.theme, settings.last_model.unwrap().context), (Theme::Dark, 8192));
}

#[test]
fn a_saved_conversation_is_shown_renamed_exported_and_deleted() {
    let desk = desk_with(&[("conversations/a.json", CONVERSATION_1)]);
    let mut app = desk.start();
    assert!(app.shows("Interrupted") && app.shows("a <b>tag</b>") && !app.shows("It wants a sum"));
    app.click("Reasoning");
    assert!(app.shows("It wants a sum"));
    app.wait_for("Copy the code");
    app.get_by_label("Copy the code").click_accesskit();
    app.step();
    assert_eq!(app.output().platform_output.commands, [OutputCommand::CopyText("sum(numbers)".into())]);

    app.click("More");
    app.click("Rename");
    app.event(Event::Text(" up".into()));
    app.press(Key::Enter);
    let (id, path) = (app.session().history.open_id().clone(), desk.path("out.md"));
    app.session().export(&id, std::future::ready(Some(path.clone())));
    app.wait_until("exported", |_| path.exists());
    assert_eq!(fs::read_to_string(path).unwrap(), include_str!("conversation-1.md").replace("\r\n", "\n"));

    app.click("More");
    app.click("Delete");
    app.click("Delete for good");
    app.wait_until("deleted it", |_| !id.exists());
    assert!(app.shows("Your chats will be listed here"));
}

#[test]
fn newer_and_damaged_files_are_reported_and_left_alone() {
    let (newer, looped) = (r#"{"version": 2}"#, CONVERSATION_1.replacen("\"parent\": null", "\"parent\": 0", 1));
    let files =
        [("settings.json", newer), ("conversations/a.json", &CONVERSATION_1[..99]), ("conversations/b.json", &looped)];
    let desk = desk_with(&files);
    let mut app = desk.start();
    for words in ["settings.json has version 2", "a.json is damaged", "b.json is damaged"] {
        assert!(app.shows(words), "{words}");
    }
    app.click("Dark");
    app.click("New chat");
    app.type_in("Message", "kept");
    drop(app);
    for (name, text) in files {
        assert_eq!(fs::read_to_string(desk.path("data").join(name)).unwrap(), text);
    }
    assert_eq!(desk.start().conversation().draft.text, "kept");
}

#[test]
fn what_cannot_be_saved_is_saved_once_it_can() {
    let desk = desk_with(&[]);
    let mut app = desk.start();
    app.click("Light");
    app.click("New chat");
    fs::remove_dir(desk.path("data/conversations")).unwrap();
    app.type_in("Message", "kept");
    app.wait_for("Cannot save");
    app.input_mut().viewports.entry(ViewportId::ROOT).or_default().events.push(ViewportEvent::Close);
    app.step();
    assert!(app.output().viewport_output[&ViewportId::ROOT].commands.contains(&ViewportCommand::CancelClose));
    app.wait_for("Close anyway");
    fs::create_dir(desk.path("data/conversations")).unwrap();
    app.wait_until("saved", |app| !app.shows("Cannot save"));
    assert!(DataFolder::open(&desk.path("data")).is_err_and(|error| error.to_string().contains("another warpweft")));
    drop(app);
    let mut app = desk.start();
    assert_eq!((app.session().preferences.theme, &*app.conversation().draft.text), (Theme::Light, "kept"));
}

#[test]
fn a_file_that_is_not_text_or_too_large_is_refused() {
    let desk = Desk::new();
    fs::write(desk.path("utf16.txt"), b"\xff\xfea\0").unwrap();
    fs::File::create(desk.path("huge.txt")).unwrap().set_len(1 << 30).unwrap();
    let mut app = desk.start();
    for (name, words) in
        [("utf16.txt", "save it as UTF-8"), ("huge.txt", "the limit of 8 MiB"), ("gone.txt", "gone.txt")]
    {
        app.drop_file(desk.path(name));
        app.wait_for(words);
    }
    assert!(app.conversation().draft.files.is_empty());
}

/// For each turn, the questions that lead to it, joined.
fn lineages(conversation: &Conversation) -> Vec<String> {
    let lineage = |turn: usize| {
        let mut shown = conversation.clone();
        shown.show_version(turn);
        let branch = shown.branch().into_iter().filter(|index| *index <= turn);
        branch.map(|index| shown.turns[index].question.text.clone()).collect()
    };
    (0..conversation.turns.len()).map(lineage).collect()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_conversation_comes_back_as_it_was_saved(steps in prop::collection::vec((".{0,9}", 0..9_usize), 0..9)) {
        let mut conversation = Conversation::default();
        for (text, turn) in steps {
            let files = vec![Attachment { name: text.clone(), text: text.clone() }];
            let instead_of = Some(turn).filter(|turn| *turn < conversation.turns.len());
            let added = conversation.ask(Question { text, files }, instead_of);
            prop_assert_eq!(conversation.branch().pop(), Some(added));
        }
        prop_assert_eq!(decode(&encode(&conversation)), Ok(conversation));
    }

    #[test]
    fn deleting_a_turn_takes_what_followed_it_and_nothing_else(
        places in prop::collection::vec(0..12_usize, 1..9),
        doomed in 0..9_usize,
    ) {
        let (mut conversation, doomed) = (Conversation::default(), doomed % places.len());
        for (index, place) in places.into_iter().enumerate() {
            let question = Question { text: index.to_string(), files: Vec::new() };
            conversation.ask(question, Some(place).filter(|place| *place < index));
        }
        let mut expected = lineages(&conversation);
        expected.retain(|lineage| !lineage.contains(&doomed.to_string()));
        conversation.delete(doomed);
        prop_assert_eq!(conversation.check(), Ok(()));
        prop_assert_eq!(lineages(&conversation), expected);
    }

    #[test]
    fn a_changed_file_is_refused_or_can_be_used(place in any::<prop::sample::Index>(), digit in 0..10_u8) {
        let digits: Vec<_> = CONVERSATION_1.match_indices(|it: char| it.is_ascii_digit()).collect();
        let (mut text, at) = (CONVERSATION_1.to_owned(), place.get(&digits).0);
        text.replace_range(at..=at, &digit.to_string());
        if let Ok(conversation) = decode::<Conversation>(&text) {
            prop_assert_eq!(conversation.for_model().messages.len(), 2 * conversation.branch().len());
        }
    }
}
