//! Finds the paths into this crate that each module names, in `use` declarations and anywhere else in its code.
//!
//! It reads tokens and not a syntax tree, so it also sees macros' arguments and the code of every feature and target.

use std::collections::{BTreeMap, BTreeSet};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// A path from the crate root, without the leading `crate`.
type Path = Vec<String>;

/// Returns the text of a file, given its path from the repository's root.
type ReadFile<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Clone)]
pub struct Import {
    pub file: String,
    /// The module whose code names the path.
    pub module: Path,
    pub target: Path,
}

#[derive(Default)]
pub struct Imports {
    modules: BTreeSet<Path>,
    /// The paths as they are written, relative to their modules.
    written: Vec<Import>,
    /// For each name that a `use` declaration adds to a module, the path as it is written there.
    aliases: BTreeMap<Path, Path>,
}

impl Imports {
    /// Reads `src/lib.rs` and every module under it that is not only for tests.
    pub fn read(read_file: ReadFile) -> Self {
        let mut imports = Self::default();
        imports.read_module(read_file, &[]);
        imports
    }

    pub fn children_of_root(&self) -> impl Iterator<Item = &str> {
        self.modules.iter().filter(|module| module.len() == 1).map(|module| module[0].as_str())
    }

    /// Returns the imports from this crate, each with its target as a path from the crate root.
    pub fn resolved(&self) -> Vec<Import> {
        let resolve = |import: &Import| {
            let target = self.resolve(&import.module, &import.module, &import.target)?;
            Some(Import { target, ..import.clone() })
        };
        self.written.iter().filter_map(resolve).collect()
    }

    /// Resolves a path that is written in `module`, for the code in `user`. A re-export in one of the user's own
    /// ancestors is followed, since it would otherwise hide which sibling is imported. Other crates' paths give `None`.
    fn resolve(&self, user: &[String], module: &[String], written: &[String]) -> Option<Path> {
        let is_relative = ["crate", "super", "self"].contains(&written[0].as_str());
        if !is_relative && !self.modules.contains(&[module, &written[..1]].concat()) {
            return None;
        }
        let mut path = module.to_vec();
        for (index, segment) in written.iter().enumerate() {
            match segment.as_str() {
                "crate" => path.clear(),
                "super" => path.truncate(path.len().saturating_sub(1)),
                "self" => {}
                name => {
                    let parent = path.clone();
                    path.push(name.to_owned());
                    if user.len() > parent.len()
                        && user.starts_with(&parent)
                        && !self.modules.contains(&path)
                        && let Some(original) = self.aliases.get(&path)
                    {
                        return self.resolve(user, &parent, &[original, &written[index + 1..]].concat());
                    }
                }
            }
        }
        Some(path)
    }

    fn read_module(&mut self, read_file: ReadFile, module: &[String]) {
        let stem = if module.is_empty() { "lib".to_owned() } else { module.join("/") };
        for file in [format!("src/{stem}.rs"), format!("src/{stem}/mod.rs")] {
            if let Some(text) = read_file(&file) {
                let tokens = text.parse().unwrap_or_else(|cause| panic!("{file}: {cause}"));
                return self.scan(read_file, &file, module, tokens);
            }
        }
        panic!("the module {stem} has no file");
    }

    fn scan(&mut self, read_file: ReadFile, file: &str, module: &[String], stream: TokenStream) {
        let tokens: Vec<TokenTree> = stream.into_iter().collect();
        let mut rest = &tokens[..];
        while let [first, after @ ..] = rest {
            let mut paths = Vec::new();
            rest = match (first, after) {
                (_, [TokenTree::Group(attribute), item @ ..]) if is(first, "#") && is_test_only(attribute.stream()) => {
                    skip_item(item)
                }
                // A visibility such as `pub(in crate::kernels)` imports nothing.
                (_, [TokenTree::Group(_), item @ ..]) if is(first, "pub") => item,
                (_, [TokenTree::Ident(name), body, following @ ..]) if is(first, "mod") => {
                    let child = [module, &[name.to_string()]].concat();
                    self.modules.insert(child.clone());
                    match body {
                        TokenTree::Group(body) => self.scan(read_file, file, &child, body.stream()),
                        _ => self.read_module(read_file, &child),
                    }
                    following
                }
                _ if is(first, "use") => {
                    let end = after.iter().position(|token| is(token, ";")).unwrap_or(after.len());
                    for (path, name) in use_tree(&[], &after[..end]) {
                        self.aliases.insert([module, &[name]].concat(), path.clone());
                        paths.push(path);
                    }
                    &after[end..]
                }
                (TokenTree::Ident(_), _) => {
                    let (path, following) = leading_path(rest);
                    if path.len() > 1 {
                        paths.push(path);
                    }
                    following
                }
                (TokenTree::Group(group), _) => {
                    self.scan(read_file, file, module, group.stream());
                    after
                }
                _ => after,
            };
            for target in paths {
                self.written.push(Import { file: file.to_owned(), module: module.to_vec(), target });
            }
        }
    }
}

fn is(token: &TokenTree, text: &str) -> bool {
    match token {
        TokenTree::Ident(name) => name == text,
        TokenTree::Punct(mark) => text.chars().eq([mark.as_char()]),
        _ => false,
    }
}

fn is_test_only(attribute: TokenStream) -> bool {
    let text = attribute.to_string().replace(' ', "");
    text == "cfg(test)" || text.starts_with("cfg(all(test,")
}

/// Returns the tokens after the item, statement or field that `tokens` starts with.
fn skip_item(tokens: &[TokenTree]) -> &[TokenTree] {
    let mut open_generics = 0;
    for (index, token) in tokens.iter().enumerate() {
        if is(token, "<") {
            open_generics += 1;
        } else if is(token, ">") && open_generics > 0 {
            open_generics -= 1;
        }
        let is_body = matches!(token, TokenTree::Group(group) if group.delimiter() == Delimiter::Brace);
        if is_body || is(token, ";") || (is(token, ",") && open_generics == 0) {
            return &tokens[index + 1..];
        }
    }
    &[]
}

/// Splits `a::b::c` or `a::b::` off the start of `tokens`.
fn leading_path(mut tokens: &[TokenTree]) -> (Path, &[TokenTree]) {
    let mut path = Path::new();
    while let [TokenTree::Ident(name), after @ ..] = tokens {
        path.push(name.to_string());
        match after {
            [one, other, following @ ..] if is(one, ":") && is(other, ":") => tokens = following,
            _ => return (path, after),
        }
    }
    (path, tokens)
}

/// Flattens the tree of a `use` declaration into its paths, each with the name that it declares.
fn use_tree(prefix: &[String], tokens: &[TokenTree]) -> Vec<(Path, String)> {
    let (segments, rest) = leading_path(tokens);
    let mut path = [prefix, &segments].concat();
    let name = match rest {
        [TokenTree::Group(group)] => {
            let inner: Vec<TokenTree> = group.stream().into_iter().collect();
            let branches = inner.split(|token| is(token, ",")).filter(|branch| !branch.is_empty());
            return branches.flat_map(|branch| use_tree(&path, branch)).collect();
        }
        [keyword, alias] if is(keyword, "as") => Some(alias.to_string()),
        [glob] if is(glob, "*") => {
            path.push("*".to_owned());
            // A glob declares no name of its own.
            Some(String::new())
        }
        _ => path.iter().rfind(|segment| *segment != "self").cloned(),
    };
    match name {
        Some(name) if !path.is_empty() => vec![(path, name)],
        _ => Vec::new(),
    }
}
