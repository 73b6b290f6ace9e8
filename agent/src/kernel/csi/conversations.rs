//! Turns the pieces that the filter has passed into requests and answers.

use super::{
    headers::{Headers, Malformed, Reader, Remembered},
    sockets::{SocketState, Ticket},
};
use crate::model::{
    Moment, Observation, Text,
    csi::{Code, Request, Step},
    redact,
};
use mountwatch_ebpf::{
    csi::{Piece, content},
    tables::MAX_CSI_ENDS,
};
use std::{collections::HashMap, time::Duration};

const MAX_CONNECTIONS: usize = MAX_CSI_ENDS as usize / 2;
/// A path is at most this long, and the specification allows a volume ID far less.
const MAX_FIELD_BYTES: usize = 4096;
/// All unfinished header blocks together may take this much.
const MAX_BUFFERED_BYTES: usize = 4 << 20;

pub struct Conversations {
    open: HashMap<u64, Conversation>,
    remembered: Remembered,
    buffered: usize,
    lost: u64,
}

struct Conversation {
    ticket: Ticket,
    from_kubelet: Reader,
    from_driver: Reader,
    request: Option<PartialRequest>,
    has_unread: bool,
    /// A check found the connection over at this time. Its last records may still have been in the ring.
    end: Option<(Moment, SocketState)>,
}

struct PartialRequest {
    stream: u32,
    reader: u32,
    method: Text,
    timeout: Option<Duration>,
    fields: [Vec<u8>; 4],
}

impl Default for Conversations {
    fn default() -> Self {
        Self { open: HashMap::new(), remembered: Remembered::new(256), buffered: 0, lost: 0 }
    }
}

impl Conversations {
    /// Returns false if there is no room.
    pub fn begin(&mut self, connection: u64, ticket: Ticket) -> bool {
        let has_room = self.open.len() < MAX_CONNECTIONS && !self.open.contains_key(&connection);
        if has_room {
            let (from_kubelet, from_driver) = Default::default();
            let new = Conversation {
                ticket,
                from_kubelet,
                from_driver,
                request: None,
                has_unread: false,
                end: None,
            };
            self.open.insert(connection, new);
        }
        self.lost += u64::from(!has_room);
        has_room
    }

    /// `reader` is the process that has read the bytes.
    pub fn add(
        &mut self,
        connection: u64,
        reader: u32,
        piece: &Piece,
        bytes: &[u8],
        mut emit: impl FnMut(Step),
    ) {
        let Some(open) = self.open.get_mut(&connection) else { return };
        self.buffered -= open.buffered();
        let added = open.add(reader, piece, bytes, &mut self.remembered, &mut emit);
        self.buffered += open.buffered();
        let is_lost = added.is_err() || self.buffered > MAX_BUFFERED_BYTES;
        if is_lost || piece.content == content::FOREIGN {
            self.lost += u64::from(is_lost);
            self.remove(connection);
            emit(Step::Dropped);
        }
    }

    fn remove(&mut self, connection: u64) {
        self.buffered -= self.open.remove(&connection).map_or(0, |open| open.buffered());
    }

    /// Ends the connections that the last check found over, and checks the others. Drain the ring between two calls.
    pub fn check(
        &mut self,
        now: Moment,
        state_of: impl Fn(u64, &Ticket) -> SocketState,
        mut emit: impl FnMut(Observation),
    ) {
        let mut ended = Vec::new();
        for (&connection, open) in &mut self.open {
            let mut emit = |time, step| emit(Observation::Csi { connection, time, step });
            if let Some((time, state)) = open.end {
                self.lost += u64::from(state == SocketState::Evicted);
                if state == SocketState::Closed {
                    open.request.take().into_iter().for_each(|request| emit(time, request.finish()));
                }
                emit(time, if state == SocketState::Closed { Step::Closed } else { Step::Dropped });
                ended.push(connection);
                continue;
            }
            match state_of(connection, &open.ticket) {
                SocketState::Open { has_unread } if has_unread == open.has_unread => {}
                SocketState::Open { has_unread } => {
                    open.has_unread = has_unread;
                    emit(now, Step::Unread(has_unread));
                }
                state => open.end = Some((now, state)),
            }
        }
        ended.into_iter().for_each(|connection| self.remove(connection));
    }

    pub fn take_lost(&mut self) -> u64 {
        std::mem::take(&mut self.lost)
    }
}

impl Conversation {
    fn buffered(&self) -> usize {
        self.from_kubelet.buffered() + self.from_driver.buffered()
    }

    fn add(
        &mut self,
        reader: u32,
        piece: &Piece,
        bytes: &[u8],
        remembered: &mut Remembered,
        emit: &mut impl FnMut(Step),
    ) -> Result<(), Malformed> {
        let (stream, by_driver) = (piece.stream, piece.is_from_driver != 0);
        match piece.content {
            content::GREETING => emit(Step::Greeted),
            content::HEADERS if by_driver => {
                let Some(Headers { code, message, ends_stream, .. }) =
                    self.from_driver.add(piece, bytes, remembered)?
                else {
                    return Ok(());
                };
                if ends_stream {
                    // A driver can refuse a call before it has read the request.
                    self.finish_request(stream, emit);
                    emit(Step::Answered { stream, code: code.unwrap_or(Code::UNKNOWN), message });
                }
            }
            content::HEADERS => {
                let Some(Headers { method, timeout, .. }) =
                    self.from_kubelet.add(piece, bytes, remembered)?
                else {
                    return Ok(());
                };
                // The filter reads only the latest request, so an earlier one that is incomplete stays so.
                if self.request.is_some() {
                    return Err(Malformed);
                }
                let fields = Default::default();
                self.request =
                    method.map(|method| PartialRequest { stream, reader, method, timeout, fields });
            }
            content::FIELD => {
                let Some(request) = &mut self.request else { return Ok(()) };
                if let Some(field) = request.fields.get_mut(usize::from(piece.detail).wrapping_sub(1)) {
                    if field.len() + bytes.len() > MAX_FIELD_BYTES {
                        return Err(Malformed);
                    }
                    field.extend(bytes);
                }
                if piece.is_last != 0 {
                    self.finish_request(stream, emit);
                }
            }
            content::RESET => {
                self.finish_request(stream, emit);
                emit(Step::Reset { stream, by_driver });
            }
            content::FOREIGN => {}
            _ => return Err(Malformed),
        }
        Ok(())
    }

    fn finish_request(&mut self, stream: u32, emit: &mut impl FnMut(Step)) {
        self.request
            .take_if(|request| request.stream == stream)
            .into_iter()
            .for_each(|request| emit(request.finish()));
    }
}

impl PartialRequest {
    fn finish(self) -> Step {
        let Self { stream, reader, method, timeout, fields } = self;
        // These are the numbers of the fields in the CSI specification.
        let (target, staging) = match method.as_str() {
            "NodeStageVolume" => (None, Some(3)),
            "NodePublishVolume" => (Some(4), Some(3)),
            "NodeUnpublishVolume" => (Some(2), None),
            "NodeUnstageVolume" => (None, Some(2)),
            "NodeGetVolumeStats" => (Some(2), Some(3)),
            "NodeExpandVolume" => (Some(2), Some(4)),
            _ => (None, None),
        };
        let field = |number: usize| Some(fields[number - 1].as_slice()).filter(|bytes| !bytes.is_empty());
        let path = |number: Option<usize>| Some(Text::path([field(number?)?]));
        let volume_id = field(1).map(redact::source);
        let request = Request { method, volume_id, target: path(target), staging: path(staging) };
        Step::Requested { stream, reader, request, timeout }
    }
}
