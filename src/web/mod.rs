//! What the worker in `web/package/src` and the page call. `bindings.d.ts` describes it in TypeScript.
//!
//! Options and results cross as plain objects. Offsets cross as doubles, which are exact up to 2⁵³.

mod chat;
mod check;
mod completion;
mod device;
mod embedder;
mod engine;
mod files;
mod fit;
mod gguf;
mod page;
mod search;

use js_sys::{Function, Reflect};
use serde::Serialize;
use wasm_bindgen::prelude::*;

use crate::{Alternatives, Error, Progress, RequestError};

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

fn from_js<T: serde::de::DeserializeOwned>(options: JsValue) -> crate::Result<T> {
    serde_wasm_bindgen::from_value(options)
        .map_err(|cause| Error::request(format!("the options are not understood: {cause}")))
}

/// Passes the bytes that are done, and those of the whole task, to `listener`.
fn report_to(listener: &Function) -> impl FnMut(Progress) {
    |Progress { done, total, .. }| _ = listener.call2(&JsValue::NULL, &(done as f64).into(), &(total as f64).into())
}

/// JavaScript gets an `Error` with one of the `code`s that `types.d.ts` lists.
impl From<Error> for JsValue {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::DoesNotFit(_) | Error::OutOfMemory(_) => "out-of-memory",
            Error::Device(_) => "device",
            Error::Hub(_) => "download",
            Error::Checkpoint(_) | Error::SeveralModels(_) | Error::Config { .. } | Error::Io { .. } => "model",
            Error::Request(RequestError::ContextOverflow { .. }) => "too-long",
            Error::Request(_) | Error::Template(_) => "request",
        };
        let message = match advice(&error) {
            Some(advice) => format!("{error}; {advice}"),
            None => error.to_string(),
        };
        let error = js_sys::Error::new(&message);
        Reflect::set(&error, &"code".into(), &code.into()).unwrap_throw();
        error.into()
    }
}

/// Returns the way out of `error`, in terms of the options of `loadModel`.
fn advice(error: &Error) -> Option<String> {
    match error {
        Error::Request(RequestError::ContextOverflow { .. }) => Some("shorten it or raise context".into()),
        Error::Request(RequestError::AlreadyQuantised { .. }) => Some("leave out quant to load it as it is".into()),
        Error::DoesNotFit(refusal) => fitting_options(&refusal.alternatives),
        _ => None,
    }
}

fn fitting_options(alternatives: &Alternatives) -> Option<String> {
    match (&alternatives.format, alternatives.context) {
        (Some(format), Some(context)) => Some(format!("quant {} would fit, as would context {context}", format.quant)),
        (Some(format), None) => Some(format!("quant {} would fit", format.quant)),
        (None, Some(context)) => Some(format!("context {context} would fit")),
        (None, None) => alternatives.smallest_format.as_ref().map(|_| "no quant would fit".into()),
    }
}
