//! What is saved, attached and exported.

use std::fs;

use eframe::egui::{Event, Key, OutputCommand, ViewportCommand, ViewportEvent, ViewportId};
use egui_kittest::kittest::Queryable;

use super::super::preferences::{Preferences, Theme};
use super::super::storage::DataFolder;
use super::super::storage::versioned::decode;
use super::desk::Desk;
use crate::runtime::conversation::{Conversation, Question, now};

/// Every later release must read these two.
const CONVERSATION_1: &str = include_str!("../../runtime/conversation/tests/desktop-1.json");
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
    assert_eq!(Conversation::from_json(&from_windows(CONVERSATION_1)).unwrap().turns().len(), 3);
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
    let markdown = app.conversation().to_markdown();
    app.session().export(markdown, std::future::ready(Ok(Some(path.clone()))));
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
    let (newer, looped) = (r#"{"version": 3}"#, CONVERSATION_1.replacen("\"parent\": null", "\"parent\": 0", 1));
    let files =
        [("settings.json", newer), ("conversations/a.json", &CONVERSATION_1[..99]), ("conversations/b.json", &looped)];
    let desk = desk_with(&files);
    let mut app = desk.start();
    for words in ["settings.json has version 3", "a.json is damaged", "b.json is damaged"] {
        assert!(app.shows(words), "{words}");
    }
    app.click("Dark");
    app.click("New chat");
    app.type_in("Message", "kept");
    drop(app);
    for (name, text) in files {
        assert_eq!(fs::read_to_string(desk.path("data").join(name)).unwrap(), text);
    }
    assert_eq!(desk.start().conversation().draft().text, "kept");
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
    assert_eq!((app.session().preferences.theme, &*app.conversation().draft().text), (Theme::Light, "kept"));
}

#[test]
fn a_file_that_is_not_text_or_too_large_is_refused() {
    let desk = Desk::new();
    fs::write(desk.path("a.png"), b"\x89PNG\0\0").unwrap();
    fs::File::create(desk.path("huge.txt")).unwrap().set_len(1 << 30).unwrap();
    let mut app = desk.start();
    for (name, words) in [("a.png", "is not a text file"), ("huge.txt", "the limit of 8 MiB"), ("gone.txt", "gone.txt")]
    {
        app.drop_file(desk.path(name));
        app.wait_for(words);
    }
    assert!(app.conversation().draft().files.is_empty());
}

#[test]
fn excel_s_files_are_attached_and_clear_an_earlier_problem() {
    let desk = Desk::new();
    fs::write(desk.path("ansi.csv"), b"Caf\xe9,\xa35\r\n").unwrap();
    fs::write(
        desk.path("unicode.txt"),
        Vec::from_iter("\u{feff}Café,£5\r\n".encode_utf16().flat_map(u16::to_le_bytes)),
    )
    .unwrap();
    let mut app = desk.start();
    for name in ["gone.txt", "ansi.csv", "unicode.txt"] {
        app.drop_file(desk.path(name));
        app.wait_for(name);
    }
    assert_eq!(Vec::from_iter(app.conversation().draft().files.iter().map(|file| &*file.text)), ["Café,£5\n"; 2]);
    assert!(!app.shows("gone.txt"));
}

#[test]
fn the_page_s_conversation_is_imported_and_the_terminal_s_turns_are_kept() {
    let desk = Desk::new();
    let mut app = desk.start();
    app.drop_file("src/runtime/conversation/tests/page-1.json".into());
    app.wait_until("imported it", |app| app.conversation().branch().len() == 3);
    let file = app.session().history.open_id().clone();
    app.wait_until("saved it", |_| file.exists());
    let mut elsewhere = Conversation::read(&file).unwrap();
    elsewhere.ask(Question { text: "From the terminal".into(), files: Vec::new() }, None, now());
    fs::write(&file, elsewhere.to_json()).unwrap();
    app.session().history.edit_current().rename("Renamed", now());
    app.ctx.set_zoom_factor(1.25);
    app.click("Serve the API");
    drop(app);

    let mut app = desk.start();
    assert!(app.shows("From the terminal") && app.shows("Renamed") && app.shows("API waits for a model"));
    assert_eq!((app.ctx.zoom_factor(), app.session().history.list().len()), (1.25, 1));
}
