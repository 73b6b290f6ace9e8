//! Tests that need a tool which is too slow under emulation, and so run only on the developer's machine.

mod otel_tui;
mod xfs;
