//! Finds the queries, keys and values behind the scales, copies and repeats that precede the
//! products of an attention.

use stream_executor_sdk::expr::Binary;

use crate::DType;
use crate::compiler::expression::{Term, TermId};
use crate::compiler::graph::Tensor;
use crate::compiler::trace::Trace;
use crate::compiler::views::{has_dense_rows, reshape, select_axes};

/// The most steps that are looked through ahead of one operand.
const MAX_STEPS: usize = 8;

/// Each tensor is `[batch, heads, positions, width]`.
pub(super) struct Operands {
    pub queries: Tensor,
    pub keys: Tensor,
    pub values: Tensor,
    /// What the product of the queries and the keys is to be multiplied by.
    pub scale: f64,
}

/// A tensor, and the number that it is to be multiplied by.
struct Scaled {
    tensor: Tensor,
    factor: f64,
}

impl Operands {
    /// The earliest tensors of `dtype` that give the same attention.
    pub fn simplified(self, trace: &mut Trace<'_, '_>, dtype: DType) -> Option<Self> {
        let mut finder = SourceFinder { trace, dtype };
        let queries = finder.source(self.queries, true)?;
        let mut keys = finder.source(self.keys, true)?;
        let mut values = finder.source(self.values, false)?;
        if let Some(repeats) = finder.repeats(&values.tensor)
            && let Some(shared_keys) = finder.unrepeated(&keys.tensor, repeats, true)
            && let Some(shared_values) = finder.unrepeated(&values.tensor, repeats, false)
        {
            keys = Scaled { factor: keys.factor * shared_keys.factor, ..shared_keys };
            values = shared_values;
        }
        Some(Self {
            scale: self.scale * queries.factor * keys.factor,
            queries: queries.tensor,
            keys: keys.tensor,
            values: values.tensor,
        })
    }
}

struct SourceFinder<'t, 'g, 'p> {
    trace: &'t mut Trace<'g, 'p>,
    dtype: DType,
}

impl SourceFinder<'_, '_, '_> {
    /// The earliest tensor with dense rows that `tensor` is a copy of, or if `may_scale` a
    /// multiple of. Without one it is `tensor` itself.
    fn source(&mut self, tensor: Tensor, may_scale: bool) -> Option<Scaled> {
        let mut id = self.trace.input(tensor.value, tensor.view.clone())?;
        let mut best = Scaled { tensor, factor: 1.0 };
        let mut factor = 1.0;
        for _ in 0..MAX_STEPS {
            if let Some(source) = self.trace.cast_source(id) {
                id = source;
            } else if may_scale && let Some(multiple) = self.multiple(id) {
                id = multiple.of;
                factor *= multiple.factor;
            } else {
                break;
            }
            let Some(tensor) = self.trace.tensor(id) else { continue };
            if tensor.view.dtype == self.dtype && has_dense_rows(&tensor.view) {
                best = Scaled { tensor: tensor.clone(), factor };
            }
        }
        Some(best)
    }

    fn multiple(&mut self, id: TermId) -> Option<Multiple> {
        let Term::Binary(operator, [a, b]) = self.trace.operation(id) else { return None };
        match (operator, self.trace.terms.number(a), self.trace.terms.number(b)) {
            (Binary::Multiply, Some(factor), None) => Some(Multiple { of: b, factor }),
            (Binary::Multiply, None, Some(factor)) => Some(Multiple { of: a, factor }),
            (Binary::Divide, None, Some(divisor)) => {
                Some(Multiple { of: a, factor: 1.0 / divisor })
            }
            _ => None,
        }
    }

    /// How many heads in a row seem to have the same values, if several do.
    fn repeats(&mut self, values: &Tensor) -> Option<usize> {
        let heads = values.view.shape[1];
        if values.view.strides[1] == 0 {
            return (heads > 1).then_some(heads);
        }
        let id = self.trace.input(values.value, values.view.clone())?;
        let copy = self.trace.writer(id).filter(|writer| writer.is_op("map"))?;
        let source = copy.reads().next()?.view.broadcast(&copy.edge("out")?.view.shape)?;
        let (repeats, _) = source.axes().find(|&(size, stride)| size > 1 && stride == 0)?;
        heads.is_multiple_of(repeats).then_some(repeats)
    }

    /// One head for each `repeats` heads of `tensor`, if those are all the same.
    fn unrepeated(&mut self, tensor: &Tensor, repeats: usize, may_scale: bool) -> Option<Scaled> {
        let [batch, heads, positions, width] = tensor.view.shape[..] else { return None };
        let view = reshape(&tensor.view, &[batch, heads / repeats, repeats, positions, width])?;
        let mut source = self.source(Tensor { value: tensor.value, view }, may_scale)?;
        let is_repeated = source.tensor.view.strides[2] == 0;
        source.tensor.view = select_axes(&source.tensor.view, &[0, 1, 3, 4]);
        is_repeated.then_some(source)
    }
}

/// A term times a number.
struct Multiple {
    of: TermId,
    factor: f64,
}
