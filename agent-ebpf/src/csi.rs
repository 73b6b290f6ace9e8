//! Decides which bytes of a gRPC connection may leave the kernel. The probes run this code, and so do the tests.
//!
//! Nothing is passed until the connection's first request names the CSI Node service. After that, header blocks
//! are passed, and so are a request's volume ID and paths. On anything unexpected the filter stops for good.

/// The first request must name its service within this many bytes of its header block.
const OPENING_BYTES: usize = 96;
/// The most bytes that one step passes.
pub const MAX_PIECE_BYTES: u32 = 4096;

/// These are eight bytes of `/csi.v1.Node/`, in plain text and in HPACK's Huffman code.
const NODE_SERVICE: [u64; 2] =
    [u64::from_ne_bytes(*b"csi.v1.N"), u64::from_ne_bytes([0x60, 0x88, 0x32, 0xfd, 0xc2, 0xbe, 0x93, 0xc8])];

const PREFACE_BYTES: u32 = 24;
const FRAME_HEADER_BYTES: u32 = 9;
/// A gRPC message starts with a compression flag and its length.
const PREFIX_BYTES: u32 = 5;
/// Every Node request has its volume ID and its paths in fields 1 to 4.
const LAST_FIELD: u32 = 4;
const LENGTH_DELIMITED: u32 = 2;

/// These are HTTP/2's frame types and flags.
pub mod frame {
    pub const DATA: u8 = 0;
    pub const HEADERS: u8 = 1;
    pub const RST_STREAM: u8 = 3;
    pub const CONTINUATION: u8 = 9;

    pub const END_STREAM: u8 = 0x1;
    pub const END_HEADERS: u8 = 0x4;
    pub const PADDED: u8 = 0x8;
    pub const PRIORITY: u8 = 0x20;
}

/// These are the values of [`Piece::content`].
pub mod content {
    /// The bytes are part of a HEADERS or CONTINUATION frame.
    pub const HEADERS: u8 = 0;
    /// The bytes are part of a request's field. The last piece of a request may be empty.
    pub const FIELD: u8 = 1;
    /// The sender has reset the stream.
    pub const RESET: u8 = 2;
    /// The driver has sent its first frame.
    pub const GREETING: u8 = 3;
    /// The connection is for another service.
    pub const FOREIGN: u8 = 4;
    /// The filter cannot follow the connection.
    pub const LOST: u8 = 5;
}

mod phase {
    pub const STOPPED: u8 = 0;
    pub const FRAME_HEADER: u8 = 1;
    pub const SKIP: u8 = 2;
    pub const HEADERS: u8 = 3;
    pub const OPENING: u8 = 4;
    pub const CHECK: u8 = 5;
    pub const DATA: u8 = 6;
}

mod part {
    pub const DONE: u8 = 0;
    pub const PREFIX: u8 = 1;
    pub const FIELD_HEADER: u8 = 2;
    pub const KEEP: u8 = 3;
    pub const DROP: u8 = 4;
}

plain! {
    /// Describes bytes that the filter has passed.
    pub struct Piece {
        pub stream: u32,
        pub content: u8,
        /// This is the number of a field, or the flags of a frame.
        pub detail: u8,
        /// Nonzero if the piece ends its frame, or its request.
        pub is_last: u8,
        pub is_from_driver: u8,
    }

    /// Follows one direction of a connection. Its input may be split anywhere.
    pub struct Filter {
        /// The start of a prefix or of a field's header waits here for the rest.
        carry: u64,
        carried: u32,
        frame_left: u32,
        frame_stream: u32,
        /// The request on this stream is being read. Only the latest request of a connection is.
        request_stream: u32,
        message_left: u32,
        field_left: u32,
        gathered: u32,
        phase: u8,
        part: u8,
        field: u8,
        frame_flags: u8,
        is_from_driver: u8,
        has_greeted: u8,
        is_node_service: u8,
        unused: [u8; 5],
        /// The verifier cannot relate an offset to a length, so the buffer has room for the largest of both.
        buffer: [u8; 256],
    }
}

/// Says what to do with the start of the input.
pub struct Step {
    pub consumed: u32,
    /// An `Option` would leave these fields undefined, and the verifier refuses arithmetic on what may be a pointer.
    is_sent: bool,
    piece: Piece,
    length: u32,
}

impl Step {
    #[inline(always)]
    fn silent(consumed: u32) -> Self {
        let piece = Piece { stream: 0, content: 0, detail: 0, is_last: 0, is_from_driver: 0 };
        Self { consumed, is_sent: false, piece, length: 0 }
    }

    /// Returns the piece to send, and how many of the consumed bytes go with it.
    #[inline(always)]
    pub fn output(&self) -> Option<(Piece, u32)> {
        self.is_sent.then_some((self.piece, self.length))
    }
}

/// Leaves a length of up to [`OPENING_BYTES`] as it is. A mask shows its bound to every verifier, unlike a comparison.
#[inline(always)]
fn bounded(length: u32) -> usize {
    core::hint::black_box(length) as usize & 0x7f
}

impl Filter {
    /// Sets up a filter in place, because it is too large for the BPF stack.
    #[inline(always)]
    pub fn start(&mut self, is_from_driver: bool) {
        (self.carry, self.carried, self.gathered, self.request_stream) = (0, 0, 0, 0);
        (self.part, self.has_greeted, self.is_node_service) = (part::DONE, 0, 0);
        self.is_from_driver = is_from_driver.into();
        (self.phase, self.frame_left) =
            if is_from_driver { (phase::FRAME_HEADER, 0) } else { (phase::SKIP, PREFACE_BYTES) };
    }

    #[inline(always)]
    pub fn is_stopped(&self) -> bool {
        self.phase == phase::STOPPED
    }

    /// Says whether [`Filter::check`] must run before the next step.
    #[inline(always)]
    pub fn needs_check(&self) -> bool {
        self.phase == phase::CHECK
    }

    /// Lets the driver's direction pass its headers, once kubelet's direction has passed its check.
    #[inline(always)]
    pub fn admit(&mut self) {
        self.is_node_service = 1;
    }

    /// Stops the filter, and returns the piece that says so.
    #[inline(always)]
    pub fn stop(&mut self) -> Piece {
        self.phase = phase::STOPPED;
        self.piece(if self.is_node_service == 0 { content::FOREIGN } else { content::LOST }, 0, true)
    }

    /// Looks for the Node service in the start of the first header block. Returns the piece and its bytes.
    #[inline(always)]
    pub fn check(&mut self) -> (Piece, &[u8]) {
        let length = bounded(self.gathered);
        // A branch here would multiply the verifier's work. Past `length`, the buffer holds at most a frame's header.
        let differs =
            |word: u64, name: u64| core::hint::black_box((word ^ name) | (word ^ name).wrapping_neg());
        let all_differ = self.buffer[..OPENING_BYTES].array_windows().fold(u64::MAX, |so_far, word| {
            let word = u64::from_ne_bytes(*word);
            so_far & differs(word, NODE_SERVICE[0]) & differs(word, NODE_SERVICE[1])
        });
        if all_differ >> 63 != 0 {
            return (self.stop(), &self.buffer[..0]);
        }
        (self.is_node_service, self.gathered) = (1, 0);
        self.phase = if self.frame_left == 0 { phase::FRAME_HEADER } else { phase::HEADERS };
        (self.piece(content::HEADERS, self.frame_flags, self.frame_left == 0), &self.buffer[..length])
    }

    /// Handles the start of an input of `available` bytes. `peek` fills a buffer from the start of the input.
    #[inline(always)]
    pub fn step(&mut self, available: u32, peek: impl Fn(&mut [u8])) -> Step {
        let in_frame = available.min(self.frame_left);
        let step = match self.phase {
            phase::FRAME_HEADER => return self.frame_header(available, peek),
            phase::OPENING => {
                let consumed = self.gather(in_frame.min(OPENING_BYTES as u32 - self.gathered), peek);
                self.frame_left -= consumed;
                if self.frame_left == 0 || self.gathered == OPENING_BYTES as u32 {
                    self.phase = phase::CHECK;
                }
                return Step::silent(consumed);
            }
            phase::SKIP => Step::silent(in_frame),
            phase::HEADERS => {
                let consumed = in_frame.min(MAX_PIECE_BYTES);
                let piece = self.piece(content::HEADERS, self.frame_flags, consumed == self.frame_left);
                Step { consumed, is_sent: true, piece, length: consumed }
            }
            phase::DATA => self.request(in_frame, peek),
            _ => return Step::silent(available),
        };
        self.frame_left -= step.consumed;
        if self.frame_left == 0 && !self.is_stopped() {
            self.phase = phase::FRAME_HEADER;
        }
        step
    }

    #[inline(always)]
    fn piece(&self, content: u8, detail: u8, is_last: bool) -> Piece {
        let (stream, is_from_driver) = (self.frame_stream, self.is_from_driver);
        Piece { stream, content, detail, is_last: is_last.into(), is_from_driver }
    }

    #[inline(always)]
    fn fail(&mut self) -> Step {
        Step { consumed: 0, is_sent: true, piece: self.stop(), length: 0 }
    }

    #[inline(always)]
    fn gather(&mut self, count: u32, peek: impl Fn(&mut [u8])) -> u32 {
        let (start, count) = (bounded(self.gathered), bounded(count));
        peek(&mut self.buffer[start..start + count]);
        self.gathered += count as u32;
        count as u32
    }

    #[inline(always)]
    fn frame_header(&mut self, available: u32, peek: impl Fn(&mut [u8])) -> Step {
        let consumed = self.gather(available.min(FRAME_HEADER_BYTES - self.gathered), peek);
        if self.gathered < FRAME_HEADER_BYTES {
            return Step::silent(consumed);
        }
        let header = &self.buffer;
        let (kind, flags) = (header[3], header[4]);
        self.frame_left = u32::from_be_bytes([0, header[0], header[1], header[2]]);
        self.frame_stream = u32::from_be_bytes([header[5] & 0x7f, header[6], header[7], header[8]]);
        (self.frame_flags, self.gathered, self.phase) = (flags, 0, phase::SKIP);

        let (is_from_driver, is_admitted) = (self.is_from_driver != 0, self.is_node_service != 0);
        let mut notice = None;
        match kind {
            _ if is_from_driver && self.has_greeted == 0 => {
                (self.has_greeted, notice) = (1, Some(content::GREETING));
            }
            frame::HEADERS if !is_from_driver && !is_admitted && self.frame_left != 0 => {
                self.begin_request();
                self.phase = phase::OPENING;
            }
            frame::DATA | frame::HEADERS | frame::CONTINUATION.. if !is_admitted => return self.fail(),
            frame::HEADERS | frame::CONTINUATION => {
                if kind == frame::HEADERS && !is_from_driver {
                    self.begin_request();
                }
                self.phase = phase::HEADERS;
                notice = (self.frame_left == 0).then_some(content::HEADERS);
            }
            frame::DATA if self.part != part::DONE && self.frame_stream == self.request_stream => {
                // Kubelet never pads, and padding would shift the fields.
                if flags & frame::PADDED != 0 {
                    return self.fail();
                }
                self.phase = phase::DATA;
            }
            frame::RST_STREAM if is_admitted => notice = Some(content::RESET),
            _ => {}
        }
        if self.frame_left == 0 {
            self.phase = phase::FRAME_HEADER;
        }
        let piece = self.piece(notice.unwrap_or_default(), flags, true);
        Step { consumed, is_sent: notice.is_some(), piece, length: 0 }
    }

    #[inline(always)]
    fn begin_request(&mut self) {
        (self.request_stream, self.part) = (self.frame_stream, part::PREFIX);
        (self.carry, self.carried) = (0, 0);
    }

    #[inline(always)]
    fn request(&mut self, available: u32, peek: impl Fn(&mut [u8])) -> Step {
        let (consumed, kept) = match self.part {
            part::KEEP | part::DROP => {
                let limit = if self.part == part::KEEP { MAX_PIECE_BYTES } else { u32::MAX };
                let consumed = available.min(self.field_left).min(limit);
                let kept = if self.part == part::KEEP { consumed } else { 0 };
                self.field_left -= consumed;
                if self.field_left == 0 {
                    self.part = part::FIELD_HEADER;
                }
                (consumed, kept)
            }
            part::PREFIX | part::FIELD_HEADER => match self.header(available, peek) {
                Some(consumed) => (consumed, 0),
                None => return self.fail(),
            },
            _ => return Step::silent(available),
        };
        if self.part == part::FIELD_HEADER && self.message_left == 0 {
            self.part = part::DONE;
        }
        let is_last = self.part == part::DONE;
        let piece = self.piece(content::FIELD, self.field, is_last);
        Step { consumed, is_sent: kept != 0 || is_last, piece, length: kept }
    }

    /// Reads a message's prefix or a field's header. Returns the bytes consumed, or `None` if they make no sense.
    #[inline(always)]
    fn header(&mut self, available: u32, peek: impl Fn(&mut [u8])) -> Option<u32> {
        // A field's key, a length of up to three bytes and its first byte are as long as a prefix.
        let count = available.min(PREFIX_BYTES - self.carried);
        let mut bytes = [0; 8];
        peek(&mut bytes[..bounded(count) & 7]);
        let (word, known) =
            (self.carry | u64::from_le_bytes(bytes) << (8 * self.carried), self.carried + count);
        let length =
            if self.part == part::PREFIX { self.prefix(word, known) } else { self.field(word, known) }?;
        let consumed = length.map_or(count, |length| length.saturating_sub(self.carried));
        (self.carry, self.carried) = if length.is_some() { (0, 0) } else { (word, known) };
        Some(consumed)
    }

    /// `word` holds `known` bytes. The inner value is the prefix's length, or `None` if more bytes are needed.
    #[inline(always)]
    fn prefix(&mut self, word: u64, known: u32) -> Option<Option<u32>> {
        if word & 0xff != 0 {
            return None;
        }
        Some((known == PREFIX_BYTES).then(|| {
            (self.message_left, self.part) = (((word >> 8) as u32).swap_bytes(), part::FIELD_HEADER);
            PREFIX_BYTES
        }))
    }

    /// Works like `prefix`. A map's entry starts with a control byte, and a capability does too, so neither can be
    /// taken for a volume ID or a path.
    #[inline(always)]
    fn field(&mut self, word: u64, known: u32) -> Option<Option<u32>> {
        let byte = |index: u32| (word >> (8 * index)) as u32 & 0xff;
        let (number, wire_type) = (byte(0) >> 3, byte(0) & 7);
        if number > LAST_FIELD || wire_type != LENGTH_DELIMITED {
            self.part = part::DONE;
            return Some(Some(0));
        }
        let (length, header) = match () {
            () if byte(1) < 0x80 => (byte(1), 2),
            () if byte(2) < 0x80 => (byte(1) & 0x7f | byte(2) << 7, 3),
            () if byte(3) < 0x80 => (byte(1) & 0x7f | (byte(2) & 0x7f) << 7 | byte(3) << 14, 4),
            () => return None,
        };
        if known < header + u32::from(length != 0) {
            return Some(None);
        }
        self.message_left = self.message_left.checked_sub(header + length)?;
        let first = byte(header);
        let is_kept = if number == 1 { (0x20..0x7f).contains(&first) } else { first == u32::from(b'/') };
        (self.field, self.field_left) = (number as u8, length);
        self.part = match () {
            () if length == 0 => part::FIELD_HEADER,
            () if is_kept => part::KEEP,
            () => part::DROP,
        };
        Some(Some(header))
    }
}
