//! Takes typed fields out of JSON objects, and words what is wrong with them.

use stream_executor_sdk::ops::Invalid;

use super::tree::Json;
use crate::base::error::list;
use crate::{DType, Layout};

pub(super) type Checked<T> = Result<T, Invalid>;

/// The members of an object that have not been taken yet.
pub(super) struct Fields<V>(Vec<(String, V)>);

impl<V> Fields<V> {
    pub fn new(entries: Vec<(String, V)>) -> Checked<Self> {
        for (index, (key, _)) in entries.iter().enumerate() {
            if entries[..index].iter().any(|(earlier, _)| earlier == key) {
                return Err(Invalid::new(key, "is given twice"));
            }
        }
        Ok(Self(entries))
    }

    pub fn optional(&mut self, name: &str) -> Option<V> {
        let index = self.0.iter().position(|(key, _)| key == name)?;
        let (_, value) = self.0.remove(index);
        Some(value)
    }

    pub fn required(&mut self, name: &str) -> Checked<V> {
        self.optional(name).ok_or_else(|| Invalid::new(name, "is missing"))
    }

    /// Refuses a member that is not one of `known`. Calling this before any field is taken reports
    /// a misspelled field as unknown, and not as missing.
    pub fn allow_only(&self, known: &[&str]) -> Checked<()> {
        for (key, _) in &self.0 {
            if !known.contains(&key.as_str()) {
                return Err(Invalid::new(key, format!("is not one of the fields {}", list(known))));
            }
        }
        Ok(())
    }

    /// The members that are left.
    pub fn into_entries(self) -> Vec<(String, V)> {
        self.0
    }
}

pub(super) fn wrong(field: &str, value: &Json, expected: &str) -> Invalid {
    Invalid::new(field, format!("is {value}, but must be {expected}"))
}

/// An object's fields. One that is null counts as left out, as many serializers mean it.
pub(super) fn object(field: &str, value: Json) -> Checked<Fields<Json>> {
    let Json::Object(entries) = value else { return Err(wrong(field, &value, "an object")) };
    let mut fields = Fields::new(entries)?;
    fields.0.retain(|(_, value)| !matches!(value, Json::Null));
    Ok(fields)
}

pub(super) fn text(field: &str, value: Json) -> Checked<String> {
    if let Json::Text(text) = value { Ok(text) } else { Err(wrong(field, &value, "text")) }
}

pub(super) fn integer<T: TryFrom<i64>>(value: &Json) -> Option<T> {
    T::try_from(value.as_integer()?).ok()
}

pub(super) fn integers<T: TryFrom<i64>>(value: &Json) -> Option<Vec<T>> {
    if let Json::List(items) = value { items.iter().map(integer).collect() } else { None }
}

/// A shape, or the strides of a view.
pub(super) fn sizes(field: &str, value: Json) -> Checked<Vec<usize>> {
    let expected = || format!("a list of up to {} whole numbers, none negative", Layout::MAX_RANK);
    integers(&value).ok_or_else(|| wrong(field, &value, &expected()))
}

/// The one of `all` whose name is the text `value`.
pub(super) fn choice<T: Copy>(
    field: &str,
    value: Json,
    all: &[T],
    name: fn(T) -> &'static str,
) -> Checked<T> {
    if let Json::Text(text) = &value
        && let Some(&found) = all.iter().find(|&&choice| name(choice) == text)
    {
        return Ok(found);
    }
    let names = list(all.iter().copied().map(name));
    Err(wrong(field, &value, &format!("one of {names}")))
}

pub(super) fn dtype(value: Json) -> Checked<DType> {
    choice("dtype", value, DType::ALL, DType::name)
}
