//! Lays out a reply in each of the ways that gRPC libraries may.

use serde::{Deserialize, Serialize};

use super::frames::{self, CONTINUATION, END_HEADERS, END_STREAM, HEADERS, PADDED, PRIORITY, frame};
use super::hpack::INDEXED;
use super::{Code, Coding, Reading};

const RESPONSE: [(&str, &str); 2] = [(":status", "200"), ("content-type", "application/grpc")];
const NEWEST_ENTRY: u8 = 62;
/// This sets the size of the dynamic table to 0, and then back to 4,096.
const TABLE_SIZE_UPDATES: [u8; 4] = [0x20, 0x3f, 0xe1, 0x1f];

/// How a server reads and answers. The default is that of grpc-go.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Style {
    pub framing: Framing,
    pub coding: Coding,
    pub reading: Reading,
    /// The message of a reply that has one.
    pub message: Vec<u8>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Framing {
    /// An error is a single HEADERS frame.
    #[default]
    TrailersOnly,
    /// An error too has HEADERS, DATA and trailers, and the trailers refer to the first block's table.
    Separate,
    /// Each header block goes on in two CONTINUATION frames.
    Continued,
    /// Each HEADERS frame has padding and a priority.
    Padded,
    /// Each header block starts with updates of the table's size.
    Resized,
}

impl Framing {
    pub const ALL: [Framing; 5] =
        [Framing::TrailersOnly, Framing::Separate, Framing::Continued, Framing::Padded, Framing::Resized];
}

impl Style {
    pub fn reply(&self, code: Code, message: &str) -> Vec<u8> {
        let (status, message) = ((code as u8).to_string(), percent_encoded(message));
        let response = self.coding.block(&RESPONSE);
        let mut trailers = self.coding.block(&[("grpc-status", &status), ("grpc-message", &message)]);
        if self.framing == Framing::Separate {
            trailers.insert(0, INDEXED | NEWEST_ENTRY);
        } else if code != Code::Ok {
            return self.headers(&[response, trailers].concat(), END_STREAM);
        }
        let data = frames::data(&self.message, false, 0);
        [self.headers(&response, 0), data, self.headers(&trailers, END_STREAM)].concat()
    }

    fn headers(&self, block: &[u8], flags: u8) -> Vec<u8> {
        let whole = flags | END_HEADERS;
        match self.framing {
            Framing::TrailersOnly | Framing::Separate => frame(HEADERS, whole, block),
            Framing::Resized => frame(HEADERS, whole, &[&TABLE_SIZE_UPDATES, block].concat()),
            Framing::Padded => {
                let (padding, dependency_and_weight) = ([0; 7], [0, 0, 0, 0, 15]);
                let payload = [&[padding.len() as u8][..], &dependency_and_weight, block, &padding].concat();
                frame(HEADERS, whole | PADDED | PRIORITY, &payload)
            }
            Framing::Continued => {
                let (first, rest) = block.split_at(block.len() / 3);
                let (second, third) = rest.split_at(rest.len() / 2);
                let last = frame(CONTINUATION, END_HEADERS, third);
                [frame(HEADERS, flags, first), frame(CONTINUATION, 0, second), last].concat()
            }
        }
    }
}

fn percent_encoded(text: &str) -> String {
    let encode = |byte| match byte {
        b' '..=b'~' if byte != b'%' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    text.bytes().map(encode).collect()
}
