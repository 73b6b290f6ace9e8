//! Fuzzes the filter that decides which bytes of a CSI connection leave the kernel. The input starts with the sizes
//! of the reads. The rest is taken as each direction's bytes, and also as a recipe for a request with secrets.

use mountwatch::parsers::CsiFilter;
use mountwatch_ebpf::csi::{Piece, content, frame};

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const SETTINGS: u8 = 4;
const PUBLISH: &[u8] = b"/csi.v1.Node/NodePublishVolume";
/// This is the start of the service's name in HPACK's Huffman code.
const CODED_SERVICE: [u8; 8] = [0x60, 0x88, 0x32, 0xfd, 0xc2, 0xbe, 0x93, 0xc8];
/// Only secrets have this byte, so that a leak of one byte shows.
const CANARY: u8 = b'Z';

type Passed = Vec<(Piece, Vec<u8>)>;

fn framed(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags, 0, 0, 0, 1], payload].concat()
}

fn field(number: u8, value: &[u8]) -> Vec<u8> {
    let (mut bytes, mut length) = (vec![number << 3 | 2], value.len());
    while length >= 0x80 {
        bytes.push(length as u8 | 0x80);
        length >>= 7;
    }
    [&bytes, &[length as u8][..], value].concat()
}

/// Encodes headers as literals that enter HPACK's table.
fn block(headers: &[(&str, &[u8])]) -> Vec<u8> {
    let literal = |(name, value): &(&str, &[u8])| {
        [&[0x40, name.len() as u8], name.as_bytes(), &[value.len() as u8], value].concat()
    };
    headers.iter().flat_map(literal).collect()
}

/// Returns kubelet's side of a call, with the message in DATA frames of the given size.
fn request(path: &[u8], fields: &[u8], frame_bytes: usize) -> Vec<u8> {
    let message = [&[0][..], &(fields.len() as u32).to_be_bytes(), fields].concat();
    let data: Vec<_> = message.chunks(frame_bytes).flat_map(|part| framed(frame::DATA, 0, part)).collect();
    let headers = block(&[(":path", path), ("grpc-timeout", b"119510m")]);
    [PREFACE, &framed(SETTINGS, 0, b""), &framed(frame::HEADERS, frame::END_HEADERS, &headers), &data]
        .concat()
}

/// Returns both sides of calls that succeed, fail, have broken HPACK, are reset, and are for another service.
pub fn calls(target: &str) -> Vec<[Vec<u8>; 2]> {
    let fields = [field(1, b"volume-1"), field(4, target.as_bytes()), field(7, &field(1, b"key"))].concat();
    let publish = request(PUBLISH, &fields, 40);
    let answer = |first: &[u8], last: &[u8]| {
        let last = framed(frame::HEADERS, frame::END_HEADERS | frame::END_STREAM, last);
        [framed(SETTINGS, 0, b""), framed(frame::HEADERS, frame::END_HEADERS, first), last].concat()
    };
    let error = block(&[("grpc-status", b"13"), ("grpc-message", b"failed%0A-o password=x%1B[2J")]);
    let reset = framed(frame::RST_STREAM, 0, &[0, 0, 0, 8]);
    vec![
        // The trailers refer to the latest entry of the table.
        [publish.clone(), answer(&block(&[("grpc-status", b"0")]), &[0xbe])],
        [publish.clone(), answer(&[0x88], &error)],
        [publish.clone(), answer(&[0x88], &[0xff, 0x7f, 0x40, 0x83, 0xff])],
        [[publish, reset].concat(), framed(SETTINGS, 0, b"")],
        [request(&CODED_SERVICE, &fields, 999), Vec::new()],
        [request(b"/runtime.v1.ImageService/PullImage", &fields, 999), answer(&[0x88], &error)],
    ]
}

/// Joins the pieces that only a split has parted.
fn joined(passed: Passed) -> Vec<([u32; 3], bool, Vec<u8>)> {
    let mut all: Vec<(_, bool, Vec<u8>)> = Vec::new();
    for (piece, bytes) in passed {
        let (kind, is_last) = ([piece.stream, piece.content.into(), piece.detail.into()], piece.is_last != 0);
        match all.last_mut().filter(|(earlier, has_ended, _)| *earlier == kind && !has_ended) {
            Some((_, has_ended, start)) => {
                *has_ended = is_last;
                start.extend(bytes);
            }
            None => all.push((kind, is_last, bytes)),
        }
    }
    all
}

/// Returns what passes after `opening`, having checked that the sizes of the reads make no difference.
fn passed(opening: &[u8], is_from_driver: bool, bytes: &[u8], sizes: &[u8; 4]) -> Passed {
    let [mut whole, mut split] = [(); 2].map(|()| CsiFilter::default());
    drop((whole.read(false, opening), split.read(false, opening)));
    let (at_once, mut in_parts, mut rest) = (whole.read(is_from_driver, bytes), Vec::new(), bytes);
    // A long input gets longer reads, so that the fuzzer stays fast.
    let mut sizes = sizes.iter().cycle().map(|size| usize::from(*size) + 1 + bytes.len() / 256);
    while let Some(size) = sizes.next().filter(|_| !rest.is_empty()) {
        let read;
        (read, rest) = rest.split_at(size.min(rest.len()));
        in_parts.extend(split.read(is_from_driver, read));
    }
    assert_eq!(joined(at_once.clone()), joined(in_parts));
    at_once
}

pub fn check(input: &[u8]) {
    let Some((sizes, bytes)) = input.split_first_chunk() else { return };
    let has_bytes = |(_, bytes): &&(Piece, Vec<u8>)| !bytes.is_empty();
    if let Some((first, start)) = passed(b"", false, bytes, sizes).iter().find(has_bytes) {
        assert_eq!(first.content, content::HEADERS);
        assert!(start.windows(8).any(|word| word == b"csi.v1.N" || word == CODED_SERVICE), "{start:?}");
    }
    assert!(passed(b"", true, bytes, sizes).iter().all(|(_, bytes)| bytes.is_empty()));
    let answers = passed(&request(PUBLISH, b"", 5), true, bytes, sizes);
    assert!(answers.iter().filter(has_bytes).all(|(piece, _)| piece.content == content::HEADERS));
    check_recipe(bytes, sizes);
}

/// The recipe has the size of the frames, and then a kind, a number and a size for each field.
fn check_recipe(recipe: &[u8], sizes: &[u8; 4]) {
    let Some((frame_bytes, recipe)) = recipe.split_first() else { return };
    let (mut fields, mut expected, mut has_stopped) = (Vec::new(), Vec::<u8>::new(), false);
    for &[kind, number, size] in recipe.as_chunks().0.iter().take(8) {
        // The first field can be so large that its length takes three bytes.
        let size = if size == u8::MAX && fields.is_empty() { 1 << 14 } else { usize::from(size) };
        let (number, like_a_path) = (number % 9 + 1, |byte| [vec![b'/'], vec![byte; size]].concat());
        let secret = like_a_path(CANARY);
        has_stopped |= number > 4;
        let value = match kind % 4 {
            0 => [field(1, &secret), field(2, &secret)].concat(),
            1 => field(2, &[field(1, b"ext4"), field(2, &secret)].concat()),
            2 if number > 4 => secret,
            2 => Vec::new(),
            _ => {
                expected.extend(like_a_path(b'p').iter().filter(|_| !has_stopped));
                like_a_path(b'p')
            }
        };
        fields.extend(field(number, &value));
    }
    let frame_bytes = usize::from(*frame_bytes).pow(2) + 1 + fields.len() / 64;
    let passed = passed(b"", false, &request(PUBLISH, &fields, frame_bytes), sizes);
    assert!(passed.iter().all(|(_, bytes)| !bytes.contains(&CANARY)));
    let of_fields: Passed = passed.into_iter().filter(|(piece, _)| piece.content == content::FIELD).collect();
    assert_eq!(of_fields.iter().filter(|(piece, _)| piece.is_last != 0).count(), 1);
    assert_eq!(Vec::from_iter(of_fields.into_iter().flat_map(|(_, bytes)| bytes)), expected);
}

pub fn seeds() -> Vec<Vec<u8>> {
    let stage = vec![3, 3, 0, 8, 0, 1, 130, 3, 2, 40, 1, 3, 9, 0, 4, 20, 0, 5, 20];
    let secrets_first = vec![128, 0, 0, 255, 3, 1, 251, 2, 6, 9];
    let all = calls("/target").into_iter().flatten().chain([stage, secrets_first]);
    all.map(|bytes| [vec![0, 6, 2, 90], bytes].concat()).collect()
}
