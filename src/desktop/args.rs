//! The desktop app's two command-line options.

use std::io::{self, Write};
use std::path::PathBuf;

use lexopt::prelude::*;

use crate::runtime::size;
use crate::runtime::terminal::note;

const HELP: &str = "\
Chat with language models on your own GPU.

Usage: warpweft-desktop [OPTIONS]

Options:
      --data <DIR>         Where conversations, settings and quantised copies are kept
                           [default: your system's folder for app data]
      --gpu-memory <SIZE>  The memory budget, such as 11GB [default: the driver's figure]
  -h, --help               Print help
  -V, --version            Print version";

#[derive(Default)]
pub struct Args {
    pub data: Option<PathBuf>,
    pub gpu_memory: Option<u64>,
}

impl Args {
    /// Reads the program's arguments. Bad usage exits with 2.
    pub fn parse_or_exit() -> Self {
        Self::parse().unwrap_or_else(|error| {
            note(format_args!("error: {error}\n\nFor more information, try '--help'."));
            std::process::exit(2)
        })
    }

    fn parse() -> Result<Self, lexopt::Error> {
        let mut args = Self::default();
        let mut parser = lexopt::Parser::from_env();
        while let Some(argument) = parser.next()? {
            match argument {
                Long("data") => args.data = Some(parser.value()?.into()),
                Long("gpu-memory") => args.gpu_memory = Some(parser.value()?.parse_with(size::parse)?),
                Short('h') | Long("help") => print_and_exit(HELP),
                Short('V') | Long("version") => print_and_exit(concat!("warpweft-desktop ", env!("CARGO_PKG_VERSION"))),
                _ => return Err(argument.unexpected()),
            }
        }
        Ok(args)
    }
}

fn print_and_exit(text: &str) -> ! {
    let _ = writeln!(io::stdout(), "{text}");
    std::process::exit(0)
}
