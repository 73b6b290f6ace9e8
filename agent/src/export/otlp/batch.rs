//! Holds an encoded request that waits to be sent, and limits its size.

use super::{Kind, gzip};
use anyhow::Result;
use bytes::Bytes;
use std::io;

pub const REQUEST_BYTES: usize = 1 << 20;
/// A single large item may exceed the usual limit up to this size. A gRPC server accepts 4 MiB by default.
pub const MAX_REQUEST_BYTES: usize = 3 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Label {
    /// Serial numbers are unique and increasing.
    pub serial: u64,
    pub kind: Kind,
    pub items: u64,
}

#[derive(Clone)]
pub struct Batch {
    pub label: Label,
    pub is_urgent: bool,
    /// Batches are kept compressed, because spans are repetitive and far more of them then fit.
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

/// Concatenated protobuf messages form one message with all their items.
pub fn join(batches: &[Batch]) -> io::Result<Vec<u8>> {
    let messages = batches.iter().map(|batch| gzip::expand(&batch.compressed, batch.plain_bytes));
    Ok(messages.collect::<io::Result<Vec<_>>>()?.concat())
}

/// Halves the items until each part fits a request. Returns each part's count, and its message unless it failed.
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
