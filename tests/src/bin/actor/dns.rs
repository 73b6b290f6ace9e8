//! Implements a name server for which every name is 127.0.0.1.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::thread;

const HEADER_BYTES: usize = 12;
const TYPE_A: [u8; 2] = [0, 1];
/// The record points at the question's name, and may not be cached.
const RECORD: [u8; 16] = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 127, 0, 0, 1];

pub fn serve(address: SocketAddr) -> io::Result<()> {
    let socket = UdpSocket::bind(address)?;
    thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut query) {
            // The client may have given up, which is no reason to stop.
            let _ = answer(&query[..length]).map(|reply| socket.send_to(&reply, client));
        }
    });
    Ok(())
}

fn answer(query: &[u8]) -> Option<Vec<u8>> {
    let (header, body) = query.split_at_checked(HEADER_BYTES)?;
    let name_bytes = body.iter().position(|byte| *byte == 0)? + 1;
    let question = body.get(..name_bytes + 4)?;
    let records = u8::from(question[name_bytes..].starts_with(&TYPE_A));
    let flags_and_counts = [0x81, 0x80, 0, 1, 0, records, 0, 0, 0, 0];
    Some([&header[..2], &flags_and_counts, question, &RECORD.repeat(records.into())].concat())
}
