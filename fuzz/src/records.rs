//! Fuzzes the ring's records. The input has several records, each after its two-byte length.

use crate::{assert_plain, csi};
use bytemuck::{Zeroable, bytes_of};
use mountwatch::parsers;
use mountwatch_ebpf::records::{
    Call, CsiBytes, Dial, Enter, Exec, Exit, FuseReply, Head, Kind, Ownership, ProcessExit, Tag,
};

fn records(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = bytes.split_first_chunk()?;
        let record;
        (record, bytes) = rest.split_at(usize::from(u16::from_le_bytes(*length)).min(rest.len()));
        Some(record)
    })
}

pub fn check(bytes: &[u8]) {
    for line in parsers::kernel_records(records(bytes)) {
        assert_plain(&line);
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let head = |kind: Kind, call: Call| Head {
        kind: kind as u8,
        call: call as u8,
        tid: 7,
        time_ns: 5,
        ..Zeroable::zeroed()
    };
    let record = |fixed: &[u8], strings: &[(Tag, &str)], tail: &[u8]| {
        let strings = strings.iter().flat_map(|(tag, text)| [&[*tag as u8], text.as_bytes(), &[0]].concat());
        let body: Vec<_> = fixed.iter().copied().chain(strings).chain(tail.iter().copied()).collect();
        [&(body.len() as u16).to_le_bytes(), body.as_slice()].concat()
    };
    let strings = [
        (Tag::CgroupComponent, "podu-1"),
        (Tag::CgroupComponent, "kubepods"),
        (Tag::Target, "/k/pods/u-1/volumes/a~b/c"),
        (Tag::Source, "h:/e"),
        (Tag::Name, "nfs"),
        (Tag::Data, "vers=4,password=x"),
    ];
    let caller = mountwatch_ebpf::records::Caller {
        pid: 7,
        comm: *b"mount\0\0\0\0\0\0\0\0\0\0\0",
        ..Zeroable::zeroed()
    };
    let arguments = b"mount\0-o\0bind\0/a\0/b\0";
    let records_of = |call: &Call| {
        let argument_bytes = arguments.len() as u64;
        let exec = Exec { head: head(Kind::Exec, *call), caller, argument_bytes, ..Zeroable::zeroed() };
        let enter = Enter { head: head(Kind::Enter, *call), caller, ..Zeroable::zeroed() };
        let reply = FuseReply { head: head(Kind::FuseReply, *call), sent_ns: 5, ..Zeroable::zeroed() };
        let exit = Exit { head: head(Kind::Exit, *call), started_ns: 5, result: -16, ..Zeroable::zeroed() };
        let walk = Ownership { head: head(Kind::Ownership, *call), caller, ..Zeroable::zeroed() };
        let death = ProcessExit { head: head(Kind::ProcessExit, *call), caller, ..Zeroable::zeroed() };
        [
            record(bytes_of(&exec), &strings[..2], arguments),
            record(bytes_of(&enter), &strings, b""),
            record(bytes_of(&reply), &[], b""),
            record(bytes_of(&exit), &[], b""),
            record(bytes_of(&walk), &strings[..3], b""),
            record(bytes_of(&death), &[], b""),
        ]
        .concat()
    };
    let target = "/k/pods/u-1/volumes/kubernetes.io~csi/c/mount";
    let records_of_csi = |[request, answer]: [Vec<u8>; 2]| {
        let (head, mut filter) = (|kind| head(kind, Call::Mount), parsers::CsiFilter::default());
        let mut read = |is_from_driver, bytes| {
            let piece = |(piece, bytes): (_, Vec<u8>)| {
                let fixed = CsiBytes { head: head(Kind::CsiBytes), connection: 1, piece };
                record(bytes_of(&fixed), &[], &bytes)
            };
            filter.read(is_from_driver, bytes).into_iter().flat_map(piece).collect()
        };
        let dial = |errno| {
            let dial = Dial { head: head(Kind::Dial), errno, connection: 1, ..Zeroable::zeroed() };
            record(bytes_of(&dial), &[(Tag::Target, "/k/plugins/d/csi.sock")], b"")
        };
        let arguments = format!("tool\0--key\0k\0{target}\0");
        let caller = mountwatch_ebpf::records::Caller { pid: 8, parent: 7, comm: [b't'; 16], ..caller };
        let argument_bytes = arguments.len() as u64;
        let exec = Exec { head: head(Kind::Exec), caller, argument_bytes, driver: 7, branch_ns: 5 };
        let death = ProcessExit { head: head(Kind::ProcessExit), caller, status: 1 << 8, oom_killed: 0 };
        [
            dial(111),
            dial(0),
            read(false, &request),
            record(bytes_of(&exec), &[], arguments.as_bytes()),
            record(bytes_of(&death), &[], b""),
            read(true, &answer),
            record(b"", &[], b""),
        ]
        .concat()
    };
    Call::ALL.iter().map(records_of).chain(csi::calls(target).into_iter().map(records_of_csi)).collect()
}

#[test]
fn the_seeds_get_as_far_as_a_drivers_message() {
    let mut lines = seeds().into_iter().flat_map(|seed| parsers::kernel_records(records(&seed)));
    assert!(lines.any(|line| line.contains("NodePublishVolume") && line.contains("password=<redacted>")));
}
