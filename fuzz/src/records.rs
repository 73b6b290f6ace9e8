//! Fuzzes the ring's records. The input has several records, each after its two-byte length.

use crate::assert_plain;
use bytemuck::{Zeroable, bytes_of};
use mountwatch::parsers;
use mountwatch_ebpf::records::{Call, Enter, Exec, Exit, FuseReply, Head, Kind, Ownership, ProcessExit, Tag};

pub fn check(mut bytes: &[u8]) {
    let next = || {
        let (length, rest) = bytes.split_first_chunk()?;
        let record;
        (record, bytes) = rest.split_at(usize::from(u16::from_le_bytes(*length)).min(rest.len()));
        Some(record)
    };
    for line in parsers::kernel_records(std::iter::from_fn(next)) {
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
        let exec = Exec { head: head(Kind::Exec, *call), caller, argument_bytes: arguments.len() as u64 };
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
    Call::ALL.iter().map(records_of).collect()
}
