//! The models that `warpweft serve` offers, and their shares of the GPU.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use pollster::block_on;

use super::args::ServedArgs;
use super::served::Served;
use super::settings::Model;
use crate::cli::advice::with_advice;
use crate::cli::output::note;
use crate::embedding::Task;
use crate::engine::PoolingEngine;
use crate::gpu::Caps;
use crate::protocol::ollama::KeepAlive;
use crate::runtime::catalogue;
use crate::runtime::pool::{Loader, Offer, Plan, share_of_budget};
use crate::runtime::store::{Store, StoredModel};
use crate::runtime::worker::locked;
use crate::{Error, Result};

const USUAL_KEEP_ALIVE: KeepAlive = KeepAlive::For(Duration::from_secs(300));

pub struct Models {
    named: Vec<Served>,
    shared: ServedArgs,
    /// With `--all`, this has the other models.
    store: Option<Store>,
    /// The stored models at the last look. One that cannot be run has no offer.
    stored: Mutex<Vec<(StoredModel, Option<Served>)>>,
    /// This is held during a look, so that one suffices for several requests.
    looking: Mutex<()>,
    /// The GPU's features, if the models share it. They take turns on several GPUs, and on one whose memory is unknown.
    shared_gpu: Mutex<Option<Caps>>,
}

impl Models {
    pub fn new(named: Vec<Served>, shared: ServedArgs, store: Option<Store>) -> Result<Self> {
        let names: Vec<&str> = named.iter().flat_map(|served| served.offer.names()).collect();
        if let Some((_, name)) = names.iter().enumerate().find(|(index, name)| names[..*index].contains(name)) {
            let advice = "name one with --model NAME=MODEL or --lora NAME=DIR";
            return Err(Error::request(format!("two models are called {name:?}; {advice}")));
        }
        let models = Self {
            named,
            shared,
            store,
            stored: Mutex::default(),
            looking: Mutex::default(),
            shared_gpu: Mutex::default(),
        };
        models.look()?;
        Ok(models)
    }

    pub fn is_one(&self) -> bool {
        self.named.len() == 1 && self.store.is_none()
    }

    /// Lists the store again, and inspects what is new in it.
    fn look(&self) -> Result<()> {
        let Some(store) = &self.store else { return Ok(()) };
        let _turn = locked(&self.looking);
        let is_named =
            |model: &StoredModel| self.named.iter().any(|served| served.offer.names().any(|name| name == model.name));
        let mut found = Vec::new();
        for model in store.list()?.into_iter().filter(|model| model.loadable().is_some() && !is_named(model)) {
            let known = locked(&self.stored).iter().find(|(known, _)| *known == model).cloned();
            found.push(known.unwrap_or_else(|| {
                let left_out = |error: Error| note(format_args!("{} is not offered: {error}", model.name));
                (model.clone(), block_on(self.offer_stored(store, &model)).map_err(left_out).ok())
            }));
        }
        *locked(&self.stored) = found;
        Ok(())
    }

    async fn offer_stored(&self, store: &Store, stored: &StoredModel) -> Result<Served> {
        let model = Model { args: self.shared.clone(), has_own_context: false, has_own_quant: false };
        let entry = catalogue::entries().iter().find(|entry| entry.id == stored.name);
        let aliases = Vec::from_iter(entry.map(|entry| entry.short_name().to_owned()));
        let modified = stored.modified.try_into().unwrap_or_default();
        let complete = |offer| Offer { aliases, modified, ..offer };
        Served::new(model, store.open_stored(stored).await?, stored.name.clone(), complete).await
    }

    fn all(&self) -> Vec<Served> {
        let stored = locked(&self.stored);
        self.named.iter().chain(stored.iter().filter_map(|(_, served)| served.as_ref())).cloned().collect()
    }
}

impl Loader for Models {
    fn offers(&self, look_again: bool) -> Vec<Arc<Offer>> {
        if look_again && let Err(error) = self.look() {
            log::warn!("cannot list the stored models: {error}");
        }
        self.all().into_iter().map(|served| served.offer).collect()
    }

    fn budget(&self) -> Result<u64> {
        if self.is_one() {
            return Ok(0);
        }
        let gpus = block_on(self.shared.model.gpus())?;
        let budget = if let [gpu] = &gpus[..] { gpu.free_bytes() } else { None };
        *locked(&self.shared_gpu) = budget.map(|_| gpus[0].caps());
        Ok(budget.unwrap_or(0))
    }

    fn plan(&self, name: &str, budget: u64) -> Result<Plan> {
        let served = self.all().into_iter().find(|served| served.offer.name == name);
        let mut served = served.ok_or_else(|| Error::request("it has been deleted"))?;
        let usual = if self.is_one() { KeepAlive::Forever } else { USUAL_KEEP_ALIVE };
        let keep_alive = served.args.keep_alive.filter(|_| !served.offer.is_pinned).unwrap_or(usual);
        let (Offer { checkpoint, description, .. }, caps) = (&*served.offer, *locked(&self.shared_gpu));
        let bytes = match caps {
            None => description.weight_bytes,
            Some(caps) if description.task == Task::Generate => {
                let share = block_on(share_of_budget(checkpoint, &mut served.options, budget, caps))?;
                served.args.model.gpu_memory = Some(share);
                share
            }
            Some(_) => {
                let shape = block_on(PoolingEngine::inspect(checkpoint, &served.options, description.max_context))?;
                shape.check_fits(budget).map(|()| shape.total_bytes)?
            }
        };
        Ok(Plan { bytes, keep_alive, load: Box::new(move || served.load(caps.is_none())) })
    }

    fn explain(&self, error: &Error) -> String {
        with_advice(error)
    }
}
