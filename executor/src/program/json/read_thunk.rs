//! Reads one thunk of a program file: its op, its operands and its attributes.

use std::collections::HashMap;

use stream_executor_sdk::ops::{Invalid, Map, Schema};
use stream_executor_sdk::quoted;

use super::fields::{Checked, Fields, dtype, integer, integers, object, sizes, text, wrong};
use super::tree::Json;
use super::{CUSTOM_CALL, FLAGS, OPERAND_GROUPS, PAIRS};
use crate::program::validate::buffer_place;
use crate::program::{BufferSpec, Node, Place, View, custom_call};
use crate::{Attribute, Error, Kind, Layout, Result};

pub(super) struct ThunkReader<'a> {
    buffers: &'a [BufferSpec],
    index_by_name: HashMap<&'a str, usize>,
}

impl<'a> ThunkReader<'a> {
    pub fn new(buffers: &'a [BufferSpec]) -> Result<Self> {
        let mut index_by_name = HashMap::new();
        for (index, spec) in buffers.iter().enumerate() {
            if index_by_name.insert(spec.name.as_str(), index).is_some() {
                return Err(Error::program(buffer_place(&spec.name), "its name is given twice"));
            }
        }
        Ok(Self { buffers, index_by_name })
    }

    pub fn thunk(&self, position: usize, value: Json) -> Result<Node> {
        let op = peek_text(&value, "op");
        let name = peek_text(&value, "name");
        let place = Place { position, op: op.as_deref().unwrap_or("no op"), name: name.as_deref() };
        self.node(value).map_err(|invalid| Error::program(place.to_string(), invalid))
    }

    fn node(&self, value: Json) -> Checked<Node> {
        let mut fields = object("thunk", value)?;
        let op = text("op", fields.required("op")?)?;
        let name = fields.optional("name").map(|name| text("name", name)).transpose()?;
        let mut node = if op == CUSTOM_CALL {
            self.custom_call(fields)?
        } else {
            self.format_op(schema_of(&op)?, fields)?
        };
        node.name = name;
        // Spare capacity would be a third of a large program's memory.
        node.descriptor.operands.shrink_to_fit();
        node.descriptor.attributes.shrink_to_fit();
        Ok(node)
    }

    /// An op of the format, whose schema tells its operands from its attributes.
    fn format_op(&self, schema: &Schema, mut fields: Fields<Json>) -> Checked<Node> {
        let inputs = if schema.op == "map" { fields.optional("inputs") } else { None };
        let mut entries = fields.into_entries();
        for (field, _) in &entries {
            if field.starts_with(Map::INPUT_PREFIX) {
                let reason = "is no field; an input belongs in the object `inputs`";
                return Err(Invalid::new(field, reason));
            }
        }
        if let Some(inputs) = inputs {
            for (name, operand) in object("inputs", inputs)?.into_entries() {
                entries.push((format!("{}{name}", Map::INPUT_PREFIX), operand));
            }
        }
        // Any key order gives the same descriptor, and so the same plan.
        entries.sort_by(|(a, _), (b, _)| a.cmp(b));

        let mut node = Node::new(schema.op);
        for (field, value) in entries {
            if let Some(access) = schema.access(&field) {
                let view = self.operand(&field, value)?;
                node.add(&field, access, view.layout, view.buffer);
            } else {
                let attribute = format_attribute(&field, value)?;
                node.descriptor.attributes.push((field, attribute));
            }
        }
        Ok(node)
    }

    fn custom_call(&self, mut fields: Fields<Json>) -> Checked<Node> {
        fields.allow_only(&["kind", "target", "reads", "writes", "updates", "attributes"])?;
        let kind = text("kind", fields.required("kind")?)?;
        let target = text("target", fields.required("target")?)?;
        let mut node = Node { custom_kind: Some(Kind::new(kind)), ..Node::new(&target) };
        for (group, access) in OPERAND_GROUPS {
            let Some(operands) = fields.optional(group) else { continue };
            for (name, value) in object(group, operands)?.into_entries() {
                let view = self.operand(&name, value)?;
                node.add(&name, access, view.layout, view.buffer);
            }
        }
        if let Some(attributes) = fields.optional("attributes") {
            for (name, value) in object("attributes", attributes)?.into_entries() {
                let attribute = custom_attribute(&name, value)?;
                node.descriptor.attributes.push((name, attribute));
            }
        }
        custom_call::sort_by_name(&mut node);
        Ok(node)
    }

    fn operand(&self, field: &str, value: Json) -> Checked<View> {
        match value {
            Json::Text(name) => self.whole_buffer(field, &name),
            Json::Object(_) => self
                .view(value)
                .map_err(|inner| Invalid::new(&format!("{field}.{}", inner.field), inner.reason)),
            other => Err(wrong(field, &other, "a buffer's name or a view")),
        }
    }

    fn whole_buffer(&self, field: &str, name: &str) -> Checked<View> {
        let Some(&buffer) = self.index_by_name.get(name) else {
            let reason = format!("names {}, which is not in `buffers`", quoted(name));
            return Err(Invalid::new(field, reason));
        };
        Ok(View { buffer, layout: self.buffers[buffer].layout() })
    }

    fn view(&self, value: Json) -> Checked<View> {
        let mut fields = object("view", value)?;
        fields.allow_only(&["buffer", "dtype", "shape", "strides", "offset"])?;
        let name = text("buffer", fields.required("buffer")?)?;
        let View { buffer, mut layout } = self.whole_buffer("buffer", &name)?;

        if let Some(value) = fields.optional("dtype") {
            let dtype = dtype(value)?;
            if dtype != layout.dtype {
                layout = Layout { dtype, ..layout.as_real() };
            }
        }
        if let Some(shape) = fields.optional("shape") {
            layout = Layout::dense(layout.dtype, sizes("shape", shape)?);
        }
        if let Some(strides) = fields.optional("strides") {
            layout.strides = sizes("strides", strides)?;
        }
        if let Some(offset) = fields.optional("offset") {
            let negative = || wrong("offset", &offset, "a whole number, and not negative");
            layout.offset = integer(&offset).ok_or_else(negative)?;
        }
        Ok(View { buffer, layout })
    }
}

/// The text under `key`, if `value` has any, to name a thunk that may be wrong in any way.
fn peek_text(value: &Json, key: &str) -> Option<String> {
    let Json::Object(entries) = value else { return None };
    for (found, value) in entries {
        if found == key
            && let Json::Text(text) = value
        {
            return Some(text.clone());
        }
    }
    None
}

fn schema_of(op: &str) -> Checked<&'static Schema> {
    Schema::of(op).map_err(|unknown| {
        let reason = format!("{}, and {CUSTOM_CALL} for a plugin's own", unknown.reason);
        Invalid::new(&unknown.field, reason)
    })
}

/// An attribute of an op of the format, where `1.0` is `1`.
fn format_attribute(field: &str, value: Json) -> Checked<Attribute> {
    if FLAGS.contains(&field) {
        let Json::Bool(flag) = value else { return Err(wrong(field, &value, "true or false")) };
        return Ok(Attribute::from(flag));
    }
    if let Some(number) = value.as_integer() {
        return Ok(Attribute::Integer(number));
    }
    match value {
        Json::LargeInteger(number) => Ok(Attribute::Real(number as f64)),
        Json::Real(number) => Ok(Attribute::Real(number)),
        Json::Text(text) => Ok(Attribute::Text(text)),
        Json::List(ref items) if field == PAIRS => {
            let mut flattened = Vec::new();
            for item in items {
                let Some(&[before, after]) = integers::<i64>(item).as_deref() else {
                    return Err(wrong(field, &value, "a list of [before, after] pairs"));
                };
                flattened.extend([before, after]);
            }
            Ok(Attribute::Integers(flattened))
        }
        Json::List(_) => list_attribute(field, &value),
        _ => {
            Err(wrong(field, &value, "a field of this op, with a value of the type that it takes"))
        }
    }
}

/// An attribute of a custom call. Only its spelling gives its type, so `1.0` stays a real.
fn custom_attribute(name: &str, value: Json) -> Checked<Attribute> {
    match value {
        Json::Bool(flag) => Ok(Attribute::from(flag)),
        Json::Integer(number) => Ok(Attribute::Integer(number)),
        Json::Real(number) => Ok(Attribute::Real(number)),
        Json::Text(text) => Ok(Attribute::Text(text)),
        Json::List(_) => list_attribute(name, &value),
        Json::LargeInteger(_) => Err(wrong(name, &value, "a whole number below 2^63")),
        Json::Null | Json::Object(_) | Json::Oversized => {
            Err(wrong(name, &value, "a number, true, false, text or a list of whole numbers"))
        }
    }
}

fn list_attribute(field: &str, value: &Json) -> Checked<Attribute> {
    let values = integers(value).ok_or_else(|| wrong(field, value, "a list of whole numbers"))?;
    Ok(Attribute::Integers(values))
}
