//! Turns the bias of an attention's scores into its operand `mask`.

use std::collections::HashMap;

use stream_executor_sdk::ops::Map;

use crate::compiler::expression::{Expression, Term, TermId};
use crate::compiler::graph::{Graph, Instruction, Stage, Tensor};
use crate::compiler::lower::to_node;
use crate::compiler::passes::replace::Replacer;
use crate::compiler::trace::Trace;
use crate::{DType, Layout};

/// A longer expression is not worth writing out, and may not fit a `map`.
const MAX_STEPS: usize = 160;

pub(super) enum Mask {
    /// A tensor that the program has.
    Given(Tensor),
    Computed(Formula),
}

/// A bias that a helper has to compute.
pub(super) struct Formula {
    expression: Expression,
    inputs: Vec<Tensor>,
    /// The shape of the scores, with 1 for each axis that the bias is the same along.
    shape: Vec<usize>,
}

impl Mask {
    /// The mask that adds `bias` to scores of this shape, in an attention of `dtype`.
    pub fn of(
        trace: &mut Trace<'_, '_>,
        mut bias: TermId,
        shape: &[usize],
        dtype: DType,
    ) -> Option<Self> {
        // Exporters spell a boolean mask as a choice between two numbers, anew in each layer.
        let opened = trace.open(bias);
        if let Term::Select([condition, seen, hidden]) = trace.terms.get(opened)
            && let Some(seen) = trace.terms.number(seen)
            && let Some(hidden) = trace.terms.number(hidden)
        {
            let flags = trace.tensor(condition).filter(|it| it.view.dtype == DType::Bool);
            if let Some(flags) = flags.filter(|_| seen == 0.0 && hidden == f64::NEG_INFINITY) {
                return Some(Self::Given(flags.clone()));
            }
            // A narrower type may round the numbers, even to infinity.
            if !is_narrowed(trace, bias) {
                bias = opened;
            }
        }
        let is_usable = |tensor: &&Tensor| [dtype, DType::F32].contains(&tensor.view.dtype);
        match trace.tensor(bias).filter(is_usable) {
            Some(tensor) => Some(Self::Given(tensor.clone())),
            None => Formula::of(trace, bias, shape).map(Self::Computed),
        }
    }

    pub fn inputs(&self) -> &[Tensor] {
        match self {
            Self::Given(tensor) => std::slice::from_ref(tensor),
            Self::Computed(formula) => &formula.inputs,
        }
    }
}

/// Whether a term, or one that it is a cast of, is stored in 16 bits.
fn is_narrowed(trace: &mut Trace<'_, '_>, id: TermId) -> bool {
    [DType::F16, DType::Bf16].into_iter().any(|half| trace.tensor_of_type(id, half).is_some())
}

impl Formula {
    fn of(trace: &Trace<'_, '_>, bias: TermId, scores: &[usize]) -> Option<Self> {
        let mut inputs = Vec::new();
        let mut shape = vec![1; scores.len()];
        let mut expression = trace.terms.extract(bias, DType::F32, |id, term| {
            if let Term::Index(axis) = term {
                shape[axis] = scores[axis];
            }
            let Some(tensor) = trace.tensor(id) else { return term };
            for axis in (0..scores.len()).filter(|&axis| tensor.view.strides[axis] != 0) {
                shape[axis] = scores[axis];
            }
            inputs.push(tensor.clone());
            Term::Input(inputs.len() - 1)
        });
        for input in &mut inputs {
            input.view = Layout { shape: shape.clone(), ..input.view.clone() };
        }
        let types = inputs.iter().map(|input| input.view.dtype);
        expression.arithmetic = Map::arithmetic(types.chain([DType::F32]));
        (expression.size().steps <= MAX_STEPS).then_some(Self { expression, inputs, shape })
    }
}

/// The masks that helpers compute. Layers with the same formula share one.
#[derive(Default)]
pub(super) struct MaskHelpers(HashMap<FormulaKey, Tensor>);

#[derive(PartialEq, Eq, Hash)]
struct FormulaKey {
    terms: Vec<Term>,
    inputs: Vec<Tensor>,
    shape: Vec<usize>,
}

impl MaskHelpers {
    /// The operand for `mask`, with a helper in front of the instruction at `index` if it needs one.
    pub fn provide<'p>(
        &mut self,
        graph: &mut Graph<'p>,
        replacer: &mut Replacer<'_, 'p>,
        index: usize,
        mask: Mask,
    ) -> Option<Tensor> {
        let Formula { expression, inputs, shape } = match mask {
            Mask::Given(tensor) => return Some(tensor),
            Mask::Computed(formula) => formula,
        };
        let terms = expression.terms.iter().map(|(_, term)| term).collect();
        let key = FormulaKey { terms, inputs: inputs.clone(), shape: shape.clone() };
        if let Some(known) = self.0.get(&key) {
            return Some(known.clone());
        }
        let out = graph.add_result(DType::F32, shape);
        let result = out.tensor();
        let helps = graph.instructions[index].position();
        let helper = Instruction::helper(expression, inputs, out, helps, Stage::Execute);
        to_node(graph, &helper).ok()?;
        replacer.insert(index, helper);
        self.0.insert(key, result.clone());
        Some(result)
    }
}
