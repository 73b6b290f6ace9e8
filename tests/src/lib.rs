//! Stages real faults on a throwaway node, and watches what the built agent says about them.
//!
//! A [`Node`] is a PID and mount namespace that cleans up after itself. Everything that could hang is done in
//! it by an [`Actor`], a process that performs the [`Action`]s it is sent, so the test itself never blocks.

pub mod action;
mod actor;
mod agent;
pub mod call;
mod disk;
pub mod driver;
mod fuse;
pub mod grpc;
mod hang;
#[cfg(feature = "network")]
pub mod kubernetes;
mod lines;
pub mod names;
mod network;
mod node;
#[cfg(feature = "network")]
pub mod otlp;
pub mod pattern;
mod pod;
mod process;
mod ring;
mod scene;
pub mod settings;
pub mod wait;

pub use action::{Action, Opcode, Reaction, Service};
pub use actor::Actor;
pub use agent::{Agent, Launch};
pub use disk::Disk;
pub use driver::Driver;
pub use fuse::Fuse;
pub use hang::Hang;
pub use lines::Lines;
pub use network::Network;
pub use node::Node;
pub use pod::{Pod, PodVolume, Volume};
pub use process::{Finished, Process};
pub use ring::Ring;
pub use rustix::process::Signal;
pub use scene::Scene;
