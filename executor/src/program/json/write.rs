//! Writes a program as JSON, one buffer or thunk to a line.

use serde_json::{Map, Value, json};
use stream_executor_sdk::ops;

use super::{FLAGS, PAIRS, VERSION};
use crate::program::{BufferSpec, Node, Program};
use crate::{Attribute, Error, Layout, Result};

pub(super) fn program(program: &Program) -> Result<String> {
    let buffers = program.buffers.iter().map(|BufferSpec { name, dtype, shape, role }| {
        let spec = json!({"dtype": dtype.name(), "shape": shape, "role": role.name()});
        format!("\n    {}: {spec}", json!(name))
    });
    let thunks = program.thunks.iter().enumerate().map(|(position, node)| match node.host {
        None => Ok(format!("\n    {}", thunk(node, &program.buffers))),
        Some(_) => Err(Error::program(node.place(position), "a host's own thunk has no JSON form")),
    });
    let buffers = buffers.collect::<Vec<_>>().join(",");
    let thunks = thunks.collect::<Result<Vec<_>>>()?.join(",");
    Ok(format!(
        "{{\n  \"version\": {VERSION},\n  \"buffers\": {{{buffers}\n  }},\n  \"thunks\": [{thunks}\n  ]\n}}\n"
    ))
}

fn thunk(node: &Node, buffers: &[BufferSpec]) -> Value {
    let mut thunk = json!({"op": node.descriptor.op});
    if let Some(name) = &node.name {
        thunk["name"] = json!(name);
    }
    for (operand, &buffer) in node.descriptor.operands.iter().zip(&node.buffers) {
        let view = view(operand, &buffers[buffer]);
        match operand.name.strip_prefix(ops::Map::INPUT_PREFIX) {
            Some(input) => thunk["inputs"][input] = view,
            None => thunk[&operand.name] = view,
        }
    }
    for (name, value) in &node.descriptor.attributes {
        thunk[name] = match value {
            Attribute::Integer(flag) if FLAGS.contains(&name.as_str()) => json!(*flag != 0),
            Attribute::Integer(value) => json!(value),
            Attribute::Real(value) => json!(value),
            Attribute::Text(text) => json!(text),
            Attribute::Integers(values) if name == PAIRS => json!(values.as_chunks::<2>().0),
            Attribute::Integers(values) => json!(values),
            _ => Value::Null,
        };
    }
    thunk
}

/// A view with its defaults left out, or just the buffer's name.
fn view(layout: &Layout, buffer: &BufferSpec) -> Value {
    if *layout == buffer.layout() {
        return json!(buffer.name);
    }
    let mut view = Map::new();
    let mut set = |name: &str, is_default: bool, value| {
        view.extend((!is_default).then(|| (name.into(), value)))
    };
    set("buffer", false, json!(buffer.name));
    set("dtype", layout.dtype == buffer.dtype, json!(layout.dtype.name()));
    set("offset", layout.offset == 0, json!(layout.offset));
    set("shape", false, json!(layout.shape));
    set("strides", layout.is_dense(), json!(layout.strides));
    Value::Object(view)
}
