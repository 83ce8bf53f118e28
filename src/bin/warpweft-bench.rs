//! The `warpweft-bench` program.

fn main() -> std::process::ExitCode {
    warpweft::cli::bench::main()
}
