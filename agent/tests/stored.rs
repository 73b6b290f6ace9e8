//! What a release has stored opens in every later one, and a bad bundle is refused with its reason.
//!
//! The files in `stored/` came from a real agent; the bundle's mount table and kernel log were cut to the staged node's
//! lines. They are never made again: a new format gets files of its own.

use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use serde_json::{Value, json};
use std::{
    error::Error,
    fs,
    io::{Read, Write},
    process::{Command, Output},
};

type Outcome<T> = Result<T, Box<dyn Error>>;

const STATE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/v1");
const BUNDLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/v1/bundle.tar.gz");

fn run(arguments: &[&str]) -> Outcome<Output> {
    Ok(Command::new(env!("CARGO_BIN_EXE_mountwatch")).env_clear().args(arguments).output()?)
}

fn json_of(arguments: &[&str]) -> Outcome<Value> {
    Ok(serde_json::from_slice(&run(&[arguments, &["--output=json"]].concat())?.stdout)?)
}

fn column(list: &Value, field: &str) -> Vec<Value> {
    list.as_array().into_iter().flatten().map(|each| each[field].clone()).collect()
}

#[test]
fn a_version_1_journal_opens_whole() -> Outcome<()> {
    for source in [["--state-dir", STATE], ["--from", BUNDLE]] {
        let history = json_of(&[&["history", "--since=100years"], source.as_slice()].concat())?;
        assert_eq!((&history["damaged"], &history["newer_files"]), (&json!(0), &json!(0)), "{history:#}");
        assert_eq!(column(&history["incidents"], "cause"), ["target-busy", "fuse-daemon-stopped"]);
        assert!(
            column(&history["entries"], "count").iter().any(|count| count.as_u64() > Some(2)),
            "{history:#}"
        );
    }
    Ok(())
}

#[test]
fn every_version_1_record_is_read() -> Outcome<()> {
    let mut kinds = std::collections::BTreeSet::new();
    for file in fs::read_dir(format!("{STATE}/journal"))? {
        let file = file?;
        for line in
            fs::read_to_string(file.path())?.lines().filter(|_| file.file_name() != "open.v1.json-seq")
        {
            let record = serde_json::from_str::<Value>(line.trim_start_matches('\x1e'))?["record"].take();
            kinds.extend(record.as_object().into_iter().flat_map(|fields| fields.keys().cloned()));
            serde_json::from_value::<mountwatch::model::journal::Record>(record)?;
        }
    }
    assert_eq!(Vec::from_iter(kinds), ["incident", "snapshot", "started", "work"]);
    Ok(())
}

#[test]
fn a_version_1_bundle_gives_its_diagnosis_and_its_report() -> Outcome<()> {
    let answer = json_of(&["why", "--from", BUNDLE])?;
    assert_eq!(column(&answer["incidents"], "cause"), ["fuse-daemon-stopped"]);
    let summary = answer["incidents"][0]["summary"].as_str().ok_or("no summary")?;
    assert_eq!(run(&["why", "--from", BUNDLE])?.status.code(), Some(1));
    let page = String::from_utf8(run(&["report", "--from", BUNDLE, "--file=-"])?.stdout)?;
    assert!(page.contains(summary) && page.contains("target-busy"), "{page}");
    Ok(())
}

#[test]
fn a_journal_with_a_later_releases_cause_and_field_opens_whole() -> Outcome<()> {
    let state = tempfile::tempdir()?;
    fs::create_dir(state.path().join("journal"))?;
    for file in fs::read_dir(format!("{STATE}/journal"))? {
        let (file, mut frames) = (file?, String::new());
        for line in fs::read_to_string(file.path())?.lines() {
            let record =
                serde_json::from_str::<Value>(line.trim_start_matches('\x1e'))?["record"].to_string();
            let record =
                record.replace(r#""cause":"target-busy""#, r#""cause":"not-invented-yet","colour":"red""#);
            let mut crc = flate2::Crc::new();
            crc.update(record.as_bytes());
            frames += &format!("\x1e{{\"crc\":\"{:08x}\",\"record\":{record}}}\n", crc.sum());
        }
        fs::write(state.path().join("journal").join(file.file_name()), frames)?;
    }

    let history = json_of(&["history", "--since=100years", "--state-dir", &state.path().to_string_lossy()])?;
    assert_eq!(history["damaged"], 0, "{history:#}");
    assert_eq!(column(&history["incidents"], "cause"), ["not-invented-yet", "fuse-daemon-stopped"]);
    assert_eq!(history["incidents"][0]["colour"], "red");
    Ok(())
}

#[test]
fn a_bundle_keeps_the_incidents_that_its_snapshot_cannot_give() -> Outcome<()> {
    let mut plain = String::new();
    GzDecoder::new(fs::File::open(BUNDLE)?).read_to_string(&mut plain)?;
    // The same length keeps the archive whole.
    let newer = plain.replace(r#""cause": "fuse-daemon-stopped""#, r#""cause": "cause-of-the-future""#);
    let said = String::from_utf8(why(newer.as_bytes())?.stdout)?;
    assert!(said.contains("cause-of-the-future"), "{said}");
    Ok(())
}

fn packed(plain: &[u8]) -> Outcome<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(plain)?;
    Ok(encoder.finish()?)
}

fn why(bundle: &[u8]) -> Outcome<Output> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, bundle)?;
    run(&["why", "--from", &file.path().to_string_lossy()])
}

#[test]
fn a_damaged_oversized_or_newer_bundle_is_refused_in_one_line() -> Outcome<()> {
    let (whole, mut plain) = (fs::read(BUNDLE)?, Vec::new());
    GzDecoder::new(whole.as_slice()).read_to_end(&mut plain)?;
    assert_eq!(why(&plain)?.stdout, why(&whole)?.stdout, "one that a browser has unpacked differs");

    let mut flipped = whole.clone();
    flipped[whole.len() * 9 / 10] ^= 1;
    let newer = String::from_utf8(plain)?.replacen("\"format\": 1", "\"format\": 2", 1);
    let mut huge = tar::Header::new_ustar();
    huge.set_path("mountwatch-bundle/snapshot.json")?;
    huge.set_size(1 << 32);
    huge.set_cksum();
    for (bytes, reason) in [
        (whole[..whole.len() / 2].to_vec(), "damaged or cut short"),
        (whole[..whole.len() - 3].to_vec(), "damaged or cut short"),
        (flipped, "damaged"),
        (packed(newer.as_bytes())?, "format 2"),
        (packed(huge.as_bytes())?, "limit of 256 MiB"),
        (packed(&[0; 1024])?, "not a mountwatch bundle"),
        (b"{}".to_vec(), "not a mountwatch bundle"),
        (Vec::new(), "not a mountwatch bundle"),
    ] {
        let output = why(&bytes)?;
        let said = String::from_utf8(output.stderr)?;
        assert!(
            output.status.code() == Some(2) && said.contains(reason) && said.lines().count() == 1,
            "{reason}: {said}"
        );
    }
    Ok(())
}
