//! Several ops in a row, as one.

use super::{Fused, Invalid, Op};
use crate::{Attribute, Descriptor, Operand};

const OPS: &str = "ops";
const OVERLAPS: &str = "overlaps";
const PRIVATE: &str = "private";

/// Ops of the format, to be computed as if one after another.
///
/// No program has this form. The compiler offers it to a library that
/// [takes bundles](crate::Library::takes_bundles), and uses it if the library lists an algorithm.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Bundle {
    /// Each is valid, perhaps as a [`Fused`] op, and writes some element. Each operand has its index
    /// among the arguments of the bundle's launch.
    pub members: Vec<Descriptor>,
    /// Every pair of two members' operands that may share memory, and of which one is written.
    pub overlaps: Vec<Overlap>,
    /// The written operands that only later members read. A plan need not store them.
    pub private: Vec<usize>,
}

/// Two operands in one buffer, by their indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overlap {
    pub earlier: usize,
    pub later: usize,
    /// The bytes from the first element of `earlier` to that of `later`.
    pub distance: i64,
}

impl Bundle {
    /// The op of a bundle's descriptor.
    pub const OP: &str = "bundle";

    /// The operands of all members, in the order of their indices.
    pub fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.members.iter().flat_map(|member| &member.operands)
    }

    /// Checks `descriptor`, and splits it. Gives `None` if it is no bundle.
    pub fn parse(descriptor: &Descriptor) -> Result<Option<Self>, Invalid> {
        if descriptor.op != Self::OP {
            return Ok(None);
        }
        let Some(Attribute::Text(ops)) = descriptor.attribute(OPS) else {
            return Err(Invalid::new(OPS, "must name the ops of the bundle"));
        };
        let mut bundle = Self::default();
        for (place, op) in ops.split(' ').enumerate() {
            bundle.members.push(member(descriptor, place, op)?);
        }
        let count = descriptor.operands.len();
        if !bundle.operands().map(|operand| operand.index).eq(0..count) {
            return Err(Invalid::new(OPS, "must have every operand, in the order of the ops"));
        }

        let numbers = |name| match descriptor.attribute(name) {
            Some(Attribute::Integers(numbers)) => Ok(numbers.as_slice()),
            _ => Err(Invalid::new(name, "must be a list of whole numbers")),
        };
        let operand = |name, number: i64| {
            let index = usize::try_from(number).ok().filter(|&index| index < count);
            index.ok_or_else(|| Invalid::new(name, format!("has {number}, which is no operand")))
        };
        let (triples, []) = numbers(OVERLAPS)?.as_chunks() else {
            return Err(Invalid::new(OVERLAPS, "must have three numbers for each overlap"));
        };
        for &[earlier, later, distance] in triples {
            let earlier = operand(OVERLAPS, earlier)?;
            let later = operand(OVERLAPS, later)?;
            bundle.overlaps.push(Overlap { earlier, later, distance });
        }
        for &number in numbers(PRIVATE)? {
            bundle.private.push(operand(PRIVATE, number)?);
        }
        Ok(Some(bundle))
    }

    /// What [`Self::parse`] reads. Each field of a member has the member's place before its name, as
    /// in `1.bias`.
    #[doc(hidden)]
    pub fn to_descriptor(&self) -> Descriptor {
        let mut descriptor = Descriptor::new(Self::OP);
        for (place, member) in self.members.iter().enumerate() {
            for operand in &member.operands {
                let name = format!("{place}.{}", operand.name);
                descriptor.operands.push(Operand { name, ..operand.clone() });
            }
            for (name, value) in &member.attributes {
                descriptor.attributes.push((format!("{place}.{name}"), value.clone()));
            }
        }
        let ops: Vec<_> = self.members.iter().map(|member| member.op.as_str()).collect();
        let triple = |it: &Overlap| [it.earlier as i64, it.later as i64, it.distance];
        descriptor
            .set(OPS, ops.join(" "))
            .set(OVERLAPS, Attribute::Integers(self.overlaps.iter().flat_map(triple).collect()))
            .set(PRIVATE, self.private.as_slice())
    }
}

/// The checked member at `place`.
fn member(bundle: &Descriptor, place: usize, op: &str) -> Result<Descriptor, Invalid> {
    let prefix = format!("{place}.");
    let mut member = Descriptor::new(op);
    for operand in &bundle.operands {
        if let Some(name) = operand.name.strip_prefix(&prefix) {
            member.operands.push(Operand { name: name.to_owned(), ..operand.clone() });
        }
    }
    for (name, value) in &bundle.attributes {
        if let Some(name) = name.strip_prefix(&prefix) {
            member.attributes.push((name.to_owned(), value.clone()));
        }
    }
    if Fused::parse(&member)?.is_none() {
        Op::parse(&member)?;
    }
    if member.operands.iter().any(|operand| operand.is_written() && operand.is_empty()) {
        return Err(Invalid::new(OPS, "has an op whose result is empty"));
    }
    Ok(member)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType::F32, Layout};

    fn two_softmaxes() -> Descriptor {
        let row = || Layout::dense(F32, [4]);
        Descriptor::new(Bundle::OP)
            .read("0.x", row())
            .write("0.out", row())
            .read("1.x", row())
            .write("1.out", row())
            .set("1.log", true)
            .set(OPS, "softmax softmax")
            .set(OVERLAPS, [1, 2, 0])
            .set(PRIVATE, [1])
    }

    #[test]
    fn a_descriptor_survives_being_split_and_joined() {
        let bundle = Bundle::parse(&two_softmaxes()).unwrap().unwrap();
        assert_eq!(bundle.members[1].to_string(), "softmax(x: f32[4], out: f32[4], log: 1)");
        assert_eq!(bundle.overlaps, [Overlap { earlier: 1, later: 2, distance: 0 }]);
        assert_eq!(bundle.to_descriptor(), two_softmaxes());
    }

    #[test]
    fn a_wrong_bundle_names_its_field() {
        let field = |descriptor: Descriptor| Bundle::parse(&descriptor).unwrap_err().field;
        assert_eq!(field(two_softmaxes().set(OPS, "softmax")), OPS);
        assert_eq!(field(two_softmaxes().set(OPS, "softmax bundle")), "op");
        assert_eq!(field(two_softmaxes().set(OVERLAPS, [1, 4, 0])), OVERLAPS);
        assert_eq!(field(two_softmaxes().set(OVERLAPS, [1, 2])), OVERLAPS);
        assert_eq!(field(two_softmaxes().set(PRIVATE, [4])), PRIVATE);
        assert_eq!(field(two_softmaxes().set("0.colour", 1)), "colour");
    }
}
