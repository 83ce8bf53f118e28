//! What `tests/server` cannot do from outside: lose the device.

use std::net::TcpListener;
use std::sync::{Arc, Mutex, mpsc};

use pollster::block_on;
use serde_json::{Value, json};

use super::{Access, Options, serve};
use crate::protocol::ollama::KeepAlive;
use crate::runtime::pool::{Description, Generator, Loaded, Loader, Offer, Plan, Pool, TextModel};
use crate::runtime::worker::Worker;
use crate::{Checkpoint, Engine, EngineOptions, Error, Gpu, GpuOptions, Result};

/// One model, each load of which waits for a device.
struct OnProvidedDevices(Arc<Offer>, Arc<Mutex<mpsc::Receiver<Option<Gpu>>>>);

impl Loader for OnProvidedDevices {
    fn offers(&self, _: bool) -> Vec<Arc<Offer>> {
        vec![self.0.clone()]
    }

    fn budget(&self) -> Result<u64> {
        Ok(u64::MAX)
    }

    fn plan(&self, _: &str, _: u64) -> Result<Plan> {
        let (offer, devices) = (self.0.clone(), self.1.clone());
        let text = Arc::new(block_on(TextModel::load(&offer.checkpoint, &offer.overrides))?);
        let load = move || {
            let gpu = devices.lock().unwrap().recv().ok().flatten().ok_or(Error::Device("no adapter".into()))?;
            block_on(Engine::load(&gpu, &offer.checkpoint, &EngineOptions::default(), &mut |_| {}))
        };
        let start = move || {
            let (worker, thread) = Worker::start(load()?, load)?;
            Ok((Loaded::Generator(Generator { text, worker }), Some(thread)))
        };
        Ok(Plan { bytes: 0, keep_alive: KeepAlive::Forever, load: Box::new(start) })
    }

    fn explain(&self, error: &Error) -> String {
        error.to_string()
    }
}

#[test]
fn after_a_lost_device_requests_fail_health_says_so_and_the_engine_comes_back() {
    let checkpoint = block_on(Checkpoint::open("tests/fixtures/llama")).unwrap();
    let description = block_on(Description::of(&checkpoint, &EngineOptions::default())).unwrap();
    let options =
        Options { access: Access::default(), has_one_model: true, max_queue: 0, max_body_bytes: 1000, log: |_| {} };
    let (provide, devices) = mpsc::channel();
    let offer = Offer::new("llama".into(), checkpoint, description);
    let pool = Pool::new(OnProvidedDevices(offer.into(), Arc::new(devices.into())), 1).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let (stop, stopped) = futures_channel::oneshot::channel::<()>();
    let server = std::thread::spawn(|| serve(listener, options, pool, async { stopped.await.unwrap() }));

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
