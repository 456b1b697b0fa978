//! Reads the fields of a descriptor, and words what is wrong with them.

use super::{Activation, Precision, Schema};
use crate::{Access, Attribute, DType, Descriptor, Error, Operand, quoted};

/// What is wrong with one field of an operation.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} {reason}", quoted(field))]
#[non_exhaustive]
pub struct Invalid {
    /// The field's name.
    pub field: String,
    /// The rest of a sentence that starts with the name.
    pub reason: String,
}

impl Invalid {
    /// Says that `field` is wrong.
    pub fn new(field: &str, reason: impl Into<String>) -> Self {
        Self { field: field.to_owned(), reason: reason.into() }
    }
}

/// The host validates each descriptor before a plugin sees it. So in a plugin, an invalid field
/// means that the host has a newer format.
impl From<Invalid> for Error {
    fn from(invalid: Invalid) -> Self {
        Self::Unsupported(invalid.to_string())
    }
}

/// An enum that a program spells as text.
pub(crate) trait Named: Copy + 'static {
    const NAMES: &[(&str, Self)];
}

pub(super) type Checked<T = ()> = Result<T, Invalid>;

/// The largest size, stride or padding that an attribute may give.
const MAX_VALUE: i64 = i32::MAX as i64;

/// A descriptor that is being parsed as one op.
pub(super) struct Fields<'a> {
    pub descriptor: &'a Descriptor,
    schema: &'static Schema,
    /// The attributes that the op has asked for. Any other is unknown.
    asked: Vec<&'static str>,
}

impl<'a> Fields<'a> {
    pub fn new(descriptor: &'a Descriptor, schema: &'static Schema) -> Checked<Self> {
        for operand in &descriptor.operands {
            let wrong = |reason: String| Err(Invalid::new(&operand.name, reason));
            match schema.access(&operand.name) {
                None => return wrong(format!("is not an operand of `{}`", schema.op)),
                Some(access) if access != operand.access => {
                    return wrong(format!("needs the access {access:?}, not {:?}", operand.access));
                }
                Some(Access::Read)
                    if operand.same_as.is_some() && !schema.allows_in_place(&operand.name) =>
                {
                    return wrong(format!("is also written, which `{}` cannot do", schema.op));
                }
                Some(_) => {}
            }
        }
        Ok(Self { descriptor, schema, asked: Vec::new() })
    }

    /// Refuses any attribute that the op's parser has not asked for.
    pub fn finish(self) -> Checked {
        let mut names = self.descriptor.attributes.iter().map(|(name, _)| name.as_str());
        let Some(unknown) = names.find(|name| !self.asked.contains(name)) else { return Ok(()) };
        let Schema { op, reads, in_place, writes, .. } = self.schema;
        let known = [*reads, in_place, writes, &self.asked].concat().join(", ");
        Err(Invalid::new(unknown, format!("is not a field of `{op}`, which has {known}")))
    }

    pub fn optional(&self, name: &str) -> Option<Operand> {
        self.descriptor.operand(name).cloned()
    }

    pub fn operand(&self, name: &str) -> Checked<Operand> {
        required(name, self.optional(name))
    }

    /// An operand that must have this type and shape.
    pub fn exactly(&self, name: &str, dtype: DType, shape: &[usize]) -> Checked<Operand> {
        required(name, self.optional_exactly(name, dtype, shape)?)
    }

    pub fn optional_exactly(
        &self,
        name: &str,
        dtype: DType,
        shape: &[usize],
    ) -> Checked<Option<Operand>> {
        let operand = self.optional(name);
        if let Some(operand) = &operand {
            operand.expect_type(&[dtype])?;
            operand.expect_shape(shape)?;
        }
        Ok(operand)
    }

    fn attribute<T>(
        &mut self,
        name: &'static str,
        expected: impl FnOnce() -> String,
        convert: impl FnOnce(&'a Attribute) -> Option<T>,
    ) -> Checked<Option<T>> {
        self.asked.push(name);
        let Some(value) = self.descriptor.attribute(name) else { return Ok(None) };
        let wrong = || Invalid::new(name, format!("is {value}, but must be {}", expected()));
        convert(value).ok_or_else(wrong).map(Some)
    }

    pub fn real(&mut self, name: &'static str) -> Checked<Option<f64>> {
        let convert = |value: &Attribute| match *value {
            Attribute::Integer(value) => Some(value as f64),
            Attribute::Real(value) => value.is_finite().then_some(value),
            _ => None,
        };
        self.attribute(name, || "a finite number".to_owned(), convert)
    }

    pub fn flag(&mut self, name: &'static str) -> Checked<bool> {
        let convert = |value: &Attribute| match *value {
            Attribute::Integer(value @ (0 | 1)) => Some(value == 1),
            _ => None,
        };
        Ok(self.attribute(name, || "true or false".to_owned(), convert)?.unwrap_or(false))
    }

    /// A whole number from `min` up, which is also its default.
    pub fn whole(&mut self, name: &'static str, min: usize) -> Checked<usize> {
        Ok(self.optional_whole(name, min)?.unwrap_or(min))
    }

    pub fn optional_whole(&mut self, name: &'static str, min: usize) -> Checked<Option<usize>> {
        let convert = |value: &Attribute| match *value {
            Attribute::Integer(value @ 0..=MAX_VALUE) => Some(value as usize).filter(|&n| n >= min),
            _ => None,
        };
        let expected = || format!("a whole number from {min} to {MAX_VALUE}");
        self.attribute(name, expected, convert)
    }

    /// The attribute `axis`, which names an axis of `operand` and is 0 by default.
    pub fn axis(&mut self, operand: &Operand) -> Checked<usize> {
        let axis = self.whole("axis", 0)?;
        if axis >= operand.rank() {
            let reason = format!("is {axis}, but `{}` has {} axes", operand.name, operand.rank());
            return Err(Invalid::new("axis", reason));
        }
        Ok(axis)
    }

    /// A list of whole numbers from `min` up.
    pub fn list(&mut self, name: &'static str, min: i64) -> Checked<Option<Vec<usize>>> {
        let in_range = |value: &i64| (min..=MAX_VALUE).contains(value);
        let convert = |value: &Attribute| match value {
            Attribute::Integers(values) if values.iter().all(in_range) => {
                Some(values.iter().map(|&value| value as usize).collect())
            }
            _ => None,
        };
        self.attribute(
            name,
            || format!("a list of whole numbers from {min} to {MAX_VALUE}"),
            convert,
        )
    }

    pub fn text(&mut self, name: &'static str) -> Checked<&'a str> {
        let convert = |value: &'a Attribute| match value {
            Attribute::Text(text) => Some(text.as_str()),
            _ => None,
        };
        required(name, self.attribute(name, || "text".to_owned(), convert)?)
    }

    pub fn choice<T: Named>(&mut self, name: &'static str) -> Checked<Option<T>> {
        let convert = |value: &Attribute| match value {
            Attribute::Text(text) => {
                T::NAMES.iter().find(|(name, _)| name == text).map(|&(_, value)| value)
            }
            _ => None,
        };
        let names = || T::NAMES.iter().map(|&(name, _)| name).collect::<Vec<_>>().join(", ");
        self.attribute(name, || format!("one of {}", names()), convert)
    }

    pub fn mode<T: Named>(&mut self) -> Checked<T> {
        required("mode", self.choice("mode")?)
    }

    pub fn activation(&mut self) -> Checked<Option<Activation>> {
        self.choice("activation")
    }

    pub fn precision(&mut self) -> Checked<Precision> {
        Ok(self.choice("precision")?.unwrap_or(Precision::Full))
    }
}

pub(super) fn required<T>(name: &str, value: Option<T>) -> Checked<T> {
    value.ok_or_else(|| Invalid::new(name, "is missing"))
}

pub(super) const FLOATS: &[DType] = &[DType::F16, DType::Bf16, DType::F32, DType::F64];
pub(super) const INDICES: &[DType] = &[DType::I32, DType::I64];

impl Operand {
    pub(super) fn expect(&self, holds: bool, wanted: impl FnOnce() -> String) -> Checked {
        if holds {
            return Ok(());
        }
        Err(self.mismatch(&wanted()))
    }

    /// The error that says what this operand is, and that it must `wanted`.
    pub(super) fn mismatch(&self, wanted: &str) -> Invalid {
        Invalid::new(&self.name, format!("is {}{:?}, but must {wanted}", self.dtype, self.shape))
    }

    pub(super) fn expect_type(&self, types: &[DType]) -> Checked {
        self.expect(types.contains(&self.dtype), || {
            let names: Vec<_> = types.iter().map(|dtype| dtype.name()).collect();
            format!("have the type {}", names.join(" or "))
        })
    }

    pub(super) fn expect_shape(&self, shape: &[usize]) -> Checked {
        self.expect(self.shape == shape, || format!("have the shape {shape:?}"))
    }

    pub(super) fn expect_rank(&self, ranks: std::ops::RangeInclusive<usize>) -> Checked {
        self.expect(ranks.contains(&self.rank()), || match ranks.clone().into_inner() {
            (min, max) if min == max => format!("have {min} axes"),
            (min, max) => format!("have {min} to {max} axes"),
        })
    }

    pub(super) fn expect_real(&self) -> Checked {
        self.expect(!self.dtype.is_complex(), || "be real; use a real view of it".to_owned())
    }
}
