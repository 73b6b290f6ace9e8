//! Formats the errors from loading a probe.

/// Puts an error and its causes on one line. The verifier's log goes to the debug log instead.
pub fn one_line(error: &anyhow::Error) -> String {
    log::debug!("{error:?}");
    let first_line = |cause: &(dyn std::error::Error + 'static)| {
        let text = cause.to_string();
        text.split(['\n'])
            .next()
            .unwrap_or_default()
            .split(". Verifier output")
            .next()
            .unwrap_or_default()
            .to_owned()
    };
    error.chain().map(first_line).collect::<Vec<_>>().join(": ")
}
