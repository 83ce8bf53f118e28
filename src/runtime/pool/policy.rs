//! Decides which models are loaded, and which requests may use them. It is plain data: it has no clock, thread or GPU.
//!
//! Models come in one at a time, in the order of their oldest requests. If the next one lacks room, loaded models are
//! chosen to make way: the idle ones first, and the least recently used among them. A model with a request under way is
//! never unloaded. Once it is chosen it takes no later requests, since a steady load would otherwise keep the newcomer
//! out for good.

use std::collections::BTreeMap;
use std::time::Instant;

use crate::protocol::ollama::KeepAlive;

/// Names a request. A later request has a higher number.
pub type Ticket = u64;

/// What the pool has to do.
#[derive(Debug, PartialEq)]
pub enum Action {
    /// Find out how much memory the model needs, and then call [`Policy::planned`] or [`Policy::failed`].
    Plan(String),
    /// Forget the plan, since nobody waits for its model any more.
    Discard,
    /// Load the model, and then call [`Policy::loaded`] or [`Policy::failed`].
    Load(String),
    /// Let the request use its model, until [`Policy::finish`].
    Admit(Ticket, String),
    /// Unload the model, and then call [`Policy::unloaded`].
    Unload(String),
}

pub struct Policy {
    /// The bytes that all models together may take.
    pub budget: u64,
    max_loaded: usize,
    /// The models that hold memory, or are about to.
    models: BTreeMap<String, Resident>,
    /// The model that is on its way in.
    incoming: Option<(String, Stage)>,
    waiting: BTreeMap<Ticket, Request>,
    /// The model of each request that has been admitted.
    admitted: BTreeMap<Ticket, String>,
    next_ticket: Ticket,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Planning,
    WaitingForRoom { bytes: u64 },
    Loading { bytes: u64 },
}

struct Request {
    model: String,
    keep_alive: Option<KeepAlive>,
}

struct Resident {
    bytes: u64,
    /// The last request that named a time has set this.
    keep_alive: KeepAlive,
    /// The number of admitted requests.
    requests: usize,
    /// When the last request began or ended.
    last_used: Instant,
    is_unloading: bool,
}

/// A loaded model, as the policy sees it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Residence {
    pub bytes: u64,
    pub requests: usize,
    /// When it is unloaded unless a request comes, if ever.
    pub expires: Option<Instant>,
}

impl Resident {
    fn expires(&self, now: Instant) -> Option<Instant> {
        let KeepAlive::For(time) = self.keep_alive else { return None };
        Some(if self.requests > 0 { now } else { self.last_used } + time)
    }

    fn is_idle(&self) -> bool {
        self.requests == 0 && !self.is_unloading
    }
}

impl Policy {
    pub fn new(max_loaded: usize) -> Self {
        Self {
            budget: 0,
            max_loaded,
            models: BTreeMap::new(),
            incoming: None,
            waiting: BTreeMap::new(),
            admitted: BTreeMap::new(),
            next_ticket: 0,
        }
    }

    pub fn request(&mut self, model: &str, keep_alive: Option<KeepAlive>) -> Ticket {
        self.next_ticket += 1;
        self.waiting.insert(self.next_ticket, Request { model: model.into(), keep_alive });
        self.next_ticket
    }

    /// Ends a request, whether it has been admitted or still waits.
    pub fn finish(&mut self, ticket: Ticket, now: Instant) {
        self.waiting.remove(&ticket);
        if let Some(model) = self.admitted.remove(&ticket).and_then(|name| self.models.get_mut(&name)) {
            model.requests -= 1;
            model.last_used = now;
        }
    }

    /// Has a model unloaded as soon as it is idle.
    pub fn expire(&mut self, name: &str) {
        if let Some(model) = self.models.get_mut(name) {
            model.keep_alive = KeepAlive::NONE;
        }
    }

    pub fn planned(&mut self, bytes: u64) {
        if let Some((_, stage)) = &mut self.incoming {
            *stage = Stage::WaitingForRoom { bytes };
        }
    }

    /// `keep_alive` holds until a request names another time.
    pub fn loaded(&mut self, keep_alive: KeepAlive, now: Instant) {
        if let Some((name, Stage::Loading { bytes })) = self.incoming.take() {
            self.models.insert(name, Resident { bytes, keep_alive, requests: 0, last_used: now, is_unloading: false });
        }
    }

    /// Gives the incoming model up, and returns the requests that waited for it. A later request tries it again.
    pub fn failed(&mut self) -> Vec<Ticket> {
        let Some((name, _)) = self.incoming.take() else { return Vec::new() };
        self.waiting.extract_if(.., |_, request| request.model == name).map(|(ticket, _)| ticket).collect()
    }

    pub fn unloaded(&mut self, name: &str) {
        self.models.remove(name);
    }

    /// What has to be done now. Call this after every other change, and at [`Self::next_expiry`].
    pub fn advance(&mut self, now: Instant) -> Vec<Action> {
        let mut actions = Vec::new();
        match self.incoming.clone() {
            Some((name, Stage::WaitingForRoom { bytes })) => self.make_room(name, bytes, now, &mut actions),
            _ => self.admit(|_, _| true, now, &mut actions),
        }
        for (name, model) in &mut self.models {
            if model.is_idle() && model.expires(now).is_some_and(|time| time <= now) {
                model.is_unloading = true;
                actions.push(Action::Unload(name.clone()));
            }
        }
        // A model that is being unloaded has to be gone before it comes in again.
        if self.incoming.is_none()
            && let Some(oldest) = self.waiting.values().next().filter(|it| !self.models.contains_key(&it.model))
        {
            self.incoming = Some((oldest.model.clone(), Stage::Planning));
            actions.push(Action::Plan(oldest.model.clone()));
        }
        actions
    }

    pub fn next_expiry(&self, now: Instant) -> Option<Instant> {
        self.models.values().filter(|model| model.is_idle()).filter_map(|model| model.expires(now)).min()
    }

    pub fn residence(&self, name: &str, now: Instant) -> Option<Residence> {
        let model = self.models.get(name)?;
        Some(Residence { bytes: model.bytes, requests: model.requests, expires: model.expires(now) })
    }

    /// Whether no model holds memory.
    pub fn is_empty(&self) -> bool {
        self.models.is_empty()
    }

    /// The number of requests that wait for their models.
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    fn make_room(&mut self, name: String, bytes: u64, now: Instant, actions: &mut Vec<Action>) {
        let Some(oldest) = self.waiting.iter().find(|(_, request)| request.model == name).map(|(ticket, _)| *ticket)
        else {
            self.incoming = None;
            actions.push(Action::Discard);
            return self.admit(|_, _| true, now, actions);
        };
        self.admit(|ticket, _| ticket < oldest, now, actions);
        let victims = self.victims(bytes);
        self.admit(|_, model| !victims.iter().any(|victim| victim == model), now, actions);
        if self.fits_beside(bytes, self.models.values()) {
            self.incoming = Some((name.clone(), Stage::Loading { bytes }));
            actions.push(Action::Load(name));
        } else if victims.iter().all(|victim| self.models[victim].is_idle()) {
            for victim in victims {
                self.models.entry(victim.clone()).and_modify(|model| model.is_unloading = true);
                actions.push(Action::Unload(victim));
            }
        }
    }

    /// Admits the requests for loaded models that `may_start` allows.
    fn admit(&mut self, may_start: impl Fn(Ticket, &str) -> bool, now: Instant, actions: &mut Vec<Action>) {
        self.waiting.retain(|ticket, request| {
            let loaded = self.models.get_mut(&request.model).filter(|model| !model.is_unloading);
            let Some(model) = loaded.filter(|_| may_start(*ticket, &request.model)) else { return true };
            model.requests += 1;
            model.last_used = now;
            model.keep_alive = request.keep_alive.unwrap_or(model.keep_alive);
            self.admitted.insert(*ticket, request.model.clone());
            actions.push(Action::Admit(*ticket, request.model.clone()));
            false
        });
    }

    /// The models that have to make way for one of so many bytes, besides those that are being unloaded already.
    fn victims(&self, bytes: u64) -> Vec<String> {
        let mut candidates: Vec<_> = self.models.iter().filter(|(_, model)| !model.is_unloading).collect();
        candidates
            .sort_by_key(|(_, model)| (model.requests > 0, model.keep_alive == KeepAlive::Forever, model.last_used));
        // Each stays if there is room for it beside those with a better claim.
        let (mut staying, mut victims) = (Vec::new(), Vec::new());
        for (name, model) in candidates.into_iter().rev() {
            if self.fits_beside(bytes, staying.iter().copied().chain([model])) {
                staying.push(model);
            } else {
                victims.push(name.clone());
            }
        }
        victims
    }

    /// A model always fits by itself, since its plan has refused it otherwise.
    fn fits_beside<'a>(&self, bytes: u64, others: impl Iterator<Item = &'a Resident>) -> bool {
        let (count, total) =
            others.fold((0, bytes), |(count, total), model| (count + 1, total.saturating_add(model.bytes)));
        count == 0 || (count < self.max_loaded && total <= self.budget)
    }
}
