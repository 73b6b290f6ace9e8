//! Decides whether a view may blame a process for an incident.

use crate::{Culprit, Diagnosis, Severity};

/// Slow work that is making progress is nobody's fault.
pub fn is_healthy(diagnosis: &Diagnosis) -> bool {
    diagnosis.severity == Severity::Info && diagnosis.progressing
}

/// Returns the culprit, unless the work is healthy.
pub fn culprit(diagnosis: &Diagnosis) -> Option<&Culprit> {
    diagnosis.culprit.as_ref().filter(|_| !is_healthy(diagnosis))
}

/// Returns the cause, unless the work is healthy: the name of a cause can sound like a fault.
pub fn heading(diagnosis: &Diagnosis) -> String {
    if is_healthy(diagnosis) { "slow but progressing".to_owned() } else { diagnosis.cause.to_string() }
}
