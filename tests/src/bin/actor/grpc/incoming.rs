//! Reads HTTP/2 frames from a socket, and decodes their headers.

use std::io::{self, BufReader, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use loona_hpack::Decoder;
use mountwatch_tests::grpc::Reading;
use mountwatch_tests::grpc::frames::{END_HEADERS, HEADER_BYTES, PADDED, PREFACE, PRIORITY};

pub const BUFFER_BYTES: usize = 32 << 10;
const PRIORITY_BYTES: usize = 5;

pub struct Frame {
    pub kind: u8,
    pub flags: u8,
    pub payload: Vec<u8>,
}

pub struct Incoming<'a> {
    reader: BufReader<Source<'a>>,
    decoder: Decoder<'static>,
}

impl<'a> Incoming<'a> {
    pub fn new(socket: &'a UnixStream, reading: Reading) -> Incoming<'a> {
        let reader = BufReader::with_capacity(BUFFER_BYTES, Source { socket, reading });
        Incoming { reader, decoder: Decoder::new() }
    }

    pub fn preface(&mut self) -> io::Result<()> {
        if self.bytes(PREFACE.len())? == PREFACE { Ok(()) } else { Err(io::ErrorKind::InvalidData.into()) }
    }

    pub fn frame(&mut self) -> io::Result<Frame> {
        let header = self.bytes(HEADER_BYTES)?;
        let length = u32::from_be_bytes([0, header[0], header[1], header[2]]);
        Ok(Frame { kind: header[3], flags: header[4], payload: self.bytes(length as usize)? })
    }

    /// Reads the rest of the header block that `first` starts, and returns the value of one field.
    pub fn header(&mut self, first: &Frame, name: &str) -> io::Result<Option<String>> {
        let mut block = first.payload.clone();
        if first.flags & PADDED != 0 {
            let padding = usize::from(block.remove(0));
            block.truncate(block.len() - padding);
        }
        if first.flags & PRIORITY != 0 {
            block.drain(..PRIORITY_BYTES);
        }
        let mut flags = first.flags;
        while flags & END_HEADERS == 0 {
            let continuation = self.frame()?;
            flags = continuation.flags;
            block.extend(continuation.payload);
        }
        let fields = self.decoder.decode(&block).map_err(io::Error::other)?;
        let found = fields.iter().find(|(each, _)| each == name.as_bytes());
        Ok(found.map(|(_, value)| String::from_utf8_lossy(value).into_owned()))
    }

    fn bytes(&mut self, count: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; count];
        self.reader.read_exact(&mut bytes).map(|()| bytes)
    }
}

struct Source<'a> {
    socket: &'a UnixStream,
    reading: Reading,
}

impl Read for Source<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = match self.reading {
            Reading::Buffered => buffer.len(),
            Reading::Pieces(most) => most.min(buffer.len()),
            Reading::Peeking => {
                let (socket, start) = (self.socket.as_raw_fd(), buffer.as_mut_ptr().cast());
                // SAFETY: the pointer and the length are those of a buffer that this function may write to.
                let seen = unsafe { libc::recv(socket, start, buffer.len(), libc::MSG_PEEK) };
                usize::try_from(seen).map_err(|_| io::Error::last_os_error())?
            }
        };
        self.socket.read(&mut buffer[..length])
    }
}
