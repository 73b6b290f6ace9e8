//! Lays out HTTP/2 frames.

pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
pub const HEADER_BYTES: usize = 9;
const MAX_PAYLOAD: usize = 16 << 10;

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RST_STREAM: u8 = 3;
pub const SETTINGS: u8 = 4;
pub const PING: u8 = 6;
pub const GOAWAY: u8 = 7;
pub const WINDOW_UPDATE: u8 = 8;
pub const CONTINUATION: u8 = 9;

pub const ACK: u8 = 0x01;
pub const END_STREAM: u8 = 0x01;
pub const END_HEADERS: u8 = 0x04;
pub const PADDED: u8 = 0x08;
pub const PRIORITY: u8 = 0x20;

/// Each connection carries one call, so a frame of the call is on stream 1 and any other is on stream 0.
pub fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
    let stream = u32::from(matches!(kind, DATA | HEADERS | RST_STREAM | CONTINUATION));
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// Puts gRPC's prefix before a message, and spreads both over DATA frames. The last frame gets the flags.
pub fn data(message: &[u8], is_compressed: bool, flags: u8) -> Vec<u8> {
    let prefixed = [&[is_compressed.into()][..], &(message.len() as u32).to_be_bytes(), message].concat();
    let last = (prefixed.len() - 1) / MAX_PAYLOAD;
    let payloads = prefixed.chunks(MAX_PAYLOAD).enumerate();
    let frames = payloads.map(|(index, payload)| frame(DATA, if index == last { flags } else { 0 }, payload));
    frames.collect::<Vec<_>>().concat()
}
