//! JSON values that keep repeated keys, and cannot grow large whatever the file holds.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use stream_executor_sdk::quoted;

/// The most entries in a list or an object within a valid buffer or thunk.
const MAX_ENTRIES: usize = 32;
/// The deepest nesting in a valid thunk: the thunk, a group of operands, a view and its shape.
const MAX_LEVELS: usize = 4;

pub(super) enum Json {
    Null,
    Bool(bool),
    Integer(i64),
    /// A whole number from 2^63 up.
    LargeInteger(u64),
    /// A number with a point or an exponent, or one past 64 bits.
    Real(f64),
    Text(String),
    List(Vec<Json>),
    Object(Vec<(String, Json)>),
    /// A list or an object past the limits, whose contents were skipped.
    Oversized,
}

impl Json {
    pub fn parse(raw: &RawValue) -> serde_json::Result<Self> {
        Level(0).deserialize(raw)
    }

    /// The value of a whole number, however it is written: `1.0` is `1`.
    pub fn as_integer(&self) -> Option<i64> {
        if let Self::Real(value) = *self {
            // Comparing bits keeps negative zero a real, so that it keeps its sign.
            let is_whole = (value as i64 as f64).to_bits() == value.to_bits() && value.abs() < 1e18;
            return is_whole.then_some(value as i64);
        }
        if let Self::Integer(value) = *self { Some(value) } else { None }
    }
}

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("null"),
            Self::Bool(value) => write!(f, "{value}"),
            Self::Integer(value) => write!(f, "{value}"),
            Self::LargeInteger(value) => write!(f, "{value}"),
            Self::Real(value) => write!(f, "{value:?}"),
            Self::Text(text) => write!(f, "the text {}", quoted(text)),
            Self::List(items) => {
                let text = crate::base::error::list(items);
                write!(f, "[{}]", &text[..text.floor_char_boundary(200)])
            }
            Self::Object(_) => f.write_str("an object"),
            Self::Oversized => write!(f, "nested too deep, or longer than {MAX_ENTRIES} entries"),
        }
    }
}

/// Parses a value that lies inside this many lists and objects.
#[derive(Clone, Copy)]
struct Level(usize);

impl Level {
    fn is_full(self, entries: usize) -> bool {
        self.0 == MAX_LEVELS || entries > MAX_ENTRIES
    }
}

impl<'de> DeserializeSeed<'de> for Level {
    type Value = Json;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Json, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Level {
    type Value = Json;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Json, E> {
        Ok(Json::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Json, E> {
        Ok(Json::Bool(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Json, E> {
        Ok(Json::Integer(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Json, E> {
        Ok(i64::try_from(value).map_or(Json::LargeInteger(value), Json::Integer))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Json, E> {
        Ok(Json::Real(value))
    }

    fn visit_str<E>(self, text: &str) -> Result<Json, E> {
        Ok(Json::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Json, A::Error> {
        let mut items = Vec::new();
        while !self.is_full(items.len()) {
            match access.next_element_seed(Self(self.0 + 1))? {
                Some(item) => items.push(item),
                None => return Ok(Json::List(items)),
            }
        }
        IgnoredAny.visit_seq(access).map(|_| Json::Oversized)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Json, A::Error> {
        let mut entries = Vec::new();
        while !self.is_full(entries.len()) {
            match access.next_key()? {
                Some(key) => entries.push((key, access.next_value_seed(Self(self.0 + 1))?)),
                None => return Ok(Json::Object(entries)),
            }
        }
        IgnoredAny.visit_map(access).map(|_| Json::Oversized)
    }
}

/// The members of an object or a list, still unparsed. One member past the limit is kept, to
/// show that the limit was passed, and the rest are dropped.
pub(super) enum Members<'a> {
    Object(Vec<(String, &'a RawValue)>),
    List(Vec<&'a RawValue>),
    Neither,
}

impl<'a> Members<'a> {
    pub fn of(raw: &'a RawValue, limit: usize) -> serde_json::Result<Self> {
        if raw.get().starts_with(['{', '[']) {
            raw.deserialize_any(UpTo(limit))
        } else {
            Ok(Self::Neither)
        }
    }
}

/// Splits an object or a list into its members, up to this limit.
struct UpTo(usize);

impl<'de> Visitor<'de> for UpTo {
    type Value = Members<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Self::Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = access.next_element()? {
            if items.len() <= self.0 {
                items.push(item);
            }
        }
        Ok(Members::List(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Self::Value, A::Error> {
        let mut entries = Vec::new();
        while let Some(entry) = access.next_entry()? {
            if entries.len() <= self.0 {
                entries.push(entry);
            }
        }
        Ok(Members::Object(entries))
    }
}
