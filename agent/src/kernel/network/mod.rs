//! Reads a process's network connections from kernel memory. That takes no lock, and enters no namespace.

mod connects;
mod listeners;
mod sockets;

pub use connects::{Attempts, Connects, attach};
pub use listeners::PortListener;
pub use sockets::{Connection, Sockets, Tcp};
