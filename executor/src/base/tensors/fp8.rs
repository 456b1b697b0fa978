//! The floats of 8 bits that a safetensors file may hold. No buffer has them, so they are read as
//! `bf16`, which holds each of their values.

use half::bf16;
use safetensors::Dtype;

/// The value of each byte.
pub(super) type Table = [bf16; 256];

/// `None` if `dtype` is no such float.
pub(super) fn table(dtype: Dtype) -> Option<Table> {
    let decode: fn(u8) -> f32 = match dtype {
        Dtype::F8_E4M3 => |byte| if byte & 0x7f == 0x7f { f32::NAN } else { finite(byte, 3, 7) },
        // It is the upper half of an `f16`.
        Dtype::F8_E5M2 => |byte| half::f16::from_bits(u16::from(byte) << 8).to_f32(),
        // AMD's MI300 series has these two. They have no infinity, and NaN in place of −0.
        Dtype::F8_E4M3FNUZ => |byte| if byte == 0x80 { f32::NAN } else { finite(byte, 3, 8) },
        Dtype::F8_E5M2FNUZ => |byte| if byte == 0x80 { f32::NAN } else { finite(byte, 2, 16) },
        Dtype::F8_E8M0 => {
            |byte| if byte == 0xff { f32::NAN } else { libm::ldexpf(1.0, i32::from(byte) - 127) }
        }
        _ => return None,
    };
    Some(std::array::from_fn(|byte| bf16::from_f32(decode(byte as u8))))
}

/// The value of a sign, an exponent with this bias, and a mantissa of this many bits.
fn finite(byte: u8, mantissa_bits: i32, bias: i32) -> f32 {
    let exponent = i32::from(byte & 0x7f) >> mantissa_bits;
    let mantissa = byte & ((1 << mantissa_bits) - 1);
    let leading_one = if exponent == 0 { 0 } else { 1 << mantissa_bits };
    let magnitude =
        libm::ldexpf((leading_one | mantissa).into(), exponent.max(1) - bias - mantissa_bits);
    if byte < 0x80 { magnitude } else { -magnitude }
}
