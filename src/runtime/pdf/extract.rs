//! The calls of `pdf-extract`. The page's module in `wasm/` has this file too, so it uses nothing else of the crate.
//!
//! That library trusts its input: it follows references without limit, so they are checked first. It also panics on
//! what it does not expect, which the caller must catch.

use pdf_extract::content::Content;
use pdf_extract::{Dictionary, Document, Object, PlainTextOutput, Stream};

/// A text file has the same limit.
const MAX_TEXT_BYTES: usize = 8 << 20;
/// The deepest nesting of forms, and of the page tree.
const MAX_DEPTH: usize = 32;
/// The most bytes of drawing operators in a document. A form counts each time that it is drawn.
const MAX_CONTENT_BYTES: usize = 64 << 20;
/// Drawing even an empty form takes time, so it counts as this many bytes.
const FORM_BYTES: usize = 256;

pub const DAMAGED: &str = "is a damaged PDF, or one whose text cannot be extracted; copy its text into a text file";
const ENCRYPTED: &str = "is a PDF with a password; save a copy without one";
const TOO_LONG: &str = "is a PDF with too much in it; save the pages that matter as a PDF of their own";
const SCANNED: &str = "is a PDF with no text, as a scan is; run text recognition (OCR) on it first";

/// An error is the rest of a sentence that starts with the file's name.
pub fn extract(bytes: &[u8]) -> Result<String, &'static str> {
    // Loading decrypts a document whose password is empty.
    let mut document = Document::load_mem(bytes).map_err(|cause| match cause {
        pdf_extract::Error::Decryption(_) => ENCRYPTED,
        _ => DAMAGED,
    })?;
    if document.is_encrypted() {
        return Err(ENCRYPTED);
    }
    empty_images(&mut document);
    check_pages(&document)?;
    let mut text = String::new();
    pdf_extract::output_doc(&document, &mut PlainTextOutput::new(&mut text)).map_err(|_| DAMAGED)?;
    match text.replace('\0', "").trim() {
        "" => Err(SCANNED),
        text if text.len() > MAX_TEXT_BYTES => Err(TOO_LONG),
        text => Ok(format!("{text}\n")),
    }
}

/// The extractor would read an image's pixels as operators.
fn empty_images(document: &mut Document) {
    for object in document.objects.values_mut() {
        let subtype = object.as_stream().and_then(|stream| stream.dict.get(b"Subtype")?.as_name());
        if subtype.is_ok_and(|subtype| subtype == b"Image") {
            *object = Stream::new(Dictionary::new(), Vec::new()).into();
        }
    }
}

fn check_pages(document: &Document) -> Result<(), &'static str> {
    let (pages, mut budget) = (document.get_pages(), MAX_CONTENT_BYTES);
    for id in pages.values() {
        let page = document.get_dictionary(*id).ok();
        let ancestors = std::iter::successors(page, |node| dictionary(document, node, b"Parent"));
        if ancestors.clone().nth(MAX_DEPTH).is_some() {
            return Err(DAMAGED);
        }
        let resources = ancestors.clone().find_map(|node| dictionary(document, node, b"Resources"));
        check_content(document, &document.get_page_content(*id).map_err(|_| DAMAGED)?, resources, 0, &mut budget)?;
    }
    if pages.is_empty() { Err(DAMAGED) } else { Ok(()) }
}

/// Follows the forms that `content` draws, as the extractor will, and takes their bytes from `budget`.
fn check_content(
    document: &Document,
    content: &[u8],
    resources: Option<&Dictionary>,
    depth: usize,
    budget: &mut usize,
) -> Result<(), &'static str> {
    *budget = budget.checked_sub(content.len() + FORM_BYTES).ok_or(TOO_LONG)?;
    let Some(forms) = resources.and_then(|resources| dictionary(document, resources, b"XObject")) else {
        return Ok(());
    };
    if depth == MAX_DEPTH {
        return Err(DAMAGED);
    }
    let operations = Content::decode(content).map_err(|_| DAMAGED)?.operations;
    for operation in operations.iter().filter(|operation| operation.operator == "Do") {
        let name = operation.operands.first().and_then(|name| name.as_name().ok()).ok_or(DAMAGED)?;
        let form = forms.get_deref(name, document).and_then(Object::as_stream).map_err(|_| DAMAGED)?;
        let content = form.decompressed_content().unwrap_or_else(|_| form.content.clone());
        check_content(
            document,
            &content,
            dictionary(document, &form.dict, b"Resources").or(resources),
            depth + 1,
            budget,
        )?;
    }
    Ok(())
}

fn dictionary<'a>(document: &'a Document, owner: &'a Dictionary, key: &[u8]) -> Option<&'a Dictionary> {
    owner.get_deref(key, document).and_then(Object::as_dict).ok()
}
