//! Fuzzes journals and bundles, both as raw bytes and as well-formed documents with impossible contents.

use crate::assert_plain;
use mountwatch::{model::Subject, parsers};
use serde_json::{Value, json};
use std::{fs, io::Read, path::Path, sync::LazyLock};

const TESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../agent/tests");
const MARKUP: &str = "<img src=x>";

fn files(directory: &str) -> Vec<Vec<u8>> {
    let mut paths: Vec<_> = fs::read_dir(Path::new(TESTS).join(directory))
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    let contents: Vec<_> = paths.iter().filter_map(|path| fs::read(path).ok()).collect();
    assert!(!contents.is_empty(), "nothing is in {directory}");
    contents
}

pub fn journal(bytes: &[u8]) {
    // Damage before a record must not make that record unreadable.
    let last = json!({"lost": {"time": "9999", "count": 4242}});
    let frames = [bytes, &parsers::journal_frame(&last)].concat();
    for subject in [None, Some(Subject::Path("/run".into()))] {
        let text = parsers::journal(&frames, subject.as_ref());
        assert!(text.contains("4242 records"), "{text}");
        text.split('\n').for_each(assert_plain);
    }
}

pub fn journal_seeds() -> Vec<Vec<u8>> {
    files("stored/v1/journal")
}

pub fn bundle(bytes: &[u8]) {
    if let Ok([text, page]) = parsers::bundle(bytes) {
        text.split('\n').for_each(assert_plain);
        assert!(!page.contains(MARKUP));
    }
}

/// Returns a compressed and an uncompressed bundle, because the checksum rejects any change to the compressed
/// one.
pub fn bundle_seeds() -> Vec<Vec<u8>> {
    let (packed, mut plain) = (files("stored/v1").concat(), Vec::new());
    assert!(flate2::read::GzDecoder::new(packed.as_slice()).read_to_end(&mut plain).is_ok());
    vec![packed, plain]
}

/// For each cause's snapshot, a bundle's contents: manifest, report, snapshot and journal records.
static CONTENTS: LazyLock<Vec<Value>> = LazyLock::new(|| {
    let parse = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap_or_default();
    let plain = bundle_seeds().pop().unwrap_or_default();
    let mut archive = tar::Archive::new(plain.as_slice());
    let members = archive.entries().into_iter().flatten().flatten();
    let first: Vec<Value> =
        members.take(2).map(|member| serde_json::from_reader(member).unwrap_or_default()).collect();
    let lines = journal_seeds().concat();
    let records = lines.split(|byte| *byte == 0x1e).map(|line| parse(line)["record"].take());
    let records: Vec<_> = records
        .filter(|record| record.get("incident").is_some() || record.get("work").is_some())
        .take(6)
        .collect();
    files("snapshots").iter().map(|snapshot| json!([first[0], first[1], parse(snapshot), records])).collect()
});

/// Counts `index` down over a document's values, and changes the value at which it reaches zero.
fn edit(value: &mut Value, index: &mut isize, how: u8) {
    *index -= 1;
    if *index == -1 {
        let pick = |choices: Vec<Value>| choices[usize::from(how) % choices.len()].clone();
        *value = match &*value {
            Value::Number(_) => pick(vec![
                json!(0),
                json!(1),
                json!(u32::MAX),
                json!(i64::MAX),
                json!(u64::MAX),
                json!(1e300),
            ]),
            Value::String(_) => pick(vec![
                json!(""),
                json!("/"),
                json!("0:1"),
                json!(format!("é\n\u{1b}[2J{MARKUP}")),
                json!(null),
            ]),
            Value::Bool(flag) => json!(!flag),
            Value::Array(items) => pick(vec![json!([]), json!([items.as_slice(), items].concat())]),
            Value::Object(_) | Value::Null => pick(vec![json!(null), json!({})]),
        };
    }
    match value {
        Value::Array(items) if *index >= 0 => items.iter_mut().for_each(|item| edit(item, index, how)),
        Value::Object(fields) if *index >= 0 => fields.values_mut().for_each(|field| edit(field, index, how)),
        _ => {}
    }
}

/// The first byte chooses the contents. Each following group of three bytes describes an edit.
pub fn edited(bytes: &[u8]) {
    let Some((choice, edits)) = bytes.split_first() else { return };
    let mut contents = CONTENTS[usize::from(*choice) % CONTENTS.len()].clone();
    let mut uncounted = isize::MAX;
    edit(&mut contents, &mut uncounted, 0);
    for [low, high, how] in edits.as_chunks().0.iter().take(8) {
        edit(
            &mut contents,
            &mut (u16::from_le_bytes([*low, *high]) as isize % (isize::MAX - uncounted)),
            *how,
        );
    }
    let frames: Vec<_> =
        contents[3].as_array().into_iter().flatten().flat_map(parsers::journal_frame).collect();
    journal(&frames);
    let documents =
        [0, 1, 2].map(|index| contents[index].to_string().into_bytes()).into_iter().chain([frames]);
    let mut archive = tar::Builder::new(Vec::new());
    for (name, bytes) in
        ["manifest.json", "why.json", "snapshot.json", "journal/work.json-seq"].into_iter().zip(documents)
    {
        let mut header = tar::Header::new_ustar();
        header.set_size(bytes.len() as u64);
        assert!(archive.append_data(&mut header, name, bytes.as_slice()).is_ok());
    }
    let archive = archive.into_inner().unwrap_or_default();
    assert!(edits.len() >= 3 || parsers::bundle(&archive).is_ok(), "a bundle with no edit is refused");
    bundle(&archive);
}

pub fn edit_seeds() -> Vec<Vec<u8>> {
    (0..CONTENTS.len() as u8).map(|choice| vec![choice]).collect()
}
