//! Finds the package that owns a file, in the database of dpkg or apk.

use super::root::Root;
use crate::model::Package;

const DPKG_LISTS: &str = "/var/lib/dpkg/info";
const MAX_DATABASE_BYTES: u64 = 16 << 20;
const MAX_LIST_BYTES: u64 = 1 << 20;
const MAX_BYTES_OF_ALL_LISTS: usize = 64 << 20;
const MAX_NAMES: usize = 20_000;
const MAX_FIELD_BYTES: usize = 200;

pub fn owner(root: &Root, path: &str) -> Option<Package> {
    let in_apk = || in_apk(&root.text("/lib/apk/db/installed", MAX_DATABASE_BYTES).ok()?, path);
    let in_dpkg = || {
        let name = dpkg_owner(root, path)?;
        in_dpkg(&root.text("/var/lib/dpkg/status", MAX_DATABASE_BYTES).ok()?, &name)
    };
    in_dpkg().or_else(in_apk)
}

/// A package may list `/bin/x`, where `/bin` is a link to `/usr/bin`.
fn is_same(listed: &str, path: &str) -> bool {
    listed == path || path.strip_prefix("/usr") == Some(listed)
}

fn dpkg_owner(root: &Root, path: &str) -> Option<String> {
    let (names, program) = (root.names(DPKG_LISTS, MAX_NAMES).ok()?, path.rsplit('/').next()?);
    let mut packages: Vec<_> = names.iter().filter_map(|name| name.strip_suffix(".list")).collect();
    // Most packages are named after their program, and reading every list could miss the deadline.
    packages.sort_by_key(|package| !package.contains(program));
    let mut budget = MAX_BYTES_OF_ALL_LISTS;
    for package in packages {
        let list = root.text(&format!("{DPKG_LISTS}/{package}.list"), MAX_LIST_BYTES).unwrap_or_default();
        if list.lines().any(|line| is_same(line, path)) {
            return package.split(':').next().map(str::to_owned);
        }
        budget = budget.checked_sub(list.len())?;
    }
    None
}

fn field<'a>(record: &'a str, key: &str) -> Option<&'a str> {
    record.lines().find_map(|line| line.strip_prefix(key)).filter(|value| value.len() <= MAX_FIELD_BYTES)
}

fn in_dpkg(status: &str, name: &str) -> Option<Package> {
    let record = status.split("\n\n").find(|record| field(record, "Package: ") == Some(name))?;
    Some(Package { manager: "dpkg".into(), name: name.into(), version: field(record, "Version: ")?.into() })
}

/// A record names each directory with `F:`, and then the files in it with `R:`.
fn in_apk(installed: &str, path: &str) -> Option<Package> {
    let (directory, file) = path.rsplit_once('/')?;
    let has_it = |record: &&str| {
        record.split("\nF:").skip(1).any(|group| {
            let mut lines = group.lines();
            lines.next().is_some_and(|listed| is_same(&format!("/{listed}"), directory))
                && lines.any(|line| line.strip_prefix("R:") == Some(file))
        })
    };
    let record = installed.split("\n\n").find(has_it)?;
    Some(Package {
        manager: "apk".into(),
        name: field(record, "P:")?.into(),
        version: field(record, "V:")?.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn apk_gives_the_package_that_has_the_file_in_that_directory() {
        let installed = "P:docs\nV:1\nF:usr/share\nR:s3fs\nF:usr/bin\nR:man\n\nP:s3fs-fuse\nV:1.94-r0\nF:usr\nF:usr/bin\nR:s3fs\n";
        let found = in_apk(installed, "/usr/bin/s3fs").unwrap();
        assert_eq!((found.name.as_str(), found.version.as_str()), ("s3fs-fuse", "1.94-r0"));
        assert_eq!(in_apk(installed, "/usr/local/bin/s3fs"), None);
    }
}
