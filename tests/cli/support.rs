//! Runs a program in a scratch folder and checks how it ended.

use std::fs;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

pub const SMOLLM2_135M: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// The working folder of the programs. It starts with `model`, a copy of the Llama fixture, and `ids.json`.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        let scratch = Self(TempDir::new().unwrap());
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/llama");
        fs::create_dir(scratch.path("model")).unwrap();
        for name in ["config.json", "model.safetensors"] {
            scratch.write(&format!("model/{name}"), fs::read(fixture.join(name)).unwrap());
        }
        scratch.write("ids.json", "[1, 52, 7, 200, 13]");
        scratch
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    /// Prepares a call of `warpweft`. `line` is split at spaces.
    pub fn warpweft(&self, line: &str) -> Call {
        self.call(env!("CARGO_BIN_EXE_warpweft"), line)
    }

    pub fn bench(&self, line: &str) -> Call {
        self.call(env!("CARGO_BIN_EXE_warpweft-bench"), line)
    }

    fn call(&self, program: &str, line: &str) -> Call {
        let mut command = Command::new(program);
        command.args(line.split_whitespace()).current_dir(self.0.path());
        // Without one, a Mesa driver that looks for Wayland prints lines with "error: ", like the program's own.
        command.env("XDG_RUNTIME_DIR", self.0.path());
        Call(command)
    }
}

/// A program that is about to run. Its stdin is empty unless `stdin` fills it.
pub struct Call(Command);

impl Call {
    pub fn arg(mut self, argument: &str) -> Self {
        self.0.arg(argument);
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.0.env(name, value);
        self
    }

    /// Names a real model, whose kernels take longer to run than to compile.
    pub fn with_model(self, model: &str) -> Self {
        self.arg("--model").arg(model).fully_compiled()
    }

    pub fn fully_compiled(mut self) -> Self {
        self.0.env_remove("WARPWEFT_QUICK_COMPILE").env_remove("GALLIVM_PERF");
        self
    }

    pub fn stdin(mut self, contents: impl AsRef<[u8]>) -> Self {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(contents.as_ref()).unwrap();
        file.rewind().unwrap();
        self.0.stdin(file);
        self
    }

    #[cfg(unix)]
    pub fn spawn(mut self) -> std::process::Child {
        self.0.spawn().unwrap()
    }

    /// Returns the stdout and stderr of a program that exits with `code`.
    #[track_caller]
    pub fn exits(mut self, code: i32) -> [String; 2] {
        let Output { status, stdout, stderr } = self.0.output().unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(status.code(), Some(code), "{:?}\n{stderr}", self.0);
        [stdout, stderr]
    }

    #[track_caller]
    pub fn stdout(self) -> String {
        let [stdout, _] = self.exits(0);
        stdout
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.arg("--json").stdout()).unwrap()
    }

    /// Asserts exit code 1, no result, and one message, which comes last and has all of `parts`.
    #[track_caller]
    pub fn fails_with(self, parts: &[&str]) {
        let [stdout, stderr] = self.exits(1);
        assert_eq!(stdout, "");
        // The adapter's name, or a driver's own remarks, may come first.
        let message: Vec<&str> = stderr.lines().skip_while(|line| !line.starts_with("error: ")).collect();
        assert_eq!(message.len(), 1, "{stderr}");
        for part in parts {
            assert!(message[0].contains(part), "no {part:?} in {stderr}");
        }
    }
}

#[track_caller]
pub fn number(object: &Value, key: &str) -> f64 {
    object[key].as_f64().unwrap_or_else(|| panic!("`{key}` is not a number in {object}"))
}
