//! Checks a descriptor, so that a plugin can trust it.

use stream_executor_abi::MAX_ARGUMENTS;
use stream_executor_sdk::ops::{Invalid, Op, SOURCE_KERNEL, Schema};
use stream_executor_sdk::{ALIGNMENT, Operand};

use crate::{Descriptor, Error, Kind, Result};

pub(super) fn invalid_descriptor(descriptor: &Descriptor, invalid: Invalid) -> Error {
    let Invalid { field, reason, .. } = invalid;
    Error::InvalidDescriptor { op: descriptor.op.clone(), field, reason }
}

/// A checked and normalized copy of a host's descriptor for a library of `kind`.
pub(super) fn checked(kind: &Kind, given: &Descriptor) -> Result<Descriptor> {
    let invalid = |invalid| invalid_descriptor(given, invalid);
    if given.op == SOURCE_KERNEL {
        return Err(invalid(Invalid::new("op", "needs `Device::compile_kernel`")));
    }
    let descriptor = with_checked_operands(given)?;
    // An op that the format lacks is for its plugin to check.
    if Schema::in_library(kind, &descriptor.op).is_some() {
        Op::parse(&descriptor).map_err(invalid)?;
    }
    Ok(descriptor)
}

/// A copy of a host's descriptor with normalized operands, whatever its op is.
pub(super) fn with_checked_operands(given: &Descriptor) -> Result<Descriptor> {
    let mut descriptor = given.clone();
    normalize(&mut descriptor).map_err(|invalid| invalid_descriptor(given, invalid))?;
    // A host may promise less alignment than its offsets give, but never more.
    for (index, operand) in descriptor.operands.iter_mut().enumerate() {
        let promised = given.operands[operand.same_as.unwrap_or(index)].alignment;
        let common = 1 << (operand.alignment | promised).trailing_zeros();
        let of_element = operand.dtype.size().min(operand.alignment);
        operand.alignment = of_element.max(common);
    }
    Ok(descriptor)
}

/// Gives each operand the smallest offset that has its alignment.
///
/// Planning reads an operand's alignment off its offset, and has no other use for that.
pub(super) fn reduce_offsets(descriptor: &mut Descriptor) {
    for operand in &mut descriptor.operands {
        operand.layout.offset = operand.alignment % ALIGNMENT / operand.dtype.size();
    }
}

/// Checks what holds for the operands of any op, and derives the fields that a host could have
/// set to anything.
pub(crate) fn normalize(descriptor: &mut Descriptor) -> Result<(), Invalid> {
    let operands = &mut descriptor.operands;
    if operands.len() >= MAX_ARGUMENTS {
        let reason = format!("is past the limit of {} operands", MAX_ARGUMENTS - 1);
        return Err(Invalid::new(&operands[MAX_ARGUMENTS - 1].name, reason));
    }
    for index in 0..operands.len() {
        let checked = check_operand(operands, index);
        let operand = &mut operands[index];
        checked.map_err(|reason| Invalid::new(&operand.name, reason))?;
        operand.index = index;
        operand.constant = false;
        operand.set_layout(operand.layout.clone());
    }
    Ok(())
}

fn check_operand(operands: &[Operand], index: usize) -> Result<(), String> {
    let operand = &operands[index];
    operand.validate()?;
    if operands[..index].iter().any(|earlier| earlier.name == operand.name) {
        return Err("is given twice".to_owned());
    }
    if operand.is_written() && !operand.is_writable() {
        return Err(format!("is written, but {} names an element twice", operand.layout));
    }
    if let Some(other) = operand.same_as {
        let overwrites_it = |other: &Operand| other.is_written() && operand.is_same_view(other);
        if operand.is_written() || !operands.get(other).is_some_and(overwrites_it) {
            return Err("is not the very same view as a written operand".to_owned());
        }
    }
    Ok(())
}
