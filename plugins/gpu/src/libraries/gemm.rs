//! Shapes `gemm` into column-major, strided-batched calls.

use stream_executor_sdk::ops::{Gemm, Precision};
use stream_executor_sdk::{Algorithm, Axis, DType, Error, Result, coalesce};

use super::epilogue::Leftover;
use super::{Blas, Candidates, Epilogue, FUSED, WIDE, variant_of, without};
use crate::Call;
use crate::ffi::Handle;
use crate::kernels::Planner;
use crate::pipeline::Tensor;

/// Ends the name of an algorithm whose vendor call adds the bias, and leaves the activation.
const BIASED: &str = "+bias";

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

pub(super) fn algorithms(blas: &dyn Blas, op: &Gemm) -> Candidates {
    let mut candidates = Candidates::default();
    // Libraries disagree on whether an empty sum writes its result.
    if op.k == 0 {
        return candidates;
    }
    let list = |output, epilogue| blas.algorithms(op.a.dtype, output, epilogue).into_iter();
    let named = |suffix: &'static str| move |name: String| Algorithm::from(name + suffix);
    let epilogue = leftover(op).epilogue();
    let plain = Epilogue::default();
    if epilogue != plain && !op.a.dtype.is_complex() {
        candidates.add(true, list(op.out.dtype, epilogue).map(named(FUSED)));
    }

    // A vendor's call adds `c` before it rounds, so only a bias can come too late.
    if !(epilogue.bias && leftover(op).needs_wide_product()) {
        let is_ahead = epilogue == plain || blas.leads_with_a_second_pass();
        candidates.add(is_ahead, list(op.out.dtype, plain).map(Algorithm::from));
        return candidates;
    }
    if epilogue.activation.is_some() {
        let biased = list(op.out.dtype, Epilogue { bias: true, activation: None });
        candidates.add(blas.leads_with_a_second_pass(), biased.map(named(BIASED)));
    }
    // A wide product seldom beats a fused bias, so then only each library's first is timed.
    let can_fuse = !(candidates.ahead.is_empty() && candidates.behind.is_empty());
    let wide = list(DType::F32, plain).filter(|name| !can_fuse || variant_of(name).1 == 0);
    candidates.add(false, wide.map(named(WIDE)));
    candidates
}

/// With little to reuse, or little to do at all, tiles only add latency.
pub(super) fn is_thin(op: &Gemm) -> bool {
    let is_small = op.out.len() / op.n <= 2 || op.out.len().saturating_mul(op.k) <= 1 << 21;
    is_small && op.k > 0 && op.a.dtype.is_float()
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
    let (algorithm, is_biased) = without(algorithm, BIASED);
    let (algorithm, is_wide) = without(algorithm, WIDE);
    let mut leftover = leftover(op);
    let epilogue = if is_fused {
        leftover.fuse()?
    } else if is_biased {
        leftover.fuse_bias()?
    } else {
        Epilogue::default()
    };
    let product = if is_wide { leftover.target(planner) } else { Tensor::from(&op.out) };
    // The vendor reads `c` in the type that it writes.
    let c = op.c.as_ref().filter(|_| !is_wide);

    let rank = op.batch().len();
    let operands = [&op.a, &op.b, c.unwrap_or(&op.out), &op.out];
    let addend = c.map_or_else(|| product.clone(), Tensor::from);
    let tensors = [&Tensor::from(&op.a), &Tensor::from(&op.b), &addend, &product];
    let mut sides: [Sides; 4] =
        tensors.map(|o| [rank, rank + 1].map(|axis| (o.shape[axis], o.strides[axis])));
    let mut loops = coalesce(op.batch(), &tensors.map(|tensor| &tensor.strides[..rank]));
    fold_batch_into_rows(&mut loops, &mut sides);

    // A row-major result is the transpose of a column-major one, and (a·b)ᵀ is bᵀ·aᵀ. Only then
    // does the bias lie along the rows, where vendors want it.
    let flip = |[rows, columns]: Sides| [columns, rows];
    let is_flipped = is_fused || is_biased || leading(flip(sides[3])).is_some();
    let order = if is_flipped { [1, 0, 2, 3] } else { [0, 1, 2, 3] };
    let operands = order.map(|i| operands[i]);
    let tensors = order.map(|i| tensors[i]);
    let sides = order.map(|i| if is_flipped { flip(sides[i]) } else { sides[i] });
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

    let alignments: [usize; 4] = std::array::from_fn(|i| match tensors[i].is_scratch() {
        true => tensors[i].alignment(),
        false => operands[i].alignment,
    });
    let matrix = |i: usize| {
        let stored = leading(sides[i]).map(|leading| (false, leading));
        let stored =
            stored.or(leading(flip(sides[i])).filter(|_| i < 2).map(|leading| (true, leading)));
        let (transposed, leading) = stored.ok_or_else(|| operands[i].needs_staging())?;
        let steps = loops.iter().map(|axis| axis.strides[i] * tensors[i].dtype.size());
        let alignment = 1 << steps.fold(alignments[i], |bits, step| bits | step).trailing_zeros();
        Ok::<_, Error>(Matrix { transposed, leading, batch_stride: batch.strides[i], alignment })
    };
    let out = matrix(3)?;
    // A `c` that the vendor cannot read is added afterwards, which is cheaper than a copy of it.
    // That is too late once the product has been rounded or activated.
    let is_too_late = is_fused || leftover.needs_wide_product();
    let takes_c = c.is_some() && (matrix(2).is_ok() || is_too_late);
    if takes_c && !is_flipped && matrix(2).is_err() {
        // A staged `c` is row-major, so it can only be read beside a row-major `out`.
        return Err(op.out.needs_staging());
    }
    let call = GemmCall {
        m: sides[3][0].0,
        n: sides[3][1].0,
        k: op.k,
        batch: batch.size,
        a: matrix(0)?,
        b: matrix(1)?,
        c: if takes_c { matrix(2)? } else { out },
        out,
        alpha: op.alpha,
        beta: leftover.addend.take_if(|_| takes_c).map_or(0.0, |(_, beta)| beta),
        input: op.a.dtype,
        output: product.dtype,
        precision: op.precision,
        epilogue,
    };

    let sources = [0, 1, if takes_c { 2 } else { 3 }, 3];
    let batches = Batches::new(
        |call| blas.gemm(call, algorithm),
        &call,
        &loops,
        &batch,
        sources.map(|i| (i, tensors[i])),
    )?;
    let [a, b, c, out] = sources.map(|i| Some(tensors[i]));
    let bias = op.bias.as_ref().filter(|_| call.epilogue.bias).map(Tensor::from);
    planner.pipeline.push(Box::new(batches), [a, b, c, out, bias.as_ref()]);
    leftover.finish(planner, &product)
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
    /// `sources` gives each matrix's place in the strides of the loops, and its tensor.
    fn new(
        prepare: impl Fn(&GemmCall) -> Result<Box<dyn Call>>,
        call: &GemmCall,
        outer: &[Axis],
        batch: &Axis,
        sources: [(usize, &Tensor); 4],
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
