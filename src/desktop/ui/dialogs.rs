//! The system's file dialogs. Each must be opened on the window's thread, and may be awaited on any.

use std::path::PathBuf;

use rfd::AsyncFileDialog;

pub fn files_to_attach() -> impl Future<Output = Vec<PathBuf>> {
    let dialog = AsyncFileDialog::new().set_title("Attach text files").pick_files();
    async { dialog.await.into_iter().flatten().map(PathBuf::from).collect() }
}

pub fn model_folder() -> impl Future<Output = Option<PathBuf>> {
    let dialog = AsyncFileDialog::new().set_title("Open a folder with config.json and safetensors").pick_folder();
    async { dialog.await.map(PathBuf::from) }
}

pub fn gguf_file() -> impl Future<Output = Option<PathBuf>> {
    let dialog = AsyncFileDialog::new().set_title("Open a GGUF file").add_filter("GGUF", &["gguf"]).pick_file();
    async { dialog.await.map(PathBuf::from) }
}

pub fn markdown_file(title: &str) -> impl Future<Output = Option<PathBuf>> + use<> {
    let name = title.replace(|character: char| character.is_control() || r#"/\:*?"<>|"#.contains(character), "");
    let dialog = AsyncFileDialog::new().set_title("Export as Markdown").add_filter("Markdown", &["md"]);
    let dialog = dialog.set_file_name(format!("{}.md", name.trim_matches([' ', '.']))).save_file();
    async { dialog.await.map(PathBuf::from) }
}
