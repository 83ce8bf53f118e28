//! The reader of PDFs as a WebAssembly module. `web/page/pdf-module.d.ts` describes it in TypeScript.

#[path = "../../../src/runtime/pdf/extract.rs"]
mod extract;

use wasm_bindgen::prelude::*;

fn main() {}

/// Throws the rest of a sentence that starts with the file's name. A damaged file may also make it trap.
#[wasm_bindgen(js_name = pdfText)]
pub fn pdf_text(bytes: &[u8]) -> Result<String, String> {
    extract::extract(bytes).map_err(String::from)
}

/// Returns what to say after a trap.
#[wasm_bindgen]
pub fn damaged() -> String {
    extract::DAMAGED.into()
}
