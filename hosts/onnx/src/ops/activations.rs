//! The activations. Recurrent layers and fused products name them too.

use super::{Lowered, Op, op};
use crate::error::{Checked, quoted, unsupported};
use crate::import::{Node, literal};

pub(super) const OPS: &[Op] = &[
    op("Relu Sigmoid Tanh Softplus Softsign HardSwish Mish", plain).foldable(),
    op("LeakyRelu Elu Celu ThresholdedRelu Swish", plain).attributes(&["alpha"]).foldable(),
    op("HardSigmoid", plain).attributes(&["alpha beta"]).foldable(),
    op("Selu", plain).attributes(&["alpha gamma"]).foldable(),
    op("Gelu", gelu).attributes(&["approximate=none|tanh"]).foldable(),
    op("GeGLU", gelu).attributes(&["approximate=none|tanh"]),
    op("SwiGLU", swiglu).attributes(&["alpha"]),
    op("Shrink", shrink).attributes(&["bias lambd"]).foldable(),
    op("PRelu", prelu).foldable(),
];

/// An activation by its name in ONNX, with those of its two parameters that are given.
#[derive(Clone, Copy)]
pub(super) struct Activation<'a> {
    pub name: &'a str,
    pub alpha: Option<f64>,
    pub beta: Option<f64>,
}

impl Activation<'_> {
    /// How many parameters it has.
    pub fn parameters(name: &str) -> usize {
        match name.to_ascii_lowercase().as_str() {
            "leakyrelu" | "elu" | "thresholdedrelu" => 1,
            "hardsigmoid" | "affine" | "scaledtanh" | "clip" => 2,
            _ => 0,
        }
    }

    /// Its expression, where `x` is a name or stands in parentheses.
    pub fn of(self, x: &str) -> Checked<String> {
        let alpha = |default| literal(self.alpha.unwrap_or(default));
        let beta = |default| literal(self.beta.unwrap_or(default));
        Ok(match self.name.to_ascii_lowercase().as_str() {
            name @ ("relu" | "sigmoid" | "tanh" | "softplus") => format!("{name}({x})"),
            "softsign" => format!("{x} / (1 + abs({x}))"),
            "mish" => format!("{x} * tanh(softplus({x}))"),
            "hardswish" => format!("{x} * min(max({x} * {} + 0.5, 0), 1)", 1.0 / 6.0),
            "hardsigmoid" => format!("min(max({x} * {} + {}, 0), 1)", alpha(0.2), beta(0.5)),
            "leakyrelu" => format!("select({x} < 0, {x} * {}, {x})", alpha(0.01)),
            "thresholdedrelu" => format!("select({x} > {}, {x}, 0)", alpha(1.0)),
            "elu" => format!("select({x} < 0, {} * expm1({x}), {x})", alpha(1.0)),
            "celu" => format!("select({x} < 0, {0} * expm1({x} / {0}), {x})", alpha(1.0)),
            "selu" => {
                let negative = alpha(1.673_263_192_176_818_8);
                format!(
                    "{} * select({x} < 0, {negative} * expm1({x}), {x})",
                    beta(1.050_701_022_148_132_3)
                )
            }
            "swish" if self.alpha.is_none_or(|alpha| alpha == 1.0) => format!("silu({x})"),
            "swish" => format!("{x} * sigmoid({x} * {})", alpha(1.0)),
            "affine" => format!("{x} * {} + {}", alpha(1.0), beta(0.0)),
            "scaledtanh" => format!("{} * tanh({x} * {})", alpha(1.0), beta(1.0)),
            "clip" => {
                format!("min(max({x}, {}), {})", alpha(f64::NEG_INFINITY), beta(f64::INFINITY))
            }
            _ => unsupported!("the activation {} is not implemented", quoted(self.name)),
        })
    }
}

fn plain<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let beta = node.optional_float("beta")?.or(node.optional_float("gamma")?);
    let activation = Activation { name: node.op(), alpha: node.optional_float("alpha")?, beta };
    Ok(node.input(0)?.map(&activation.of("x")?).into())
}

/// `activation` of the input `x`, times the second input if there is one.
fn gated<'p>(node: &Node<'_, 'p>, activation: &str) -> Lowered<'p> {
    let activated = node.floats(0, ..)?.map(activation);
    Ok(if node.op().ends_with("GLU") { activated * node.input(1)? } else { activated }.into())
}

fn gelu<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    gated(
        node,
        if node.text("approximate", "none")? == "tanh" { "gelu_tanh(x)" } else { "gelu(x)" },
    )
}

fn swiglu<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    gated(
        node,
        &Activation { name: "Swish", alpha: node.optional_float("alpha")?, beta: None }.of("x")?,
    )
}

fn shrink<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let bias = literal(node.float("bias", 0.0)?);
    let bound = literal(node.float("lambd", 0.5)?);
    let text = format!("select(x < -{bound}, x + {bias}, select(x > {bound}, x - {bias}, 0))");
    Ok(node.floats(0, ..)?.map(&text).into())
}

fn prelu<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let mut map = node.expression();
    let x = map.input(0)?;
    let slope = map.input(1)?;
    Ok(map.emit(&format!("select({x} < 0, {x} * {slope}, {x})"), node.dtype(0)?)?.into())
}
