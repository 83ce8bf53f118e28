//! The `warpweft-desktop` program.

#![windows_subsystem = "windows"]

fn main() -> std::process::ExitCode {
    warpweft::desktop::main()
}
