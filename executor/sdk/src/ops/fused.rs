//! A product and the `map` after it, as one op.

use super::{Invalid, Map, Op};
use crate::{Access, Attribute, Descriptor, Layout, Operand};

/// A product, and then a `map` in place on its result.
///
/// No program has this form. The compiler gives it to a library that
/// [takes epilogues](crate::Library::takes_epilogues), as the product's descriptor with the fields
/// that the constants below name.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fused {
    /// The product alone. Its `out` is dense, and its operands have the same indices.
    pub product: Descriptor,
    /// Its first input and its `out` are the product's `out`, in the map's own shape. Each operand
    /// has its index among the arguments of a launch.
    pub epilogue: Map,
}

impl Fused {
    /// The ops that can have an epilogue.
    pub const PRODUCTS: &[&str] = &["gemm", "quantized_gemm", "conv", "conv_grad_input"];
    /// The attribute that holds the map's expression.
    pub const EXPRESSION: &str = "epilogue";
    /// The attribute that holds the map's shape.
    pub const SHAPE: &str = "epilogue_shape";
    /// What the expression calls an element of the product's result.
    pub const RESULT: &str = "result";

    /// Checks `descriptor`, and splits it. Gives `None` if it has no epilogue.
    ///
    /// The map's other inputs are the last operands, under the names that they have in a `map`.
    pub fn parse(descriptor: &Descriptor) -> Result<Option<Self>, Invalid> {
        let Some(expression) = descriptor.attribute(Self::EXPRESSION) else { return Ok(None) };
        if !Self::PRODUCTS.contains(&descriptor.op.as_str()) {
            return Err(Invalid::new(Self::EXPRESSION, "needs a product"));
        }
        let mut product = descriptor.clone();
        product.attributes.retain(|(name, _)| name != Self::EXPRESSION && name != Self::SHAPE);
        let is_own = |operand: &&Operand| !operand.name.starts_with(Map::INPUT_PREFIX);
        let inputs =
            product.operands.split_off(descriptor.operands.iter().take_while(is_own).count());
        Op::parse(&product)?;
        if let Some(input) = inputs.iter().find(|input| input.same_as.is_some()) {
            return Err(Invalid::new(
                &input.name,
                "is overwritten by the product before it is read",
            ));
        }

        let out = in_shape_of_map(descriptor)?;
        let name = format!("{}{}", Map::INPUT_PREFIX, Self::RESULT);
        let result = Operand { name, access: Access::Read, ..out.clone() };
        let mut map = Descriptor::new("map").set("expr", expression.clone());
        map.operands = [vec![result], inputs, vec![out]].concat();
        match Op::parse(&map)? {
            Op::Map(epilogue) => Ok(Some(Self { product, epilogue })),
            _ => Err(Invalid::new(Self::EXPRESSION, "is no map")),
        }
    }
}

/// The product's `out`, in the shape of its epilogue.
fn in_shape_of_map(descriptor: &Descriptor) -> Result<Operand, Invalid> {
    let out = descriptor.operand("out").filter(|out| out.is_dense());
    let out = out.ok_or_else(|| Invalid::new("out", "must be dense under an epilogue"))?;
    let wrong = || Invalid::new(Fused::SHAPE, "must be a shape of as many elements as `out`");
    let Some(Attribute::Integers(sizes)) = descriptor.attribute(Fused::SHAPE) else {
        return Err(wrong());
    };
    let shape: Result<Vec<_>, _> = sizes.iter().map(|&size| usize::try_from(size)).collect();
    let layout = Layout::dense(out.dtype, shape.map_err(|_| wrong())?).at(out.offset);
    if layout.validate().is_err() || layout.len() != out.len() {
        return Err(wrong());
    }
    Ok(Operand { layout, ..out.clone() })
}
