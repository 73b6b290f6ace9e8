//! Parses durations as people type them.

use std::time::Duration;

const SHORTEST_TIMEOUT: Duration = Duration::from_millis(50);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

pub fn parse(text: &str) -> Result<Duration, String> {
    let compact: String = text.chars().filter(|each| !each.is_whitespace()).collect();
    // `1 30s` must not become `130s`, and to humantime `10M` is ten months.
    let joins_numbers = text
        .split_whitespace()
        .collect::<Vec<_>>()
        .windows(2)
        .any(|pair| pair[0].ends_with(char::is_numeric) && pair[1].starts_with(char::is_numeric));
    let parsed = humantime::parse_duration(&compact.to_lowercase()).ok().filter(|_| !joins_numbers);
    parsed.ok_or_else(|| "write a duration with its unit, such as 500ms, 10s or 1m30s".to_owned())
}

pub fn timeout(text: &str) -> Result<Duration, String> {
    Some(parse(text)?)
        .filter(|timeout| (SHORTEST_TIMEOUT..=LONGEST_TIMEOUT).contains(timeout))
        .ok_or_else(|| "a timeout is from 50ms to 24h".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spacing_and_case_do_not_matter() {
        for text in ["90s", "90 s", " 1m30s ", "1m 30s", "1.5m", "90 Seconds", "1M30S", "90\u{a0}s"] {
            assert_eq!(timeout(text), Ok(Duration::from_secs(90)), "{text}");
        }
    }

    #[test]
    fn what_is_ambiguous_or_out_of_range_is_refused() {
        for text in ["10", "", "1 30s", "1,5s", "-1s", "0s", "2d"] {
            assert!(timeout(text).is_err(), "{text}");
        }
    }
}
