//! Writes the `map` for an elementwise node. Only numbers and this crate's own text go into it.

use stream_executor::{DType, Value};

use super::Node;
use crate::error::Checked;
use crate::ops::broadcast_shape;

/// The text of any float in an expression.
pub(crate) fn literal(number: f64) -> String {
    if number.is_nan() {
        return "(0 / 0)".to_owned();
    }
    let magnitude =
        if number.is_infinite() { "1e999".to_owned() } else { format!("{:?}", number.abs()) };
    if number.is_sign_negative() { format!("(-{magnitude})") } else { magnitude }
}

/// The operands of a `map` that is being written.
pub(crate) struct Expression<'a, 'p> {
    node: &'a Node<'a, 'p>,
    inputs: Vec<(String, Value<'p>)>,
    /// The shape that its operands broadcast to.
    shape: Vec<usize>,
}

impl<'p> Node<'_, 'p> {
    pub fn expression(&self) -> Expression<'_, 'p> {
        Expression { node: self, inputs: Vec::new(), shape: Vec::new() }
    }

    /// The number that an input holds, if it is one known float.
    pub fn scalar(&self, input: usize) -> Checked<Option<f64>> {
        let is_scalar = |it: &&super::Known| it.tensor.len() == 1 && it.tensor.dtype().is_float();
        self.if_known(input).filter(is_scalar).map(|_| self.known_real(input)).transpose()
    }
}

impl<'p> Expression<'_, 'p> {
    /// The name under which it reads `value`.
    pub fn value(&mut self, value: Value<'p>) -> Checked<String> {
        self.shape = broadcast_shape(&self.shape, &value.shape())?;
        let name = format!("x{}", self.inputs.len());
        self.inputs.push((name.clone(), value));
        Ok(name)
    }

    /// The text for an input of the node. A known float is written as its number, where the
    /// compiler can see it.
    pub fn input(&mut self, input: usize) -> Checked<String> {
        let node = self.node;
        match node.scalar(input)? {
            // The operands' types decide the arithmetic, so one of this kind has to stay an operand.
            Some(number) if node.has_unknown_input(node.dtype(input)?.arithmetic()) => {
                self.shape = broadcast_shape(&self.shape, &node.shape(input)?)?;
                Ok(literal(number))
            }
            _ => self.value(node.input(input)?),
        }
    }

    pub fn emit(self, text: &str, dtype: DType) -> Value<'p> {
        let inputs: Vec<_> =
            self.inputs.iter().map(|(name, value)| (name.as_str(), *value)).collect();
        let builder = self.node.builder();
        let out = builder.temp(dtype, self.shape);
        builder.map(text, &inputs).emit_into(out);
        out
    }
}
