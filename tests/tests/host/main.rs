//! Tests that need a tool which is too slow under emulation, and so run only on the developer's machine.

mod advice;
mod backend_manual;
mod backend_viewer;
mod bundle;
mod delivery;
mod held;
mod hostile;
mod journal;
mod otel_tui;
mod outages;
mod outcomes;
mod pressure;
mod pressure_reuse;
mod prometheus;
mod prometheus_server;
mod rclone;
mod report;
mod report_browser;
mod report_looks;
mod served;
mod soak;
mod stale_looks;
mod stories;
mod top;
mod victims;
mod xfs;
