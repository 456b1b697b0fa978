//! Tensors as batches of matrices, and how many of their elements can be moved at once.

use stream_executor_sdk::coalesce;

use crate::kernels::Source;
use crate::pipeline::Tensor;

/// The widest load or store.
const VECTOR_BYTES: usize = 16;

/// Some axes of a tensor that count as one, the slowest first.
#[derive(Clone, Debug, Default)]
pub(super) struct Axes {
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

impl Axes {
    pub fn one(size: usize, stride: usize) -> Self {
        Self { shape: vec![size], strides: vec![stride] }
    }

    /// The axes of `tensor` with these numbers.
    pub fn of(tensor: &Tensor, axes: impl IntoIterator<Item = usize>) -> Self {
        let each = axes.into_iter().map(|axis| (tensor.shape[axis], tensor.strides[axis]));
        let (shape, strides) = each.unzip();
        Self { shape, strides }
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// How many neighbours along these axes are one aligned vector of `tensor`, wherever it starts
    /// along the `others`.
    pub fn vector_width(&self, tensor: &Tensor, others: &[&Self]) -> usize {
        let mut loops = coalesce(&self.shape, &[&self.strides]);
        let Some(inner) = loops.pop().filter(|inner| inner.strides[0] == 1) else { return 1 };
        let other_loops = others.iter().flat_map(|axes| coalesce(&axes.shape, &[&axes.strides]));
        let strides = loops.into_iter().chain(other_loops).map(|axis| axis.strides[0]);
        let widest = tensor.alignment().min(VECTOR_BYTES) / tensor.dtype.size();
        // The largest power of two that divides them all.
        1 << strides.fold(widest.max(1) | inner.size, |bits, stride| bits | stride).trailing_zeros()
    }

    /// The distance between neighbours, if there are any.
    fn step(&self) -> Option<usize> {
        coalesce(&self.shape, &[&self.strides]).pop().map(|inner| inner.strides[0])
    }
}

/// A tensor as a batch of matrices.
#[derive(Clone, Debug)]
pub(super) struct Matrices {
    pub tensor: Tensor,
    pub batch: Axes,
    pub rows: Axes,
    pub columns: Axes,
    /// Whether `batch`, `rows` and `columns` say where each element is. Otherwise `conv.cu` locates
    /// the elements, and the axes only say which are neighbours.
    pub is_strided: bool,
}

impl Matrices {
    pub fn strided(tensor: &Tensor, batch: Axes, rows: Axes, columns: Axes) -> Self {
        Self { tensor: tensor.clone(), batch, rows, columns, is_strided: true }
    }

    /// Matrices that `conv.cu` locates, whose columns end in `run` elements of the tensor's last
    /// axis.
    pub fn gathered(tensor: &Tensor, run: usize) -> Self {
        let last = tensor.rank() - 1;
        Self {
            tensor: tensor.clone(),
            batch: Axes::of(tensor, 0..last),
            rows: Axes::default(),
            columns: Axes::one(run, tensor.strides[last]),
            is_strided: false,
        }
    }

    pub fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, ..self }
    }

    /// Whether neighbouring columns are closer in memory than neighbouring rows.
    pub fn is_row_major(&self) -> bool {
        let distance = |axes: &Axes| axes.step().filter(|&step| step > 0).unwrap_or(usize::MAX);
        distance(&self.columns) <= distance(&self.rows)
    }

    /// How many neighbours in a row are one aligned vector.
    pub fn row_vector(&self) -> usize {
        self.columns.vector_width(&self.tensor, &[&self.batch, &self.rows])
    }

    /// How many neighbours are one aligned vector, along the direction that [`Self::is_row_major`]
    /// gives.
    pub fn vector(&self) -> usize {
        if self.is_row_major() { self.row_vector() } else { self.clone().transposed().row_vector() }
    }

    /// Adds the matrices to a kernel as the parameter `name`. Strided ones also get the function
    /// `{name}_location(batch, row, column)`.
    pub fn define_in(&self, source: &mut Source, name: &str) {
        source.tensor(name, &self.tensor);
        if !self.is_strided {
            return;
        }
        for (index, axes) in
            [("batch", &self.batch), ("row", &self.rows), ("column", &self.columns)]
        {
            source.offsets(&format!("{name}_{index}_at"), &axes.shape, &axes.strides);
        }
        source.declare(format_args!(
            "static SE_DEVICE Location<Index> {name}_location(Index batch, Index row, Index column) {{ \
             return {{{name}_batch_at(batch) + {name}_row_at(row) + {name}_column_at(column), true}}; }}"
        ));
    }
}
