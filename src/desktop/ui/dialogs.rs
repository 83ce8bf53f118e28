//! The system's file dialogs. Each must be opened on the window's thread, and may be awaited on any.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use rfd::AsyncFileDialog;

use crate::{Error, Result};

/// Nobody closes a dialog within this time.
const SHORTEST_DIALOG: Duration = Duration::from_millis(500);

pub fn files_to_attach() -> impl Future<Output = Result<Vec<PathBuf>>> {
    let dialog = shown(AsyncFileDialog::new().set_title("Attach text files or PDFs").pick_files());
    async { Ok(dialog.await?.into_iter().flatten().map(PathBuf::from).collect()) }
}

pub fn model_folder() -> impl Future<Output = Result<Option<PathBuf>>> {
    path(AsyncFileDialog::new().set_title("Open a folder with config.json and safetensors").pick_folder())
}

pub fn gguf_file() -> impl Future<Output = Result<Option<PathBuf>>> {
    path(AsyncFileDialog::new().set_title("Open a GGUF file").add_filter("GGUF", &["gguf"]).pick_file())
}

pub fn conversation_file() -> impl Future<Output = Result<Option<PathBuf>>> {
    path(AsyncFileDialog::new().set_title("Import a conversation").add_filter("JSON", &["json"]).pick_file())
}

pub fn export_file(title: &str, extension: &str) -> impl Future<Output = Result<Option<PathBuf>>> + use<> {
    let name = title.replace(|character: char| character.is_control() || r#"/\:*?"<>|"#.contains(character), "");
    let dialog = AsyncFileDialog::new().set_title("Export").add_filter(extension, &[extension]);
    path(dialog.set_file_name(format!("{}.{extension}", name.trim_matches([' ', '.']))).save_file())
}

async fn path(dialog: impl Future<Output = Option<rfd::FileHandle>>) -> Result<Option<PathBuf>> {
    Ok(shown(dialog).await?.map(PathBuf::from))
}

/// A dialog that could not be opened gives the same answer as one that was cancelled, only sooner.
async fn shown<T>(dialog: impl Future<Output = Option<T>>) -> Result<Option<T>> {
    let (start, answer) = (Instant::now(), dialog.await);
    if answer.is_none() && start.elapsed() < SHORTEST_DIALOG {
        let advice = "install an XDG desktop portal or zenity, or drop the file on the window";
        return Err(Error::request(format!("this system has no file dialog; {advice}")));
    }
    Ok(answer)
}

#[test]
fn a_dialog_that_never_opens_is_reported() {
    let outcome = pollster::block_on(shown(std::future::ready(None::<()>)));
    assert!(outcome.unwrap_err().to_string().contains("no file dialog"));
}
