//! Tests that imports point down the layer table of `docs/architecture.md`, and that the engine has no import cycles.
//!
//! Test code is exempt, since a test may set up its case with any part of the crate.

mod imports;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use imports::Imports;

/// The crate's modules, from the top down. A module may import only from the rows below its own.
const LAYERS: &[&[&str]] = &[
    &["cli", "server", "desktop", "web"],
    &["runtime"],
    &["protocol"],
    &["embedding"],
    &["chat"],
    &["engine"],
    &["models"],
    &["layers"],
    &["weights"],
    &["kernels"],
    &["gpu"],
    &["atomic", "config", "parallel"],
    &["error"],
    &["printable"],
];

/// `warpweft serve` and the desktop app's API switch start the server. Its modules are private, so they can use only
/// its public entry. Those are the only imports between front ends.
const SERVER_USERS: [&str; 2] = ["cli", "desktop"];

fn layer_of(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&module))
}

/// Describes each module that has no layer, and each import that does not point down.
fn layer_violations(imports: &Imports) -> BTreeSet<String> {
    let mut violations = BTreeSet::new();
    for module in imports.children_of_root() {
        if layer_of(module).is_none() {
            violations.insert(format!("`{module}` is not in the layer table"));
        }
    }
    for import in imports.resolved() {
        // The crate root only re-exports.
        let Some(from) = import.module.first() else { continue };
        let file = &import.file;
        let Some(to) = import.target.first().filter(|name| *name != "*") else {
            violations.insert(format!("{file} imports the whole crate root"));
            continue;
        };
        let starts_server = SERVER_USERS.contains(&from.as_str()) && to == "server";
        if from == to || starts_server {
            continue;
        }
        let direction = match (layer_of(from), layer_of(to)) {
            (Some(own), Some(other)) if other < own => "up",
            (Some(own), Some(other)) if other == own => "sideways",
            _ => continue,
        };
        violations.insert(format!("{file} imports {} ({direction})", import.target.join("::")));
    }
    violations
}

/// Describes each import between two child modules of the engine that is part of a cycle.
fn engine_cycles(imports: &Imports) -> BTreeSet<String> {
    let resolved = imports.resolved();
    let mut edges: BTreeMap<(&str, &str), &str> = BTreeMap::new();
    for import in &resolved {
        if let ([from_layer, from, ..], [to_layer, to, ..]) = (&import.module[..], &import.target[..])
            && from_layer == "engine"
            && to_layer == "engine"
            && from != to
        {
            edges.entry((from, to)).or_insert(&import.file);
        }
    }
    let mut cycles = BTreeSet::new();
    for ((from, to), file) in &edges {
        let mut reached = BTreeSet::from([*to]);
        let mut pending = vec![*to];
        while let Some(module) = pending.pop() {
            for (source, target) in edges.keys() {
                if *source == module && reached.insert(target) {
                    pending.push(target);
                }
            }
        }
        if reached.contains(from) {
            cycles.insert(format!("{from} -> {to} in {file}"));
        }
    }
    cycles
}

fn imports_of_this_crate() -> Imports {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    Imports::read(&|file| std::fs::read_to_string(root.join(file)).ok())
}

#[test]
fn imports_point_down_the_layer_table() {
    let violations = layer_violations(&imports_of_this_crate());
    assert!(violations.is_empty(), "{violations:#?}");
}

#[test]
fn the_engine_has_no_import_cycles() {
    let cycles = engine_cycles(&imports_of_this_crate());
    assert!(cycles.is_empty(), "{cycles:#?}");
}

/// Reads a small crate in which `changes` replace or add files.
fn imports_of_example(changes: &[(&str, &str)]) -> Imports {
    let mut files = BTreeMap::from([
        ("src/lib.rs", "mod cli; mod server; mod engine; mod gpu; pub use engine::{Engine, Job as Request};"),
        ("src/cli.rs", "use crate::server::serve; use crate::{Engine, gpu::Gpu};"),
        ("src/server.rs", ""),
        ("src/engine/mod.rs", "mod cache; mod runner; mod scheduler; use runner::Runner; pub struct Engine;"),
        ("src/engine/cache.rs", ""),
        ("src/engine/runner/mod.rs", "use super::scheduler::Batch;"),
        ("src/engine/scheduler.rs", "use crate::engine::cache::Cache;"),
        ("src/gpu.rs", ""),
    ]);
    files.extend(changes.iter().copied());
    Imports::read(&|file| files.get(file).map(|text| text.to_string()))
}

#[test]
fn the_checker_finds_every_form_of_upward_import() {
    for code in [
        "use crate::engine::Engine;",
        "use crate::engine::*;",
        "use crate::engine::{self as upper};",
        "use crate::{gpu::{self, Gpu}, engine::{cache::Cache}};",
        "use {std::fmt, crate::engine};",
        "use crate::Engine;",
        "use crate::{Request as Work};",
        "use crate::*;",
        "use crate as root;",
        "use super::engine::Engine;",
        "fn f() -> Option<crate::Engine> { None }",
        "fn f() { println!(\"{}\", crate::engine::limit::<u32>()); }",
        "mod inner { fn f() { super::super::engine::run() } }",
        "#[cfg(any(test, feature = \"cli\"))] use crate::Engine;",
        "#[cfg(not(test))] use crate::Engine;",
        "#[cfg(test)] fn f() {} use crate::Engine;",
        "struct S { #[cfg(test)] a: u32, b: crate::Engine }",
    ] {
        let violations = layer_violations(&imports_of_example(&[("src/gpu.rs", code)]));
        assert_eq!(violations.len(), 1, "{code}: {violations:?}");
    }
}

#[test]
fn the_checker_finds_sideways_imports_and_modules_without_a_layer() {
    let sideways = imports_of_example(&[("src/server.rs", "use crate::cli::Flags;")]);
    assert_eq!(Vec::from_iter(layer_violations(&sideways)), ["src/server.rs imports cli::Flags (sideways)"]);
    let unlisted = imports_of_example(&[("src/lib.rs", "mod extra;"), ("src/extra.rs", "")]);
    assert_eq!(Vec::from_iter(layer_violations(&unlisted)), ["`extra` is not in the layer table"]);
}

#[test]
fn the_checker_passes_comments_strings_and_test_code() {
    for code in [
        "/// See [`crate::Engine`].\npub(crate) fn f() -> &'static str { \"crate::Engine\" } // crate::Engine",
        "pub(super) struct S; pub(in crate::gpu) struct T; mod inner { use super::*; }",
        "#[cfg(test)] mod tests { use crate::Engine; }",
        "#[cfg(test)] mod tests;",
        "#[cfg(all(test, feature = \"cli\"))] use crate::{Engine, Request};",
        "#[cfg(test)] fn f() -> Result<u32, crate::Engine> { crate::engine::run() }",
    ] {
        let imports = imports_of_example(&[("src/gpu.rs", code)]);
        assert!(layer_violations(&imports).is_empty(), "{code}");
    }
}

#[test]
fn the_checker_finds_a_cycle_through_a_re_export() {
    assert!(engine_cycles(&imports_of_example(&[])).is_empty());
    let cycles = engine_cycles(&imports_of_example(&[("src/engine/cache.rs", "use super::Runner;")]));
    let expected = [
        "cache -> runner in src/engine/cache.rs",
        "runner -> scheduler in src/engine/runner/mod.rs",
        "scheduler -> cache in src/engine/scheduler.rs",
    ];
    assert_eq!(Vec::from_iter(cycles), expected);
}
