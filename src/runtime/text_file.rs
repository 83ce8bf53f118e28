//! Turns the files that users hand to a model into text.

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};

use crate::printable::printable;
use crate::{Error, Result};

/// This is about two million tokens of text, or one million ids.
const MAX_TEXT_BYTES: usize = 8 << 20;
/// Most of a PDF is fonts and pictures.
const MAX_PDF_BYTES: usize = 64 << 20;

/// Reads the file at `path`, as [`document`] does.
#[cfg(not(target_arch = "wasm32"))]
pub fn read(path: &std::path::Path) -> Result<String> {
    read_from(std::fs::File::open(path).map_err(Error::io(path))?, path)
}

/// Reads a stream, as [`document`] does. Errors call it `name`.
#[cfg(not(target_arch = "wasm32"))]
pub fn read_from(mut reader: impl std::io::Read, name: &std::path::Path) -> Result<String> {
    use std::io::Read;
    let mut bytes = Vec::new();
    reader.by_ref().take(MAX_TEXT_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(Error::io(name))?;
    if bytes.len() > MAX_TEXT_BYTES && is_pdf(&bytes) {
        reader.take((MAX_PDF_BYTES - MAX_TEXT_BYTES) as u64).read_to_end(&mut bytes).map_err(Error::io(name))?;
    }
    document(&bytes, &name.to_string_lossy())
}

/// Returns the text of a text file or a PDF.
pub fn document(bytes: &[u8], name: &str) -> Result<String> {
    if !is_pdf(bytes) {
        return decode(bytes, name);
    }
    check_size(bytes, MAX_PDF_BYTES, name)?;
    #[cfg(feature = "pdf")]
    return super::pdf::text(bytes, name);
    #[cfg(not(feature = "pdf"))]
    Err(refusal(name, "is a PDF, which this build cannot read; save it as text"))
}

pub fn is_pdf(bytes: &[u8]) -> bool {
    bytes.starts_with(b"%PDF-")
}

/// Decodes UTF-8, UTF-16 with a byte-order mark, or a Windows code page, and turns `\r\n` into `\n`.
pub fn decode(bytes: &[u8], name: &str) -> Result<String> {
    check_size(bytes, MAX_TEXT_BYTES, name)?;
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(bytes, true);
    // A byte-order mark overrides the guess.
    let (text, _, is_malformed) = detector.guess(None, Utf8Detection::Allow).decode(bytes);
    if is_malformed || text.contains('\0') {
        return Err(refusal(name, "is not a text file; if it holds text, save it as UTF-8"));
    }
    Ok(text.replace("\r\n", "\n"))
}

fn refusal(name: &str, problem: &str) -> Error {
    Error::request(format!("{} {problem}", printable(name)))
}

fn check_size(bytes: &[u8], limit: usize, name: &str) -> Result<()> {
    if bytes.len() > limit {
        return Err(refusal(name, &format!("is larger than the limit of {} MiB", limit >> 20)));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use encoding_rs::{GBK, SHIFT_JIS, UTF_8, WINDOWS_1251, WINDOWS_1252, WINDOWS_1256};

    use super::*;

    #[test]
    fn text_is_read_as_windows_programs_save_it() {
        for (encoding, text) in [
            (UTF_8, "Café,£5 नमस्ते\n"),
            (WINDOWS_1252, "Café,£5\n"),
            (WINDOWS_1252, "item,price\nCafé,£5\nCrème brûlée,€7\n"),
            (WINDOWS_1251, "Привет, как дела? Это обычный текст.\n"),
            (WINDOWS_1256, "مرحبا بالعالم، هذا نص عربي بسيط\n"),
            (SHIFT_JIS, "これは日本語のテキストです。\n"),
            (GBK, "这是一个简单的中文文本文件。\n"),
        ] {
            let saved = text.replace('\n', "\r\n");
            assert_eq!(decode(&encoding.encode(&saved).0, "a").unwrap(), text);
            let marked = format!("\u{feff}{saved}");
            assert_eq!(decode(marked.as_bytes(), "a").unwrap(), text);
            for order in [u16::to_le_bytes, u16::to_be_bytes] {
                assert_eq!(decode(&marked.encode_utf16().flat_map(order).collect::<Vec<_>>(), "a").unwrap(), text);
            }
        }
    }

    #[test]
    fn binary_and_huge_files_are_refused() {
        for bytes in [&b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"[..], b"PK\x03\x04\x14\0", b"h\0i\0", b"\xff\xfeh\0i"] {
            assert!(decode(bytes, "a.bin").unwrap_err().to_string().contains("a.bin is not a text file"));
        }
        let endless = read_from(std::io::repeat(b'a'), "pipe".as_ref());
        assert!(endless.unwrap_err().to_string().contains("pipe is larger than the limit of 8 MiB"));
    }
}
