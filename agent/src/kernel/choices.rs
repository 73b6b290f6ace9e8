//! Holds the user's choice of data sources.

use clap::ValueEnum;
use serde::Deserialize;

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CallsChoice {
    #[default]
    Auto,
    Fentry,
    Tracepoint,
    Off,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FuseChoice {
    #[default]
    Auto,
    Tracepoint,
    Kprobe,
    Off,
}

/// An attach method that the user names must work. `Auto` tries each, and marks the data source degraded if all fail.
#[derive(Clone, Copy, Debug)]
pub struct Choices {
    pub calls: CallsChoice,
    pub fuse: FuseChoice,
    pub sweep: bool,
    pub helpers: bool,
    pub csi: bool,
}
