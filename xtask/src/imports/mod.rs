//! Checks that the agent's imports go one way, as docs/architecture.md describes.

mod graph;

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};

use graph::{Graph, Name};

/// The lowest layer comes first. A part may import only the parts of lower layers.
const LAYERS: &[&[&str]] = &[
    &["util"],
    &["catalog"],
    &["kernel", "host", "track", "cluster"],
    &["names"],
    &["backend/api"],
    &["gather", "diagnose"],
    &["backend/*"],
    &["backend"],
    &["incidents", "journal"],
    &["export"],
    &["view"],
    &["bundle"],
    &["daemon"],
    &["cli"],
    &["parsers"],
];
/// These read the machine, so the diagnosis must not import them.
const IMPURE: [&str; 5] = ["kernel", "host", "track", "cluster", "names"];
/// No files of these may import each other in a circle.
const WITHOUT_CIRCLES: [&str; 4] = ["kernel", "gather", "diagnose", "backend"];

pub fn check(source: &Path) -> Result<()> {
    let faults = faults(&graph::read(source)?);
    ensure!(faults.is_empty(), "imports must go one way (see docs/architecture.md):\n{}", faults.join("\n"));
    Ok(())
}

/// Each folder of `backend` is a part of its own.
fn part(name: &Name) -> String {
    name[..name.len().min(if name[0] == "backend" { 2 } else { 1 })].join("/")
}

fn layer(part: &str) -> Option<usize> {
    let find = |wanted| LAYERS.iter().position(|layer| layer.contains(&wanted));
    find(part).or_else(|| find("backend/*").filter(|_| part.starts_with("backend/")))
}

/// Lists the modules of its own part that a module imports, directly or through others.
fn reached<'a>(graph: &'a Graph, start: &'a Name) -> BTreeSet<&'a Name> {
    let (mut found, mut pending) = (BTreeSet::new(), vec![start]);
    while let Some(name) = pending.pop() {
        pending.extend(graph[name].iter().filter(|next| part(next) == part(start) && found.insert(*next)));
    }
    found
}

fn faults(graph: &Graph) -> Vec<String> {
    let mut faults = Vec::new();
    for (name, imports) in graph.iter().filter(|(name, _)| !name.is_empty()) {
        let (shown, own, within) = (name.join("::"), part(name), reached(graph, name));
        if layer(&own).is_none() {
            faults.push(format!("{shown} is in no layer"));
        }
        let upward = imports.iter().filter(|other| part(other) != own && layer(&part(other)) >= layer(&own));
        faults.extend(
            upward.map(|other| format!("{shown} imports {}, which is in no lower layer", other.join("::"))),
        );
        if WITHOUT_CIRCLES.contains(&name[0].as_str()) && within.contains(name) {
            faults.push(format!("{shown} is in a circle of imports"));
        }
        if own == "diagnose" || (name[0] == "backend" && name.ends_with(&["rules".to_owned()])) {
            let all = within.iter().flat_map(|other| &graph[*other]).chain(imports);
            let impure: BTreeSet<_> =
                all.map(|other| other[0].as_str()).filter(|top| IMPURE.contains(top)).collect();
            faults.extend(impure.iter().map(|top| format!("{shown} must be pure, and imports {top}")));
        }
    }
    faults
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// The crate is clean until `file` gets the line `more`.
    fn faults_with(file: &str, more: &str) -> Result<Vec<String>> {
        let source = tempfile::tempdir()?;
        for (name, text) in [
            ("lib.rs", "mod backend; mod gather; mod kernel;"),
            ("kernel/mod.rs", "mod a; mod b; pub use a::A; pub use b::B;"),
            ("kernel/a.rs", "use super::B; #[cfg(test)] mod tests { use crate::gather::G; }"),
            ("kernel/b.rs", "use std::fs;"),
            ("gather.rs", "use crate::kernel::{A, B};"),
            ("backend/mod.rs", "mod nfs; mod smb; const LIST: [u8; 2] = [nfs::N, smb::S];"),
            ("backend/nfs/mod.rs", "mod read; mod rules;"),
            ("backend/nfs/read.rs", "use crate::kernel::A;"),
            ("backend/nfs/rules.rs", ""),
            ("backend/smb/mod.rs", ""),
        ] {
            let path = source.path().join(name);
            fs::create_dir_all(path.parent().unwrap())?;
            fs::write(path, format!("{text}\n{}", if name == file { more } else { "" }))?;
        }
        Ok(faults(&graph::read(source.path())?))
    }

    #[test]
    fn each_kind_of_wrong_import_is_found() -> Result<()> {
        assert_eq!(faults_with("", "")?, [""; 0]);
        for (file, more, fault) in [
            (
                "kernel/b.rs",
                "fn f() { crate::gather::run() }",
                "kernel::b imports gather, which is in no lower layer",
            ),
            (
                "kernel/b.rs",
                "fn f() { dbg!(crate::gather::run()); }",
                "kernel::b imports gather, which is in no lower layer",
            ),
            (
                "kernel/b.rs",
                "mod inner { use crate::gather::G; }",
                "kernel::b imports gather, which is in no lower layer",
            ),
            (
                "kernel/b.rs",
                "pub use crate::gather::G;",
                "kernel::b imports gather, which is in no lower layer",
            ),
            ("kernel/b.rs", "use super::A;", "kernel::b is in a circle of imports"),
            (
                "backend/smb/mod.rs",
                "use super::nfs::N;",
                "backend::smb imports backend::nfs, which is in no lower layer",
            ),
            (
                "backend/nfs/rules.rs",
                "use super::read::R;",
                "backend::nfs::rules must be pure, and imports kernel",
            ),
        ] {
            let found = faults_with(file, more)?;
            assert!(found.iter().any(|each| each == fault), "{more}: {found:?}");
        }
        Ok(())
    }
}
