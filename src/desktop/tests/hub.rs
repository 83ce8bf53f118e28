//! Searching the hub and downloading from it, with a stand-in that answers a search and holds every other request.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc;

use serde_json::json;

use super::desk::Desk;

/// Returns the head of each search.
fn start_hub(desk: &mut Desk) -> mpsc::Receiver<String> {
    let (listener, (report, searches)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    desk.endpoint = Some(format!("http://{}", listener.local_addr().unwrap()));
    let listed = |id: &str, model_type: &str| json!({"id": id, "gated": "auto", "config": {"model_type": model_type}, "safetensors": {"total": 600_000_000}});
    let body = json!([listed("Qwen/Qwen3-0.6B", "qwen3"), listed("old/qwen-gpt2", "gpt2")]).to_string();
    std::thread::spawn(move || {
        let mut held = Vec::new();
        for mut stream in listener.incoming().flatten() {
            let head: String =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            if head.starts_with("GET /api/models?") && report.send(head).is_ok() {
                write!(stream, "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len())
                    .unwrap();
            } else {
                held.push(stream);
            }
        }
    });
    searches
}

#[test]
fn a_word_is_searched_for_and_downloads_queue_and_outlast_a_load() {
    let mut desk = Desk::new();
    let searches = start_hub(&mut desk);
    let mut app = desk.start();
    app.click("Hugging Face token, for gated models");
    app.type_in("Token", "hf_secret");
    app.click("Save the token");
    app.look_up("qwen");
    app.wait_for("needs a token");
    let head = searches.recv().unwrap();
    assert!(head.contains("search=qwen") && head.contains("Bearer hf_secret") && !app.shows("gpt2"), "{head}");

    app.click("Choose Qwen/Qwen3-0.6B");
    app.click("Download and load");
    app.drop_file(desk.path("tiny"));
    app.load();
    app.click("Models");
    app.click("Choose SmolLM2 135M");
    app.click("Download only");
    assert!(app.shows("Waits for its turn") && app.shows("Downloading"));
    let running = |app: &mut super::desk::Running| app.session().downloads.running[0].plan.source.name();
    assert_eq!(running(&mut app), "Qwen3 0.6B");
    app.click("Cancel");
    assert_eq!(running(&mut app), "SmolLM2 135M");
}
