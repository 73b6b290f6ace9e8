//! Makes a call as kubelet does: on a connection of its own, which it closes afterwards.

use std::io::{self, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use mountwatch_tests::grpc::frames::{ACK, GOAWAY, HEADERS, PING, RST_STREAM, SETTINGS, frame};
use mountwatch_tests::grpc::{Call, Code};

use super::incoming::{BUFFER_BYTES, Incoming};

/// grpc-go waits this long for a server's SETTINGS.
const GREETING_TIMEOUT: Duration = Duration::from_secs(20);
const CANCEL: u32 = 8;

pub fn call(call: &Call) -> io::Result<()> {
    let socket = UnixStream::connect(&call.socket)?;
    let mut outgoing = Outgoing { socket: &socket, until_split: call.split };
    let mut incoming = Incoming::new(&socket, call.reading);
    if greet(call, &mut outgoing, &mut incoming).is_err() {
        return Err(io::Error::from_raw_os_error(Code::Unavailable.errno()));
    }
    let status = match ask(call, &mut outgoing, &mut incoming) {
        Ok(status) => status,
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            outgoing.send(&frame(RST_STREAM, 0, &CANCEL.to_be_bytes()))?;
            Code::DeadlineExceeded as i32
        }
        Err(_) => Code::Unavailable as i32,
    };
    // The server may have gone, which does not change the status.
    let _ = outgoing.send(&frame(GOAWAY, 0, &[0; 8]));
    if status == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(Code::FIRST_ERRNO + status)) }
}

fn greet(call: &Call, outgoing: &mut Outgoing, incoming: &mut Incoming) -> io::Result<()> {
    outgoing.socket.set_read_timeout(Some(call.timeout.min(GREETING_TIMEOUT)))?;
    Call::greeting().iter().try_for_each(|bytes| outgoing.send(bytes))?;
    while incoming.frame()?.kind != SETTINGS {}
    Ok(())
}

fn ask(call: &Call, outgoing: &mut Outgoing, incoming: &mut Incoming) -> io::Result<i32> {
    outgoing.socket.set_read_timeout(Some(call.timeout))?;
    outgoing.send(&call.request())?;
    loop {
        let next = incoming.frame()?;
        if next.kind == PING {
            outgoing.send(&frame(PING, ACK, &next.payload))?;
        } else if next.kind == HEADERS
            && let Some(status) = incoming.header(&next, "grpc-status")?
        {
            return status.parse().map_err(io::Error::other);
        }
    }
}

struct Outgoing<'a> {
    socket: &'a UnixStream,
    until_split: Option<usize>,
}

impl Outgoing<'_> {
    /// The kernel never joins two writes on a unix socket into one buffer, so a split needs no pause.
    fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        let (before, after) = bytes.split_at(self.until_split.unwrap_or_default().min(bytes.len()));
        self.until_split = self.until_split.and_then(|count| count.checked_sub(bytes.len()));
        let mut writes = before.chunks(BUFFER_BYTES).chain(after.chunks(BUFFER_BYTES));
        writes.try_for_each(|write| self.socket.write_all(write))
    }
}
