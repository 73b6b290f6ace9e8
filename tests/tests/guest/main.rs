//! Tests that change the whole machine, with its cgroups, sysctls and modules, and so run only in a guest.

mod boot;
mod cgroups;
mod clock;
mod device_mapper;
mod exports;
mod holders;
mod lifecycles;
mod limits;
mod nfs;
mod nfs_server;
mod waiters;
mod ways;

use anyhow::Result;
use mountwatch_tests::{Node, Scene, settings};

fn guest_node() -> Result<Node> {
    settings::guest()?;
    Node::start()
}

fn guest_scene() -> Result<Scene> {
    settings::guest()?;
    Scene::start()
}
