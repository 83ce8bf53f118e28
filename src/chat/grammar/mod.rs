//! Constrained decoding: holds a reply to a JSON schema or to its tools' schemas, with llguidance.
//!
//! Schemas come from clients, and llguidance trusts them: it recurses along references, and multiplies out
//! intersections without counting the memory. So each schema is first copied and checked against the stated
//! [`limits`], and compiled on a thread whose stack is large enough for anything within them. Computing masks, which
//! happens on the engine's thread, does not recurse with the schema.

#[cfg_attr(all(feature = "web", target_arch = "wasm32"), path = "imported.rs")]
mod compiler;
mod expansion;
mod lark;
#[cfg_attr(all(feature = "web", target_arch = "wasm32"), expect(dead_code, reason = "`wasm/` uses the rest"))]
mod limits;
mod matcher;
mod pattern;
mod schema;
#[cfg(test)]
mod tests;

use std::sync::{Arc, OnceLock};

use super::constraint::OutputConstraint;
use super::reply::is_tag;
use super::tokenizer::spelling::SPECIAL_MARK;
use crate::engine::Grammar;
use crate::{Error, Result};
use compiler::Compiler;
#[cfg(all(feature = "web", target_arch = "wasm32"))]
pub use compiler::load_compiler;
use lark::LooseTools;
use matcher::SchemaMatcher;

/// A tokenizer's tokens as llguidance needs them.
pub struct Vocabulary {
    /// The bytes of each token. Those of a special token that is no tag come after a byte that text never has.
    spellings: Vec<Vec<u8>>,
    /// It is made with the first grammar, since log-probabilities need only the spellings.
    compiler: OnceLock<Result<Compiler, String>>,
}

impl Vocabulary {
    pub fn new(mut spellings: Vec<Vec<u8>>) -> Self {
        for spelling in &mut spellings {
            if let [SPECIAL_MARK, text @ ..] = &spelling[..]
                && str::from_utf8(text).is_ok_and(is_tag)
            {
                spelling.remove(0);
            }
        }
        Self { spellings, compiler: OnceLock::new() }
    }

    /// The bytes that one token adds to a text.
    #[cfg(any(feature = "http", all(feature = "web", target_arch = "wasm32")))]
    pub fn bytes(&self, id: u32) -> Option<&[u8]> {
        match &self.spellings.get(id as usize)?[..] {
            [SPECIAL_MARK, text @ ..] if !text.is_empty() => Some(text),
            bytes => Some(bytes),
        }
    }

    /// Compiles the grammar of a reply. A reply that is whole may go on with one of the settings' end tokens.
    pub fn compile(&self, constraint: &OutputConstraint) -> Result<Arc<dyn Grammar>> {
        if constraint.settings.end_tokens.is_empty() {
            return Err(Error::request("a reply that follows a schema needs an end token"));
        }
        let matcher = on_large_stack(|| {
            let mut compiled = self.matcher(lark::write(constraint, LooseTools::FollowSchemas)?, constraint);
            // A tool that is not strict is promised no more than a call, so its schema is no reason for a refusal.
            if compiled.is_err() && constraint.tools.iter().any(|tool| !tool.strict) {
                compiled = self.matcher(lark::write(constraint, LooseTools::TakeAnyArguments)?, constraint);
            }
            let has_strict_tools = constraint.tools.iter().any(|tool| tool.strict);
            let path = if constraint.settings.schema.is_some() && !has_strict_tools { "schema" } else { "tools" };
            compiled.map_err(|cause| Error::invalid_param(path, format!("cannot be followed: {cause}")))
        })?;
        Ok(Arc::new(matcher))
    }

    fn matcher(&self, lark: String, constraint: &OutputConstraint) -> Result<SchemaMatcher, String> {
        let compiler = self.compiler.get_or_init(|| Compiler::new(&self.spellings)).as_ref()?;
        SchemaMatcher::new(compiler, lark, self.spellings.len() as u32, &constraint.settings.end_tokens)
    }
}

/// Runs `work` with a stack of [`limits::COMPILER_STACK_BYTES`], and waits for it.
#[cfg(not(target_arch = "wasm32"))]
fn on_large_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let builder = std::thread::Builder::new().name("grammar".into()).stack_size(limits::COMPILER_STACK_BYTES);
        let thread = builder.spawn_scoped(scope, work);
        let thread = thread.map_err(|cause| Error::request(format!("the schema cannot be compiled now: {cause}")))?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// A browser has no threads to offer, and its page serves no one else.
#[cfg(target_arch = "wasm32")]
fn on_large_stack<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    work()
}
