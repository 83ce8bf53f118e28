//! What the worker in `web/package/src` calls. `bindings.d.ts` there describes it in TypeScript.
//!
//! Options and results cross as plain objects. Offsets cross as doubles, which are exact up to 2⁵³.

mod chat;
mod engine;
mod files;
mod fit;

use js_sys::Reflect;
use serde::Serialize;
use wasm_bindgen::prelude::*;

use crate::Error;

/// Sends warnings to the console, and the message of a panic too, which would else only say "unreachable".
#[wasm_bindgen(start)]
fn start() {
    let _ = console_log::init_with_level(log::Level::Warn);
    std::panic::set_hook(Box::new(|panic| log::warn!("{panic}")));
}

/// Converts `value` to the plain object that `JSON.parse` would make of it.
fn to_js(value: impl Serialize) -> JsValue {
    value.serialize(&serde_wasm_bindgen::Serializer::json_compatible()).unwrap_throw()
}

/// An `Error` with one of the `code`s that `types.d.ts` lists.
impl From<Error> for JsValue {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        let code = match error {
            Error::DoesNotFit(_) | Error::OutOfMemory(_) => "out-of-memory",
            // A browser reports a failed allocation later, as a fault of the device.
            Error::Device(_) if message.to_lowercase().contains("out of memory") => "out-of-memory",
            Error::Device(_) => "device",
            Error::Hub(_) => "download",
            Error::Checkpoint(_) | Error::Config { .. } | Error::Io { .. } => "model",
            Error::Request(crate::RequestError::ContextOverflow { .. }) => "too-long",
            Error::Request(_) | Error::Template(_) => "request",
        };
        // The options have the names of the command line's flags.
        let error = js_sys::Error::new(&message.replace("--quant", "quant").replace("--context", "context"));
        Reflect::set(&error, &"code".into(), &code.into()).unwrap_throw();
        error.into()
    }
}
