//! How replies are drawn, scrolled through and copied.

use eframe::egui::{Event, Key, Modifiers, OutputCommand, PointerButton, Pos2, vec2};
use egui_kittest::kittest::Queryable;

use super::desk::{Desk, Running};
use crate::runtime::conversation::{Ending, Question, now};

fn add_reply(app: &mut Running, text: &str) -> String {
    app.click("New chat");
    let conversation = app.session().history.edit_current();
    let turn = conversation.ask(Question { text: "Question".into(), files: Vec::new() }, None, now());
    let answer = conversation.answer_mut(&turn).unwrap();
    (answer.text, answer.ending) = (text.into(), Ending::Complete);
    app.run_steps(4);
    turn
}

#[test]
fn arithmetic_and_paths_stay_whole_and_formulas_are_typeset() {
    let desk = Desk::new();
    let app = &mut desk.start();
    let literal = r"(2+3)*(4+5)*(6+7) is in C:\Users\me\.ssh\_old\__init__.py";
    add_reply(
        app,
        &format!("{literal}\n\nBoth $x^*$ and $\\nonsense y$.\n\n\\[\n\\frac{{\\sqrt{{a}}}}{{b}}\n- 3x\n\\]"),
    );
    assert!(app.shows(literal) && app.shows(r"\nonsense y"));
    let [before, formula, after] = ["Both", "$x^*$", " and "].map(|words| app.place_of(words));
    assert!(before.right() <= formula.left() + 1.0 && formula.right() <= after.left() + 1.0 && formula.width() < 25.0);
    assert!(app.place_of("- 3x$$").height() > 1.5 * before.height());
}

#[test]
fn right_to_left_text_lists_and_columns_start_at_the_right() {
    let desk = Desk::new();
    let app = &mut desk.start();
    add_reply(
        app,
        "1. אחד שני Rust book שלישי\n\n| עמודה | אחרת |\n|-|-|\n| א | ב |\n\n|left|right|\n|:-|-:|\n|L.|R.|",
    );
    let lefts = ["אחד", "שני", "Rust book", "שלישי"].map(|words| app.place_of(words).left());
    assert!(lefts.is_sorted_by(|earlier, later| earlier > later), "{lefts:?}");
    assert!(
        app.get_by_label("1").rect().left() > lefts[0] && app.place_of("עמודה").left() > app.place_of("אחרת").left()
    );
    assert!((app.place_of("R.").right() - app.get_by_label("right").rect().right()).abs() < 1.5);
}

#[test]
fn a_selection_has_the_numbers_of_a_list_and_no_label_of_code() {
    let desk = Desk::new();
    let app = &mut desk.start();
    add_reply(app, "Steps:\n\n1. one\n1. two\n\n```python\nrun()\n```\n\nThe end");
    let button = |pos: Pos2, pressed| Event::PointerButton {
        pos,
        button: PointerButton::Primary,
        pressed,
        modifiers: Modifiers::NONE,
    };
    let (start, end) = (app.place_of("Steps:").left_center() + vec2(1.0, 0.0), app.place_of("The end").right_center());
    let halfway = Event::PointerMoved(start.lerp(end, 0.5));
    for event in [
        Event::PointerMoved(start),
        button(start, true),
        halfway,
        Event::PointerMoved(end),
        button(end, false),
        Event::Copy,
    ] {
        app.input_mut().events.push(event);
        app.step();
    }
    let [OutputCommand::CopyText(text)] = &app.output().platform_output.commands[..] else {
        panic!("nothing was copied")
    };
    assert_eq!(Vec::from_iter(text.split_whitespace()).join(" "), "Steps: 1. one 2. two run() The end");
}

#[test]
fn the_view_follows_a_fast_reply_until_a_key_moves_it() {
    let desk = Desk::new();
    let app = &mut desk.start();
    let turn = add_reply(app, &"A line\n\n".repeat(100));
    let grow = |app: &mut Running| {
        for _ in 0..5 {
            app.session().history.edit_current().answer_mut(&turn).unwrap().text += &"More\n\n".repeat(9);
            app.step();
        }
        app.run_steps(3);
    };
    let is_in_view =
        |app: &Running, words| (0.0..app.place_of("Message").top()).contains(&app.place_of(words).center().y);
    grow(app);
    assert!(is_in_view(app, "Regenerate"));
    app.press(Key::PageUp);
    grow(app);
    assert!(!is_in_view(app, "Regenerate"));
    app.key_press_modifiers(Modifiers::COMMAND, Key::Home);
    app.run_steps(3);
    assert!(is_in_view(app, "Edit and resend"));
    app.get_by_label("Edit and resend").focus();
    app.step();
    app.press(Key::Tab);
    assert!(app.get_by_label("Copy the reply").is_focused() && is_in_view(app, "Copy the reply"));
}
