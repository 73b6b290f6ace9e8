//! Stacks the tables, in full for a pipe or fitted to the height of a screen.

use super::{
    sample::Sample,
    sections,
    table::{Item, Table},
    text::{Line, Tone, spread, steady, wrap_within},
};
use crate::model::{Source, view::time_of_day};

const SUMMARY_LINES: usize = 2;
/// On a lower screen, blank lines and the summary are dropped to make room for rows.
const COMFORTABLE_HEIGHT: usize = 18;

/// Returns the node and the source of the data, and the time.
pub fn heading(sample: &Sample) -> (String, String) {
    let source = match sample.source {
        Source::Agent => "from the running agent",
        _ => "scanning without an agent",
    };
    (
        steady(&format!("mountwatch on {}, {source}", sample.node)),
        format!("{} UTC", time_of_day(&sample.time)),
    )
}

pub fn plain(sample: &Sample) -> String {
    let (who, when) = heading(sample);
    let mut lines = vec![format!("{who}, at {when}")];
    for table in sections::tables(sample) {
        lines.extend([String::new(), table.title.clone()]);
        lines.extend(table.lines(0..table.rows.len(), None, usize::MAX).into_iter().map(|line| line.text));
        lines.extend((table.unlisted > 0).then(|| format!("  and {} more", table.unlisted)));
    }
    lines.join("\n")
}

#[derive(Default)]
pub struct Overview {
    pub tables: Vec<Table>,
    /// Each table is shown from this row on.
    offsets: Vec<usize>,
}

impl Overview {
    pub fn items(&self) -> impl Iterator<Item = &Item> {
        self.tables.iter().flat_map(|table| &table.rows).map(|row| &row.item)
    }

    pub fn lines(
        &mut self,
        sample: &Sample,
        selected: Option<&Item>,
        room: usize,
        height: usize,
    ) -> Vec<Line> {
        let is_roomy = height >= COMFORTABLE_HEIGHT;
        let summary = if is_roomy { summary(sample, selected, room) } else { Vec::new() };
        let titles = self.tables.len() * (1 + usize::from(is_roomy));
        let place = |table: &Table| table.rows.iter().position(|row| Some(&row.item) == selected);
        let focus = self.tables.iter().position(|table| place(table).is_some());
        let shares = share(&self.tables, focus, height.saturating_sub(titles + summary.len()));
        self.offsets.resize(self.tables.len(), 0);

        let (mut lines, mut summary) = (Vec::new(), Some(summary));
        for ((table, share), offset) in self.tables.iter().zip(shares).zip(&mut self.offsets) {
            // A table without the selection shows its first, most important rows.
            *offset =
                place(table).map_or(0, |row| (*offset).clamp((row + 1).saturating_sub(share.max(1)), row));
            *offset = (*offset).min(table.rows.len() - share);
            let hidden = match (*offset, table.rows.len() + table.unlisted - *offset - share) {
                (0, 0) => String::new(),
                (0, below) => format!("{below} hidden"),
                (above, below) => format!("{above} hidden above, {below} below"),
            };
            lines.extend(is_roomy.then(|| Tone::Plain.line("")));
            lines.push(Tone::Strong.line(spread(&table.title, &hidden, room).trim_end()));
            lines.extend(table.lines(*offset..*offset + share, selected, room));
            lines.extend(summary.take().into_iter().flatten());
        }
        lines
    }
}

/// Summarises the selected or most severe incident. The height is fixed, so that the tables below do not move.
fn summary(sample: &Sample, selected: Option<&Item>, room: usize) -> Vec<Line> {
    let chosen =
        sample.incidents.iter().find(|each| matches!(selected, Some(Item::Incident(id)) if *id == each.id));
    let Some(incident) = chosen.or(sample.incidents.first()) else { return Vec::new() };
    let label = if chosen.is_some() { "Selected" } else { "Most severe" };
    let text = steady(&format!("  {label}: {}", incident.diagnosis.summary));
    let mut lines = wrap_within(&text, room, 2, SUMMARY_LINES);
    lines.resize(SUMMARY_LINES, String::new());
    lines.into_iter().map(|line| Tone::Plain.line(line)).collect()
}

/// Shares the height among the tables. The selected table goes first, and incidents get twice as many turns.
fn share(tables: &[Table], focus: Option<usize>, mut height: usize) -> Vec<usize> {
    let mut shares = vec![0; tables.len()];
    let mut deal = |index: usize| {
        let cost = if shares[index] == 0 { 2 } else { 1 };
        let is_dealt = shares[index] < tables[index].rows.len() && cost <= height;
        if is_dealt {
            shares[index] += 1;
            height -= cost;
        }
        is_dealt
    };
    focus.map(&mut deal);
    while (0..tables.len()).chain([0]).filter(|index| deal(*index)).count() > 0 {}
    shares
}
