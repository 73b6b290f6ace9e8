//! `kubectl mountwatch`: answers from what the agents have published to the API, on any operating system.

mod agents;
mod answer;
mod bundle;
pub mod cli;
mod events;
mod kubectl;
mod live;
mod objects;
mod scope;
mod target;
#[cfg(test)]
mod tests;
mod view;
mod waiting;
mod why;
