//! Announces a driver to kubelet.
//!
//! Kubelet sends the socket's path as the HTTP authority, which hyper refuses. So this speaks just enough
//! HTTP/2 itself, and reads no headers: it answers both of kubelet's methods with the driver's description,
//! which the second one ignores.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::thread::{self, sleep};
use std::time::Duration;

use anyhow::Result;
use prost::Message;

use crate::grpc;
use crate::messages::PluginInfo;

const PREFACE_BYTES: usize = 24;
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const END_STREAM: u8 = 1;
const ACKNOWLEDGES: u8 = 1;
const END_HEADERS: u8 = 4;
/// These are in HPACK: an entry of the static table for status 200, and two literal headers.
const RESPONSE: &[u8] = b"\x88\x00\x0ccontent-type\x10application/grpc";
const TRAILERS: &[u8] = b"\x00\x0bgrpc-status\x010";

pub fn serve(socket: &str, name: &str, endpoint: &str) -> Result<()> {
    // Kubelet calls the driver as part of the registration.
    while UnixStream::connect(endpoint).is_err() {
        sleep(Duration::from_millis(500));
    }
    let (name, endpoint) = (name.to_owned(), endpoint.to_owned());
    let info = PluginInfo { kind: "CSIPlugin".into(), name, endpoint, versions: vec!["1.0.0".into()] };
    for connection in crate::listen(socket)?.incoming() {
        let (connection, answer) = (connection?, grpc::prefixed(&info.encode_to_vec()));
        thread::spawn(move || converse(connection, &answer));
    }
    Ok(())
}

/// Ends with an error when kubelet hangs up.
fn converse(mut connection: UnixStream, answer: &[u8]) -> Result<()> {
    connection.read_exact(&mut [0; PREFACE_BYTES])?;
    connection.write_all(&frame(SETTINGS, 0, [0; 4], &[]))?;
    loop {
        let mut header = [0; 9];
        connection.read_exact(&mut header)?;
        let [high, middle, low, kind, flags, stream @ ..] = header;
        connection.read_exact(&mut vec![0; u32::from_be_bytes([0, high, middle, low]) as usize])?;
        let frames = match kind {
            SETTINGS if flags & ACKNOWLEDGES == 0 => vec![frame(SETTINGS, ACKNOWLEDGES, stream, &[])],
            DATA if flags & END_STREAM != 0 => vec![
                frame(HEADERS, END_HEADERS, stream, RESPONSE),
                frame(DATA, 0, stream, answer),
                frame(HEADERS, END_HEADERS | END_STREAM, stream, TRAILERS),
            ],
            _ => continue,
        };
        connection.write_all(&frames.concat())?;
    }
}

fn frame(kind: u8, flags: u8, stream: [u8; 4], payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream, payload].concat()
}
