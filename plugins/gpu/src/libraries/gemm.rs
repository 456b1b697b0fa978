//! Shapes `gemm` into column-major, strided-batched calls.

use stream_executor_sdk::ops::{Gemm, Precision};
use stream_executor_sdk::{Algorithm, Axis, DType, Error, Operand, Result, coalesce};

use super::epilogue::Leftover;
use super::{Blas, DOTS, Epilogue, FUSED, without};
use crate::Call;
use crate::ffi::Handle;
use crate::kernels::Planner;
use crate::pipeline::Tensor;

/// Some kernels give each matrix of a batch a step along a grid axis that ends at 65535. Cutting at
/// a power of two keeps every piece aligned.
const MOST_IN_BATCH: usize = 1 << 15;
/// Past this many launches for one op, the portable kernel's single launch wins.
const MOST_CALLS: usize = 4096;

/// A batch of column-major matrices.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    /// Whether the product uses the transpose of what is stored.
    pub transposed: bool,
    /// The distance between stored columns.
    pub leading: usize,
    /// The distance between matrices, which may be 0 for an input.
    pub batch_stride: usize,
    /// Of the pointer, in bytes.
    pub alignment: usize,
}

/// `out = epilogue(alpha · a·b + beta · c)`, with `a` of `m × k`. No size is 0.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names are those of BLAS")]
pub struct GemmCall {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub batch: usize,
    pub a: Matrix,
    pub b: Matrix,
    /// Never transposed. With a `beta` of 0 it is `out`, and must not be read.
    pub c: Matrix,
    /// Never transposed.
    pub out: Matrix,
    pub alpha: f64,
    pub beta: f64,
    /// The type of `a` and `b`.
    pub input: DType,
    /// The type of the others.
    pub output: DType,
    pub precision: Precision,
    /// Its bias has an element for each row.
    pub epilogue: Epilogue,
}

impl GemmCall {
    /// `alpha` and `beta` in the type that the product is summed in. Each is complex, so its start
    /// is also the real number.
    pub fn scalars(&self) -> [[u64; 2]; 2] {
        [self.alpha, self.beta].map(|value| match self.input.real() {
            DType::F64 => [value.to_bits(), 0],
            _ => [(value as f32).to_bits().into(), 0],
        })
    }
}

fn leftover(op: &Gemm) -> Leftover<'_> {
    Leftover {
        out: &op.out,
        addend: op.c.as_ref().map(|c| (c, op.beta)),
        bias: op.bias.as_ref(),
        activation: op.activation,
    }
}

pub(super) fn algorithms(blas: &dyn Blas, op: &Gemm) -> Vec<Algorithm> {
    // Libraries disagree on whether an empty sum writes its result.
    if op.k == 0 {
        return Vec::new();
    }
    let (epilogue, plain) = (leftover(op).epilogue(), Epilogue::default());
    let list = |epilogue| blas.algorithms(op.a.dtype, op.out.dtype, epilogue);
    let fused =
        if epilogue == plain || op.a.dtype.is_complex() { Vec::new() } else { list(epilogue) };
    // With little to reuse, or little to do at all, a vendor's tiles only add latency.
    let is_thin = op.out.len() / op.n <= 2 || op.out.len().saturating_mul(op.k) <= 1 << 21;
    let dots = (is_thin && op.a.dtype.is_float()).then(|| DOTS.to_owned());
    let names = fused.into_iter().map(|name| name + FUSED).chain(list(plain)).chain(dots);
    names.map(Algorithm::from).collect()
}

pub(super) fn portable(planner: &mut Planner<'_>, op: &Gemm) -> Result<()> {
    let leftover = leftover(op);
    let product = leftover.target(planner);
    planner.matrix_product(op, &product)?;
    leftover.finish(planner, &product)
}

/// Lengths and strides, of the rows and then the columns.
type Sides = [(usize, usize); 2];

/// The leading dimension, if the matrix is column-major.
fn leading([(rows, row_step), (columns, column_step)]: Sides) -> Option<usize> {
    let leading = if columns == 1 { rows } else { column_step };
    ((rows == 1 || row_step == 1) && leading >= rows).then_some(leading)
}

pub(super) fn plan(
    planner: &mut Planner<'_>,
    blas: &dyn Blas,
    op: &Gemm,
    algorithm: &str,
) -> Result<()> {
    let (algorithm, is_fused) = without(algorithm, FUSED);
    let (rank, operands) =
        (op.batch().len(), [&op.a, &op.b, op.c.as_ref().unwrap_or(&op.out), &op.out]);
    let mut sides: [Sides; 4] =
        operands.map(|o| [rank, rank + 1].map(|axis| (o.shape[axis], o.strides[axis])));
    let mut loops = coalesce(op.batch(), &operands.map(|operand| &operand.strides[..rank]));
    fold_batch_into_rows(&mut loops, &mut sides);

    // A row-major result is the transpose of a column-major one, and (a·b)ᵀ is bᵀ·aᵀ. Only then
    // does the bias lie along the rows, where vendors want it.
    let flip = |[rows, columns]: Sides| [columns, rows];
    let is_flipped = is_fused || leading(flip(sides[3])).is_some();
    let order = if is_flipped { [1, 0, 2, 3] } else { [0, 1, 2, 3] };
    let (operands, sides) = (
        order.map(|i| operands[i]),
        order.map(|i| if is_flipped { flip(sides[i]) } else { sides[i] }),
    );
    loops.iter_mut().for_each(|axis| axis.strides = order.map(|i| axis.strides[i]).to_vec());
    loops.sort_by_key(|axis| axis.size);
    let batch = loops.pop().unwrap_or(Axis { size: 1, strides: vec![0; 4] });
    if loops
        .iter()
        .fold(batch.size.div_ceil(MOST_IN_BATCH), |calls, axis| calls.saturating_mul(axis.size))
        > MOST_CALLS
    {
        return Err(Error::Unsupported("the batch would take too many calls".to_owned()));
    }

    let matrix = |i: usize| {
        let stored = leading(sides[i]).map(|leading| (false, leading));
        let stored =
            stored.or(leading(flip(sides[i])).filter(|_| i < 2).map(|leading| (true, leading)));
        let (transposed, leading) = stored.ok_or_else(|| operands[i].needs_staging())?;
        let steps = loops.iter().map(|axis| axis.strides[i] * operands[i].dtype.size());
        let alignment =
            1 << steps.fold(operands[i].alignment, |bits, step| bits | step).trailing_zeros();
        Ok::<_, Error>(Matrix { transposed, leading, batch_stride: batch.strides[i], alignment })
    };
    let mut leftover = leftover(op);
    let (out, c) = (matrix(3)?, matrix(2));
    // A `c` that the vendor cannot read is added afterwards, which is cheaper than a copy of it.
    let takes_c = op.c.is_some() && (c.is_ok() || is_fused);
    let call = GemmCall {
        m: sides[3][0].0,
        n: sides[3][1].0,
        k: op.k,
        batch: batch.size,
        a: matrix(0)?,
        b: matrix(1)?,
        c: if takes_c { c? } else { out },
        out,
        alpha: op.alpha,
        beta: leftover.addend.take_if(|_| takes_c).map_or(0.0, |(_, beta)| beta),
        input: op.a.dtype,
        output: op.out.dtype,
        precision: op.precision,
        epilogue: if is_fused { leftover.fuse()? } else { Epilogue::default() },
    };

    let sources = [0, 1, if takes_c { 2 } else { 3 }, 3];
    let batches = Batches::new(
        |call| blas.gemm(call, algorithm),
        &call,
        &loops,
        &batch,
        sources.map(|i| (i, operands[i])),
    )?;
    let [a, b, c, out] = sources.map(|i| Tensor::from(operands[i]));
    let bias = op.bias.as_ref().filter(|_| call.epilogue.bias).map(Tensor::from);
    planner
        .pipeline
        .push(Box::new(batches), [Some(&a), Some(&b), Some(&c), Some(&out), bias.as_ref()]);
    leftover.finish(planner, &out)
}

/// Matrices that share `b` and lie one under another are one taller matrix.
fn fold_batch_into_rows(loops: &mut Vec<Axis>, sides: &mut [Sides; 4]) {
    let rows = sides[0][0].0;
    let stacks = |axis: &mut Axis| {
        let follows = |i: usize| rows == 1 || axis.strides[i] == rows * sides[i][0].1;
        axis.size > 1 && axis.strides[1] == 0 && [0, 2, 3].into_iter().all(follows)
    };
    if let Some(axis) = loops.pop_if(stacks) {
        for i in [0, 2, 3] {
            sides[i][0] =
                (rows * axis.size, if rows == 1 { axis.strides[i] } else { sides[i][0].1 });
        }
    }
}

/// The calls that cover a batch that is not one short, evenly spaced run.
struct Batches {
    /// For a full piece, and for the rest.
    calls: Vec<Box<dyn Call>>,
    /// Which call, and the offset in bytes of each matrix.
    launches: Vec<(usize, [usize; 4])>,
}

impl Batches {
    /// `sources` gives each matrix's place in the strides of the loops, and its operand.
    fn new(
        prepare: impl Fn(&GemmCall) -> Result<Box<dyn Call>>,
        call: &GemmCall,
        outer: &[Axis],
        batch: &Axis,
        sources: [(usize, &Operand); 4],
    ) -> Result<Self> {
        let advance = |offsets: [usize; 4], axis: &Axis, steps: usize| {
            std::array::from_fn(|i| {
                offsets[i] + steps * axis.strides[sources[i].0] * sources[i].1.dtype.size()
            })
        };
        let starts = outer.iter().fold(vec![[0; 4]], |starts, axis| {
            starts
                .iter()
                .flat_map(|&start| (0..axis.size).map(move |step| advance(start, axis, step)))
                .collect()
        });
        let (mut calls, mut launches, mut last_size) = (Vec::new(), Vec::new(), 0);
        for first in (0..batch.size).step_by(MOST_IN_BATCH) {
            let size = MOST_IN_BATCH.min(batch.size - first);
            if std::mem::replace(&mut last_size, size) != size {
                calls.push(prepare(&GemmCall { batch: size, ..*call })?);
            }
            launches.extend(
                starts.iter().map(|&start| (calls.len() - 1, advance(start, batch, first))),
            );
        }
        Ok(Self { calls, launches })
    }
}

impl Call for Batches {
    fn workspace_bytes(&self) -> usize {
        self.calls.iter().map(|call| call.workspace_bytes()).max().unwrap_or(0)
    }

    fn is_reproducible(&self) -> bool {
        self.calls.iter().all(|call| call.is_reproducible())
    }

    unsafe fn enqueue(&self, stream: Handle, pointers: &[Handle], workspace: Handle) -> Result<()> {
        self.launches.iter().try_for_each(|(call, offsets)| {
            let moved: [_; 5] = std::array::from_fn(|i| {
                pointers[i].wrapping_byte_add(*offsets.get(i).unwrap_or(&0))
            });
            // SAFETY: the caller's promise, and each piece lies within the whole batch.
            unsafe { self.calls[*call].enqueue(stream, &moved, workspace) }
        })
    }
}
