//! What `tests/server` cannot do from outside: lose the device.

use std::net::TcpListener;
use std::sync::mpsc;

use pollster::block_on;
use serde_json::{Value, json};

use super::{Access, Model, Options, serve};
use crate::{Checkpoint, Engine, EngineOptions, Error, Gpu, GpuOptions};

#[test]
fn after_a_lost_device_requests_fail_health_says_so_and_the_engine_comes_back() {
    let checkpoint = block_on(Checkpoint::open("tests/fixtures/llama")).unwrap();
    let model = block_on(Model::load(&checkpoint, "llama".into(), Vec::new())).unwrap();
    let options = Options { model, access: Access::default(), max_queue: 0, max_body_bytes: 1000, log: |_| {} };
    // Each load waits for a device.
    let (provide, devices) = mpsc::channel::<Option<Gpu>>();
    let load = move || {
        let gpu = devices.recv().ok().flatten().ok_or(Error::Device("no adapter".into()))?;
        block_on(Engine::load(&gpu, &checkpoint, &EngineOptions::default(), &mut |_| {}))
    };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let (stop, stopped) = futures_channel::oneshot::channel::<()>();
    let server = std::thread::spawn(|| serve(listener, options, load, async { stopped.await.unwrap() }));

    let agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().new_agent();
    let post = |body: Value| agent.post(format!("{url}/v1/completions")).send(body.to_string()).unwrap().into_body();
    let reply = || {
        let text = post(json!({"prompt": [1, 2], "return_token_ids": true})).read_to_string().unwrap();
        text.parse::<Value>().unwrap()["choices"][0]["token_ids"].clone()
    };
    let wait_for_health = |status: u16, words: &str| {
        let found = (0..3000).any(|_| {
            std::thread::sleep(std::time::Duration::from_millis(100));
            let mut response = agent.get(format!("{url}/health")).call().unwrap();
            response.status() == status && response.body_mut().read_to_string().unwrap().contains(words)
        });
        assert!(found, "/health never said {words:?}");
    };
    let start = || {
        let gpu = block_on(Gpu::open(&GpuOptions::default())).unwrap();
        provide.send(Some(gpu.clone())).unwrap();
        wait_for_health(200, "ok");
        gpu
    };

    wait_for_health(503, "still loading");
    let gpu = start();
    let expected = reply();
    assert!(expected.is_array());
    let mut stream = post(json!({"prompt": [1], "max_tokens": 100_000, "n": 4, "ignore_eos": true, "stream": true}));
    gpu.lose();
    assert!(stream.read_to_string().unwrap().contains(r#"{"error":{"message":"the engine failed"#));
    wait_for_health(503, "the engine failed");
    assert_eq!(reply(), Value::Null);
    provide.send(None).unwrap();
    wait_for_health(503, "no adapter");

    // An idle engine notices too.
    start().lose();
    wait_for_health(503, "the engine failed");
    start();
    assert_eq!(reply(), expected);
    stop.send(()).unwrap();
    server.join().unwrap().unwrap();
}
