//! Finds which top-level modules of a crate import which others, by parsing the crate's sources.
//!
//! An import is any path: in a `use` item, in code, in a macro or in an attribute. A path is
//! followed through re-exports and renames. Comments and `#[cfg(test)]` items are left out, and a
//! method call is not seen, since it has no path.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use proc_macro2::{Ident, TokenStream, TokenTree};
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, Item, Meta, Token, UseTree};

/// The segments of a path from the crate's root, without `crate`.
type AbsolutePath = Vec<String>;

/// Gives the text of a file under `src`, if the file exists.
type ReadFile<'a> = &'a dyn Fn(&str) -> Option<String>;

/// One top-level module's use of another. An item that `lib.rs` itself defines counts as a
/// module, so that no import can hide behind one.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Import {
    pub from: String,
    pub to: String,
    pub file: String,
    pub line: usize,
    /// The name under which a `pub use` offers the import, as in `program::Store`.
    pub reexport: Option<String>,
}

impl fmt::Display for Import {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}: `{}` imports `{}`", self.file, self.line, self.from, self.to)
    }
}

pub struct ImportGraph {
    pub modules: BTreeSet<String>,
    pub imports: BTreeSet<Import>,
}

impl ImportGraph {
    /// Parses `lib.rs` and every module that it declares.
    pub fn parse(read: ReadFile<'_>) -> Self {
        let mut collector = Collector {
            read,
            file: String::new(),
            module: Vec::new(),
            top_level: None,
            names: Names::default(),
            mentions: Vec::new(),
        };
        collector.visit_source("lib.rs".to_owned());

        let mut imports = BTreeSet::new();
        for mention in collector.mentions {
            for to in collector.names.modules_reached_by(mention.path) {
                if to != mention.from {
                    imports.insert(Import {
                        from: mention.from.clone(),
                        to,
                        file: mention.file.clone(),
                        line: mention.line,
                        reexport: mention.reexport.clone(),
                    });
                }
            }
        }
        Self { modules: collector.names.top_level, imports }
    }
}

/// The names that a crate declares.
#[derive(Default)]
struct Names {
    top_level: BTreeSet<String>,
    /// The modules at every depth.
    modules: BTreeSet<AbsolutePath>,
    /// For each name that a `use` item adds to a module, the path that the name stands for.
    aliases: BTreeMap<AbsolutePath, AbsolutePath>,
}

impl Names {
    /// The top-level modules that `path` passes through on the way to its definition.
    fn modules_reached_by(&self, path: AbsolutePath) -> BTreeSet<String> {
        let mut reached = BTreeSet::new();
        let mut followed = BTreeSet::new();
        let mut pending = vec![path];
        while let Some(path) = pending.pop() {
            let Some(first) = path.first() else { continue };
            if first == "*" {
                return self.top_level.clone();
            }
            if self.top_level.contains(first) {
                reached.insert(first.clone());
            }
            let depth = (1..=path.len()).take_while(|&end| self.modules.contains(&path[..end]));
            let (module, within) = path.split_at(depth.count());
            let Some((name, rest)) = within.split_first() else { continue };
            let mut aliases = Vec::new();
            if name == "*" {
                let is_in_module = |alias: &AbsolutePath| alias[..alias.len() - 1] == *module;
                aliases.extend(self.aliases.iter().filter(|(alias, _)| is_in_module(alias)));
            } else {
                aliases.extend(self.aliases.get_key_value(&path[..=module.len()]));
            }
            for (alias, target) in aliases {
                if followed.insert(alias) {
                    pending.push([target, rest].concat());
                }
            }
        }
        reached
    }
}

/// A path as it stands in the sources, before re-exports are followed.
struct Mention {
    from: String,
    path: AbsolutePath,
    file: String,
    line: usize,
    reexport: Option<String>,
}

struct Collector<'a> {
    read: ReadFile<'a>,
    /// The file that is being visited.
    file: String,
    /// The module that is being visited.
    module: AbsolutePath,
    /// The top-level module that is being visited. The re-exports of `lib.rs` are in none.
    top_level: Option<String>,
    names: Names,
    mentions: Vec<Mention>,
}

impl Collector<'_> {
    fn visit_source(&mut self, file: String) {
        let text = (self.read)(&file).unwrap_or_else(|| panic!("cannot read {file}"));
        let syntax = syn::parse_file(&text).unwrap_or_else(|error| panic!("{file}: {error}"));
        let outer_file = std::mem::replace(&mut self.file, file);
        self.visit_file(&syntax);
        self.file = outer_file;
    }

    /// Resolves `crate`, `super` and `self` in a path of the current module.
    fn absolute(&self, segments: &[String]) -> AbsolutePath {
        let mut path = self.module.clone();
        for segment in segments {
            match segment.as_str() {
                "crate" => path.clear(),
                "super" => _ = path.pop(),
                "self" => {}
                name => path.push(name.to_owned()),
            }
        }
        path
    }

    fn mention(&mut self, segments: &[String], line: usize, reexport: Option<String>) {
        if let Some(from) = self.top_level.clone() {
            let path = self.absolute(segments);
            self.mentions.push(Mention { from, path, file: self.file.clone(), line, reexport });
        }
    }

    /// Records each leaf of a `use` tree that comes after the segments in `prefix`.
    fn collect_use(&mut self, prefix: &[String], tree: &UseTree, is_public: bool) {
        let extended = |name: &Ident| [prefix, &[name.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.collect_use(&extended(&path.ident), &path.tree, is_public),
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.collect_use(prefix, tree, is_public);
                }
            }
            UseTree::Name(leaf) => self.add_alias(&extended(&leaf.ident), &leaf.ident, is_public),
            UseTree::Rename(leaf) => {
                self.add_alias(&extended(&leaf.ident), &leaf.rename, is_public);
            }
            UseTree::Glob(glob) => {
                let line = glob.star_token.span.start().line;
                assert!(self.top_level.is_some(), "lib.rs:{line}: re-export each item by name");
                self.mention(&[prefix, &["*".to_owned()]].concat(), line, None);
            }
        }
    }

    fn add_alias(&mut self, segments: &[String], name: &Ident, is_public: bool) {
        let target = self.absolute(segments);
        let mut alias = self.module.clone();
        if name == "self" {
            alias.extend(target.last().cloned());
        } else {
            alias.push(name.to_string());
        }
        self.mention(segments, name.span().start().line, is_public.then(|| alias.join("::")));
        self.names.aliases.insert(alias, target);
    }

    /// Records the paths in a macro or an attribute, whose contents `syn` does not parse.
    fn collect_tokens(&mut self, prefix: &[String], tokens: TokenStream) {
        let mut segments = prefix.to_vec();
        let mut colons = 0;
        for token in tokens {
            // Only `::` continues a path. Any other token starts anew.
            let is_colon = matches!(&token, TokenTree::Punct(punct) if punct.as_char() == ':');
            if is_colon {
                colons += 1;
                continue;
            }
            if colons != 2 {
                segments = prefix.to_vec();
            }
            colons = 0;
            match token {
                TokenTree::Ident(name) => {
                    segments.push(name.to_string());
                    self.mention(&segments, name.span().start().line, None);
                }
                TokenTree::Group(group) => self.collect_tokens(&segments, group.stream()),
                TokenTree::Punct(_) | TokenTree::Literal(_) => {}
            }
        }
    }
}

impl Visit<'_> for Collector<'_> {
    fn visit_item(&mut self, item: &Item) {
        if attributes(item).iter().any(is_only_for_tests) {
            return;
        }
        match top_level_name(item) {
            Some(name) if self.top_level.is_none() => {
                self.names.top_level.insert(name.to_string());
                self.top_level = Some(name.to_string());
                visit::visit_item(self, item);
                self.top_level = None;
            }
            _ => visit::visit_item(self, item),
        }
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        self.module.push(item.ident.to_string());
        self.names.modules.insert(self.module.clone());
        let stem = self.module.join("/");
        if item.content.is_some() {
            visit::visit_item_mod(self, item);
        } else if (self.read)(&format!("{stem}.rs")).is_some() {
            self.visit_source(format!("{stem}.rs"));
        } else {
            self.visit_source(format!("{stem}/mod.rs"));
        }
        self.module.pop();
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.collect_use(&[], &item.tree, matches!(item.vis, syn::Visibility::Public(_)));
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let segments: Vec<_> = path.segments.iter().map(|it| it.ident.to_string()).collect();
        self.mention(&segments, path.segments[0].ident.span().start().line, None);
        visit::visit_path(self, path);
    }

    fn visit_token_stream(&mut self, tokens: &TokenStream) {
        self.collect_tokens(&[], tokens.clone());
    }
}

/// The name under which an item of `lib.rs` is a node of the graph.
fn top_level_name(item: &Item) -> Option<&Ident> {
    match item {
        Item::Mod(item) => Some(&item.ident),
        Item::Fn(item) => Some(&item.sig.ident),
        Item::Const(item) => Some(&item.ident),
        Item::Static(item) => Some(&item.ident),
        Item::Type(item) => Some(&item.ident),
        Item::Struct(item) => Some(&item.ident),
        Item::Enum(item) => Some(&item.ident),
        Item::Trait(item) => Some(&item.ident),
        _ => None,
    }
}

/// The attributes of the kinds of item that tests are made of.
fn attributes(item: &Item) -> &[Attribute] {
    match item {
        Item::Mod(item) => &item.attrs,
        Item::Use(item) => &item.attrs,
        Item::Fn(item) => &item.attrs,
        Item::Impl(item) => &item.attrs,
        Item::Struct(item) => &item.attrs,
        _ => &[],
    }
}

fn is_only_for_tests(attribute: &Attribute) -> bool {
    attribute.path().is_ident("cfg") && attribute.parse_args().is_ok_and(|it| requires_test(&it))
}

/// Whether the condition of a `cfg` holds only when tests are built.
fn requires_test(condition: &Meta) -> bool {
    match condition {
        Meta::Path(path) => path.is_ident("test") || path.is_ident("doctest"),
        Meta::List(list) if list.path.is_ident("all") => {
            let parts = list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated);
            parts.is_ok_and(|parts| parts.iter().any(requires_test))
        }
        Meta::List(_) | Meta::NameValue(_) => false,
    }
}
