//! Words the errors of loading a probe.

/// Puts an error and its causes on one line, without the verifier's log, which goes to the debug log.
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
