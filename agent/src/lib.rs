//! mountwatch says why a Kubernetes volume will not mount or unmount, while it is still stuck.
//!
//! Data flows one way: `kernel` -> `track` -> `gather` -> `diagnose` -> `incidents` -> `export`, `view`.
//! Each kind of storage is one folder in `backend`, which `gather` and `diagnose` ask.
//! The public modules are for this package's own binary and tests. The stable interface is the command line.

mod backend;
mod bundle;
mod catalog;
#[doc(hidden)]
pub mod cli;
mod cluster;
mod daemon;
#[doc(hidden)]
pub mod diagnose;
mod export;
#[cfg(test)]
mod fixtures;
mod gather;
mod host;
mod incidents;
mod journal;
mod kernel;
mod names;
#[doc(hidden)]
pub mod parsers;
mod track;
mod util;
mod view;

#[doc(hidden)]
pub use mountwatch_model as model;
