//! Declares the fields that the driver uses from CSI and kubelet's registration API, with their specified
//! numbers.

use std::collections::BTreeMap;

use prost::Message;

pub const STAGE_UNSTAGE_VOLUME: i32 = 1;
pub const GET_VOLUME_STATS: i32 = 2;
pub const UNIT_BYTES: i32 = 1;

#[derive(Message)]
pub struct PluginInfo {
    #[prost(string, tag = "1")]
    pub kind: String,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub endpoint: String,
    #[prost(string, repeated, tag = "4")]
    pub versions: Vec<String>,
}

#[derive(Message)]
pub struct NodeInfo {
    #[prost(string, tag = "1")]
    pub id: String,
}

#[derive(Message)]
pub struct Capabilities {
    #[prost(message, repeated, tag = "1")]
    pub all: Vec<Capability>,
}

#[derive(Message)]
pub struct Capability {
    #[prost(message, required, tag = "1")]
    pub rpc: Rpc,
}

#[derive(Message)]
pub struct Rpc {
    #[prost(int32, tag = "1")]
    pub kind: i32,
}

#[derive(Message)]
pub struct Stage {
    #[prost(string, tag = "1")]
    pub handle: String,
    #[prost(string, tag = "3")]
    pub staging_path: String,
    #[prost(btree_map = "string, string", tag = "6")]
    pub attributes: BTreeMap<String, String>,
}

#[derive(Message)]
pub struct Publish {
    #[prost(string, tag = "1")]
    pub handle: String,
    #[prost(string, tag = "3")]
    pub staging_path: String,
    #[prost(string, tag = "4")]
    pub target_path: String,
    #[prost(btree_map = "string, string", tag = "7")]
    pub secrets: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = "8")]
    pub attributes: BTreeMap<String, String>,
}

/// The requests to unstage, to unpublish and for statistics all begin like this.
#[derive(Message)]
pub struct VolumeAtPath {
    #[prost(string, tag = "1")]
    pub handle: String,
    #[prost(string, tag = "2")]
    pub path: String,
}

#[derive(Message)]
pub struct Statistics {
    #[prost(message, repeated, tag = "1")]
    pub usage: Vec<Usage>,
}

#[derive(Message)]
pub struct Usage {
    #[prost(uint64, tag = "1")]
    pub available: u64,
    #[prost(uint64, tag = "2")]
    pub total: u64,
    #[prost(int32, tag = "4")]
    pub unit: i32,
}
