//! The interface of `compiler.rs` in a browser, where that file is a WebAssembly module of its own, so that only
//! programs that use a grammar fetch it. `web/package/src/grammar.js` stands between the two modules.

use wasm_bindgen::prelude::*;

use crate::Error;

#[wasm_bindgen(raw_module = "./grammar.js")]
extern "C" {
    #[wasm_bindgen(catch, js_name = loadCompiler)]
    async fn load_module() -> Result<JsValue, JsValue>;

    #[wasm_bindgen(catch, js_name = explorePattern)]
    fn explore(pattern: &str, fuel: u64) -> Result<Vec<u64>, JsValue>;

    #[wasm_bindgen(js_name = Compiler)]
    type ModuleCompiler;

    #[wasm_bindgen(constructor, js_class = Compiler)]
    fn new(bytes: &[u8], lengths: &[u32]) -> ModuleCompiler;

    #[wasm_bindgen(method, catch, js_class = Compiler)]
    fn compile(this: &ModuleCompiler, lark: &str) -> Result<ModuleParser, JsValue>;

    type ModuleParser;

    #[wasm_bindgen(method, catch)]
    fn mask(this: &ModuleParser) -> Result<Vec<u32>, JsValue>;

    #[wasm_bindgen(method, catch)]
    fn accept(this: &ModuleParser, token: u32) -> Result<(), JsValue>;

    #[wasm_bindgen(method)]
    fn fork(this: &ModuleParser) -> ModuleParser;

    #[wasm_bindgen(method)]
    fn release(this: &ModuleParser);
}

/// Fetches the module, unless it is there. Nothing else here works before that.
pub async fn load_compiler() -> crate::Result<()> {
    load_module().await.map(drop).map_err(|thrown| Error::Hub(message(thrown)))
}

pub struct Compiler(ModuleCompiler);

impl Compiler {
    pub fn new(spellings: &[Vec<u8>]) -> Result<Self, String> {
        let lengths: Vec<u32> = spellings.iter().map(|spelling| spelling.len() as u32).collect();
        Ok(Self(ModuleCompiler::new(&spellings.concat(), &lengths)))
    }

    pub fn compile(&self, lark: String) -> Result<Parser, String> {
        self.0.compile(&lark).map(Parser).map_err(message)
    }
}

pub struct Parser(ModuleParser);

impl Parser {
    pub fn mask(&mut self) -> Result<Vec<u32>, String> {
        self.0.mask().map_err(message)
    }

    pub fn accept(&mut self, token: u32) -> Result<(), String> {
        self.0.accept(token).map_err(message)
    }
}

impl Clone for Parser {
    fn clone(&self) -> Self {
        Self(self.0.fork())
    }
}

impl Drop for Parser {
    fn drop(&mut self) {
        self.0.release();
    }
}

pub fn explore_pattern(pattern: &str, fuel: u64) -> Result<(bool, u64), String> {
    explore(pattern, fuel).map(|pair| (pair[0] == 1, pair[1])).map_err(message)
}

/// `grammar.js` throws only strings.
fn message(thrown: JsValue) -> String {
    thrown.as_string().unwrap_or_else(|| format!("{thrown:?}"))
}
