//! The `mountwatch` binary.

fn main() -> std::process::ExitCode {
    mountwatch::cli::main()
}
