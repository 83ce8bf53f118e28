//! The `warpweft` program.

fn main() -> std::process::ExitCode {
    warpweft::cli::main()
}
