//! Defines device numbers, which identify both block devices and filesystems.

use serde::{Deserialize, Serialize};
use std::{fmt, str::FromStr};

/// A device number as the kernel holds it: twelve bits of major, twenty of minor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Device(pub u32);

impl Device {
    pub fn major(self) -> u32 {
        self.0 >> 20
    }

    /// Filesystems without a block device have a major of 0.
    pub fn is_block(self) -> bool {
        self.major() != 0
    }

    pub fn is_loop(self) -> bool {
        self.major() == 7
    }
}

impl fmt::Display for Device {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}:{}", self.major(), self.0 & 0xf_ffff)
    }
}

impl FromStr for Device {
    type Err = &'static str;
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers =
            text.trim().split_once(':').map(|(major, minor)| (major.parse::<u32>(), minor.parse::<u32>()));
        match numbers {
            Some((Ok(major @ ..0x1000), Ok(minor @ ..0x10_0000))) => Ok(Self(major << 20 | minor)),
            _ => Err("a device number is MAJOR:MINOR"),
        }
    }
}

impl From<Device> for String {
    fn from(device: Device) -> Self {
        device.to_string()
    }
}

impl TryFrom<String> for Device {
    type Error = &'static str;
    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}
