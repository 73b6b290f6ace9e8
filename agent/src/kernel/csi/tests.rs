//! Sends made-up gRPC through the probes' filter and on to `Conversations`.

use super::{
    Conversations,
    sockets::{SocketState, Ticket},
};
use crate::{
    model::{
        Moment,
        csi::{Request, Step},
    },
    parsers::CsiFilter,
};
use mountwatch_ebpf::{csi::frame::*, tables::MAX_CSI_ENDS};

const SETTINGS: u8 = 4;
const PUBLISH: &str = "/csi.v1.Node/NodePublishVolume";
const REQUESTED: &str = "NodePublishVolume vol-1 /target /staging Some(119.51s)";
/// Only secrets have this byte, so that a leak of one byte shows.
const CANARY: u8 = b'Z';

fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags, 0, 0, 0, 1], payload].concat()
}

fn field(number: u8, value: &[u8]) -> Vec<u8> {
    let mut bytes = vec![number << 3 | 2];
    prost::encode_length_delimiter(value.len(), &mut bytes).unwrap();
    [&bytes, value].concat()
}

/// Returns a map's entry, whose key and value both look like paths.
fn secret(number: u8) -> Vec<u8> {
    field(number, &[field(1, b"/ZZ"), field(2, &[b"/", &[CANARY; 130][..]].concat())].concat())
}

fn message(fields: &[Vec<u8>]) -> Vec<u8> {
    let fields = fields.concat();
    [&[0][..], &(fields.len() as u32).to_be_bytes(), &fields].concat()
}

fn publish() -> Vec<u8> {
    let capability = field(5, &field(2, &field(2, b"ZZ")));
    message(&[
        field(1, b"vol-1"),
        secret(2),
        field(3, b"/staging"),
        field(4, b"/target"),
        capability,
        secret(7),
    ])
}

/// Encodes headers as literals that enter HPACK's table.
fn block(headers: &[(&str, &str)]) -> Vec<u8> {
    let literal = |(name, value): &(&str, &str)| {
        [&[0x40, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()].concat()
    };
    headers.iter().flat_map(literal).collect()
}

/// Returns what kubelet sends before its message. The block is longer than the part that the filter checks.
fn opening(path: &str) -> Vec<u8> {
    let headers = block(&[(":path", path), ("user-agent", &"a".repeat(60)), ("grpc-timeout", "119510m")]);
    let preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
    [preface, frame(SETTINGS, 0, b""), frame(HEADERS, END_HEADERS, &headers)].concat()
}

fn request(path: &str, message: &[u8]) -> Vec<u8> {
    [opening(path), frame(DATA, END_STREAM, message)].concat()
}

fn describe(step: Step) -> String {
    match step {
        Step::Requested { request: Request { method, volume_id, target, staging }, timeout, .. } => {
            let fields =
                [volume_id, target, staging].map(|text| text.map_or("-".into(), |text| text.to_string()));
            format!("{method} {} {timeout:?}", fields.join(" "))
        }
        Step::Answered { code, message, .. } => format!("{code}: {}", message.unwrap_or_default()),
        step => format!("{step:?}"),
    }
}

#[derive(Default)]
struct Wire {
    conversations: Conversations,
    connection: u64,
}

impl Wire {
    /// Returns the steps of a new connection with these reads, and checks that no secret passes the filter.
    fn call(&mut self, from_kubelet: &[&[u8]], from_driver: &[&[u8]]) -> Vec<String> {
        self.connection += 1;
        assert!(self.conversations.begin(self.connection, Ticket::default()));
        let (mut filter, mut steps) = (CsiFilter::default(), Vec::new());
        for (is_from_driver, reads) in [(false, from_kubelet), (true, from_driver)] {
            for (piece, bytes) in reads.iter().flat_map(|read| filter.read(is_from_driver, read)) {
                assert!(!bytes.contains(&CANARY), "{}", bytes.escape_ascii());
                self.conversations.add(self.connection, 9, &piece, &bytes, |step| steps.push(describe(step)));
            }
        }
        steps
    }

    /// Checks that a call has the same steps wherever its bytes are split, and returns the number of losses in each.
    #[track_caller]
    fn expect(from_kubelet: &[u8], from_driver: &[u8], steps: &[&str]) -> u64 {
        let mut wire = Self::default();
        let bytewise = [from_kubelet, from_driver].map(|bytes| Vec::from_iter(bytes.chunks(1)));
        assert_eq!(wire.call(&bytewise[0], &bytewise[1]), steps);
        let lost = wire.conversations.take_lost();
        for at in 0..from_kubelet.len().max(from_driver.len()) {
            let [first, second] =
                [from_kubelet, from_driver].map(|bytes| <[_; 2]>::from(bytes.split_at(at.min(bytes.len()))));
            assert_eq!(wire.call(&first, &second), steps, "split at {at}");
            assert_eq!(wire.conversations.take_lost(), lost);
        }
        lost
    }

    fn end_all(&mut self, state: SocketState) {
        (0..2).for_each(|_| self.conversations.check(Moment(0), |_, _| state, drop));
    }
}

#[test]
fn a_call_is_the_same_wherever_its_reads_and_frames_are_split() {
    let error = block(&[("grpc-status", "13"), ("grpc-message", "denied%0A-o password=x")]);
    let (start, end) = error.split_at(20);
    let answer = [
        frame(SETTINGS, 0, b""),
        frame(DATA, 0, &message(&[field(1, b"ZZ")])),
        frame(HEADERS, END_STREAM | PADDED | PRIORITY, &[&[2, 0, 0, 0, 0, 16], start, &[0, 0]].concat()),
        frame(CONTINUATION, END_HEADERS, end),
    ];
    let steps = [REQUESTED, "Greeted", "Internal: denied -o password=<redacted>"];
    assert_eq!(Wire::expect(&request(PUBLISH, &publish()), &answer.concat(), &steps), 0);

    let (message, mut wire) = (publish(), Wire::default());
    for (start, end) in (0..message.len()).map(|at| message.split_at(at)) {
        let frames =
            [opening(PUBLISH), frame(DATA, 0, start), frame(6, 0, &[CANARY; 8]), frame(DATA, 0, end)];
        assert_eq!(wire.call(&[&frames.concat()], &[]), [REQUESTED], "a frame of {} bytes", start.len());
    }
}

#[test]
fn what_the_filter_cannot_follow_passes_nothing_and_counts_as_lost() {
    let looks_harmless = message(&[field(1, b"ZZ")]);
    let padded = frame(DATA, PADDED, &[&[0], &looks_harmless[..]].concat());
    let compressed = frame(DATA, 0, &[&[1], &looks_harmless[1..]].concat());
    let longer_than_its_message = frame(DATA, 0, b"\0\0\0\0\x03\x0a\x05ZZZZZ");
    for data in [padded, compressed, longer_than_its_message] {
        let bytes = [opening(PUBLISH), data, frame(DATA, 0, &looks_harmless)].concat();
        assert_eq!(Wire::expect(&bytes, b"", &["Dropped"]), 1);
    }
}

#[test]
fn another_service_passes_nothing_and_is_no_loss() {
    let answer = [frame(SETTINGS, 0, b""), frame(HEADERS, END_HEADERS, &block(&[("grpc-message", "ZZ")]))];
    let bytes = request("/csi.v1.Controller/ZZ", &message(&[field(1, b"ZZ")]));
    assert_eq!(Wire::expect(&bytes, &answer.concat(), &["Dropped"]), 0);
}

#[test]
fn fields_are_known_by_number_and_none_is_read_after_a_higher_one() {
    let (id, staging, target) = (field(1, b"vol-1"), field(3, b"/staging"), field(4, b"/target"));
    for (method, fields, expected) in [
        ("NodePublishVolume", vec![target, secret(2), staging.clone(), id.clone()], "vol-1 /target /staging"),
        ("NodePublishVolume", vec![id.clone(), secret(7), field(4, b"/ZZ")], "vol-1 - -"),
        ("NodeStageVolume", vec![id.clone(), staging, field(4, &field(2, b"/ZZ"))], "vol-1 - /staging"),
        ("NodeUnpublishVolume", vec![id, field(2, b"/target"), field(3, b"ZZ")], "vol-1 /target -"),
        ("NodeGetStorageHealth", vec![secret(1), secret(1)], "- - -"),
        ("NodeGetCapabilities", vec![], "- - -"),
    ] {
        let bytes = request(&format!("/csi.v1.Node/{method}"), &message(&fields));
        assert_eq!(Wire::expect(&bytes, b"", &[&format!("{method} {expected} Some(119.51s)")]), 0);
    }
}

#[test]
fn a_field_or_a_block_over_its_bound_counts_as_lost() {
    let mut wire = Wire::default();
    let with_path = |length| request(PUBLISH, &message(&[field(4, &b"/p".repeat(length)[..length])]));
    assert!(wire.call(&[&with_path(4096)], &[])[0].contains(&"/p".repeat(2048)));
    assert_eq!(wire.call(&[&with_path(4097)], &[]), ["Dropped"]);
    assert_eq!(wire.conversations.take_lost(), 1);

    let is_dropped = |wire: &mut Wire, length| {
        let unfinished = [frame(SETTINGS, 0, b""), frame(HEADERS, 0, &vec![0x88; length])].concat();
        wire.call(&[&request(PUBLISH, &publish())], &[&unfinished]).contains(&"Dropped".into())
    };
    assert!(is_dropped(&mut wire, (256 << 10) + 1));
    // Sixteen of the largest blocks fill the room that all connections share, and a close gives it back.
    for _ in 0..2 {
        assert!((0..16).all(|_| !is_dropped(&mut wire, 256 << 10)) && is_dropped(&mut wire, 1));
        wire.end_all(SocketState::Closed);
    }
    assert_eq!(wire.conversations.take_lost(), 3);
}

#[test]
fn a_connection_without_room_counts_as_lost() {
    let (mut wire, room) = (Wire::default(), u64::from(MAX_CSI_ENDS / 2));
    let begun = (0..room + 3).filter(|id| wire.conversations.begin(*id, Ticket::default())).count();
    assert_eq!((begun as u64, wire.conversations.take_lost()), (room, 3));
    wire.end_all(SocketState::Evicted);
    assert_eq!(wire.conversations.take_lost(), room);
    assert_eq!(wire.call(&[&request(PUBLISH, &publish())], &[]), [REQUESTED]);
}

#[test]
fn remembered_blocks_give_what_decoded_ones_do() {
    // This refers to the latest entry of the table, so its meaning depends on the block before it.
    const LATEST: u8 = 0xbe;
    let status = |code| block(&[("grpc-status", code)]);
    let cases = [
        (status("0"), vec![LATEST], "OK: "),
        (status("5"), vec![LATEST], "NotFound: "),
        (status("5"), [vec![LATEST], block(&[("grpc-message", "gone")])].concat(), "NotFound: gone"),
        (status("5"), status("5"), "NotFound: "),
        (vec![0x88], vec![LATEST], "Dropped"),
    ];
    let mut wire = Wire::default();
    // Each round remembers one more block of a connection.
    for (first, last, expected) in cases.iter().cycle().take(4 * cases.len()) {
        let (first, last) =
            (frame(HEADERS, END_HEADERS, first), frame(HEADERS, END_HEADERS | END_STREAM, last));
        let steps = wire.call(&[&request(PUBLISH, &publish())], &[&frame(SETTINGS, 0, b""), &first, &last]);
        assert_eq!(steps, [REQUESTED, "Greeted", expected]);
    }
    assert_eq!(wire.conversations.take_lost(), 4);
}
