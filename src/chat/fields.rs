//! Takes a JSON request apart.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::weights::printable;
use crate::{Error, Result};

/// An object in a request that knows where it is, so that errors can say.
pub struct Fields {
    /// Such as `messages[2]`; empty for the request itself.
    place: String,
    /// Those that have not been taken.
    pub entries: Map<String, Value>,
}

impl Fields {
    pub fn of_request(value: Value) -> Result<Self> {
        Self::of(value, String::new())
    }

    fn of(value: Value, place: String) -> Result<Self> {
        match value {
            Value::Object(entries) => Ok(Self { place, entries }),
            _ if place.is_empty() => Err(Error::request("the request must be a JSON object")),
            _ => Err(Error::request(format!("the request's `{place}` must be an object"))),
        }
    }

    /// Removes `key`, and gives its value unless that is null.
    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.entries.shift_remove(key).unwrap_or_default();
        serde_json::from_value(value).map_err(|cause| self.refuse(key, &format!("is not understood: {cause}")))
    }

    pub fn require<T: DeserializeOwned>(&mut self, key: &str) -> Result<T> {
        self.take(key)?.ok_or_else(|| self.refuse(key, "is missing"))
    }

    /// The object at `key`; an empty one if there is none.
    pub fn object(&mut self, key: &str) -> Result<Self> {
        Self::of(self.take(key)?.unwrap_or(Map::new().into()), self.path(key))
    }

    /// The list of objects at `key`; an empty one if there is none.
    pub fn objects(&mut self, key: &str) -> Result<Vec<Self>> {
        let items = self.take::<Vec<Value>>(key)?.unwrap_or_default().into_iter().enumerate();
        items.map(|(index, item)| Self::of(item, self.path(&format!("{key}[{index}]")))).collect()
    }

    /// The same, where a string stands for one object of the type `text`.
    pub fn parts(&mut self, key: &str) -> Result<Vec<Self>> {
        match self.entries.get_mut(key) {
            Some(text @ Value::String(_)) => *text = serde_json::json!([{"type": "text", "text": text.take()}]),
            None | Some(Value::Null | Value::Array(_)) => {}
            Some(_) => return Err(self.refuse(key, "must be a string or a list of text parts")),
        }
        self.objects(key)
    }

    /// A string, or text parts joined by newlines; empty if there is none.
    pub fn text(&mut self, key: &str) -> Result<String> {
        let texts = self.parts(key)?.into_iter().map(|mut part| match part.require::<String>("type")?.as_str() {
            "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => part.require::<String>("text"),
            "refusal" => part.require("refusal"),
            other => Err(part.refuse("type", &format!("is {other:?}; only text is supported"))),
        });
        Ok(texts.collect::<Result<Vec<_>>>()?.join("\n"))
    }

    /// The `arguments` of an earlier call. Clients send them as a string, and templates need an object.
    pub fn arguments(&mut self) -> Result<Value> {
        let arguments = match self.take("arguments")? {
            Some(Value::String(json)) if json.trim().is_empty() => Ok(Map::new()),
            Some(Value::String(json)) => serde_json::from_str(&json),
            Some(parsed) => serde_json::from_value(parsed),
            None => Ok(Map::new()),
        };
        arguments
            .map(Value::Object)
            .map_err(|cause| self.refuse("arguments", &format!("must hold a JSON object: {cause}")))
    }

    pub fn refuse(&self, key: &str, problem: &str) -> Error {
        Error::invalid_param(printable(self.path(key)), printable(problem))
    }

    fn path(&self, key: &str) -> String {
        if self.place.is_empty() { key.into() } else { format!("{}.{key}", self.place) }
    }
}

/// What the server and the browser both read.
#[cfg(any(feature = "server", all(feature = "web", target_arch = "wasm32")))]
impl Fields {
    /// A list of strings, or a single one; none if that is empty.
    pub fn strings(&mut self, key: &str) -> Result<Vec<String>> {
        #[derive(serde::Deserialize)]
        #[serde(untagged, expecting = "expected a string or a list of strings")]
        enum Strings {
            One(String),
            Several(Vec<String>),
        }

        Ok(match self.take(key)? {
            Some(Strings::One(text)) if !text.is_empty() => vec![text],
            Some(Strings::Several(texts)) => texts,
            _ => Vec::new(),
        })
    }

    /// Changes the settings that the request names.
    pub fn read_sampling(&mut self, sampling: &mut crate::Sampling) -> Result<()> {
        for (key, setting) in [
            ("temperature", &mut sampling.temperature),
            ("top_p", &mut sampling.top_p),
            ("min_p", &mut sampling.min_p),
            ("repetition_penalty", &mut sampling.repetition_penalty),
            ("presence_penalty", &mut sampling.presence_penalty),
            ("frequency_penalty", &mut sampling.frequency_penalty),
        ] {
            *setting = self.take(key)?.unwrap_or(*setting);
        }
        // Clients of other servers turn top-k off with -1.
        if let Some(off) = self.entries.get_mut("top_k").filter(|value| **value == -1) {
            *off = 0.into();
        }
        sampling.top_k = self.take("top_k")?.unwrap_or(sampling.top_k);
        sampling.seed = self.take::<i128>("seed")?.map_or(sampling.seed, |seed| seed as u64);
        let biases = self.take::<std::collections::BTreeMap<u32, f32>>("logit_bias")?;
        sampling.logit_bias = biases.into_iter().flatten().collect();
        sampling.check()
    }
}
