//! The rules for a custom call: a thunk that runs a plugin's own op.
//!
//! Its descriptor is what the plugin sees, with the target as the op. The plugin checks what the
//! operands and attributes mean. Here they are only held to limits that keep a program storable.

use stream_executor_sdk::ops::{Bundle, Invalid, SOURCE_KERNEL};
use stream_executor_sdk::quoted;

use super::Node;
use crate::{Attribute, Descriptor, Kind};

/// The longest kind, target, or name of an operand or an attribute.
const MAX_NAME_BYTES: usize = 128;
const MAX_ATTRIBUTES: usize = 32;
const MAX_TEXT_BYTES: usize = 4096;
const MAX_LIST_ENTRIES: usize = 32;

/// Puts a call's operands and attributes in the order of their names, so that the plugin gets the
/// same descriptor whatever order the builder or a file gave them in.
pub(super) fn sort_by_name(node: &mut Node) {
    let operands = std::mem::take(&mut node.descriptor.operands);
    let buffers = std::mem::take(&mut node.buffers);
    let mut sorted: Vec<_> = operands.into_iter().zip(buffers).collect();
    sorted.sort_by(|(a, _), (b, _)| a.name.cmp(&b.name));
    for (operand, buffer) in sorted {
        node.add(&operand.name, operand.access, operand.layout, buffer);
    }
    node.descriptor.attributes.sort_by(|(a, _), (b, _)| a.cmp(b));
}

/// Checks what holds for a custom call with any target.
pub(super) fn check(kind: &Kind, descriptor: &Descriptor) -> Result<(), Invalid> {
    check_name("kind", kind.name())?;
    check_name("target", &descriptor.op)?;
    if descriptor.op == SOURCE_KERNEL {
        let reason = format!(
            "is `{SOURCE_KERNEL}`, but a program may not hold a kernel's source; compile it with \
             `Device::compile_kernel`, or put it in a plugin"
        );
        return Err(Invalid::new("target", reason));
    }
    if descriptor.op == Bundle::OP {
        return Err(Invalid::new(
            "target",
            "is `bundle`, which only the compiler writes; rename it",
        ));
    }

    for operand in &descriptor.operands {
        check_name("operand", &operand.name)?;
    }
    if !descriptor.operands.iter().any(|operand| operand.is_written()) {
        return Err(Invalid::new("writes", "and `updates` are empty, so the call has no result"));
    }

    let count = descriptor.attributes.len();
    if count > MAX_ATTRIBUTES {
        let reason = format!("has {count} entries; the limit is {MAX_ATTRIBUTES}");
        return Err(Invalid::new("attributes", reason));
    }
    for (name, value) in &descriptor.attributes {
        check_name("attribute", name)?;
        check_attribute(value).map_err(|reason| Invalid::new(name, reason))?;
    }
    Ok(())
}

fn check_name(field: &str, name: &str) -> Result<(), Invalid> {
    if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
        let reason = format!(
            "is {}, but a name must have 1 to {MAX_NAME_BYTES} bytes and no control character",
            quoted(name)
        );
        return Err(Invalid::new(field, reason));
    }
    Ok(())
}

fn check_attribute(value: &Attribute) -> Result<(), String> {
    match value {
        Attribute::Real(number) if !number.is_finite() => {
            Err(format!("is {number}, but must be a finite number"))
        }
        Attribute::Text(text) if text.len() > MAX_TEXT_BYTES => {
            Err(format!("is {} bytes long; the limit is {MAX_TEXT_BYTES}", text.len()))
        }
        // Plugins get text as a C string.
        Attribute::Text(text) if text.contains('\0') => Err("holds a NUL character".to_owned()),
        Attribute::Integers(values) if values.len() > MAX_LIST_ENTRIES => {
            Err(format!("has {} entries; the limit is {MAX_LIST_ENTRIES}", values.len()))
        }
        Attribute::Integer(_)
        | Attribute::Real(_)
        | Attribute::Text(_)
        | Attribute::Integers(_) => Ok(()),
        other => Err(format!("is {other}, which a program cannot hold")),
    }
}
