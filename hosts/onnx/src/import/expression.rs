//! Writes the `map` for an elementwise node. Only numbers and this crate's own text go into it.

use stream_executor::{DType, Layout, Tensor, Value};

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

    /// An input. If it is known integers or truths that are all the same, it repeats one element.
    fn input_or_repeated_element(&self, input: usize) -> Checked<Value<'p>> {
        let dtype = self.dtype(input)?;
        if let Some(known) = dtype.is_integer().then(|| self.if_searchable(input)).flatten() {
            let bytes = known.tensor.bytes()?;
            let mut elements = bytes.chunks_exact(dtype.size());
            if let Some(first) = elements.next()
                && elements.all(|element| element == first)
            {
                let element = Tensor::from_bytes(dtype, [], first.to_vec())?;
                return Ok(self.constant_in(element, dtype)?.broadcast(known.tensor.shape()));
            }
        }
        self.input(input)
    }
}

impl<'p> Expression<'_, 'p> {
    /// The name under which it reads `value`.
    pub fn value(&mut self, value: Value<'p>) -> Checked<String> {
        self.shape = broadcast_shape(&self.shape, &value.shape())?;
        let name = format!("x{}", self.inputs.len());
        self.inputs.push((name.clone(), without_repeats(value)));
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
            _ => self.value(node.input_or_repeated_element(input)?),
        }
    }

    /// The result repeats along each axis that all operands repeat along, and is computed once for
    /// it. So a padding mask that a model expands to all queries stays one row.
    pub fn emit(self, text: &str, dtype: DType) -> Checked<Value<'p>> {
        let mut computed_shape = vec![1; self.shape.len()];
        for (_, value) in &self.inputs {
            computed_shape = broadcast_shape(&computed_shape, &value.shape())?;
        }
        Ok(self.emit_in(computed_shape, text, dtype).broadcast(self.shape))
    }

    /// For a text with `index`, which may differ where its operands do not.
    pub fn emit_indexed(self, text: &str, dtype: DType) -> Value<'p> {
        self.emit_in(self.shape.clone(), text, dtype)
    }

    fn emit_in(&self, shape: Vec<usize>, text: &str, dtype: DType) -> Value<'p> {
        let inputs: Vec<_> =
            self.inputs.iter().map(|(name, value)| (name.as_str(), *value)).collect();
        let builder = self.node.builder();
        let out = builder.temp(dtype, shape);
        builder.map(text, &inputs).emit_into(out);
        out
    }
}

/// `value` with a length of 1 along the axes in which its elements only repeat.
fn without_repeats(value: Value<'_>) -> Value<'_> {
    let Layout { shape, strides, .. } = value.layout();
    let repeats = |&axis: &usize| strides[axis] == 0 && shape[axis] > 1;
    (0..shape.len()).filter(repeats).fold(value, |value, axis| value.slice(axis, 0..1))
}
