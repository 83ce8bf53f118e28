mod two_tabs;

use super::*;

const DESKTOP_1: &str = include_str!("desktop-1.json");
const PAGE_1: &str = include_str!("page-1.json");

fn question(text: &str) -> Question {
    Question { text: text.into(), files: Vec::new() }
}

/// Asks `text`, and answers it with the same in capitals.
fn chat(conversation: &mut Conversation, text: &str, instead_of: Option<&str>) -> String {
    let id = conversation.ask(question(text), instead_of, 10);
    *conversation.answer_mut(&id).unwrap() =
        Answer { text: text.to_uppercase(), ending: Ending::Complete, ..Answer::default() };
    id
}

fn shown(conversation: &Conversation) -> Vec<&str> {
    conversation.branch().iter().map(|turn| &*turn.question.text).collect()
}

fn prompt(conversation: &Conversation) -> Vec<String> {
    conversation.for_model().messages.into_iter().map(|message| message.content).collect()
}

fn reloaded(conversation: &Conversation) -> Conversation {
    Conversation::from_json(&conversation.to_json()).unwrap()
}

#[test]
fn versions_keep_what_followed_them() {
    let mut conversation = Conversation::new(Style::default(), 1);
    let first = chat(&mut conversation, "\n a  b\nc", None);
    chat(&mut conversation, "d", None);
    let edited = chat(&mut conversation, "e", Some(&first));
    assert_eq!((conversation.title(), shown(&conversation)), ("a b", vec!["e"]));
    assert_eq!(conversation.versions(&first).iter().map(|it| &it.id).collect::<Vec<_>>(), [&first, &edited]);
    conversation.show_version(&first, 2);
    assert_eq!(shown(&conversation), ["\n a  b\nc", "d"]);
    conversation.delete(&first, 3);
    assert_eq!((shown(&conversation), conversation.turns().len()), (vec!["e"], 1));
    assert_eq!(reloaded(&conversation), conversation);
}

#[test]
fn a_refused_message_is_left_out_of_later_prompts() {
    let mut conversation = Conversation::new(Style::default(), 1);
    chat(&mut conversation, "a", None);
    let long = conversation.ask(question("long"), None, 2);
    conversation.answer_mut(&long).unwrap().ending = Ending::Refused;
    assert_eq!(prompt(&conversation), ["a", "A", "long"]);
    let beforehand = conversation.for_model_with(&question("b"), None);
    conversation.ask(question("b"), None, 3);
    assert_eq!(prompt(&conversation), ["a", "A", "b"]);
    assert_eq!(beforehand, conversation.for_model());
}

#[test]
fn a_deletion_spares_unseen_turns_and_outlasts_a_stale_copy() {
    let mut ours = Conversation::new(Style { system_prompt: "secret".into(), ..Style::default() }, 1);
    chat(&mut ours, "secret", None);
    let (mut stale, mut busy, exported) = (ours.clone(), ours.clone(), ours.clone());
    ours.clear(20);
    assert!(!ours.to_json().contains("secret"));
    let mut stored = reloaded(&ours);
    stale.merge(&stored);
    assert!(stale.is_blank());

    chat(&mut busy, "unseen", None);
    let mut merged = stored.clone();
    merged.merge(&busy);
    assert_eq!((merged.title(), shown(&merged)), ("secret", vec!["secret", "unseen"]));
    assert_eq!(merged.style(), busy.style());

    stored.restore(&exported);
    stored.merge(&stale);
    assert_eq!(shown(&stored), ["secret"]);
}

#[test]
fn the_later_change_of_each_part_wins() {
    let mut ours = Conversation::new(Style::default(), 1);
    let mut theirs = ours.clone();
    ours.rename("ours", 5);
    theirs.rename("theirs", 4);
    theirs.set_draft(question("typed"), 2);
    ours.merge(&theirs);
    theirs.merge(&ours);
    assert_eq!((ours.title(), &*ours.draft().text), ("ours", "typed"));
    assert_eq!(ours, theirs);
}

#[test]
fn the_desktops_version_1_opens_whole() {
    let conversation = Conversation::from_json(DESKTOP_1).unwrap();
    assert_eq!((conversation.title(), conversation.updated), ("Adding", 1_798_300_000_000));
    assert_eq!(shown(&conversation), ["Add these.", "Show a <b>tag</b>"]);
    assert_eq!(conversation.versions("2")[0].answer.ending, Ending::Failed("the device was lost".into()));
    let [old, new] = [DESKTOP_1, &conversation.to_json()].map(|text| text.parse::<serde_json::Value>().unwrap());
    for (index, part) in (0..3).flat_map(|index| [(index, "question"), (index, "answer")]) {
        assert_eq!(new["turns"][index][part], old["turns"][index][part]);
    }
    assert_eq!((&new["style"], &new["draft"]), (&old["style"], &old["draft"]));
    assert_eq!(Conversation::from_json(&DESKTOP_1.replace('\n', "\r\n")).unwrap(), conversation);
    assert_eq!(reloaded(&conversation), conversation);
}

#[test]
fn the_pages_version_1_opens_whole() {
    let conversation = Conversation::from_json(PAGE_1).unwrap();
    assert_eq!((&*conversation.id, conversation.title()), ("1y2p0ij32e8e7", "Add these."));
    assert_eq!(shown(&conversation), ["Add  these.", "Far too long", "In Python?"]);
    assert_eq!(prompt(&conversation), ["Be brief.", "n.csv:\n\n```\n1,2\n```\n\nAdd  these.", "3", "In Python?"]);
    let [first, _, last] = conversation.turns() else { panic!("{conversation:?}") };
    assert_eq!((&*first.answer.reasoning, first.answer.tokens_per_second), ("It wants a sum.", Some(12.5)));
    assert_eq!(first.question.files[0].tokens, Some(4));
    assert_eq!((&last.answer.ending, last.answer.dropped_turns), (&Ending::Stopped, 2));
    assert_eq!(reloaded(&conversation), conversation);
}

#[test]
fn a_damaged_file_is_refused_with_the_cause() {
    let sound = Conversation::from_json(PAGE_1).unwrap().to_json();
    for (text, cause) in [
        (sound.replace("\"version\": 2", "\"version\": 3"), "has version 3"),
        (sound.replace("\"version\": 2,", ""), "no version"),
        (sound.replace("1y2p0ij32e8e7", "../settings"), "its id is not"),
        (sound.replace("\"parent\": null", "\"parent\": \"2\""), "a turn that is not there"),
        (sound.replace("\"current\": \"2\"", "\"current\": \"9\""), "a turn that is not there"),
        (sound.replace("\"id\": \"2\"", "\"id\": \"1\""), "the same id"),
        (DESKTOP_1.replace("\"parent\": null", "\"parent\": 0"), "a turn that is not there"),
        (sound[..100].into(), "is damaged"),
    ] {
        let error = Conversation::from_json(&text).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[cfg(feature = "markdown")]
#[test]
fn an_export_closes_the_fence_of_a_stopped_reply() {
    let markdown = Conversation::from_json(PAGE_1).unwrap().to_markdown();
    assert!(markdown.ends_with("-Instruct\n\n```python\nsum(\n```\n\n*Stopped*\n"), "{markdown}");
}
