//! Measures, shortens and wraps text in the cells of a terminal.

use crate::model::is_unprintable;
use ratatui_core::{buffer::CellWidth, style::Style, text::Span};

const GAP: &str = "..";

/// A tone only repeats what the words say, so nothing is lost without colour.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tone {
    Plain,
    Strong,
    Warning,
    Critical,
    Inverse,
    Alarm,
}

#[derive(Clone, Debug)]
pub struct Line {
    pub text: String,
    pub tone: Tone,
}

impl Tone {
    pub fn line(self, text: impl Into<String>) -> Line {
        Line { text: text.into(), tone: self }
    }
}

fn cells(character: char) -> usize {
    if character.is_ascii() { 1 } else { character.encode_utf8(&mut [0; 4]).cell_width().into() }
}

/// Measures text that is already [`steady`].
pub fn width(text: &str) -> usize {
    text.chars().map(cells).sum()
}

/// Terminals disagree about the width of characters that are invisible or join their neighbours.
pub fn is_steady(character: char) -> bool {
    let stands_alone =
        || Span::raw(String::from_iter([character; 2])).styled_graphemes(Style::new()).count() == 2;
    !is_unprintable(character) && (character.is_ascii() || (cells(character) > 0 && stands_alone()))
}

/// Escapes the characters that are not steady, in the same way as `Text`.
pub fn steady(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if is_steady(character) {
            shown.push(character);
        } else {
            shown.extend(character.to_string().bytes().map(|byte| format!("\\x{byte:02x}")));
        }
    }
    shown
}

fn fitting(characters: impl Iterator<Item = char>, mut room: usize) -> usize {
    let fits = |each: &char| room.checked_sub(cells(*each)).map(|rest| room = rest).is_some();
    characters.take_while(fits).map(char::len_utf8).sum()
}

fn start(text: &str, room: usize) -> &str {
    &text[..fitting(text.chars(), room)]
}

pub fn cut_end(text: &str, room: usize) -> String {
    if width(text) <= room || room <= GAP.len() {
        return start(text, room).to_owned();
    }
    format!("{}{GAP}", start(text, room - GAP.len()))
}

/// Keeps both ends, because names and paths often differ at the end.
pub fn cut_middle(text: &str, room: usize) -> String {
    if width(text) <= room || room <= GAP.len() {
        return cut_end(text, room);
    }
    let head = start(text, (room - GAP.len()) / 2);
    let tail = fitting(text.chars().rev(), room - GAP.len() - width(head));
    format!("{head}{GAP}{}", &text[text.len() - tail..])
}

/// Breaks at spaces, and within a word that no line would hold. Later lines start with `indent` spaces.
pub fn wrap(text: &str, room: usize, indent: usize) -> Vec<String> {
    let indent = if indent * 3 > room { 0 } else { indent };
    let (mut lines, mut rest, mut margin) = (Vec::new(), text, 0);
    loop {
        let head = start(rest, room.max(2) - margin);
        if head.len() == rest.len() {
            lines.push(" ".repeat(margin) + rest);
            return lines;
        }
        let word_fits = |space: &usize| {
            let word = rest[space + 1..].split(' ').next().unwrap_or_default();
            !head[..*space].trim().is_empty() && width(word) + indent <= room
        };
        let end = match rest[head.len()..].starts_with(' ') {
            true => head.len(),
            false => head.rfind(' ').filter(word_fits).unwrap_or(head.len()),
        };
        lines.push(" ".repeat(margin) + rest[..end].trim_end());
        (rest, margin) = (rest[end..].trim_start_matches(' '), indent);
        if rest.is_empty() {
            return lines;
        }
    }
}

/// Wraps text into at most `most` lines.
pub fn wrap_within(text: &str, room: usize, indent: usize, most: usize) -> Vec<String> {
    let mut lines = wrap(text, room, indent);
    if lines.len() > most {
        lines.truncate(most);
        if let Some(last) = lines.last_mut() {
            *last = cut_end(&format!("{last}{GAP}"), room);
        }
    }
    lines
}

/// Puts `left` and `right` at opposite edges, and shortens `left` if needed.
pub fn spread(left: &str, right: &str, room: usize) -> String {
    let left = cut_end(left, room.saturating_sub(width(right) + 1));
    format!("{left}{}{right}", " ".repeat(room.saturating_sub(width(&left) + width(right))))
}
