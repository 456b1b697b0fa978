//! An operation as plain data: an op's name, operand layouts and named attributes.

use std::fmt;
use std::hash::{Hash, Hasher};

use stream_executor_abi as abi;

use crate::{ALIGNMENT, Error, Layout};

/// What an operation does with an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(i32)]
#[non_exhaustive]
pub enum Access {
    /// Only read.
    Read = abi::READ,
    /// Every element is written.
    Write = abi::WRITE,
    /// Some elements are written, and the rest are kept.
    Update = abi::UPDATE,
}

/// One tensor that an operation reads or writes. It dereferences to its layout.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Operand {
    /// The field that it fills, as in `bias`.
    pub name: String,
    /// The operand's place among the arguments of a launch.
    pub index: usize,
    /// The operand's type, shape and strides.
    pub layout: Layout,
    /// Whether the operand is read or written.
    pub access: Access,
    /// The alignment in bytes of its first element.
    pub alignment: usize,
    /// The index of the written operand that this one is the very same view of.
    pub same_as: Option<usize>,
    /// Whether its values never change, so that a plan may ask for a [`Packing`](crate::Packing).
    pub constant: bool,
}

impl Operand {
    /// Whether the operation writes it.
    pub fn is_written(&self) -> bool {
        self.access != Access::Read
    }

    /// Replaces the layout, and with it the alignment.
    #[doc(hidden)]
    pub fn set_layout(&mut self, layout: Layout) {
        self.alignment = alignment_of(&layout);
        self.layout = layout;
    }

    /// Has the host stage a dense, aligned copy of this operand, unless `acceptable`.
    pub fn require(&self, acceptable: bool) -> Result<(), Error> {
        if acceptable { Ok(()) } else { Err(self.needs_staging()) }
    }

    /// The error that has the host stage a dense, aligned copy of this operand.
    pub fn needs_staging(&self) -> Error {
        Error::UnsupportedLayout { operand: self.name.clone() }
    }
}

/// The alignment in bytes of a view's first element, in a buffer that is aligned to [`ALIGNMENT`].
fn alignment_of(layout: &Layout) -> usize {
    1 << (layout.byte_range().start | ALIGNMENT).trailing_zeros()
}

impl std::ops::Deref for Operand {
    type Target = Layout;

    fn deref(&self) -> &Layout {
        &self.layout
    }
}

/// The value of an attribute. Booleans are the integers 0 and 1.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Attribute {
    /// A whole number.
    Integer(i64),
    /// Any number.
    Real(f64),
    /// A name, or an expression.
    Text(String),
    /// A list of whole numbers. A list of pairs is flattened.
    Integers(Vec<i64>),
}

impl Attribute {
    /// The value in a form that can be compared and hashed.
    fn identity(&self) -> (i32, u64, &str, &[i64]) {
        match self {
            Self::Integer(value) => (abi::INTEGER, *value as u64, "", &[]),
            Self::Real(value) => (abi::REAL, value.to_bits(), "", &[]),
            Self::Text(text) => (abi::TEXT, 0, text, &[]),
            Self::Integers(values) => (abi::INTEGERS, 0, "", values),
        }
    }
}

impl PartialEq for Attribute {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Attribute {}

impl Hash for Attribute {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl fmt::Display for Attribute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(value) => write!(f, "{value}"),
            Self::Real(value) => write!(f, "{value:?}"),
            Self::Text(text) => f.write_str(&crate::quoted(text)),
            Self::Integers(values) => write!(f, "{values:?}"),
        }
    }
}

fn signed(value: usize) -> i64 {
    i64::try_from(value).unwrap_or(i64::MAX)
}

macro_rules! attribute_from {
    ($($type:ty: |$value:ident| $attribute:expr;)*) => {$(
        impl From<$type> for Attribute {
            fn from($value: $type) -> Self {
                $attribute
            }
        }
    )*};
}

attribute_from! {
    bool: |value| Self::Integer(value.into());
    usize: |value| Self::Integer(signed(value));
    i32: |value| Self::Integer(value.into());
    i64: |value| Self::Integer(value);
    f32: |value| Self::Real(value.into());
    f64: |value| Self::Real(value);
    String: |value| Self::Text(value);
    Vec<usize>: |values| values.as_slice().into();
    &str: |value| Self::Text(value.to_owned());
    &[usize]: |values| Self::Integers(values.iter().copied().map(signed).collect());
}

impl<const N: usize> From<[usize; N]> for Attribute {
    fn from(values: [usize; N]) -> Self {
        values.as_slice().into()
    }
}

/// What a plan is to compute. The ops and their fields are those of the program format.
///
/// ```
/// # use stream_executor_sdk::{DType::F32, Descriptor, Layout};
/// let gemm = Descriptor::new("gemm")
///     .read("a", Layout::dense(F32, [8, 4]))
///     .read("b", Layout::strided(F32, [4, 16], [1, 4]))
///     .write("out", Layout::dense(F32, [8, 16]))
///     .set("activation", "relu");
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Descriptor {
    /// The op's name.
    pub op: String,
    /// The operands, in the order of a launch's arguments.
    pub operands: Vec<Operand>,
    /// The attributes by name.
    pub attributes: Vec<(String, Attribute)>,
}

impl Descriptor {
    /// An operation with no operands or attributes yet.
    pub fn new(op: impl Into<String>) -> Self {
        Self { op: op.into(), operands: Vec::new(), attributes: Vec::new() }
    }

    /// Adds an operand.
    #[must_use]
    pub fn with(mut self, name: impl Into<String>, access: Access, layout: Layout) -> Self {
        self.operands.push(Operand {
            name: name.into(),
            index: self.operands.len(),
            alignment: alignment_of(&layout),
            layout,
            access,
            same_as: None,
            constant: false,
        });
        self
    }

    /// Adds an operand that is read.
    #[must_use]
    pub fn read(self, name: impl Into<String>, layout: Layout) -> Self {
        self.with(name, Access::Read, layout)
    }

    /// Adds an operand that is written.
    #[must_use]
    pub fn write(self, name: impl Into<String>, layout: Layout) -> Self {
        self.with(name, Access::Write, layout)
    }

    /// Adds a written operand `out`, and a read operand `input` that is the very same view.
    #[must_use]
    pub fn in_place(self, input: &str, out: &str, layout: Layout) -> Self {
        let written = self.operands.len();
        let mut descriptor = self.write(out, layout.clone()).read(input, layout);
        descriptor.operands[written + 1].same_as = Some(written);
        descriptor
    }

    /// Lets the operands so far lie at any multiple of `bytes`, as another framework's memory may.
    /// Without this, each is taken to lie in a buffer that is aligned to 256 bytes.
    #[must_use]
    pub fn aligned_to(mut self, bytes: usize) -> Self {
        for operand in &mut self.operands {
            operand.alignment = 1 << (operand.alignment | bytes).trailing_zeros();
        }
        self
    }

    /// Sets an attribute, replacing an earlier value.
    #[must_use]
    pub fn set(mut self, name: &str, value: impl Into<Attribute>) -> Self {
        self.attributes.retain(|(known, _)| known != name);
        self.attributes.push((name.to_owned(), value.into()));
        self
    }

    /// The operand of this name.
    pub fn operand(&self, name: &str) -> Option<&Operand> {
        self.operands.iter().find(|operand| operand.name == name)
    }

    /// The attribute of this name.
    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|(known, _)| known == name).map(|(_, value)| value)
    }
}

impl fmt::Display for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let operands = self.operands.iter().map(|o| format!("{}: {}", o.name, o.layout));
        let attributes = self.attributes.iter().map(|(name, value)| format!("{name}: {value}"));
        write!(f, "{}({})", self.op, operands.chain(attributes).collect::<Vec<_>>().join(", "))
    }
}
