//! Reassembles the header blocks of one direction of a connection, and picks out what gRPC says in them.

use crate::model::{Text, bounded::Cache, csi, redact};
use loona_hpack::Decoder;
use mountwatch_ebpf::csi::{Piece, frame};
use percent_encoding::percent_decode;
use std::time::Duration;

/// gRPC libraries refuse far smaller blocks, apart from Go's.
const MAX_BLOCK_BYTES: usize = 256 << 10;
/// HPACK's default is 4 KiB, and kubelet asks for no more.
const MAX_TABLE_BYTES: usize = 64 << 10;
const MAX_METHOD_BYTES: usize = 64;
const MAX_REMEMBERED_BYTES: usize = 384;
const PRIORITY_BYTES: usize = 5;

#[derive(Clone, Debug, Default)]
pub struct Headers {
    /// This is set only for the Node service.
    pub method: Option<Text>,
    pub timeout: Option<Duration>,
    pub code: Option<csi::Code>,
    pub message: Option<Text>,
    pub ends_stream: bool,
}

/// Nearly every call has the same blocks as an earlier one, and decoding them is most of a call's cost. The key is
/// all the blocks of a direction so far, because each block can refer to the earlier ones.
pub type Remembered = Cache<Vec<Vec<u8>>, Headers>;

#[derive(Default)]
pub struct Reader {
    block: Vec<u8>,
    is_continued: bool,
    ends_stream: bool,
    /// These blocks were remembered, so the decoder has not seen them.
    skipped: Vec<Vec<u8>>,
    decoder: Option<Box<Decoder<'static>>>,
}

pub struct Malformed;

impl Reader {
    pub fn buffered(&self) -> usize {
        self.block.len()
    }

    /// Returns the headers once their block is complete.
    pub fn add(
        &mut self,
        piece: &Piece,
        bytes: &[u8],
        remembered: &mut Remembered,
    ) -> Result<Option<Headers>, Malformed> {
        if self.block.len() + bytes.len() > MAX_BLOCK_BYTES {
            return Err(Malformed);
        }
        self.block.extend(bytes);
        if piece.is_last == 0 {
            return Ok(None);
        }
        if !self.is_continued {
            self.ends_stream = piece.detail & frame::END_STREAM != 0;
            self.strip_frame(piece.detail).ok_or(Malformed)?;
        }
        self.is_continued = piece.detail & frame::END_HEADERS == 0;
        if self.is_continued {
            return Ok(None);
        }
        let block = std::mem::take(&mut self.block);
        Ok(Some(Headers { ends_stream: self.ends_stream, ..self.decode(block, remembered)? }))
    }

    /// Removes the padding and the priority of a HEADERS frame.
    fn strip_frame(&mut self, flags: u8) -> Option<()> {
        let is_padded = flags & frame::PADDED != 0;
        let padding = if is_padded { usize::from(*self.block.first()?) } else { 0 };
        let start = usize::from(is_padded) + if flags & frame::PRIORITY != 0 { PRIORITY_BYTES } else { 0 };
        let end = self.block.len().checked_sub(padding).filter(|end| *end >= start)?;
        self.block.truncate(end);
        self.block.drain(..start);
        Some(())
    }

    fn decode(&mut self, block: Vec<u8>, remembered: &mut Remembered) -> Result<Headers, Malformed> {
        let is_fresh = self.decoder.is_none();
        self.skipped.push(block);
        if let Some(known) = remembered.get(&self.skipped).filter(|_| is_fresh) {
            return Ok(known.clone());
        }
        let decoder = self.decoder.get_or_insert_with(|| {
            let mut decoder = Decoder::new();
            decoder.set_max_allowed_table_size(MAX_TABLE_BYTES);
            Box::new(decoder)
        });
        let (blocks, mut headers) = (std::mem::take(&mut self.skipped), Headers::default());
        for block in &blocks {
            headers = read(decoder, block)?;
        }
        // A message may hold a secret, so its block is not kept.
        if is_fresh
            && headers.message.is_none()
            && blocks.iter().map(Vec::len).sum::<usize>() <= MAX_REMEMBERED_BYTES
        {
            remembered.insert(blocks, headers.clone());
        }
        Ok(headers)
    }
}

fn read(decoder: &mut Decoder, block: &[u8]) -> Result<Headers, Malformed> {
    let mut headers = Headers::default();
    let mut message = None;
    let decoded = decoder.decode_with_cb(block, |name, value| match &*name {
        b":path" => headers.method = method(&value),
        b"grpc-timeout" => headers.timeout = timeout(&value),
        b"grpc-status" => headers.code = Some(number(&value).map_or(csi::Code::UNKNOWN, csi::Code::new)),
        // A block can repeat a long entry of the table many times, so only the first message is taken.
        b"grpc-message" if !value.is_empty() && message.is_none() => message = Some(value.into_owned()),
        _ => {}
    });
    decoded.map_err(|_| Malformed)?;
    let message = message.map(|bytes| redact::short_message(&percent_decode(&bytes).decode_utf8_lossy()));
    Ok(Headers { message, ..headers })
}

fn number(digits: &[u8]) -> Option<u32> {
    str::from_utf8(digits.get(..digits.len().min(16))?).ok()?.parse().ok()
}

fn method(path: &[u8]) -> Option<Text> {
    let name = path.strip_prefix(b"/")?.strip_prefix(csi::SERVICE.as_bytes())?.strip_prefix(b"/")?;
    ((1..=MAX_METHOD_BYTES).contains(&name.len()) && name.iter().all(u8::is_ascii_alphanumeric))
        .then(|| name.into())
}

fn timeout(value: &[u8]) -> Option<Duration> {
    let (unit, digits) = value.split_last()?;
    let unit = match unit {
        b'H' => Duration::from_secs(3600),
        b'M' => Duration::from_secs(60),
        b'S' => Duration::from_secs(1),
        b'm' => Duration::from_millis(1),
        b'u' => Duration::from_micros(1),
        b'n' => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(number(digits)?)
}
