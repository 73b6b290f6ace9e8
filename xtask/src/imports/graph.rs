//! Reads which source files of a crate import which others. Tests are left out.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use syn::visit::{self, Visit};
use syn::{Attribute, ItemMod, ItemUse, Meta, UseTree, Visibility};

/// A path starts at the crate's root, as in `["kernel", "btf"]`.
pub type Name = Vec<String>;

/// Each module comes with the modules that define what it imports.
pub type Graph = BTreeMap<Name, BTreeSet<Name>>;

#[derive(Default)]
struct Module {
    name: Name,
    children: Vec<String>,
    imports: Vec<Name>,
    reexports: BTreeMap<String, Name>,
}

pub fn read(source: &Path) -> Result<Graph> {
    let (mut modules, mut pending) = (BTreeMap::new(), vec![Name::new()]);
    while let Some(name) = pending.pop() {
        let path = source.join(name.join("/"));
        let candidates = [path.join("lib.rs"), path.join("mod.rs"), path.with_extension("rs")];
        let file =
            candidates.iter().find(|file| file.exists()).with_context(|| format!("no file for {name:?}"))?;
        let syntax =
            syn::parse_file(&fs::read_to_string(file)?).with_context(|| file.display().to_string())?;
        let mut module = Module { name: name.clone(), ..Module::default() };
        module.visit_file(&syntax);
        pending.extend(module.children.iter().map(|child| [name.clone(), vec![child.clone()]].concat()));
        modules.insert(name, module);
    }
    let imports = |module: &Module| {
        let targets = module.imports.iter().map(|path| definer(&modules, module, path));
        targets.filter(|target| *target != module.name && !target.is_empty()).collect()
    };
    Ok(modules.iter().map(|(name, module)| (name.clone(), imports(module))).collect())
}

/// Finds the module that defines what a path in `from` names. It gives the crate's root for a path that leads outside.
fn definer(modules: &BTreeMap<Name, Module>, from: &Module, path: &[String]) -> Name {
    let mut here = from.name.clone();
    for (index, segment) in path.iter().enumerate() {
        let module = &modules[&here];
        match segment.as_str() {
            "crate" => here.clear(),
            "super" => drop(here.pop()),
            "self" => {}
            _ if module.children.contains(segment) => here.push(segment.clone()),
            _ if index == 0 => return Name::new(),
            _ => return module.reexports.get(segment).map_or(here, |path| definer(modules, module, path)),
        }
    }
    here
}

fn has(attributes: &[Attribute], name: &str, argument: &str) -> bool {
    let is_it = |each: &Attribute| matches!(&each.meta, Meta::List(list) if list.path.is_ident(name) && list.tokens.to_string() == argument);
    attributes.iter().any(is_it)
}

fn flatten(tree: &UseTree, prefix: &[String]) -> Vec<Name> {
    let with = |last: &syn::Ident| [prefix, &[last.to_string()]].concat();
    match tree {
        UseTree::Path(path) => flatten(&path.tree, &with(&path.ident)),
        UseTree::Group(group) => group.items.iter().flat_map(|item| flatten(item, prefix)).collect(),
        UseTree::Name(name) => vec![with(&name.ident)],
        UseTree::Rename(rename) => vec![with(&rename.ident)],
        UseTree::Glob(_) => vec![prefix.to_vec()],
    }
}

impl Module {
    /// A macro's arguments have no fixed syntax, so only the paths in them that start at the crate's root are read.
    fn read_tokens(&mut self, tokens: &str) {
        let joined = tokens.replace(" :: ", "::");
        let paths = joined.split(|each: char| !each.is_alphanumeric() && !"_:".contains(each));
        let absolute = paths.filter(|path| path.starts_with("crate::"));
        self.imports.extend(absolute.map(|path| path.split("::").map(str::to_owned).collect()));
    }
}

impl Visit<'_> for Module {
    fn visit_item_mod(&mut self, item: &ItemMod) {
        match &item.content {
            _ if has(&item.attrs, "cfg", "test") => {}
            None => self.children.push(item.ident.to_string()),
            Some(_) => visit::visit_item_mod(self, item),
        }
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.read_tokens(&call.tokens.to_string());
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        for path in flatten(&item.tree, &[]).into_iter().filter(|_| !has(&item.attrs, "cfg", "test")) {
            // Whoever uses a re-export imports the module that defines it.
            if let Some(last) = path.last().filter(|_| !matches!(item.vis, Visibility::Inherited)) {
                self.reexports.insert(last.clone(), path.clone());
                // A hidden re-export only keeps a released path.
                if path[0] != "crate" || has(&item.attrs, "doc", "hidden") {
                    continue;
                }
            }
            self.imports.push(path);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.imports.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    /// `pub(super)` names a module, and imports nothing.
    fn visit_visibility(&mut self, _: &Visibility) {}
}
