//! Breaks a long shell command into lines that are still that command when they are pasted together.

use super::text::{is_steady, width};

#[derive(Clone, Copy, PartialEq)]
enum Quote {
    None,
    Single,
    Double,
    Dollar,
}

impl Quote {
    /// Returns the marks that close the quote and open it again.
    fn marks(self) -> (&'static str, &'static str) {
        match self {
            Self::None => ("", ""),
            Self::Single => ("'", "'"),
            Self::Double => ("\"", "\""),
            Self::Dollar => ("'", "$'"),
        }
    }
}

/// Splits a command into indivisible pieces, each with the quote that is open after it.
fn pieces(command: &str) -> Vec<(String, Quote)> {
    let (mut pieces, mut quote) = (Vec::new(), Quote::None);
    let mut characters = command.chars().peekable();
    while let Some(character) = characters.next() {
        let mut piece = character.to_string();
        match (quote, character) {
            (Quote::None, '\'') => quote = Quote::Single,
            (Quote::None, '"') => quote = Quote::Double,
            (Quote::None, '$') if characters.peek() == Some(&'\'') => {
                piece.extend(characters.next());
                quote = Quote::Dollar;
            }
            (Quote::Single | Quote::Dollar, '\'') | (Quote::Double, '"') => quote = Quote::None,
            // `Text::quoted` writes only three octal digits there.
            (Quote::Dollar, '\\') => piece.extend(characters.by_ref().take(3)),
            (Quote::None | Quote::Double, '\\') => piece.extend(characters.next()),
            _ if !is_steady(character) => {
                let (close, open) = quote.marks();
                let octal: String = piece.bytes().map(|byte| format!("\\{byte:03o}")).collect();
                piece = format!("{close}$'{octal}'{open}");
            }
            _ => {}
        }
        pieces.push((piece, quote));
    }
    pieces
}

/// Lines are filled to the edge and not indented, since a blank beside a break would end the word.
pub fn wrap(label: &str, command: &str, room: usize) -> Vec<String> {
    let pieces = pieces(command);
    let mut left: usize = pieces.iter().map(|(piece, _)| width(piece)).sum();
    let (mut lines, mut line, mut quote) = (Vec::new(), label.to_owned(), Quote::None);
    for (piece, next) in pieces {
        let used = width(&line);
        if used + left > room && used + width(&piece) + next.marks().0.len() + 1 > room {
            let (close, open) = quote.marks();
            lines.push(format!("{line}{close}\\"));
            line = open.to_owned();
        }
        left -= width(&piece);
        line += &piece;
        quote = next;
    }
    lines.push(line);
    lines
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Text;
    use std::process::Command;

    #[test]
    fn a_shell_reads_the_lines_as_the_command_at_any_width() {
        let words: [&[u8]; 5] = [
            b"/var/lib/kubelet/pods/0a1b/volumes/kubernetes.io~csi/data/mount",
            b"it's `x` $HOME; \"y\" \\ !",
            b"/a b\n\x1b[2J\xff'$(x)",
            "/日本語/e\u{301}\u{200b}".as_bytes(),
            b"--plain",
        ];
        let command = format!("printf '%s|' {}", words.map(|word| Text::from(word).quoted()).join(" "));
        for room in 24..90 {
            let lines = wrap("    ", &command, room);
            assert!(
                lines.iter().all(|line| width(line) <= room && line.chars().all(is_steady)),
                "{lines:#?}"
            );
            let printed = Command::new("bash").args(["-c", &lines.join("\n")]).output().unwrap().stdout;
            assert_eq!(printed, words.map(|word| [word, b"|"].concat()).concat(), "{lines:#?}");
        }
        assert_eq!(wrap("  ", "kill -CONT 12", 15), ["  kill -CONT 12"]);
    }
}
