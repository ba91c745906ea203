//! The entry point of the `rowcast` binary.

fn main() -> std::process::ExitCode {
    rowcast::cli::main()
}
