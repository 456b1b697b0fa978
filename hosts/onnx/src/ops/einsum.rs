//! `Einsum`, as a batched matrix product for each further operand.

use stream_executor::{Layout, Value};

use super::layout::{check_rank, elements};
use super::matmul::matmul;
use super::{Floats, Lowered, Op, op};
use crate::error::{Checked, invalid, quoted, require};
use crate::import::Node;

pub(super) const OPS: &[Op] =
    &[op("Einsum", einsum).attributes(&["equation"]).floats(Floats::Narrow)];

/// The most operands of one equation.
const MAX_OPERANDS: usize = 64;

/// The name of an axis. Those that an ellipsis stands for sort first, from the outermost.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// Counts from the ellipsis's last axis, which is -1.
    Broadcast(isize),
    Letter(char),
}

/// The labels of a term whose ellipsis, if it has one, stands for `hidden(letters)` axes.
fn labels(term: &str, hidden: impl FnOnce(usize) -> usize) -> Checked<Vec<Label>> {
    let (before, after) = term.split_once("...").unwrap_or((term, ""));
    let is_letters = |text: &str| text.chars().all(|c| c.is_ascii_alphabetic());
    require!(is_letters(before) && is_letters(after), "its equation has the term {}", quoted(term));
    let hidden = if term.contains("...") { hidden(before.len() + after.len()) } else { 0 };
    check_rank(before.len() + hidden + after.len())?;
    let broadcast = (-(hidden as isize)..0).map(Label::Broadcast);
    Ok(before
        .chars()
        .map(Label::Letter)
        .chain(broadcast)
        .chain(after.chars().map(Label::Letter))
        .collect())
}

/// A value with a different label for each axis.
struct Operand<'p> {
    value: Value<'p>,
    labels: Vec<Label>,
}

impl<'p> Operand<'p> {
    /// Takes the diagonal along the axes that share a label.
    fn new(value: Value<'p>, given: &[Label]) -> Checked<Self> {
        let layout = value.layout();
        require!(
            given.len() == layout.rank(),
            "its equation does not fit the shape {:?}",
            layout.shape
        );
        let mut labels = Vec::new();
        let mut diagonal = Layout::dense(layout.dtype, []).at(layout.offset);
        for (&label, (size, stride)) in given.iter().zip(layout.axes()) {
            if let Some(axis) = labels.iter().position(|&known| known == label) {
                require!(diagonal.shape[axis] == size, "it takes a diagonal of {:?}", layout.shape);
                diagonal.strides[axis] += stride;
            } else {
                labels.push(label);
                diagonal.shape.push(size);
                diagonal.strides.push(stride);
            }
        }
        Ok(Self { value: value.view(diagonal), labels })
    }

    fn size(&self, label: Label) -> usize {
        self.labels
            .iter()
            .zip(self.value.shape())
            .find(|(known, _)| **known == label)
            .map_or(1, |(_, size)| size)
    }

    /// Sums over the axes whose label is not `needed`.
    fn keep(self, needed: impl Fn(&Label) -> bool) -> Self {
        let summed: Vec<_> =
            (0..self.labels.len()).filter(|&axis| !needed(&self.labels[axis])).collect();
        if summed.is_empty() {
            return self;
        }
        Self {
            value: self.value.sum(summed),
            labels: self.labels.into_iter().filter(needed).collect(),
        }
    }

    /// Its view with the axes in the order of `labels`, which are the ones that it has.
    fn arranged(&self, labels: &[Label]) -> Value<'p> {
        let axis = |label| self.labels.iter().position(|known| known == label);
        self.value.permute(labels.iter().filter_map(axis).collect::<Vec<_>>())
    }

    /// The product with `other`, summed over the labels that both have and that are not `needed`.
    fn contract(self, other: Self, needed: impl Fn(&Label) -> bool) -> Checked<Self> {
        let only = |own: &Self, rest: &Self| -> Vec<_> {
            own.labels.iter().copied().filter(|label| !rest.labels.contains(label)).collect()
        };
        let rows = only(&self, &other);
        let columns = only(&other, &self);
        let shared = self.labels.iter().copied().filter(|label| other.labels.contains(label));
        let (batch, summed): (Vec<_>, Vec<_>) = shared.partition(needed);
        let labels = [&batch[..], &rows, &columns].concat();
        check_rank(labels.len().max(batch.len() + 2))?;

        // An axis of length 1 broadcasts.
        let sizes = |labels: &[Label]| -> Vec<_> {
            labels
                .iter()
                .map(
                    |&label| {
                        if self.size(label) == 1 { other.size(label) } else { self.size(label) }
                    },
                )
                .collect()
        };
        let matrices = |operand: &Self, outer: &[Label], inner: &[Label]| {
            let order = [&batch[..], outer, inner].concat();
            let shape =
                [sizes(&batch), vec![elements(&sizes(outer)), elements(&sizes(inner))]].concat();
            operand.arranged(&order).broadcast(sizes(&order)).reshape(shape)
        };
        let product = matmul(matrices(&self, &rows, &summed), matrices(&other, &summed, &columns))?;
        Ok(Self { value: product.reshape(sizes(&labels)), labels })
    }
}

fn einsum<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let equation = node.text("equation", "")?.replace(' ', "");
    let (left, right) =
        equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
    let count = node.input_count();
    require!(
        left.split(',').count() == count && count <= MAX_OPERANDS,
        "its equation does not fit {count} inputs"
    );

    let mut operands = Vec::new();
    let mut all = Vec::new();
    for (input, term) in left.split(',').enumerate() {
        let value = node.input(input)?;
        let labels = labels(term, |letters| value.rank().saturating_sub(letters))?;
        operands.push(Operand::new(value, &labels)?);
        all.extend(labels);
    }
    all.sort_unstable();
    let is_kept = |run: &&[Label]| run.len() == 1 || matches!(run[0], Label::Broadcast(_));
    let implied: Vec<_> = all.chunk_by(PartialEq::eq).filter(is_kept).map(|run| run[0]).collect();
    let hidden = implied.iter().filter(|label| matches!(label, Label::Broadcast(_))).count();
    let wanted = right.map_or(Ok(implied), |term| labels(term, |_| hidden))?;

    operands.reverse();
    let Some(mut result) = operands.pop() else { invalid!("it has no input") };
    while let Some(next) = operands.pop() {
        let is_needed = |label: &Label| {
            wanted.contains(label) || operands.iter().any(|it| it.labels.contains(label))
        };
        let left = result.keep(|label| is_needed(label) || next.labels.contains(label));
        let right = next.keep(|label| is_needed(label) || left.labels.contains(label));
        result = left.contract(right, is_needed)?;
    }
    let result = result.keep(|label| wanted.contains(label));
    require!(
        result.labels.len() == wanted.len(),
        "its equation has a result that its inputs do not give"
    );
    Ok(result.arranged(&wanted).into())
}
