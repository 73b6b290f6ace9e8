//! Runs a real Kubernetes control plane in its own network, and provides clients for it.

mod api;
mod control_plane;
pub mod paths;
mod tools;

pub use api::{Api, path_of};
pub use control_plane::{ControlPlane, isolate_network};
pub use tools::{RELEASE, Tools};

/// The node that the agent runs on.
pub const NODE: &str = "node1";
/// The node's address when it is a guest. Like the API server's, it is from a range that no real network
/// uses.
pub const NODE_ADDRESS: &str = "192.0.2.2";
