//! An expression at each element.

use super::fields::{Checked, Fields, Invalid};
use crate::expr::{Expr, Scope, TypedExpr, is_identifier};
use crate::{DType, Operand};

/// An expression at each element of `out`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Map {
    /// Broadcast to the shape of `out`.
    pub inputs: Vec<Operand>,
    pub out: Operand,
    pub expr: Expr,
    /// The type of the arithmetic: `i64`, `f64` or `f32`.
    pub arithmetic: DType,
    /// The expression as it is computed. Computing all of `expr` in `arithmetic` gives the same,
    /// except where that would round an integer or take a `u64` for signed.
    pub typed: TypedExpr,
}

impl Map {
    /// The input `a` of an expression is the operand `inputs.a` of a descriptor.
    pub const INPUT_PREFIX: &str = "inputs.";

    /// The shape that all of `shapes` broadcast to, if there is one.
    #[doc(hidden)]
    pub fn shape<'a>(shapes: impl IntoIterator<Item = &'a [usize]>) -> Option<Vec<usize>> {
        let mut reversed = Vec::new();
        for shape in shapes {
            reversed.resize(reversed.len().max(shape.len()), 1);
            for (common, &size) in reversed.iter_mut().zip(shape.iter().rev()) {
                match (*common, size) {
                    (1, _) => *common = size,
                    (common, size) if size == 1 || size == common => {}
                    _ => return None,
                }
            }
        }
        reversed.reverse();
        Some(reversed)
    }

    /// The type of the arithmetic among operands of these types.
    #[doc(hidden)]
    pub fn arithmetic(types: impl IntoIterator<Item = DType>) -> DType {
        let mut arithmetic = DType::I64;
        for dtype in types {
            if dtype == DType::F64 {
                return DType::F64;
            }
            if !dtype.is_integer() {
                arithmetic = DType::F32;
            }
        }
        arithmetic
    }

    pub(super) fn parse(fields: &mut Fields<'_>) -> Checked<Self> {
        let out = fields.operand("out")?;
        out.expect_real()?;
        let mut inputs = Vec::new();
        let mut names = Vec::new();
        for operand in &fields.descriptor.operands {
            let Some(name) = operand.name.strip_prefix(Self::INPUT_PREFIX) else { continue };
            if !is_identifier(name) {
                let reason = "needs a name of letters, digits and `_`, with no digit first";
                return Err(Invalid::new(&operand.name, reason));
            }
            operand.expect_real()?;
            let Some(layout) = operand.broadcast(&out.shape) else {
                return Err(operand.mismatch(&format!("broadcast to `out`, {:?}", out.shape)));
            };
            inputs.push(Operand { layout, ..operand.clone() });
            names.push(name);
        }
        if inputs.len() > Expr::MAX_INPUTS {
            let reason = format!("has {} entries; the limit is {}", inputs.len(), Expr::MAX_INPUTS);
            return Err(Invalid::new("inputs", reason));
        }
        let arithmetic = Self::arithmetic(inputs.iter().chain([&out]).map(|operand| operand.dtype));
        let scope = Scope { inputs: &names, rank: out.rank(), integer: arithmetic.is_integer() };
        let expr = Expr::parse(fields.text("expr")?, scope).map_err(|e| Invalid::new("expr", e))?;
        let types: Vec<_> = inputs.iter().map(|input| input.dtype).collect();
        let typed =
            TypedExpr::new(&expr, &types, out.dtype).map_err(|e| Invalid::new("expr", e))?;
        Ok(Self { inputs, out, expr, arithmetic, typed })
    }
}
