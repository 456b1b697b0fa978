//! Writes a program as JSON, one buffer or thunk to a line.

use serde_json::{Value, json};
use stream_executor_sdk::ops::Map;
use stream_executor_sdk::quoted;

use super::{CUSTOM_CALL, FLAGS, OPERAND_GROUPS, PAIRS, VERSION};
use crate::program::{BufferSpec, Node, Program};
use crate::{Attribute, Error, Kind, Layout, Result};

pub(super) fn program(program: &Program) -> Result<String> {
    let mut buffers = Vec::new();
    for BufferSpec { name, dtype, shape, role } in &program.buffers {
        let spec = json!({"dtype": dtype.name(), "shape": shape, "role": role.name()});
        buffers.push(format!("\n    {}: {spec}", json!(name)));
    }
    let mut thunks = Vec::new();
    for (position, node) in program.thunks.iter().enumerate() {
        let thunk = thunk(node, &program.buffers)
            .map_err(|reason| Error::program(node.place(position), reason))?;
        thunks.push(format!("\n    {thunk}"));
    }
    let buffers = buffers.join(",");
    let thunks = thunks.join(",");
    Ok(format!(
        "{{\n  \"version\": {VERSION},\n  \"buffers\": {{{buffers}\n  }},\n  \"thunks\": [{thunks}\n  ]\n}}\n"
    ))
}

/// A thunk's JSON form, or why it has none.
fn thunk(node: &Node, buffers: &[BufferSpec]) -> Result<Value, String> {
    if node.host.is_some() {
        return Err("a host's own thunk has no JSON form".to_owned());
    }
    match &node.custom_kind {
        Some(kind) => custom_call(node, kind, buffers),
        None => format_op(node, buffers),
    }
}

/// The fields that every thunk starts with.
fn header(op: &str, node: &Node) -> Value {
    let mut thunk = json!({"op": op});
    if let Some(name) = &node.name {
        thunk["name"] = json!(name);
    }
    thunk
}

fn format_op(node: &Node, buffers: &[BufferSpec]) -> Result<Value, String> {
    let mut thunk = header(&node.descriptor.op, node);
    for (operand, buffer) in node.operands() {
        let view = view(operand, &buffers[buffer]);
        match operand.name.strip_prefix(Map::INPUT_PREFIX) {
            Some(input) => thunk["inputs"][input] = view,
            None => thunk[&operand.name] = view,
        }
    }
    for (name, value) in &node.descriptor.attributes {
        thunk[name] = match value {
            Attribute::Integer(flag) if FLAGS.contains(&name.as_str()) => json!(*flag != 0),
            Attribute::Integers(values) if name == PAIRS => {
                let (pairs, _) = values.as_chunks::<2>();
                json!(pairs)
            }
            plain => attribute(name, plain)?,
        };
    }
    Ok(thunk)
}

fn custom_call(node: &Node, kind: &Kind, buffers: &[BufferSpec]) -> Result<Value, String> {
    let mut thunk = header(CUSTOM_CALL, node);
    thunk["kind"] = json!(kind.name());
    thunk["target"] = json!(node.descriptor.op);
    for (operand, buffer) in node.operands() {
        let Some((group, _)) = OPERAND_GROUPS.iter().find(|(_, access)| *access == operand.access)
        else {
            return Err(format!("the access of {} has no JSON form", quoted(&operand.name)));
        };
        thunk[group][&operand.name] = view(operand, &buffers[buffer]);
    }
    for (name, value) in &node.descriptor.attributes {
        thunk["attributes"][name] = attribute(name, value)?;
    }
    Ok(thunk)
}

fn attribute(name: &str, value: &Attribute) -> Result<Value, String> {
    match value {
        Attribute::Integer(value) => Ok(json!(value)),
        Attribute::Real(value) => Ok(json!(value)),
        Attribute::Text(text) => Ok(json!(text)),
        Attribute::Integers(values) => Ok(json!(values)),
        other => Err(format!("{} is {other}, which has no JSON form", quoted(name))),
    }
}

/// A view with its defaults left out, or just the buffer's name.
fn view(layout: &Layout, buffer: &BufferSpec) -> Value {
    if *layout == buffer.layout() {
        return json!(buffer.name);
    }
    let mut view = json!({"buffer": buffer.name});
    if layout.dtype != buffer.dtype {
        view["dtype"] = json!(layout.dtype.name());
    }
    if layout.offset != 0 {
        view["offset"] = json!(layout.offset);
    }
    view["shape"] = json!(layout.shape);
    if !layout.is_dense() {
        view["strides"] = json!(layout.strides);
    }
    view
}
