//! Reads a [`Config`] into a serde struct, and the checked number types that such structs use.

use serde::de::value::MapDeserializer;
use serde::de::{DeserializeOwned, Error as _, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_path_to_error::Segment;

use super::Config;
use crate::error::Result;

/// Every whole number up to this one is exact in an f32, and the product of two fits a u64 with room to spare.
pub const LARGEST_SIZE: u32 = 1 << 24;

impl Config {
    /// Reads the keys that are fields of the struct `T`. A null is passed over, so it gives `None` or the field's
    /// `#[serde(default)]`. An error names the key as the file writes it.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T> {
        serde_path_to_error::deserialize(Fields(self)).map_err(|error| {
            let cause = error.inner().to_string();
            if let Some(Segment::Map { key }) = error.path().iter().next() {
                return self.refuse(key, format!("has a value that is not supported: {cause}"));
            }
            // The only error about the struct itself is serde's "missing field `name`".
            self.refuse(cause.split('`').nth(1).unwrap_or_default(), "is missing")
        })
    }
}

/// Hands a struct just the keys that it asks for, so that reading costs the same however large the file is.
struct Fields<'a>(&'a Config);

impl<'de> Deserializer<'de> for Fields<'de> {
    type Error = serde_json::Error;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> serde_json::Result<V::Value> {
        let entries = fields.iter().filter_map(|key| Some((*key, self.0.value(key)?)));
        visitor.visit_map(MapDeserializer::new(entries))
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> serde_json::Result<V::Value> {
        unreachable!("a config is read into a struct with named fields")
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

/// A count or a width: a whole number from 1 to `MAX` that is a multiple of `STEP`. It may be written as `64.0`.
#[derive(Clone, Copy, Debug)]
pub struct Size<const MAX: u32 = LARGEST_SIZE, const STEP: u32 = 1>(u32);

impl<const MAX: u32, const STEP: u32> Size<MAX, STEP> {
    pub fn get(self) -> u32 {
        self.0
    }

    /// The error is the rest of a sentence about the key.
    pub(super) fn from_json(value: &Value) -> Result<Self, String> {
        match value.as_f64() {
            Some(size) if size % f64::from(STEP) == 0.0 && (1.0..=f64::from(MAX)).contains(&size) => {
                Ok(Self(size as u32))
            }
            _ if STEP == 1 => Err(format!("must be a whole number from 1 to {MAX}, not {value}")),
            _ => Err(format!("must be a multiple of {STEP} from {STEP} to {MAX}, not {value}")),
        }
    }
}

impl<'de, const MAX: u32, const STEP: u32> Deserialize<'de> for Size<MAX, STEP> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        Self::from_json(&value).map_err(|problem| D::Error::custom(format!("it {problem}")))
    }
}

/// A finite number above zero.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "f64")]
pub struct Positive(f64);

impl Positive {
    pub fn get(self) -> f64 {
        self.0
    }
}

impl TryFrom<f64> for Positive {
    type Error = &'static str;

    fn try_from(value: f64) -> Result<Self, Self::Error> {
        if (1e-6..1e30).contains(&value) { Ok(Self(value)) } else { Err("it must be a positive number") }
    }
}

/// The number that a norm adds to the variance.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "f32")]
pub struct Epsilon(f32);

impl Epsilon {
    pub fn get(self) -> f32 {
        self.0
    }
}

impl TryFrom<f32> for Epsilon {
    type Error = &'static str;

    fn try_from(value: f32) -> Result<Self, Self::Error> {
        if (0.0..=1e3).contains(&value) { Ok(Self(value)) } else { Err("it must be from 0 to 1000") }
    }
}
