//! Describes one call, and lays it out as kubelet's grpc-go does.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::frames::{self, ACK, END_HEADERS, END_STREAM, HEADERS, PREFACE, SETTINGS, frame};
use super::hpack::INDEXED;
use super::{Coding, Reading};
use crate::Action;

/// Kubelet gives a driver this long.
const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    pub socket: PathBuf,
    /// The service and the method, as in `/csi.v1.Node/NodeGetInfo`.
    pub path: String,
    pub message: Vec<u8>,
    pub timeout: Duration,
    pub coding: Coding,
    /// A write ends after this many of [`Call::bytes`].
    pub split: Option<usize>,
    pub reading: Reading,
    pub flaw: Option<Flaw>,
}

/// Something that keeps an observer from decoding a call.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Flaw {
    /// The message is marked as compressed.
    Compressed,
    /// The headers refer to an entry that is in no table.
    BrokenHeaders,
}

impl Call {
    pub fn new(socket: &Path, path: &str, fields: &[Vec<u8>]) -> Call {
        Call {
            socket: socket.to_owned(),
            path: path.to_owned(),
            message: fields.concat(),
            timeout: TIMEOUT,
            coding: Coding::default(),
            split: None,
            reading: Reading::default(),
            flaw: None,
        }
    }

    /// The action fails with [`super::Code::errno`], or with the errno of a failed connect.
    pub fn action(&self) -> Action {
        Action::CallGrpc(Box::new(self.clone()))
    }

    /// Returns what the caller sends before it waits for the server's SETTINGS. These are two writes.
    pub fn greeting() -> [Vec<u8>; 2] {
        [PREFACE.to_vec(), frame(SETTINGS, 0, &[])]
    }

    /// Returns what the caller sends once it has the server's SETTINGS.
    pub fn request(&self) -> Vec<u8> {
        let mut block = self.coding.block(&[
            (":method", "POST"),
            (":scheme", "http"),
            (":path", &self.path),
            (":authority", "localhost"),
            ("content-type", "application/grpc"),
            ("user-agent", "grpc-go/1.72.1"),
            ("te", "trailers"),
            ("grpc-timeout", &format!("{}m", self.timeout.as_millis())),
        ]);
        if self.flaw == Some(Flaw::BrokenHeaders) {
            block.push(INDEXED | 120);
        }
        let data = frames::data(&self.message, self.flaw == Some(Flaw::Compressed), END_STREAM);
        [frame(SETTINGS, ACK, &[]), frame(HEADERS, END_HEADERS, &block), data].concat()
    }

    /// Returns the greeting and the request.
    pub fn bytes(&self) -> Vec<u8> {
        [Call::greeting().concat(), self.request()].concat()
    }
}

/// Encodes a protobuf field that holds a string or a message. Its number must be below 16.
pub fn field(number: u8, value: impl AsRef<[u8]>) -> Vec<u8> {
    const LENGTH_DELIMITED: u8 = 2;
    let value = value.as_ref();
    let (mut bytes, mut length) = (vec![number << 3 | LENGTH_DELIMITED], value.len());
    while length >= 0x80 {
        bytes.push(length as u8 | 0x80);
        length >>= 7;
    }
    bytes.push(length as u8);
    [&bytes, value].concat()
}
