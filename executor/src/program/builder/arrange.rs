//! New values that hold the elements of others in another arrangement.

use super::elementwise::literal;
use super::{ProgramBuilder, Value};
use crate::DType;

/// What [`Value::pad`] fills the padding with.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum PadMode {
    /// This number.
    Constant(f64),
    /// The nearest element.
    Edge,
    /// The mirror image, in which the element at the edge is not repeated.
    Reflect,
    /// The elements from the other end.
    Wrap,
}

impl ProgramBuilder {
    /// Joins `parts` along `axis`. They have one type, and one length along each other axis.
    #[track_caller]
    pub fn concat<'p>(&'p self, axis: usize, parts: &[Value<'_>]) -> Value<'p> {
        let Some(first) = parts.first().map(|part| part.layout()).filter(|it| axis < it.rank())
        else {
            self.mistake(format!("joining along axis {axis} needs a part with that axis"));
            return self.temp(DType::F32, []);
        };
        let mut shape = first.shape.clone();
        let mut length = 0usize;
        for part in parts.iter().map(|part| part.layout()) {
            shape[axis] = part.shape.get(axis).copied().unwrap_or(0);
            if part.shape != shape || part.dtype != first.dtype {
                self.mistake(format!("cannot join {part} to {first} along axis {axis}"));
                return self.temp(first.dtype, first.shape);
            }
            length = length.saturating_add(shape[axis]);
        }
        shape[axis] = length;

        let joined = self.temp(first.dtype, shape);
        let mut start = 0usize;
        for part in parts {
            let end = start.saturating_add(part.shape()[axis]);
            joined.slice(axis, start..end).assign(*part);
            start = end;
        }
        joined
    }
}

impl Value<'_> {
    /// A copy with the order of `axis` reversed.
    #[track_caller]
    #[must_use]
    pub fn flip(self, axis: usize) -> Self {
        let length = self.shape().get(axis).copied().unwrap_or(0);
        self.take(axis, length, &format!("{length} - 1 - index(0)"))
    }

    /// A copy with `[before, after]` more elements along each axis.
    #[track_caller]
    #[must_use]
    pub fn pad(self, padding: impl AsRef<[[usize; 2]]>, mode: PadMode) -> Self {
        let padding = padding.as_ref();
        let shape = self.shape();
        if padding.len() != shape.len() {
            self.builder.mistake(format!("{} needs a padding for each axis", self.layout()));
            return self;
        }
        let padded_length =
            |axis: usize| padding[axis].iter().fold(shape[axis], |sum, &it| sum.saturating_add(it));

        if let PadMode::Constant(number) = mode {
            let padded_shape: Vec<_> = (0..shape.len()).map(padded_length).collect();
            let padded = self.builder.fill(self.dtype(), padded_shape, &literal(number));
            let mut inside = padded;
            for (axis, &[before, _]) in padding.iter().enumerate() {
                inside = inside.slice(axis, before..before.saturating_add(shape[axis]));
            }
            inside.assign(self);
            return padded;
        }

        let mut padded = self;
        for (axis, &[before, after]) in padding.iter().enumerate() {
            if before == 0 && after == 0 {
                continue;
            }
            let length = shape[axis];
            let last = length.saturating_sub(1);
            let position = format!("index(0) - {before}");
            let source = match mode {
                PadMode::Reflect => format!("{last} - abs(mod({position}, 2 * {last}) - {last})"),
                PadMode::Wrap => format!("mod({position}, {length})"),
                // A gather clamps its indices.
                PadMode::Edge | PadMode::Constant(_) => position,
            };
            padded = padded.take(axis, padded_length(axis), &source);
        }
        if padding.as_flattened().iter().all(|&amount| amount == 0) { self.copy() } else { padded }
    }

    /// Gathers `length` slices along `axis`, at the positions that an expression of `index(0)` gives.
    #[track_caller]
    fn take(self, axis: usize, length: usize, positions: &str) -> Self {
        self.gather_along(axis, self.builder.fill(DType::I64, [length], positions)).emit()
    }
}
