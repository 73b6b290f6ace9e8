//! Encodes header blocks. The HPACK crate has no Huffman encoder, and kubelet's headers need one.

use loona_hpack::encoder::encode_integer;
use serde::{Deserialize, Serialize};

/// HPACK's Huffman code is canonical, so the symbols of each length, in order, define it. Longer codes are
/// left out.
const SYMBOLS_BY_LENGTH: [(u32, &str); 10] = [
    (5, "012aceiost"),
    (6, " %-./3456789=A_bdfghlmnpru"),
    (7, ":BCDEFGHIJKLMNOPQRSTUVWYjkqvwxyz"),
    (8, "&*,;XZ"),
    (10, "!\"()?"),
    (11, "'+|"),
    (12, "#>"),
    (13, "\0$@[]~"),
    (14, "^}"),
    (15, "<`{"),
];
/// These fields are whole in the static table.
const STATIC_FIELDS: [(u8, (&str, &str)); 3] =
    [(3, (":method", "POST")), (6, (":scheme", "http")), (8, (":status", "200"))];
const STATIC_NAMES: [(u8, &str); 4] =
    [(1, ":authority"), (5, ":path"), (31, "content-type"), (58, "user-agent")];
pub const INDEXED: u8 = 0x80;
const ADDED_TO_TABLE: u8 = 0x40;
const HUFFMAN_CODED: u8 = 0x80;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub enum Coding {
    /// Codes each string that gets shorter by it, as grpc-go does.
    #[default]
    Huffman,
    Plain,
}

impl Coding {
    pub(super) fn block(self, fields: &[(&str, &str)]) -> Vec<u8> {
        fields.iter().flat_map(|field| self.field(*field)).collect()
    }

    fn field(self, (name, value): (&str, &str)) -> Vec<u8> {
        if let Some((index, _)) = STATIC_FIELDS.iter().find(|(_, field)| *field == (name, value)) {
            return vec![INDEXED | index];
        }
        match STATIC_NAMES.iter().find(|(_, known)| *known == name) {
            Some((index, _)) => [vec![ADDED_TO_TABLE | index], self.string(value)].concat(),
            None => [vec![ADDED_TO_TABLE], self.string(name), self.string(value)].concat(),
        }
    }

    fn string(self, text: &str) -> Vec<u8> {
        let coded = matches!(self, Coding::Huffman).then(|| huffman(text)).flatten();
        let (mark, bytes) = match coded {
            Some(coded) if coded.len() < text.len() => (HUFFMAN_CODED, coded),
            _ => (0, text.into()),
        };
        let mut length = encode_integer(bytes.len(), 7);
        length[0] |= mark;
        [length, bytes].concat()
    }
}

fn huffman(text: &str) -> Option<Vec<u8>> {
    let (mut bytes, mut pending, mut pending_bits) = (Vec::new(), 0u32, 0);
    for symbol in text.chars() {
        let (code, length) = code_of(symbol)?;
        (pending, pending_bits) = (pending << length | code, pending_bits + length);
        while pending_bits >= 8 {
            pending_bits -= 8;
            bytes.push((pending >> pending_bits) as u8);
        }
    }
    if pending_bits > 0 {
        bytes.push((pending << (8 - pending_bits)) as u8 | 0xff >> pending_bits);
    }
    Some(bytes)
}

fn code_of(symbol: char) -> Option<(u32, u32)> {
    let (mut first, mut previous_length) = (0, 0);
    for (length, symbols) in SYMBOLS_BY_LENGTH {
        first <<= length - previous_length;
        if let Some(position) = symbols.find(symbol) {
            return Some((first + position as u32, length));
        }
        (first, previous_length) = (first + symbols.len() as u32, length);
    }
    None
}

#[cfg(test)]
mod tests {
    use loona_hpack::huffman::HuffmanDecoder;

    use super::*;

    #[test]
    fn another_decoder_reads_every_symbol() {
        let text = SYMBOLS_BY_LENGTH.map(|(_, symbols)| symbols).concat();
        assert_eq!(huffman(&text).map(|coded| HuffmanDecoder::new().decode(&coded)), Some(Ok(text.into())));
    }
}
