//! Defines what a sweep asks of a back end, to understand the stack of a thread that waits in it.

use super::{
    memory::Memory,
    sleeping::Sleeping,
    superblocks::{Listing, Superblock, Superblocks},
};
use crate::model::{Moment, Resource, WaitTarget};

pub trait StackReader {
    /// Finds the request that a thread waits for. The thread is in one of the back end's request frames.
    fn request(&self, _sleeping: &Sleeping, _filesystems: &mut Listing) -> Option<AwaitedRequest> {
        None
    }

    /// Finds the resource that an open character device stands for. Every back end is asked.
    fn resource_of_device_file(&self, _sleeping: &Sleeping, _file: u64) -> Option<Resource> {
        None
    }

    /// Finds the filesystem that a word on a stack leads to, if it points to a structure of the back end's.
    fn superblock_behind<'a>(
        &self,
        _memory: &Memory,
        _superblocks: &'a Superblocks,
        _word: u64,
    ) -> Option<&'a Superblock> {
        None
    }
}

impl StackReader for () {}

/// Each reader comes with the name of its back end.
pub type StackReaders<'a> = [(&'static str, &'a dyn StackReader)];

pub struct AwaitedRequest {
    /// These numbers stay the same for as long as the wait lasts.
    pub identity: [u64; 2],
    pub target: WaitTarget,
    pub sent: Option<Moment>,
    /// The back end gets this address back when it is asked for the server's state.
    pub connection: Option<u64>,
    /// The request may take any length of time without a fault, as a request for a file lock may.
    pub waits_by_design: bool,
}
