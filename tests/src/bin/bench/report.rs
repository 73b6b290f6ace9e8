//! Summarises samples and lays them out as Markdown tables.

use std::fmt;
use std::time::Duration;

pub struct Table(Vec<String>);

impl Table {
    pub fn new(headings: &[&str]) -> Table {
        Table(vec![headings.join(" | "), vec!["---"; headings.len()].join(" | ")])
    }

    pub fn row(&mut self, label: &str, cells: &[String]) {
        self.0.push(format!("{label} | {}", cells.join(" | ")));
    }
}

impl fmt::Display for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|row| writeln!(formatter, "| {row} |"))
    }
}

/// Formats the median, then the least and the greatest sample. The number of samples is always odd here.
pub fn spread(samples: impl IntoIterator<Item = f64>, decimals: usize) -> String {
    let mut sorted: Vec<_> = samples.into_iter().collect();
    sorted.sort_by(f64::total_cmp);
    let (Some(least), Some(greatest)) = (sorted.first(), sorted.last()) else { return "none".into() };
    format!("{:.decimals$} ({least:.decimals$}–{greatest:.decimals$})", sorted[sorted.len() / 2])
}

pub fn milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outlier_widens_the_range_and_leaves_the_median() {
        assert_eq!(spread([1.5, 90.0, 1.0, 2.0, 1.2], 1), "1.5 (1.0–90.0)");
    }
}
