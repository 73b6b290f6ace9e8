//! Fuzzes the parsers of lines, paths and option lists.

use crate::assert_plain;
use mountwatch::{
    model::{
        Subject, Text, cgroup,
        kubelet::{VolumePath, is_pod_uid},
        redact,
    },
    parsers,
};

fn seeds(all: &[&str]) -> Vec<Vec<u8>> {
    all.iter().map(|seed| seed.as_bytes().to_vec()).collect()
}

pub fn mountinfo(bytes: &[u8]) {
    // A bad line must not affect other lines.
    let lines = parsers::mount_table(&[bytes, b"\n9 8 0:7 / /last rw - tmpfs own rw\n"].concat());
    assert!(lines.last().is_some_and(|line| line.starts_with("/last own")), "{lines:?}");
    lines.iter().for_each(|line| assert_plain(line));
}

pub fn mountinfo_seeds() -> Vec<Vec<u8>> {
    seeds(&[
        "1 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n2 1 0:40 /sub /a\\040b rw master:1 - fuse.x s3://k:s@h rw\n\
             3 2 0:41 / /a\\040b rw - tmpfs  rw\n5 2 0:42  / rw - x y rw\n4 3 0:41 /d /a\\040b/c rw - nfs h:/e rw",
    ])
}

pub fn cgroup(bytes: &[u8]) {
    assert!(cgroup::pod_uid(&bytes.into()).is_none_or(|uid| is_pod_uid(uid.as_bytes())));
    // The innermost pod wins, whatever is above it.
    assert_eq!(cgroup::pod_uid(&[bytes, b"/kubepods/podu-1/c"].concat().into()).as_deref(), Some("u-1"));
}

pub fn cgroup_seeds() -> Vec<Vec<u8>> {
    seeds(&[
        "/kubepods/burstable/pod0f6d-3c1e/abc",
        "/kubepods.slice/kubepods-pod0f6d_3c1e.slice:cri-containerd:a",
    ])
}

pub fn path(bytes: &[u8]) {
    let (raw, path) = (Text::from(bytes), Text::path([bytes]));
    assert_eq!(Text::path([path.as_bytes()]), path);
    [raw.to_string(), raw.quoted()].iter().for_each(|line| assert_plain(line));
    if let Some(volume) = VolumePath::parse(&path) {
        assert!(path.is_within(&volume.mount_point) && volume.mount_point.is_within(&volume.root));
        // No path inside a volume can be mistaken for another volume.
        let inside = Text::path([volume.mount_point.as_bytes(), b"x/y/z/pods/other/volumes/a~b/c"]);
        assert_eq!(VolumePath::parse(&inside).map(|found| found.pod_uid), Some(volume.pod_uid));
    }
    drop(VolumePath::parse(&raw).map(|volume| volume.data_file()));
    assert_plain(&Subject::parse(bytes, b"/").map_or_else(|problem| problem, |subject| subject.to_string()));
}

pub fn path_seeds() -> Vec<Vec<u8>> {
    seeds(&[
        "/k/pods/u-1/volumes/kubernetes.io~csi/pv/mount/a/../b",
        "/k/pods/u-1/volume-subpaths/pv/app/0",
        "/k/plugins/kubernetes.io/csi/d.io/ab12/globalmount",
        "/k/plugins/kubernetes.io/csi/volumeDevices/publish/pv1/u-1",
        "pvc/shop/data",
    ])
}

/// The input is text that a user might have in or around a password.
pub fn redaction(bytes: &[u8]) {
    const SECRET: &[u8] = b"S3cr3tMarker";
    let with = |parts: &[&[u8]]| parts.concat();
    let (word, text) =
        (bytes.iter().copied().filter(|byte| *byte != 0).collect::<Vec<_>>(), String::from_utf8_lossy(bytes));
    let one_word: Vec<_> = word.iter().copied().filter(|byte| byte.is_ascii_graphic()).collect();
    // A comma and a harmless key after it start a new option, for the kernel too.
    let value: Vec<_> = word.iter().copied().filter(|byte| *byte != b'=').collect();
    let mut outputs = redact::options(&with(&[b"ro,password=", &value, SECRET, b",vers=3"]));
    outputs.extend(redact::arguments(&with(&[
        b"mount\0-o\0pass=",
        &value,
        SECRET,
        b"\0--token\0",
        SECRET,
        &word,
    ])));
    outputs.push(redact::option(b"secret", Some(&with(&[&word, SECRET]))));
    outputs.push(redact::source(&with(&[b"s3://user:", &one_word, SECRET, b"@host/bucket"])));
    outputs.push(redact::message(&format!("{text} failed password={}", String::from_utf8_lossy(SECRET))));
    let quoted = serde_json::Value::from(format!("{text}{}", String::from_utf8_lossy(SECRET))).to_string();
    let object = with(&[br#"{"bucket":"b","sk":"#, quoted.as_bytes(), b"}"]);
    // An object that is cut or has text before it is not JSON, and takes another way.
    for source in [&object, &object[..object.len() - 2], &with(&[b"fs#", &object])] {
        outputs.extend([redact::source(source), redact::option(b"source", Some(source))]);
        outputs.extend(redact::arguments(&with(&[b"mount\0", source, b"\0/mnt"])));
    }
    outputs.push(redact::log_line(&with(&[&object, b": Can't lookup blockdev"])));
    let login = with(&[b"user:", &one_word, SECRET, b"@host"]);
    for command in [
        with(&[b"rclone\0mount\0store:bucket\0/mnt\0--webdav-pass\0", &word, SECRET]),
        with(&[b"juicefs\0mount\0redis://", &login, b"/1\0/mnt\0--url=http://", &login]),
        with(&[b"sshfs\0", &login, b":\0/mnt\0--endpoint\0", &login]),
    ] {
        outputs.extend(redact::daemon_arguments(&command, &["/mnt".into()]));
    }
    let shown = outputs.iter().map(Text::to_string).collect::<Vec<_>>().join(" ");
    let has_it = |bytes: &[u8]| bytes.windows(SECRET.len()).any(|part| part.eq_ignore_ascii_case(SECRET));
    assert!(has_it(&word) || !has_it(shown.as_bytes()), "{shown}");
    assert_plain(&shown);
    drop((redact::options(bytes), redact::arguments(bytes), redact::source(bytes), redact::log_line(bytes)));
    drop(redact::log_argument(&redact::daemon_arguments(bytes, &[])));
}

pub fn redaction_seeds() -> Vec<Vec<u8>> {
    seeds(&[
        "p@ss,word",
        "a\"b,ro,c",
        "x/y?z=1&w",
        "mount\0-t\0cifs\0-o\0user=a,addr=b\0//h/s\0/mnt",
        r#"{"host":"h","a":["b"]}"#,
        "rclone\0mount\0s:b\0/mnt\0--log-file\0/l\0--url=http://h/p",
    ])
}

pub fn config(bytes: &[u8]) {
    let refusal = parsers::config(bytes);
    if let Ok(text) = str::from_utf8(bytes)
        && !text.contains(['\r', '\u{feff}'])
    {
        assert!(refusal.as_ref().is_none_or(|refusal| refusal.starts_with("line ")), "{refusal:?}");
        let as_windows_saves_it = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        assert_eq!(parsers::config(as_windows_saves_it.as_bytes()), refusal);
    }
}

pub fn config_seeds() -> Vec<Vec<u8>> {
    seeds(&["timeout = \"1m 30s\"\nlisten = \":9747\"\njournal-size = \"64MiB\"\njournal-age = \"7d\"\n\
             [timeouts.kind]\nhelper = \"2m\"\n[timeouts.driver]\n\"a.b\" = \"10 s\"\n"])
}
