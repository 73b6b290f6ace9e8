//! Takes over the terminal, draws lines on it, reads its keys, and gives it back as it was.

use super::{
    screen::Key,
    text::{Line, Tone},
};
use log::LevelFilter;
use ratatui_core::{
    backend::Backend,
    buffer::Buffer,
    layout::Rect,
    style::{Color, Style},
};
use ratatui_crossterm::{
    CrosstermBackend,
    crossterm::{
        cursor,
        event::{self, Event, KeyCode, KeyModifiers},
        execute, terminal,
    },
};
use std::io::{self, BufWriter, IsTerminal, Stdout};

/// This size is assumed for a serial console, which reports none.
const USUAL_SIZE: (u16, u16) = (80, 24);
const LARGEST_SIDE: u16 = 1000;

/// This replaces ratatui's `Terminal`, which prints when dropped and so panics after a hang-up.
pub struct Terminal {
    backend: CrosstermBackend<BufWriter<Stdout>>,
    shown: Buffer,
    has_colour: bool,
    log_level: LevelFilter,
}

impl Terminal {
    pub fn take() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let taken = Self {
            backend: CrosstermBackend::new(BufWriter::with_capacity(64 << 10, io::stdout())),
            shown: Buffer::default(),
            has_colour: std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()),
            log_level: log::max_level(),
        };
        if io::stderr().is_terminal() {
            log::set_max_level(LevelFilter::Off);
        }
        // A release build aborts on a panic, and drops nothing.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            give_back();
            report(panic);
        }));
        execute!(io::stdout(), terminal::EnterAlternateScreen, cursor::Hide)?;
        Ok(taken)
    }

    /// Makes the next draw start from a blank screen.
    pub fn forget(&mut self) {
        self.shown = Buffer::default();
    }

    /// Draws the lines that `compose` gives for a width and a height.
    pub fn draw(&mut self, compose: impl FnOnce(usize, usize) -> Vec<Line>) -> io::Result<()> {
        let size = terminal::window_size().map(|size| (size.columns, size.rows)).ok();
        let (width, height) = size.filter(|(width, height)| *width > 0 && *height > 0).unwrap_or(USUAL_SIZE);
        let area = Rect::new(0, 0, width.min(LARGEST_SIDE), height.min(LARGEST_SIDE));
        if area != self.shown.area {
            self.backend.clear()?;
            self.shown = Buffer::empty(area);
        }
        let mut next = Buffer::empty(area);
        for (row, line) in area.rows().zip(compose(area.width.into(), area.height.into())) {
            let style = self.style(line.tone);
            if matches!(line.tone, Tone::Inverse | Tone::Alarm) {
                next.set_style(row, style);
            }
            next.set_string(0, row.y, line.text, style);
        }
        self.backend.draw(self.shown.diff(&next).into_iter())?;
        self.shown = next;
        self.backend.flush()
    }

    fn style(&self, tone: Tone) -> Style {
        let (style, colour) = match tone {
            Tone::Plain => (Style::new(), None),
            Tone::Strong => (Style::new().bold(), None),
            Tone::Warning => (Style::new(), Some(Color::Yellow)),
            Tone::Critical => (Style::new().bold(), Some(Color::Red)),
            Tone::Inverse => (Style::new().reversed(), None),
            Tone::Alarm => (Style::new().bold().reversed(), Some(Color::Red)),
        };
        colour.filter(|_| self.has_colour).map_or(style, |colour| style.fg(colour))
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        give_back();
        log::set_max_level(self.log_level);
    }
}

fn give_back() {
    // After a hang-up there is nothing left to restore.
    let _ = execute!(io::stdout(), cursor::Show, terminal::LeaveAlternateScreen);
    let _ = terminal::disable_raw_mode();
}

/// Waits for a key that has an action. After a hang-up, this may never return.
pub fn read_key() -> io::Result<Key> {
    loop {
        let (code, modifiers) = match event::read()? {
            Event::Key(key) => (key.code, key.modifiers),
            Event::Resize(..) => return Ok(Key::Redraw),
            _ => continue,
        };
        return Ok(match (code, modifiers.contains(KeyModifiers::CONTROL)) {
            (KeyCode::Char('c'), true) | (KeyCode::Char('q' | 'Q'), false) => Key::Quit,
            (KeyCode::Char('l'), true) => Key::Redraw,
            (KeyCode::Up | KeyCode::Char('k'), false) => Key::Up,
            (KeyCode::Down | KeyCode::Char('j'), false) => Key::Down,
            (KeyCode::PageUp | KeyCode::Char('b'), _) => Key::PageUp,
            (KeyCode::PageDown | KeyCode::Char(' '), _) => Key::PageDown,
            (KeyCode::Home | KeyCode::Char('g'), _) => Key::Home,
            (KeyCode::End | KeyCode::Char('G'), _) => Key::End,
            (KeyCode::Enter | KeyCode::Right, _) => Key::Open,
            (KeyCode::Esc | KeyCode::Left | KeyCode::Backspace, _) => Key::Back,
            _ => continue,
        });
    }
}
