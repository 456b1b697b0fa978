//! Converts the real numbers of a tensor to another type, as it is loaded.

use bytemuck::{pod_read_unaligned, try_cast_slice, try_cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::DType;

/// A value that the new type cannot hold.
pub(super) enum Misfit {
    Integer(i128),
    /// A finite value, which has become infinite.
    Float(f64),
}

pub(super) fn is_possible(from: DType, to: DType) -> bool {
    let are_both = |is: fn(DType) -> bool| is(from) && is(to);
    are_both(DType::is_float)
        || are_both(DType::is_complex)
        || are_both(DType::is_integer)
        || (from == DType::Bool && to.is_float())
}

/// Fills `target` from `source`, and gives the first misfit. The types are real, and the conversion
/// [`is_possible`].
pub(super) fn convert(source: &[u8], from: DType, target: &mut [u8], to: DType) -> Option<Misfit> {
    // Checkpoints are mostly `f32`, and large enough for vector instructions to matter.
    if (from, to) == (DType::F32, DType::F16)
        && let Ok(values) = try_cast_slice(source)
        && let Ok(halves) = try_cast_slice_mut::<_, f16>(target)
    {
        halves.convert_from_f32_slice(values);
        if !halves.iter().fold(false, |any, half| any | half.is_infinite()) {
            return None;
        }
    }
    let pairs = source.chunks_exact(from.size()).zip(target.chunks_exact_mut(to.size()));
    if let Some(range) = to.integer_range() {
        for (source, target) in pairs {
            let value = read_integer(source, from);
            if !range.contains(&value) {
                return Some(Misfit::Integer(value));
            }
            target.copy_from_slice(&value.to_le_bytes()[..target.len()]);
        }
        return None;
    }
    let mut misfit = None;
    for (source, target) in pairs {
        let value = read_float(source, from);
        write_float(target, to, value);
        // No float's range ends below that of `f16`.
        let is_large = value.abs() > f16::MAX.to_f64() && value.is_finite();
        if is_large && misfit.is_none() && read_float(target, to).is_infinite() {
            misfit = Some(Misfit::Float(value));
        }
    }
    misfit
}

fn read_integer(bytes: &[u8], dtype: DType) -> i128 {
    if dtype == DType::Bool {
        return (bytes[0] != 0).into();
    }
    let is_signed = dtype.integer_range().is_some_and(|range| *range.start() < 0);
    let is_negative = is_signed && bytes[bytes.len() - 1] >= 0x80;
    let mut wide = [if is_negative { 0xff } else { 0 }; 16];
    wide[..bytes.len()].copy_from_slice(bytes);
    i128::from_le_bytes(wide)
}

fn read_float(bytes: &[u8], dtype: DType) -> f64 {
    match dtype {
        DType::F16 => pod_read_unaligned::<f16>(bytes).into(),
        DType::Bf16 => pod_read_unaligned::<bf16>(bytes).into(),
        DType::F32 => pod_read_unaligned::<f32>(bytes).into(),
        DType::F64 => pod_read_unaligned(bytes),
        integer => read_integer(bytes, integer) as f64,
    }
}

fn write_float(bytes: &mut [u8], dtype: DType, value: f64) {
    match dtype {
        DType::F16 => bytes.copy_from_slice(&f16::from_f64(value).to_ne_bytes()),
        DType::Bf16 => bytes.copy_from_slice(&bf16::from_f64(value).to_ne_bytes()),
        DType::F32 => bytes.copy_from_slice(&(value as f32).to_ne_bytes()),
        DType::F64 => bytes.copy_from_slice(&value.to_ne_bytes()),
        other => unreachable!("the tests convert to every float, and {other} is none"),
    }
}
