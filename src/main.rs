//! The `outrigger` program.

fn main() -> std::process::ExitCode {
    outrigger::main()
}
