//! The models of a server: loaded when a request asks for one, and unloaded when idle or when another needs the room.
//!
//! A [`Loader`] says which models are on [`Offer`], and makes the [`Plan`] for one. A request holds a [`Lease`] from its
//! arrival to its end, which keeps its model loaded. The [`policy`] makes every decision, and this module carries them
//! out: each plan, load and unload on a thread of its own, so that the other models answer meanwhile.

mod loaded;
mod offer;
mod policy;
#[cfg(test)]
mod policy_tests;
#[cfg(feature = "server")]
mod share;
mod text;

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Instant;

pub use loaded::{Generator, Loaded};
pub use offer::{Description, Offer};
pub use policy::Residence;
use policy::{Action, Policy, Ticket};
#[cfg(feature = "server")]
pub use share::share_of_budget;
pub use text::{Overrides, TextModel};
use tokio::sync::oneshot;

use super::worker::{JobError, STACK_BYTES, WorkerStats, catching_panics, locked};
use crate::protocol::ollama::KeepAlive;
use crate::{Error, Result};

/// Knows the models that the operator offers, and how each is to be loaded. Every method may block.
pub trait Loader: Send + Sync {
    /// The offers. With `look_again`, models that have come to the disk or left it since the last call count too.
    fn offers(&self, look_again: bool) -> Vec<Arc<Offer>>;

    /// The bytes that all models together may take. It is asked only while none is loaded.
    fn budget(&self) -> Result<u64>;

    /// Refuses a model that would not fit `budget` even alone, so that no other is unloaded in vain.
    fn plan(&self, name: &str, budget: u64) -> Result<Plan>;

    /// Words a failure to plan or to load.
    fn explain(&self, error: &Error) -> String;
}

/// A model that is ready to be loaded.
pub struct Plan {
    /// The most GPU memory that it will take.
    pub bytes: u64,
    /// How long it stays loaded when idle, unless a request names another time.
    pub keep_alive: KeepAlive,
    pub load: Box<dyn FnOnce() -> Result<(Loaded, EngineThread)> + Send>,
}

/// The thread that holds a model's memory, unless the model's owner has it too.
pub type EngineThread = Option<JoinHandle<()>>;

/// What is known of a model that is loaded, or has been.
#[derive(Clone, Default)]
pub struct ModelStatus {
    pub loaded: Option<(Arc<Loaded>, Residence)>,
    /// The counts of the times when it was loaded before.
    pub earlier: WorkerStats,
    pub loads: u64,
}

/// Dropping this unloads the models.
pub struct Pool {
    shared: Arc<Shared>,
    timer: Option<JoinHandle<()>>,
}

struct Shared {
    loader: Box<dyn Loader>,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    policy: Policy,
    plan: Option<Plan>,
    models: HashMap<String, Slot>,
    /// Where each waiting request gets its model.
    answers: HashMap<Ticket, oneshot::Sender<Result<Arc<Loaded>, String>>>,
    /// The number of models that are being unloaded.
    unloading: usize,
    is_closed: bool,
}

#[derive(Default)]
struct Slot {
    loaded: Option<(Arc<Loaded>, EngineThread)>,
    earlier: WorkerStats,
    loads: u64,
}

/// A request's claim on its model, which is not unloaded until this is dropped.
pub struct Lease {
    shared: Arc<Shared>,
    ticket: Ticket,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.shared.change(|state| {
            state.answers.remove(&self.ticket);
            state.policy.finish(self.ticket, Instant::now());
        });
    }
}

impl Pool {
    pub fn new(loader: impl Loader + 'static, max_loaded: usize) -> Result<Self> {
        let state = State {
            policy: Policy::new(max_loaded),
            plan: None,
            models: HashMap::new(),
            answers: HashMap::new(),
            unloading: 0,
            is_closed: false,
        };
        let shared = Arc::new(Shared { loader: Box::new(loader), state: Mutex::new(state), changed: Condvar::new() });
        let for_timer = shared.clone();
        let timer = thread::Builder::new().name("pool".into()).spawn(move || for_timer.keep_time());
        Ok(Self { shared, timer: Some(timer.map_err(Error::io("the pool's thread"))?) })
    }

    pub fn loader(&self) -> &dyn Loader {
        &*self.shared.loader
    }

    /// Waits until the model is loaded. Dropping the future withdraws the request.
    pub async fn lease(&self, name: &str, keep_alive: Option<KeepAlive>) -> Result<(Arc<Loaded>, Lease), JobError> {
        let (sender, answer) = oneshot::channel();
        let ticket = self.shared.change(|state| {
            let ticket = state.policy.request(name, keep_alive);
            state.answers.insert(ticket, sender);
            ticket
        });
        let lease = Lease { shared: self.shared.clone(), ticket };
        let model = answer.await.map_err(|_| JobError::Unavailable("the server is stopping".into()))?;
        Ok((model.map_err(JobError::Failed)?, lease))
    }

    /// Unloads a model once its requests are done, if it is loaded.
    pub fn unload(&self, name: &str) {
        self.shared.change(|state| state.policy.expire(name));
    }

    /// The number of requests that wait for their models.
    pub fn waiting(&self) -> usize {
        locked(&self.shared.state).policy.waiting()
    }

    pub fn status(&self, name: &str) -> ModelStatus {
        let state = locked(&self.shared.state);
        let Some(slot) = state.models.get(name) else { return ModelStatus::default() };
        let model = slot.loaded.as_ref().map(|(model, _)| model.clone());
        let loaded = model.zip(state.policy.residence(name, Instant::now()));
        ModelStatus { loaded, earlier: slot.earlier, loads: slot.loads }
    }
}

impl Drop for Pool {
    /// A driver may crash if the process exits under it, but a model that is loading is not worth waiting for.
    fn drop(&mut self) {
        let loaded: Vec<_> = self.shared.change(|state| {
            state.is_closed = true;
            state.models.drain().filter_map(|(_, slot)| slot.loaded).collect()
        });
        loaded.into_iter().for_each(unload);
        drop(self.shared.changed.wait_while(locked(&self.shared.state), |state| state.unloading > 0));
        drop(self.timer.take().map(JoinHandle::join));
    }
}

impl Shared {
    /// Changes the state, and does whatever follows from that.
    fn change<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = locked(&self.state);
        let outcome = change(&mut state);
        self.advance(&mut state);
        self.changed.notify_all();
        outcome
    }

    /// Unloads each idle model when its time is up.
    fn keep_time(self: Arc<Self>) {
        let mut state: MutexGuard<State> = locked(&self.state);
        while !state.is_closed {
            self.advance(&mut state);
            let now = Instant::now();
            state = match state.policy.next_expiry(now) {
                Some(time) => {
                    let wait = time.saturating_duration_since(now);
                    self.changed.wait_timeout(state, wait).unwrap_or_else(PoisonError::into_inner).0
                }
                None => self.changed.wait(state).unwrap_or_else(PoisonError::into_inner),
            };
        }
    }

    fn advance(self: &Arc<Self>, state: &mut State) {
        // An action that cannot even start changes the state at once, and so calls for another round.
        while !state.is_closed {
            let actions = state.policy.advance(Instant::now());
            if actions.is_empty() {
                return;
            }
            actions.into_iter().for_each(|action| self.start(action, state));
        }
    }

    fn start(self: &Arc<Self>, action: Action, state: &mut State) {
        let shared = self.clone();
        let started = match action {
            Action::Admit(ticket, name) => {
                if let (Some(answer), Some((model, _))) = (state.answers.remove(&ticket), &state.models[&name].loaded) {
                    // If the request has gone, its lease is about to say so.
                    drop(answer.send(Ok(model.clone())));
                }
                return;
            }
            Action::Discard => return state.plan = None,
            Action::Plan(name) => {
                let budget = (!state.policy.is_empty()).then_some(state.policy.budget);
                spawn(move || shared.plan(&name, budget))
            }
            Action::Load(name) => {
                let plan = state.plan.take().expect("the policy loads only what has been planned");
                spawn(move || shared.load(name, plan))
            }
            Action::Unload(name) => return self.start_unloading(name, state),
        };
        if let Err(cause) = started {
            state.fail(&format!("no thread could be started to load the model: {cause}"));
        }
    }

    fn plan(self: &Arc<Self>, name: &str, budget: Option<u64>) {
        let planned = catching_panics(|| {
            let budget = budget.map_or_else(|| self.loader.budget(), Ok)?;
            Ok((budget, self.loader.plan(name, budget)?))
        });
        match planned {
            Ok((budget, plan)) => self.change(|state| {
                state.policy.budget = budget;
                state.policy.planned(plan.bytes);
                state.plan = Some(plan);
            }),
            Err(error) => self.fail(name, &error),
        }
    }

    fn load(self: &Arc<Self>, name: String, plan: Plan) {
        match catching_panics(plan.load) {
            Ok((model, thread)) => self.change(|state| {
                let slot = state.models.entry(name).or_default();
                slot.loaded = Some((Arc::new(model), thread));
                slot.loads += 1;
                state.policy.loaded(plan.keep_alive, Instant::now());
            }),
            Err(error) => self.fail(&name, &error),
        }
    }

    fn fail(self: &Arc<Self>, name: &str, error: &Error) {
        let message = format!("{name} cannot be loaded: {}", self.loader.explain(error));
        self.change(|state| state.fail(&message));
    }

    fn start_unloading(self: &Arc<Self>, name: String, state: &mut State) {
        let slot = state.models.entry(name.clone()).or_default();
        let loaded = slot.loaded.take().expect("the policy unloads only what is loaded");
        slot.earlier = slot.earlier.followed_by(loaded.0.stats()).followed_by(WorkerStats::default());
        let (shared, for_thread) = (self.clone(), name.clone());
        let started = spawn(move || {
            unload(loaded);
            shared.change(|state| {
                state.unloading -= 1;
                state.policy.unloaded(&for_thread);
            });
        });
        match started {
            Ok(()) => state.unloading += 1,
            // The model has been dropped with the closure, and its own thread frees its memory in a moment.
            Err(_) => state.policy.unloaded(&name),
        }
    }
}

impl State {
    /// Tells the requests for the incoming model why it has not come.
    fn fail(&mut self, message: &str) {
        for answer in self.policy.failed().iter().filter_map(|ticket| self.answers.remove(ticket)) {
            drop(answer.send(Err(message.into())));
        }
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    thread::Builder::new().name("loader".into()).stack_size(STACK_BYTES).spawn(work).map(drop)
}

/// Returns once the model's memory is free.
fn unload((model, thread): (Arc<Loaded>, EngineThread)) {
    drop(model);
    drop(thread.map(JoinHandle::join));
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        unsafe extern "C" {
            safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
        }
        // glibc would keep the freed memory, which is hundreds of megabytes of a tokenizer and of a driver's shaders.
        malloc_trim(0);
    }
}
