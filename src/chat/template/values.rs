//! Template values whose nesting and printed size are known and limited.
//!
//! minijinja's lists can be lazy views of other lists, and can share their parts, so a value that was cheap to make
//! can be too deep to drop or too large to print. [`bounded`] copies such a value into plain lists and maps, and
//! records the depth and size of each. A part that has been measured is not visited again.

use std::fmt;
use std::sync::Arc;

use minijinja::value::{DynObject, Enumerator, Object, ObjectRepr, Tuple};
use minijinja::{Error, ErrorKind, State, Value};

/// The name of [`bounded`] as a filter.
pub const BOUNDED_FILTER: &str = "warpweft_bounded";
/// The name of [`stored`] as a filter.
pub const STORED_FILTER: &str = "warpweft_stored";

/// The deepest nesting of lists and maps. It leaves room above the 128 levels that parsed JSON can have.
pub const MAX_DEPTH: usize = 160;
/// One unit of minijinja's fuel pays for this many bytes.
pub const BYTES_PER_FUEL: u64 = 64;
/// What an item counts for in a value's size, besides its text.
const ITEM_BYTES: u64 = 16;

/// How deep and how large a value is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extent {
    depth: usize,
    /// An estimate of the printed size, in which a shared part counts each time that it occurs.
    pub bytes: u64,
}

impl Extent {
    fn of_scalar(value: &Value) -> Self {
        Self { depth: 0, bytes: value.as_str().map_or(0, str::len) as u64 }
    }

    fn add_item(&mut self, item: Self) {
        self.depth = self.depth.max(item.depth + 1);
        self.bytes = self.bytes.saturating_add(item.bytes).saturating_add(ITEM_BYTES);
    }
}

/// A list or a map that holds only scalars, macros and other measured values.
struct Measured {
    inner: DynObject,
    extent: Extent,
    /// Whether it is an item of `groupby`, which is a pair whose parts have names.
    is_group: bool,
}

impl Measured {
    fn wrap(container: Value, extent: Extent, is_group: bool) -> (Value, Extent) {
        match container.as_object() {
            Some(inner) => (Value::from_object(Self { inner: inner.clone(), extent, is_group }), extent),
            None => (container, extent),
        }
    }
}

impl fmt::Debug for Measured {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.render(formatter)
    }
}

impl Object for Measured {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        self.inner.repr()
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        match key.as_str() {
            Some("grouper") if self.is_group => self.inner.get_value(&Value::from(0)),
            Some("list") if self.is_group => self.inner.get_value(&Value::from(1)),
            _ => self.inner.get_value(key),
        }
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.inner.enumerate()
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        self.inner.enumerator_len()
    }

    fn render(self: &Arc<Self>, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.render(formatter)
    }
}

/// Converts JSON whose depth has been checked.
pub fn from_json(json: serde_json::Value) -> (Value, Extent) {
    let mut extent = Extent::default();
    let mut convert = |item: serde_json::Value| {
        let (value, item_extent) = from_json(item);
        extent.add_item(item_extent);
        value
    };
    let container = match json {
        serde_json::Value::Array(items) => items.into_iter().map(convert).collect(),
        serde_json::Value::Object(entries) => {
            Value::from_pairs(entries.into_iter().map(|(key, item)| (convert(key.into()), convert(item))))
        }
        scalar => {
            let value = Value::from(minijinja::value::Serde(&scalar));
            let extent = Extent::of_scalar(&value);
            return (value, extent);
        }
    };
    Measured::wrap(container, extent, false)
}

/// Returns an equal value that is safe to keep, or fails if it is too deep or if the fuel could not pay for its text.
pub fn bounded(state: &State, value: &Value) -> Result<Value, Error> {
    if is_changeable(value) { Ok(value.clone()) } else { stored(state, value) }
}

/// As [`bounded`], for a value that goes into a namespace.
pub fn stored(state: &State, value: &Value) -> Result<Value, Error> {
    if value.as_object().is_none() {
        return Ok(value.clone());
    }
    let (value, extent) = measure(state, value, 0)?;
    match state.fuel_levels() {
        Some((_, remaining)) if extent.bytes / BYTES_PER_FUEL > remaining => Err(ErrorKind::OutOfFuel.into()),
        _ => Ok(value),
    }
}

/// Whether `value` is a namespace or a loop. Their contents change, so they cannot be measured once and for all.
fn is_changeable(value: &Value) -> bool {
    has_type(value, "::Namespace") || has_type(value, "::Loop")
}

pub fn is_macro(value: &Value) -> bool {
    has_type(value, "::Macro")
}

/// minijinja does not export the types of its own objects.
fn has_type(value: &Value, name: &str) -> bool {
    value.as_object().is_some_and(|object| object.type_name().ends_with(name))
}

fn measure(state: &State, value: &Value, level: usize) -> Result<(Value, Extent), Error> {
    let refuse = |problem: String| Err(Error::new(ErrorKind::InvalidOperation, problem));
    let measured = value.downcast_object_ref::<Measured>().map(|measured| measured.extent);
    if level + measured.map_or(0, |extent| extent.depth) > MAX_DEPTH {
        return refuse(format!("a value is nested more than {MAX_DEPTH} deep"));
    }
    if let Some(extent) = measured {
        return Ok((value.clone(), extent));
    }
    let repr = value.as_object().map_or(ObjectRepr::Plain, DynObject::repr);
    if is_changeable(value) {
        return refuse("a namespace or a loop cannot be stored in a list, a map or a namespace".into());
    }
    if repr == ObjectRepr::Plain || is_macro(value) {
        return Ok((value.clone(), Extent::of_scalar(value)));
    }

    let mut extent = Extent::default();
    let mut visit = |item: &Value| {
        state.consume_fuel(1)?;
        let (item, item_extent) = measure(state, item, level + 1)?;
        extent.add_item(item_extent);
        Ok::<_, Error>(item)
    };
    if repr == ObjectRepr::Map {
        let entries = value.try_iter()?.map(|key| Ok((visit(&key)?, visit(&value.get_item(&key)?)?)));
        let map = Value::from_pairs(entries.collect::<Result<Vec<_>, Error>>()?);
        return Ok(Measured::wrap(map, extent, false));
    }
    let items = value.try_iter()?.map(|item| visit(&item)).collect::<Result<Vec<_>, _>>()?;
    if value.is_tuple() {
        // minijinja knows a tuple by its type, so it cannot be wrapped.
        return Ok((Tuple::from(items).into(), extent));
    }
    Ok(Measured::wrap(items.into(), extent, has_type(value, "::GroupTuple")))
}
