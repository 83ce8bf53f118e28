//! The grammar engine as a WebAssembly module. `web/package/src/grammar-module.d.ts` describes it in TypeScript.

#[path = "../../../src/chat/grammar/compiler.rs"]
mod compiler;
#[expect(dead_code, reason = "the engine's module checks the schemas")]
#[path = "../../../src/chat/grammar/limits.rs"]
mod limits;

use wasm_bindgen::prelude::*;

fn main() {}

/// llguidance reads the time in milliseconds from a function of this name.
#[unsafe(no_mangle)]
extern "C" fn now() -> f64 {
    js_sys::Date::now()
}

#[wasm_bindgen]
pub struct Compiler(compiler::Compiler);

#[wasm_bindgen]
impl Compiler {
    /// `bytes` has the spellings of all tokens, one after the other, and `lengths` says how long each is.
    #[wasm_bindgen(constructor)]
    pub fn new(bytes: &[u8], lengths: &[u32]) -> Result<Compiler, String> {
        let mut rest = bytes;
        let spellings = lengths.iter().map(|length| rest.split_off(..*length as usize).unwrap_or_default().to_vec());
        compiler::Compiler::new(&spellings.collect::<Vec<_>>()).map(Self)
    }

    pub fn compile(&self, lark: String) -> Result<Parser, String> {
        self.0.compile(lark).map(Parser)
    }
}

#[wasm_bindgen]
pub struct Parser(compiler::Parser);

#[wasm_bindgen]
impl Parser {
    pub fn mask(&mut self) -> Result<Vec<u32>, String> {
        self.0.mask()
    }

    pub fn accept(&mut self, token: u32) -> Result<(), String> {
        self.0.accept(token)
    }

    pub fn fork(&self) -> Parser {
        Self(self.0.clone())
    }
}

/// Returns 1 if the pattern is within the limits and else 0, and then the fuel that it took.
#[wasm_bindgen(js_name = explorePattern)]
pub fn explore_pattern(pattern: &str, fuel: u64) -> Result<Vec<u64>, String> {
    compiler::explore_pattern(pattern, fuel).map(|(is_small, used_fuel)| vec![is_small.into(), used_fuel])
}
