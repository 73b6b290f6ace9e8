//! Parses the values that flags and the config file write in the same way.

use super::duration;
use clap::ValueEnum;
use serde::{Deserialize, Deserializer, de::Error};
use std::{net::SocketAddr, str::FromStr, time::Duration};

/// The agent listens on this address. `:9747` means every IPv4 address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Address(pub Option<SocketAddr>);

impl FromStr for Address {
    type Err = &'static str;
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.to_lowercase();
        let whole = match text.trim().rsplit_once(':') {
            None if text.trim() == "off" => return Ok(Self(None)),
            Some(("", port)) => format!("0.0.0.0:{port}"),
            Some(("localhost", port)) => format!("127.0.0.1:{port}"),
            _ => text.trim().to_owned(),
        };
        whole
            .parse()
            .map(Some)
            .map(Self)
            .map_err(|_| "write an address and a port, such as 0.0.0.0:9747, or off")
    }
}

/// This is the journal's maximum size, in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = &'static str;
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_lowercase();
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let factor = match unit.trim_end_matches('b') {
            "" => 1_u32,
            "k" => 1000,
            "m" => 1_000_000,
            "g" => 1_000_000_000,
            "ki" => 1 << 10,
            "mi" => 1 << 20,
            "gi" => 1 << 30,
            _ => return Err("write a size with its unit, such as 64MiB"),
        };
        let bytes = number.trim().parse::<f64>().map(|number| number * f64::from(factor));
        let is_allowed = |bytes: &f64| *bytes == 0.0 || (1e6..=f64::from(1 << 30)).contains(bytes);
        bytes
            .ok()
            .filter(is_allowed)
            .map(|bytes| Self(bytes as u64))
            .ok_or("write a size from 1MB to 1GiB, or 0 to turn the journal off")
    }
}

/// The journal keeps a record for this long.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Retention(pub Duration);

impl FromStr for Retention {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let age = Some(duration::parse(text)?).filter(|age| *age >= Duration::from_secs(60));
        age.map(Self).ok_or_else(|| "write a duration of at least 1m".to_owned())
    }
}

/// Reads one of a flag's possible values from the config file, in any case.
pub fn choice<'de, D: Deserializer<'de>, T: ValueEnum>(deserializer: D) -> Result<Option<T>, D::Error> {
    let value = toml::Value::deserialize(deserializer)?;
    T::from_str(value.as_str().unwrap_or_default().trim(), true).map(Some).map_err(|_| {
        let values = T::value_variants().iter().filter_map(T::to_possible_value);
        let names: Vec<_> = values.map(|value| value.get_name().to_owned()).collect();
        D::Error::custom(format!("write one of: {}", names.join(", ")))
    })
}

macro_rules! deserialize_by_parsing {
    ($($name:ident),*) => {$(
        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let text = match toml::Value::deserialize(deserializer)? {
                    toml::Value::String(text) => text,
                    other => other.as_integer().map(|number| number.to_string()).unwrap_or_default(),
                };
                text.parse().map_err(D::Error::custom)
            }
        }
    )*};
}

deserialize_by_parsing!(Address, Size, Retention);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_read_as_people_write_it() {
        for text in ["64MiB", "64 Mi", " 64mib", "0.0625GiB", "67108864"] {
            assert_eq!(text.parse(), Ok(Size(64 << 20)), "{text}");
        }
        for text in ["64", "", "-1Mi", "2Gi", "64 apples", "1,5Gi"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }
}
