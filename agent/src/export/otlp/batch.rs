//! An encoded request that waits to be sent, and the limits on its size.

use super::{Kind, gzip};
use anyhow::Result;
use bytes::Bytes;
use std::io;

pub const REQUEST_BYTES: usize = 1 << 20;
/// For an item that is larger than a request by itself. A gRPC server takes 4 MiB by default.
pub const MAX_REQUEST_BYTES: usize = 3 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Label {
    /// Unique and rising.
    pub serial: u64,
    pub kind: Kind,
    pub items: u64,
}

#[derive(Clone)]
pub struct Batch {
    pub label: Label,
    pub is_urgent: bool,
    /// Spans repeat themselves so much that far more of them fit this way.
    pub compressed: Bytes,
    pub plain_bytes: usize,
}

impl Batch {
    pub fn new(label: Label, is_urgent: bool, message: &[u8]) -> io::Result<Self> {
        let compressed = gzip::compress(message)?.into_boxed_slice().into();
        Ok(Self { label, is_urgent, compressed, plain_bytes: message.len() })
    }

    /// Fails if the bytes are damaged.
    pub fn restore(label: Label, compressed: Bytes) -> io::Result<Self> {
        let plain_bytes = gzip::expand(&compressed, MAX_REQUEST_BYTES)?.len();
        Ok(Self { label, is_urgent: true, compressed, plain_bytes })
    }
}

/// Protobuf messages, one after the other, are one message with all their items.
pub fn join(batches: &[Batch]) -> io::Result<Vec<u8>> {
    let messages = batches.iter().map(|batch| gzip::expand(&batch.compressed, batch.plain_bytes));
    Ok(messages.collect::<io::Result<Vec<_>>>()?.concat())
}

/// Halves the items until each part fits a request. Gives each part's count, and its message if it can have one.
pub fn fit<T>(items: &[T], encode: &mut impl FnMut(&[T]) -> Result<Vec<u8>>) -> Vec<(u64, Option<Vec<u8>>)> {
    let limit = match items.len() {
        0 => return Vec::new(),
        1 => MAX_REQUEST_BYTES,
        _ => REQUEST_BYTES,
    };
    let message = encode(items).ok().filter(|message| message.len() <= limit);
    if message.is_some() || items.len() == 1 {
        return vec![(items.len() as u64, message)];
    }
    items.chunks(items.len().div_ceil(2)).flat_map(|half| fit(half, encode)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_item_that_is_too_large_costs_only_itself() {
        let parts = fit(&[1, 2, 4 << 20, 2 << 20], &mut |sizes: &[usize]| Ok(vec![0; sizes.iter().sum()]));
        let sizes: Vec<_> =
            parts.into_iter().map(|(count, message)| (count, message.map(|it| it.len()))).collect();
        assert_eq!(sizes, [(2, Some(3)), (1, None), (1, Some(2 << 20))]);
    }
}
