//! Reads JSON into buffers and thunks. What they mean is checked by the shared validation.

use std::collections::HashMap;

use serde_json::value::RawValue;
use stream_executor_sdk::ops::{Invalid, Map, Schema};
use stream_executor_sdk::quoted;

use super::tree::{Json, Members};
use super::{FLAGS, PAIRS, VERSION};
use crate::base::error::list;
use crate::program::validate::{SourceLines, buffer_place, check_thunk_count};
use crate::program::{BufferSpec, Node, Place, Program, Role};
use crate::{Access, Attribute, DType, Error, Layout, Result};

type Checked<T> = Result<T, Invalid>;

pub(super) fn program(text: &str) -> Result<Program> {
    let in_file = |reason: String| Error::program("the file", reason);
    let invalid = |invalid: Invalid| in_file(invalid.to_string());
    let root: &RawValue =
        serde_json::from_str(text).map_err(|error| in_file(format!("it is not JSON: {error}")))?;
    // What only a full parse refuses, such as 1e999, is found where that part is parsed.
    let broken = |raw: &RawValue, error: serde_json::Error| {
        let start = raw.get().as_ptr().addr() - text.as_ptr().addr();
        let line = text[..start].matches('\n').count() + error.line();
        let error = error.to_string();
        in_file(format!("{} at line {line}", error.split(" at line").next().unwrap_or_default()))
    };
    let parse = |raw| Json::parse(raw).map_err(|error| broken(raw, error));
    let members = |raw, limit| Members::of(raw, limit).map_err(|error| broken(raw, error));

    let Members::Object(entries) = members(root, 16)? else {
        return Err(in_file(
            "it must be an object with `version`, `buffers` and `thunks`".to_owned(),
        ));
    };
    let mut top = Fields::new(entries).map_err(invalid)?;
    // The version comes first: a newer file may be wrong in every other way.
    match parse(top.required("version").map_err(invalid)?)? {
        Json::Integer(VERSION) => {}
        other => {
            return Err(invalid(wrong("version", &other, "1, the only one that this build reads")));
        }
    }
    let (buffers, thunks) = (top.required("buffers"), top.required("thunks"));
    top.finish("version, buffers, thunks").map_err(invalid)?;
    let Members::List(thunks) = members(thunks.map_err(invalid)?, Program::MAX_THUNKS)? else {
        return Err(invalid(Invalid::new("thunks", "must be a list")));
    };
    check_thunk_count(thunks.len(), &SourceLines::default())?;
    // No valid buffer takes under 16 bytes, so this limit cuts only what is already wrong.
    let Members::Object(buffers) = members(buffers.map_err(invalid)?, text.len() / 16)? else {
        return Err(invalid(Invalid::new("buffers", "must be an object")));
    };

    let specs = (buffers.into_iter())
        .map(|(name, raw)| {
            buffer(&name, parse(raw)?)
                .map_err(|invalid| Error::program(buffer_place(&name), invalid))
        })
        .collect::<Result<Vec<_>>>()?;
    let mut named = HashMap::new();
    for (index, spec) in specs.iter().enumerate() {
        if named.insert(spec.name.as_str(), index).is_some() {
            return Err(Error::program(buffer_place(&spec.name), "its name is given twice"));
        }
    }
    let reader = ThunkReader { specs: &specs, named };
    let nodes =
        thunks.into_iter().enumerate().map(|(position, raw)| reader.thunk(position, parse(raw)?));
    Program::new(specs.clone(), nodes, &SourceLines::default())
}

/// The members of an object that have not been taken yet.
struct Fields<V>(Vec<(String, V)>);

impl<V> Fields<V> {
    fn new(entries: Vec<(String, V)>) -> Checked<Self> {
        for (index, (key, _)) in entries.iter().enumerate() {
            if entries[..index].iter().any(|(earlier, _)| earlier == key) {
                return Err(Invalid::new(key, "is given twice"));
            }
        }
        Ok(Self(entries))
    }

    fn optional(&mut self, name: &str) -> Option<V> {
        self.0.iter().position(|(key, _)| key == name).map(|index| self.0.remove(index).1)
    }

    fn required(&mut self, name: &str) -> Checked<V> {
        self.optional(name).ok_or_else(|| Invalid::new(name, "is missing"))
    }

    fn finish(self, known: &str) -> Checked<()> {
        let unknown =
            |(key, _): &(String, V)| Invalid::new(key, format!("is not one of the fields {known}"));
        self.0.first().map(unknown).map_or(Ok(()), Err)
    }
}

fn wrong(field: &str, value: &Json, expected: &str) -> Invalid {
    Invalid::new(field, format!("is {value}, but must be {expected}"))
}

/// An object's fields. One that is null counts as left out, as many serializers mean it.
fn object(field: &str, value: Json) -> Checked<Fields<Json>> {
    let Json::Object(entries) = value else { return Err(wrong(field, &value, "an object")) };
    let mut fields = Fields::new(entries)?;
    fields.0.retain(|(_, value)| !matches!(value, Json::Null));
    Ok(fields)
}

fn text(field: &str, value: Json) -> Checked<String> {
    if let Json::Text(text) = value { Ok(text) } else { Err(wrong(field, &value, "text")) }
}

fn integer<T: TryFrom<i64>>(value: &Json) -> Option<T> {
    if let Json::Integer(value) = value { T::try_from(*value).ok() } else { None }
}

fn integers<T: TryFrom<i64>>(value: &Json) -> Option<Vec<T>> {
    if let Json::List(items) = value { items.iter().map(integer).collect() } else { None }
}

fn sizes(field: &str, value: Json) -> Checked<Vec<usize>> {
    let expected = || format!("a list of up to {} whole numbers, none negative", Layout::MAX_RANK);
    integers(&value).ok_or_else(|| wrong(field, &value, &expected()))
}

fn choice<T: Copy>(field: &str, value: Json, all: &[T], name: fn(T) -> &'static str) -> Checked<T> {
    let found =
        all.iter().find(|&&choice| matches!(&value, Json::Text(text) if text == name(choice)));
    let expected = || format!("one of {}", list(all.iter().copied().map(name)));
    found.copied().ok_or_else(|| wrong(field, &value, &expected()))
}

fn dtype(value: Json) -> Checked<DType> {
    choice("dtype", value, DType::ALL, DType::name)
}

fn buffer(name: &str, value: Json) -> Checked<BufferSpec> {
    let mut fields = object(name, value)?;
    let (element, shape, role) =
        (fields.required("dtype"), fields.required("shape"), fields.optional("role"));
    fields.finish("dtype, shape, role")?;
    Ok(BufferSpec {
        name: name.to_owned(),
        dtype: dtype(element?)?,
        shape: sizes("shape", shape?)?,
        role: role.map_or(Ok(Role::Temp), |role| choice("role", role, &Role::ALL, Role::name))?,
    })
}

fn attribute(field: &str, value: Json) -> Checked<Attribute> {
    let pair = |item| integers(item).filter(|pair: &Vec<i64>| pair.len() == 2);
    let (attribute, expected) = match &value {
        Json::Bool(flag) if FLAGS.contains(&field) => (Some(Attribute::from(*flag)), ""),
        _ if FLAGS.contains(&field) => (None, "true or false"),
        Json::List(items) if field == PAIRS => {
            let pairs: Option<Vec<_>> = items.iter().map(pair).collect();
            (
                pairs.map(|pairs| Attribute::Integers(pairs.concat())),
                "a list of [before, after] pairs",
            )
        }
        Json::List(_) => (integers(&value).map(Attribute::Integers), "a list of whole numbers"),
        Json::Integer(number) => (Some(Attribute::Integer(*number)), ""),
        Json::Real(number) => (Some(Attribute::Real(*number)), ""),
        Json::Text(text) => (Some(Attribute::Text(text.clone())), ""),
        _ => (None, "a field of this op, with a value of the type that it takes"),
    };
    attribute.ok_or_else(|| wrong(field, &value, expected))
}

struct ThunkReader<'a> {
    specs: &'a [BufferSpec],
    named: HashMap<&'a str, usize>,
}

impl ThunkReader<'_> {
    fn thunk(&self, position: usize, value: Json) -> Result<Node> {
        let label = |key: &str| match &value {
            Json::Object(entries) => entries.iter().find_map(|entry| match entry {
                (found, Json::Text(text)) if found == key => Some(text.clone()),
                _ => None,
            }),
            _ => None,
        };
        let (op, name) = (label("op"), label("name"));
        let place = Place { position, op: op.as_deref().unwrap_or("no op"), name: name.as_deref() };
        self.node(value).map_err(|invalid| Error::program(place.to_string(), invalid))
    }

    fn node(&self, value: Json) -> Checked<Node> {
        let mut fields = object("thunk", value)?;
        let schema = Schema::of(&text("op", fields.required("op")?)?)?;
        let name = fields.optional("name").map(|name| text("name", name)).transpose()?;
        if let Some(dotted) = fields.0.iter().find(|(key, _)| key.starts_with(Map::INPUT_PREFIX)) {
            return Err(Invalid::new(
                &dotted.0,
                "is no field; an input belongs in the object `inputs`",
            ));
        }
        if schema.op == "map"
            && let Some(inputs) = fields.optional("inputs")
        {
            let inputs = object("inputs", inputs)?.0.into_iter();
            fields
                .0
                .extend(inputs.map(|(name, view)| (format!("{}{name}", Map::INPUT_PREFIX), view)));
        }
        let mut node = Node { name, ..Node::new(schema.op) };
        // Any key order gives the same descriptor, and so the same plan.
        fields.0.sort_by(|a, b| a.0.cmp(&b.0));
        for (field, value) in fields.0 {
            match schema.access(&field) {
                Some(access) => node = self.with_operand(node, field, access, value)?,
                None => node.descriptor.attributes.push((field.clone(), attribute(&field, value)?)),
            }
        }
        // Spare capacity would be a third of a large program's memory.
        node.descriptor.operands.shrink_to_fit();
        node.descriptor.attributes.shrink_to_fit();
        Ok(node)
    }

    fn with_operand(
        &self,
        mut node: Node,
        field: String,
        access: Access,
        value: Json,
    ) -> Checked<Node> {
        let (buffer, layout) = match value {
            Json::Text(name) => {
                self.find(&field, &name).map(|index| (index, self.specs[index].layout()))?
            }
            Json::Object(_) => self
                .view(value)
                .map_err(|inner| Invalid::new(&format!("{field}.{}", inner.field), inner.reason))?,
            _ => return Err(wrong(&field, &value, "a buffer's name or a view")),
        };
        node.buffers.push(buffer);
        node.descriptor = node.descriptor.with(field, access, layout);
        Ok(node)
    }

    fn find(&self, field: &str, name: &str) -> Checked<usize> {
        let unknown =
            || Invalid::new(field, format!("names {}, which is not in `buffers`", quoted(name)));
        self.named.get(name).copied().ok_or_else(unknown)
    }

    fn view(&self, value: Json) -> Checked<(usize, Layout)> {
        let mut fields = object("view", value)?;
        let buffer = fields.required("buffer");
        let [element, shape, strides, offset] =
            ["dtype", "shape", "strides", "offset"].map(|name| fields.optional(name));
        fields.finish("buffer, dtype, shape, strides, offset")?;
        let buffer = self.find("buffer", &text("buffer", buffer?)?)?;

        let mut layout = self.specs[buffer].layout();
        if let Some(element) =
            element.map(dtype).transpose()?.filter(|&dtype| dtype != layout.dtype)
        {
            layout = Layout { dtype: element, ..layout.as_real() };
        }
        if let Some(shape) = shape {
            layout = Layout::dense(layout.dtype, sizes("shape", shape)?);
        }
        if let Some(strides) = strides {
            layout.strides = sizes("strides", strides)?;
        }
        if let Some(offset) = offset {
            let negative = || wrong("offset", &offset, "a whole number, and not negative");
            layout.offset = integer(&offset).ok_or_else(negative)?;
        }
        Ok((buffer, layout))
    }
}
