//! `warpweft list`

use serde_json::{Value, json};

use super::output::{note, print_table};
use super::{print_json, size};
use crate::Result;
use crate::runtime::catalogue::{self, Entry};
use crate::runtime::store::{Store, StoredKind, StoredModel};

#[derive(Debug, clap::Args)]
pub struct ListArgs {
    /// List the suggested models and their short names instead
    #[arg(long, alias = "catalog")]
    catalogue: bool,
}

pub fn run(args: &ListArgs, json: bool) -> Result<()> {
    if args.catalogue {
        return list_catalogue(json);
    }
    let models = Store::from_environment()?.list()?;
    let modified = |model: &StoredModel| jiff::Timestamp::try_from(model.modified).unwrap_or_default();
    if json {
        let describe = |model: &StoredModel| {
            let StoredModel { name, bytes, shared_bytes, path, .. } = model;
            let (kind, modified, path) = (kind(model), format!("{:.0}", modified(model)), path.to_string_lossy());
            json!({"name": name, "bytes": bytes, "shared_bytes": shared_bytes, "kind": kind, "modified": modified, "path": path})
        };
        return print_json(&json!({"models": Value::from_iter(models.iter().map(describe))}));
    }
    if models.is_empty() {
        note("there is no model yet; `warpweft list --catalogue` suggests some, and `warpweft pull` fetches one");
        return Ok(());
    }
    let row = |model: &StoredModel| {
        let mut kind = kind(model);
        if model.shared_bytes > 0 {
            kind += &format!(", of which other models share {}", size::show(model.shared_bytes));
        }
        [model.name.clone(), size::show(model.bytes), modified(model).strftime("%F").to_string(), kind]
    };
    let heading = ["NAME", "SIZE", "MODIFIED", "KIND"].map(String::from);
    print_table(&Vec::from_iter([heading].into_iter().chain(models.iter().map(row))))
}

fn kind(model: &StoredModel) -> String {
    match &model.kind {
        StoredKind::Download => "download".into(),
        StoredKind::UnfinishedDownload => "partial download".into(),
        StoredKind::Copy { quant, .. } => format!("{quant} copy"),
        StoredKind::UnreadableCopy(reason) => format!("unreadable copy: {reason}"),
        StoredKind::OtherApp(app) => format!("in {app}"),
    }
}

fn list_catalogue(json: bool) -> Result<()> {
    let entries = catalogue::entries().iter();
    if json {
        let describe =
            |it: &Entry| json!({"name": it.short_name(), "id": it.id, "bytes": it.download_bytes, "tried": it.tried});
        return print_json(&json!({"models": Value::from_iter(entries.map(describe))}));
    }
    let row = |entry: &Entry| [entry.short_name().into(), size::show(entry.download_bytes), entry.about.clone()];
    print_table(&Vec::from_iter([["NAME", "SIZE", "ABOUT"].map(String::from)].into_iter().chain(entries.map(row))))
}
