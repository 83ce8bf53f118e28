//! Talking to a model.

use std::fs;
use std::net::{TcpListener, TcpStream};

use eframe::egui::{Event, ImeEvent, Key, Modifiers};
use egui_kittest::kittest::Queryable;
use serde_json::{Value, json};

use super::desk::{Desk, REPLY_TOKENS, Running};
use crate::runtime::conversation::{Conversation, Ending, Question, now};

#[test]
fn load_send_stop_and_restart_with_the_history_intact() {
    let desk = Desk::new();
    let mut app = desk.start_loaded();
    let first = app.ask("नमस्ते 你好");
    assert_eq!((first.tokens, &first.ending), (REPLY_TOKENS, &Ending::CutShort));
    assert!(!first.text.is_empty() && app.shows("tokens/s"));
    assert!(app.shows(&format!("Context: {} of 4,096", "user: नमस्ते 你好\nassistant: ".len() + REPLY_TOKENS)));

    app.click("Settings");
    app.click("Limit replies");
    app.type_in("Message", "Go on");
    app.click("Send");
    // A crash now would lose only the reply.
    let file = app.session().history.open_id().clone();
    app.wait_until("saved", |_| Conversation::read(&file).is_ok_and(|saved| saved.turns().len() == 2));
    app.wait_until("began", |app| app.answer().tokens > REPLY_TOKENS);
    app.click("New chat");
    app.type_in("Message", "meanwhile");
    app.press(Key::Enter);
    assert!(app.shows("Another chat is being answered") && app.conversation().draft().text == "meanwhile");
    let (other, style) = (app.session().history.open_id().clone(), app.conversation().style().clone());
    app.session().history.delete(&other, &style);
    app.click("Stop");
    assert!(app.get_by_label("Message").is_focused());
    assert!(app.answer().ending == Ending::Stopped && app.shows("Stopped"));
    app.type_in("Message", "not sent yet");
    let before = app.conversation().clone();
    drop(app);

    let mut app = desk.start();
    assert_eq!(*app.conversation(), before);
    assert!(app.shows("नमस्ते 你好") && app.shows("Go on") && app.shows("Stopped"));
    app.click("Load tiny");
    app.wait_until_loaded();
    app.restyle(|style| style.max_tokens = Some(1));
    app.click("Send");
    assert!(app.wait_for_answer().prompt_tokens > before.turns()[1].answer.prompt_tokens);
    assert_eq!(app.conversation().branch().len(), 3);
}

/// The parts share one run, since compiling a model's kernels takes most of a test's time.
#[test]
fn the_parts_of_a_chat_work_together() {
    let desk = Desk::new();
    let mut app = desk.start_loaded();
    enter_belongs_to_an_input_method_while_it_composes(&mut app);
    editing_and_regenerating_keep_the_earlier_versions(&mut app);
    a_file_is_counted_and_read_once(&mut app, &desk);
    dropped_turns_are_shown_and_a_message_too_long_is_refused(&mut app);
    the_switch_serves_the_loaded_model(&mut app);
}

fn enter_belongs_to_an_input_method_while_it_composes(app: &mut Running) {
    let key = |key| Event::Key { key, physical_key: None, pressed: true, repeat: false, modifiers: Modifiers::NONE };
    let preedit = || Event::Ime(ImeEvent::Preedit { text: "ni".into(), active_range_chars: None });
    let commit = || Event::Ime(ImeEvent::Commit("你".into()));
    app.type_in("Message", "a");
    let frames = [
        vec![preedit()],
        vec![key(Key::Backspace), key(Key::Enter)],
        vec![commit(), key(Key::Enter)],
        vec![preedit()],
        vec![key(Key::Enter), commit()],
    ];
    for events in frames {
        app.input_mut().events = events;
        app.step();
    }
    app.key_press_modifiers(Modifiers::SHIFT, Key::Enter);
    app.step();
    assert_eq!((&*app.conversation().draft().text.clone(), app.conversation().turns().len()), ("a你你\n", 0));
    app.ask("b");
    assert_eq!(app.conversation().turns()[0].question.text, "a你你\nb");
}

fn editing_and_regenerating_keep_the_earlier_versions(app: &mut Running) {
    let first = app.answer();
    app.click("Regenerate");
    assert!(app.wait_for_answer().text == first.text && app.shows("2 / 2"));
    app.click("Edit and resend");
    app.press(Key::Escape);
    assert!(!app.shows("Resend") && app.get_by_label("Message").is_focused());
    app.click("Edit and resend");
    app.type_in("Edit", "cd");
    app.click("Resend");
    assert_eq!(app.wait_for_answer().prompt_tokens, first.prompt_tokens + 2);
    app.click("Earlier version");
    app.click("Earlier version");
    assert!(app.answer() == first && app.shows("1 / 3"));
    app.click("Delete the message");
    app.click("Delete for good");
    assert!(app.shows("2 / 2") && app.conversation().last_turn().unwrap().question.text.ends_with("cd"));
}

fn a_file_is_counted_and_read_once(app: &mut Running, desk: &Desk) {
    fs::write(desk.path("notes.txt"), format!("\u{feff}{}", "a line\r\n".repeat(20))).unwrap();
    app.drop_file(desk.path("notes.txt"));
    app.wait_for("notes.txt, 140 tokens");
    let with_file = app.ask("What is this?");
    assert!(with_file.prompt_tokens > 140);
    assert!(app.ask("And then?").cached_tokens.unwrap() >= with_file.prompt_tokens);
}

fn dropped_turns_are_shown_and_a_message_too_long_is_refused(app: &mut Running) {
    assert!(!app.shows("no longer sees"));
    let too_long = Question { text: "too long ".repeat(500), files: Vec::new() };
    app.session().history.edit_current().set_draft(too_long.clone(), now());
    app.wait_for("Too long for the model's context");
    app.press(Key::Enter);
    assert_eq!(app.conversation().branch().len(), 3);
    // A message can still be sent before it has been counted.
    app.session().history.edit_current().set_draft(Question::default(), now());
    app.session().ask(too_long, None);
    assert!(app.wait_for_answer().ending == Ending::Refused && app.shows("no room for a reply"));
    let next = app.ask("Short");
    assert!(next.dropped_turns == 0 && next.prompt_tokens > 140);

    let long = Question { text: "x".repeat(4060), files: Vec::new() };
    app.session().history.edit_current().ask(long, None, now());
    let next = app.ask("Short");
    assert_eq!((next.dropped_turns, next.prompt_tokens), (5, "user: Short\nassistant: ".len()));
    assert!(app.shows("no longer sees what is above (5 turns)"));
}

fn the_switch_serves_the_loaded_model(app: &mut Running) {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    app.session().preferences.port = taken.local_addr().unwrap().port();
    app.click("Serve the API");
    assert!(app.shows("choose another port") && !app.session().preferences.serves);

    app.session().preferences.port = 0;
    app.click("Serve the API");
    let address = app.session().model.as_ref().unwrap().api.as_ref().unwrap().address;
    assert!(address.ip().is_loopback() && app.shows(&format!("http://{address}/v1")));
    let request =
        json!({"messages": [{"role": "user", "content": "Short"}], "max_tokens": REPLY_TOKENS, "temperature": 0});
    let agent = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().new_agent();
    let response = agent.post(format!("http://{address}/v1/chat/completions")).send(request.to_string()).unwrap();
    let response: Value = response.into_body().read_to_string().unwrap().parse().unwrap();
    assert_eq!(response["choices"][0]["message"]["content"], app.answer().text);
    // It found the window's prompt in the cache, so it is the same engine.
    assert!(response["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() > "user: ".len() as u64);

    let endless = json!({"prompt": [1], "max_tokens": 4000, "stream": true});
    let stream = agent.post(format!("http://{address}/v1/completions")).send(endless.to_string()).unwrap();
    app.click("Unload the model");
    let events = stream.into_body().read_to_string().unwrap();
    assert!(events.contains(r#"{"error":{"message":"the engine has stopped"#), "{events}");
    app.wait_until("closed the port", |_| TcpStream::connect(address).is_err());
    assert!(app.session().preferences.serves);
}
