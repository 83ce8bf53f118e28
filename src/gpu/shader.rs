//! Links WGSL files into one shader.
//!
//! A file imports others as `package::…`, its shapes from `constants`, and tests switches with `@if`, and may mark
//! loops `@unroll`. Names are not mangled, and whatever `main` does not reach is dropped, bindings included.

use std::borrow::Cow;
use std::collections::BTreeMap;

use wesl::syntax::{AccessMode, Attribute, DeclarationKind, GlobalDeclaration, PathOrigin};
use wesl::{CompileOptions, ModulePath, ResolveError};

use super::Gpu;
use super::unroll::{Loops, unroll};
use crate::{Error, Result};

/// Finds a WGSL file's text by its path, which has no extension.
pub type Library = fn(&str) -> Option<&'static str>;

/// One shader file with everything that specialises it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    pub file: &'static str,
    /// Each constant's value is a WGSL literal.
    constants: BTreeMap<&'static str, String>,
    switches: BTreeMap<&'static str, bool>,
    /// Each alias is an import that stands for a file of the caller's choice.
    aliases: BTreeMap<&'static str, &'static str>,
}

/// The compiler that a linked shader is meant for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Gpu,
    /// A software driver, to which unrolled loops bring nothing but a long compilation.
    Cpu,
    /// A browser demands an `enable subgroups;` that naga rejects. A file writes that under the switch `BROWSER`.
    Browser,
    /// A browser on a software driver.
    BrowserCpu,
}

impl Target {
    fn loops(self) -> Loops {
        match self {
            // lavapipe then compiles about four times as fast, and runs half as fast, which suits tests.
            Self::Cpu if std::env::var_os("WARPWEFT_QUICK_COMPILE").is_some() => Loops::Rolled,
            Self::Cpu | Self::BrowserCpu => Loops::Plain,
            Self::Gpu | Self::Browser => Loops::Unrolled,
        }
    }
}

/// A variant as plain WGSL.
pub struct Linked {
    pub wgsl: String,
    pub bindings: Vec<Binding>,
}

/// A buffer that a shader uses.
pub struct Binding {
    pub name: String,
    pub number: u32,
    pub is_written: bool,
}

impl Variant {
    pub fn new(file: &'static str) -> Self {
        Self { file, constants: BTreeMap::new(), switches: BTreeMap::new(), aliases: BTreeMap::new() }
    }

    pub fn int(mut self, name: &'static str, value: u32) -> Self {
        self.constants.insert(name, format!("{value}u"));
        self
    }

    pub fn float(mut self, name: &'static str, value: f32) -> Self {
        self.constants.insert(name, format!("{value:e}f"));
        self
    }

    /// A switch that is never set is off.
    pub fn switch(mut self, name: &'static str, on: bool) -> Self {
        self.switches.insert(name, on);
        self
    }

    pub fn alias(mut self, import: &'static str, file: &'static str) -> Self {
        self.aliases.insert(import, file);
        self
    }

    /// Whether this is one of the kernels that nearly all of a step's time goes into.
    pub fn is_hot(&self) -> bool {
        ["matmul/", "attention/", "mla/", "ssm/"].iter().any(|folder| self.file.starts_with(folder))
    }

    /// Names what decides the code, as opposed to the shapes: the file, the switches that are on, and the aliases.
    #[cfg(test)]
    pub fn kind(&self) -> String {
        let switches = self.switches.iter().filter_map(|(name, on)| on.then_some(*name));
        let parts: Vec<&str> = [self.file].into_iter().chain(switches).chain(self.aliases.values().copied()).collect();
        parts.join("-").replace('/', "_").to_lowercase()
    }

    /// Returns the constant `THREADS`, which is the workgroup size of most kernels.
    #[cfg(test)]
    pub fn threads(&self) -> Option<u32> {
        self.constants.get("THREADS")?.trim_end_matches('u').parse().ok()
    }

    /// Names the file, the weight format and all constants but those of a matrix's shape.
    #[cfg(test)]
    pub fn tiling(&self) -> String {
        let is_shape =
            |name: &str| ["COLUMNS", "WEIGHT_ROW", "EXPERT", "STRIDE", "WIDTH"].iter().any(|it| name.contains(it));
        let constants: Vec<_> = self.constants.iter().filter(|(name, _)| !is_shape(name)).collect();
        format!("{} {:?} {:?} {constants:?}", self.file, self.aliases, self.switches.get("INT8"))
    }

    pub fn link(&self, library: Library, target: Target) -> Result<Linked> {
        let mut options = CompileOptions { validate: false, ..CompileOptions::default() };
        let for_browser = matches!(target, Target::Browser | Target::BrowserCpu);
        let switches = self.switches.iter().map(|(name, on)| (*name, *on)).chain([("BROWSER", for_browser)]);
        options.features.flags.extend(switches.map(|(name, on)| (name.to_owned(), on.into())));
        let root = ModulePath::new(PathOrigin::Absolute, self.file.split('/').map(str::to_owned).collect());
        let fault = |cause: String| Error::Device(format!("the {} kernel does not link: {cause}", self.file));
        let mut linked = wesl::compile(&root, &Files { variant: self, library }, &wesl::NoMangler, &options)
            .map_err(|cause| fault(cause.to_string()))?;
        unroll(&mut linked.syntax, target.loops()).map_err(fault)?;
        let bindings = linked.syntax.global_declarations.iter().filter_map(|node| binding(node.node())).collect();
        Ok(Linked { wgsl: linked.to_string(), bindings })
    }
}

fn binding(declaration: &GlobalDeclaration) -> Option<Binding> {
    let GlobalDeclaration::Declaration(variable) = declaration else { return None };
    let number = variable.attributes.iter().find_map(|attribute| match attribute.node() {
        Attribute::Binding(number) => number.to_string().parse().ok(),
        _ => None,
    })?;
    let is_written = matches!(variable.kind, DeclarationKind::Var(Some((_, Some(AccessMode::ReadWrite)))));
    Some(Binding { name: variable.ident.to_string(), number, is_written })
}

struct Files<'a> {
    variant: &'a Variant,
    library: Library,
}

impl wesl::Resolver for Files<'_> {
    fn resolve_source<'a>(&'a self, path: &ModulePath) -> Result<Cow<'a, str>, ResolveError> {
        if path.origin != PathOrigin::Absolute {
            let constants = self.variant.constants.iter();
            return Ok(constants.map(|(name, value)| format!("const {name} = {value};\n")).collect());
        }
        let name = path.components.join("/");
        let file = self.variant.aliases.get(name.as_str()).copied().unwrap_or(&name);
        let missing = || ResolveError::ModuleNotFound(path.clone(), "no such shader".into());
        (self.library)(file).map(Cow::Borrowed).ok_or_else(missing)
    }
}

impl Gpu {
    pub(super) fn target(&self) -> Target {
        match (cfg!(target_arch = "wasm32"), self.summary().software) {
            (true, true) => Target::BrowserCpu,
            (true, false) => Target::Browser,
            (false, true) => Target::Cpu,
            (false, false) => Target::Gpu,
        }
    }
}
