//! Makes and serves gRPC calls on unix sockets, with every read and write under the test's control.

pub mod client;
mod incoming;
pub mod server;
