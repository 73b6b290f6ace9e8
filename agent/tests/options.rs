//! Runs the binary on a stored bundle, which needs no privileges, to see how it reads its options.

use std::process::Command;

const BUNDLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/v1/bundle.tar.gz");

#[test]
fn flags_and_variables_are_read_in_any_case() {
    let choices = [
        ("output", "JSON"),
        ("cluster", "Off"),
        ("events", "OFF"),
        ("calls", "Fentry"),
        ("fuse", "KPROBE"),
        ("sweep", "Auto"),
        ("helpers", "OFF"),
        ("listen", "Off"),
        ("log", "WARN"),
    ];
    let [mut with_flags, mut with_variables] =
        [(); 2].map(|()| Command::new(env!("CARGO_BIN_EXE_mountwatch")));
    with_flags.args(choices.map(|(name, value)| format!("--{name}={value}")));
    with_variables.envs(choices.map(|(name, value)| (format!("MOUNTWATCH_{}", name.to_uppercase()), value)));
    for mut command in [with_flags, with_variables] {
        let output = command.args(["why", "--from", BUNDLE]).output().unwrap();
        assert!(output.stdout.starts_with(b"{"), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
