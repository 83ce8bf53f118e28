//! PDFs that are made here, whole and broken.

use pdf_extract::{Document, EncryptionState, EncryptionVersion, Object, Permissions, Stream, dictionary};
use proptest::prelude::*;

use super::text;
use crate::chat::testing::seeded;

const HELLO: &str = "BT /F 12 Tf 72 700 Td (Hello, world) Tj ET";

/// Makes one page of `content`, which may use the font `F`, the image `I`, and the form `X` that holds `form`.
fn document(content: &str, form: &str) -> Document {
    let mut document = Document::with_version("1.5");
    let pages = document.new_object_id();
    let font = document.add_object(dictionary! {"Type" => "Font", "Subtype" => "Type1", "BaseFont" => "Helvetica"});
    let [content, form, image] = [("Page", content), ("Form", form), ("Image", "Tj")]
        .map(|(subtype, data)| document.add_object(Stream::new(dictionary! {"Subtype" => subtype}, data.into())));
    let resources =
        dictionary! {"Font" => dictionary! {"F" => font}, "XObject" => dictionary! {"X" => form, "I" => image}};
    let page = document.add_object(dictionary! {"Type" => "Page", "Parent" => pages, "Contents" => content});
    let tree = dictionary! {
        "Type" => "Pages", "Kids" => vec![page.into()], "Count" => 1, "Resources" => resources,
        "MediaBox" => [0, 0, 595, 842].map(Object::from).to_vec(),
    };
    document.objects.insert(pages, tree.into());
    let catalog = document.add_object(dictionary! {"Type" => "Catalog", "Pages" => pages});
    document.trailer.set("Root", catalog);
    document.trailer.set("ID", vec![Object::string_literal("id"); 2]);
    document
}

fn saved(mut document: Document) -> Vec<u8> {
    let mut bytes = Vec::new();
    document.save_to(&mut bytes).unwrap();
    bytes
}

/// Returns a PDF whose text is "Hello, world".
pub fn hello() -> Vec<u8> {
    saved(document(HELLO, ""))
}

fn encrypted(user_password: &str) -> Vec<u8> {
    let (mut document, permissions) = (document(HELLO, ""), Permissions::all());
    let version = EncryptionVersion::V1 { document: &document, owner_password: "owner", user_password, permissions };
    let state = EncryptionState::try_from(version).unwrap();
    document.encrypt(&state).unwrap();
    saved(document)
}

#[test]
fn text_is_found_in_pages_and_forms() {
    for bytes in [hello(), saved(document("/I Do /X Do", HELLO)), encrypted("")] {
        assert_eq!(crate::runtime::text_file::document(&bytes, "a.pdf").unwrap(), "Hello, world\n");
    }
}

#[test]
fn what_cannot_be_read_says_why() {
    let mut own_parent = document(HELLO, "");
    own_parent.get_dictionary_mut((1, 0)).unwrap().set("Parent", (1, 0));
    for (bytes, problem) in [
        (saved(document("/I Do", "")), "no text"),
        (encrypted("secret"), "a password"),
        (hello()[..200].to_vec(), "damaged"),
        (saved(document("/X Do", "/X Do /X Do")), "damaged"),
        (saved(document("BT (no font) Tj ET", "")), "damaged"),
        (saved(own_parent), "damaged"),
    ] {
        let error = text(&bytes, "a.pdf").unwrap_err().to_string();
        assert!(error.contains(problem), "{error}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_corrupted_file_gives_text_or_an_error(place: prop::sample::Index, byte: u8) {
        let mut bytes = saved(document("/X Do", HELLO));
        *place.get_mut(&mut bytes) = byte;
        match text(&bytes, "a.pdf") {
            Ok(text) => prop_assert!(!text.trim().is_empty()),
            Err(error) => prop_assert!(error.to_string().contains("a.pdf is a")),
        }
    }
}
