//! `warpweft rm`

use serde_json::json;

use super::output::note;
use super::{print_json, size};
use crate::runtime::store::{Store, StoredModel};
use crate::{Error, Result};

#[derive(Debug, clap::Args)]
pub struct RemoveArgs {
    /// Names that `list` shows
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,
}

pub fn run(args: &RemoveArgs, json: bool) -> Result<()> {
    let store = Store::from_environment()?;
    // Nothing is deleted unless every name is right.
    let mut names = args.models.iter().map(|name| Ok(find(&store, name)?.name)).collect::<Result<Vec<_>>>()?;
    names.sort();
    names.dedup();
    let mut deleted = Vec::new();
    for name in names {
        // What a model shares changes as others go.
        let model = find(&store, &name)?;
        store.delete(&model)?;
        let freed = model.bytes - model.shared_bytes;
        note(format_args!("deleted {name}, which frees {}", size::show(freed)));
        deleted.push(json!({"name": name, "bytes": freed}));
    }
    if json { print_json(&json!({"deleted": deleted})) } else { Ok(()) }
}

fn find(store: &Store, name: &str) -> Result<StoredModel> {
    let (models, source) = (store.list()?, store.resolve(name));
    let is_meant = |model: &&StoredModel| {
        source.as_ref().is_some_and(|it| model.loadable() == Some(it) || it.location() == model.name)
    };
    let Some(model) = models.iter().find(|model| model.name == name).or_else(|| models.iter().find(is_meant)) else {
        let id = source.as_ref().map_or(name, |source| source.location());
        let similar =
            models.iter().map(|model| &*model.name).filter(|own| own.to_lowercase().contains(&id.to_lowercase()));
        return Err(Error::request(match Vec::from_iter(similar).join(", ") {
            similar if similar.is_empty() => {
                format!("no stored model is called {name:?}; `warpweft list` shows those that are")
            }
            similar => format!("no stored model is called {name:?}; there is {similar}"),
        }));
    };
    model.check_deletable().map(|()| model.clone())
}
