//! Renders `top`. An answer becomes a `Sample`, then tables, and then a screen or plain text.

mod command;
mod overview;
mod page;
mod sample;
mod screen;
mod sections;
mod table;
mod terminal;
#[cfg(test)]
mod tests;
mod text;
mod unseen;

pub use overview::plain;
pub use sample::{Sample, Sampler};
pub use screen::{Key, Screen};
pub use terminal::{Terminal, read_key};
