//! Finds models by name, in the catalogue and on the hub.

use wasm_bindgen::prelude::*;

use super::to_js;
use crate::Result;
use crate::runtime::{catalogue, search};

#[wasm_bindgen(js_name = catalogueId)]
pub fn catalogue_id(name: &str) -> Option<String> {
    catalogue::find(name).map(|entry| entry.id.clone())
}

#[wasm_bindgen(js_name = searchPath)]
pub fn search_path(words: &str) -> String {
    search::request_path(words)
}

#[wasm_bindgen(js_name = readSearchAnswer)]
pub fn read_search_answer(answer: &[u8]) -> Result<JsValue> {
    search::read_answer(answer).map(to_js)
}
