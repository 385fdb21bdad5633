//! No crate has an import cycle among its top-level modules.
//!
//! The sources are read as tokens, which includes the bodies of macros and needs no compiler. Unit tests are excluded.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use petgraph::algo::tarjan_scc;
use petgraph::graphmap::DiGraphMap;
use proc_macro2::{TokenStream, TokenTree};
use walkdir::WalkDir;

/// The name of the module that contains the items which `lib.rs` itself defines.
const ROOT: &str = "lib";

fn tokenize(source: &str) -> Vec<TokenTree> {
    let without_tests = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    without_tests.parse::<TokenStream>().unwrap().into_iter().collect()
}

fn is_punctuation(token: &TokenTree, character: char) -> bool {
    matches!(token, TokenTree::Punct(punctuation) if punctuation.as_char() == character)
}

fn list_identifiers(tokens: impl IntoIterator<Item = TokenTree>) -> Vec<String> {
    let flatten = |token| match token {
        TokenTree::Ident(identifier) => vec![identifier.to_string()],
        TokenTree::Group(group) => list_identifiers(group.stream()),
        _ => Vec::new(),
    };
    tokens.into_iter().flat_map(flatten).collect()
}

/// Returns the names in the crate root that the paths of a module `depth` levels below it start with.
fn list_root_names(tokens: &[TokenTree], depth: usize) -> Vec<String> {
    let mut names = Vec::new();
    for (index, token) in tokens.iter().enumerate() {
        let rest = &tokens[index..];
        let has_prefix = |keyword: &str, count| {
            rest.len() > 3 * count
                && rest.chunks(3).take(count).all(|segment| {
                    matches!(&segment[0], TokenTree::Ident(name) if name == keyword) && is_punctuation(&segment[1], ':')
                })
        };
        let prefix = [("crate", 1), ("super", depth)].into_iter().find(|&(keyword, count)| has_prefix(keyword, count));
        match (token, prefix.map(|(_, count)| &rest[3 * count])) {
            (TokenTree::Group(group), _) => names.extend(list_root_names(&Vec::from_iter(group.stream()), depth)),
            (_, Some(TokenTree::Group(group))) => {
                let paths = Vec::from_iter(group.stream());
                let paths = paths.split(|token| is_punctuation(token, ','));
                names.extend(paths.filter_map(|path| path.first().map(ToString::to_string)));
            }
            (_, name) => names.extend(name.map(ToString::to_string)),
        }
    }
    names
}

/// Returns the imports within each cycle of the crate whose sources, by path below `src`, are `files`.
fn find_cycles(files: &BTreeMap<String, String>) -> Vec<String> {
    let get_module = |path: &str| path.split(['/', '.']).next().unwrap().to_owned();
    let mut owners: BTreeMap<_, _> = files.keys().map(|path| (get_module(path), get_module(path))).collect();
    let mut imports = BTreeSet::new();
    for statement in tokenize(&files["lib.rs"]).split(|token| is_punctuation(token, ';')) {
        let identifiers = list_identifiers(statement.iter().cloned());
        let position = statement.iter().position(|token| ["use", "mod"].contains(&token.to_string().as_str()));
        let (items, declaration) = statement.split_at(position.unwrap_or(statement.len()));
        imports.extend(list_identifiers(items.iter().cloned()).into_iter().map(|name| (ROOT.to_owned(), name)));
        let mut path =
            identifiers.into_iter().skip_while(|name| name != "use").skip(1).skip_while(|name| name == "crate");
        if let Some(source) = path.next().filter(|_| !declaration.is_empty()) {
            path.for_each(|name| _ = owners.entry(name).or_insert(source.clone()));
        }
    }
    imports.retain(|(_, name)| owners.contains_key(name));
    for (path, source) in files.iter().filter(|(path, _)| *path != "lib.rs" && !path.ends_with("tests.rs")) {
        let depth = path.trim_end_matches("/mod.rs").split('/').count();
        imports.extend(list_root_names(&tokenize(source), depth).into_iter().map(|name| (get_module(path), name)));
    }
    let get_owner = |name| owners.get(name).map_or(ROOT, String::as_str);
    let edges = imports.iter().filter(|(_, name)| name != "*").map(|(module, name)| (module.as_str(), get_owner(name)));
    let graph = DiGraphMap::<_, ()>::from_edges(edges.filter(|(from, to)| from != to));
    let format_cycle = |cycle: Vec<&str>| {
        let edges = graph.all_edges().filter(|(from, to, _)| cycle.contains(from) && cycle.contains(to));
        edges.map(|(from, to, _)| format!("{from} -> {to}")).collect::<Vec<_>>().join(", ")
    };
    tarjan_scc(&graph).into_iter().filter(|cycle| cycle.len() > 1).map(format_cycle).collect()
}

fn read_sources(directory: &Path) -> BTreeMap<String, String> {
    let paths = WalkDir::new(directory).into_iter().map(|entry| entry.unwrap().into_path());
    let read =
        |path: &Path| (path.strip_prefix(directory).unwrap().display().to_string(), fs::read_to_string(path).unwrap());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "rs")).map(|path| read(&path)).collect()
}

#[test]
fn no_crate_has_an_import_cycle() {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let directories = fs::read_dir(workspace).unwrap().map(|entry| entry.unwrap().path().join("src"));
    let crates: Vec<_> = directories.filter(|directory| directory.join("lib.rs").exists()).collect();
    assert!(crates.len() > 10, "found only {crates:?}");
    let list_cycles = |directory: &std::path::PathBuf| {
        let prefix = directory.strip_prefix(workspace).unwrap().display().to_string();
        find_cycles(&read_sources(directory)).into_iter().map(move |cycle| format!("{prefix}: {cycle}"))
    };
    let cycles: Vec<_> = crates.iter().flat_map(list_cycles).collect();
    assert!(cycles.is_empty(), "import cycles:\n{}", cycles.join("\n"));
}

#[test]
fn cycles_are_found_through_every_kind_of_path() {
    let find_with_inner_module = |source: &str| {
        let root = "mod a; mod b; pub use a::{First, Second}; struct InRoot(First);";
        let files = [("lib.rs", root), ("a.rs", "use crate::b::inner;"), ("b/inner.rs", source)];
        find_cycles(&files.map(|(path, source)| (path.to_owned(), source.to_owned())).into())
    };
    for source in ["use crate::a::First;", "use crate::{b, Second};", "fn f() { m!(super::super::a::g()) }"] {
        assert_eq!(find_with_inner_module(source), ["a -> b, b -> a"], "{source}");
    }
    assert_eq!(find_with_inner_module("use crate::InRoot;"), ["a -> b, b -> lib, lib -> a"]);
    assert!(find_with_inner_module("use super::a; // crate::a\npub(crate) fn a() {}").is_empty());
}
