//! Shapes `gemm` into column-major, strided-batched calls.

use stream_executor_sdk::ops::{Gemm, Precision};
use stream_executor_sdk::{Algorithm, Axis, DType, Error, Operand, Result, coalesce};

use super::epilogue::{Addend, UnfusedEpilogue};
use super::{Blas, Candidates, Epilogue, FUSED, WIDE, strip_suffix, variant_of};
use crate::Call;
use crate::ffi::Handle;
use crate::kernels::Planner;
use crate::pipeline::Tensor;

/// Ends the name of an algorithm whose vendor call adds the bias, and leaves the activation.
const BIASED: &str = "+bias";

/// Some kernels give each matrix of a batch a step along a grid axis that ends at 65535. Cutting at
/// a power of two keeps every piece aligned.
const MAX_BATCH: usize = 1 << 15;
/// Past this many launches for one op, the portable kernel's single launch wins.
const MAX_CALLS: usize = 4096;

/// A batch of column-major matrices.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    /// Whether the product uses the transpose of what is stored.
    pub transposed: bool,
    /// The distance between stored columns.
    pub leading: usize,
    /// The distance between matrices, which may be 0 for an input.
    pub batch_stride: usize,
    /// The alignment of the pointer, in bytes.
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
    /// The type of `c`, `out` and the bias.
    pub output: DType,
    pub precision: Precision,
    /// What the call applies to the product. The bias has an element for each row.
    pub epilogue: Epilogue,
}

impl GemmCall {
    /// `alpha` and `beta` in the type that the product is summed in.
    pub fn scalars(&self) -> Result<Scalars> {
        let bits: fn(f64) -> u64 = match self.input {
            DType::F16 | DType::Bf16 | DType::F32 | DType::C64 => {
                |value| (value as f32).to_bits().into()
            }
            DType::F64 | DType::C128 => f64::to_bits,
            other => return Err(Error::Unsupported(format!("vendors' products take no {other}"))),
        };
        Ok(Scalars { alpha: [bits(self.alpha), 0], beta: [bits(self.beta), 0] })
    }
}

/// The factors of a product, as a vendor's library reads them through a pointer. Each is a complex
/// number with no imaginary part, so it can also be read as a real one.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names are those of BLAS")]
pub struct Scalars {
    pub alpha: [u64; 2],
    pub beta: [u64; 2],
}

fn unfused_epilogue(op: &Gemm) -> UnfusedEpilogue<'_> {
    UnfusedEpilogue {
        out: &op.out,
        addend: op.c.as_ref().map(|operand| Addend { operand, factor: op.beta }),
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
    let epilogue = unfused_epilogue(op).epilogue();
    let plain = Epilogue::default();
    if epilogue != plain && !op.a.dtype.is_complex() {
        candidates.add(true, list(op.out.dtype, epilogue).map(named(FUSED)));
    }

    // A vendor's call adds `c` before it rounds, so only a bias can come too late.
    if !(epilogue.bias && unfused_epilogue(op).needs_wide_product()) {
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
    let wide = list(DType::F32, plain).filter(|name| !can_fuse || variant_of(name).index == 0);
    candidates.add(false, wide.map(named(WIDE)));
    candidates
}

/// Whether a product has so few rows, or so little work, that tiles would only add latency.
pub(super) fn is_thin(op: &Gemm) -> bool {
    let is_small = op.out.len() / op.n <= 2 || op.out.len().saturating_mul(op.k) <= 1 << 21;
    is_small && op.k > 0 && op.a.dtype.is_float()
}

pub(super) fn portable(planner: &mut Planner<'_>, op: &Gemm) -> Result<()> {
    let unfused = unfused_epilogue(op);
    let product = unfused.target(planner);
    planner.matrix_product(op, &product)?;
    unfused.finish(planner, &product)
}

/// The rows or the columns of a matrix.
#[derive(Clone, Copy)]
struct Side {
    length: usize,
    stride: usize,
}

/// One of a product's four batches of matrices.
#[derive(Clone, Copy)]
struct View<'a> {
    /// What the host is asked to stage if the vendor cannot take the layout.
    operand: &'a Operand,
    /// The operand's memory, or the scratch memory that stands in for it.
    tensor: &'a Tensor,
    /// Which of a batch axis's strides is this view's.
    place: usize,
    rows: Side,
    columns: Side,
}

impl<'a> View<'a> {
    fn new(operand: &'a Operand, tensor: &'a Tensor, place: usize) -> Self {
        let side = |axis: usize| Side { length: tensor.shape[axis], stride: tensor.strides[axis] };
        let rank = tensor.shape.len();
        Self { operand, tensor, place, rows: side(rank - 2), columns: side(rank - 1) }
    }

    fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, ..self }
    }

    /// The leading dimension, if the matrices are column-major.
    fn leading(&self) -> Option<usize> {
        let Self { rows, columns, .. } = self;
        let leading = if columns.length == 1 { rows.length } else { columns.stride };
        let are_columns_dense = rows.length == 1 || rows.stride == 1;
        (are_columns_dense && leading >= rows.length).then_some(leading)
    }

    fn stride_along(&self, axis: &Axis) -> usize {
        axis.strides[self.place]
    }

    fn bytes_along(&self, axis: &Axis) -> usize {
        self.stride_along(axis) * self.tensor.dtype.size()
    }

    /// Whether each matrix along `axis` starts where one more row of the one before it would.
    fn is_stacked_along(&self, axis: &Axis) -> bool {
        self.rows.length == 1 || self.stride_along(axis) == self.rows.length * self.rows.stride
    }

    /// Makes one taller matrix of those that are stacked along `axis`.
    fn stack(&mut self, axis: &Axis) {
        if self.rows.length == 1 {
            self.rows.stride = self.stride_along(axis);
        }
        self.rows.length *= axis.size;
    }

    /// This view as a vendor takes `c` or `out`, which have to be column-major.
    fn as_column_major(&self, loops: &Loops) -> Result<Matrix> {
        let leading = self.leading().ok_or_else(|| self.operand.needs_staging())?;
        let mut offset_bits =
            if self.tensor.is_scratch() { self.tensor.alignment() } else { self.operand.alignment };
        for axis in &loops.outer {
            offset_bits |= self.bytes_along(axis);
        }
        Ok(Matrix {
            transposed: false,
            leading,
            batch_stride: self.stride_along(&loops.batch),
            alignment: 1 << offset_bits.trailing_zeros(),
        })
    }

    /// This view as a vendor takes `a` or `b`, which may be row-major or column-major.
    fn as_factor(&self, loops: &Loops) -> Result<Matrix> {
        if self.leading().is_some() {
            return self.as_column_major(loops);
        }
        Ok(Matrix { transposed: true, ..self.transposed().as_column_major(loops)? })
    }
}

/// The matrices of `out = a·b + c`.
#[derive(Clone, Copy)]
struct Views<'a> {
    a: View<'a>,
    b: View<'a>,
    c: View<'a>,
    out: View<'a>,
}

impl<'a> Views<'a> {
    /// The views in the order of a vendor's arguments.
    fn to_array(self) -> [View<'a>; 4] {
        [self.a, self.b, self.c, self.out]
    }

    /// The same product with its result transposed: (a·b)ᵀ is bᵀ·aᵀ.
    fn transposed(self) -> Self {
        Self {
            a: self.b.transposed(),
            b: self.a.transposed(),
            c: self.c.transposed(),
            out: self.out.transposed(),
        }
    }

    /// Matrices that share `b` and lie one under another are one taller matrix.
    fn fold_batch_into_rows(&mut self, axes: &mut Vec<Axis>) {
        let can_fold = |axis: &mut Axis| {
            let is_stacked = [self.a, self.c, self.out].iter().all(|it| it.is_stacked_along(axis));
            axis.size > 1 && self.b.stride_along(axis) == 0 && is_stacked
        };
        if let Some(axis) = axes.pop_if(can_fold) {
            self.a.stack(&axis);
            self.c.stack(&axis);
            self.out.stack(&axis);
        }
    }
}

/// The batch axes of a product.
struct Loops {
    /// The longest batch axis, which the vendor's call covers.
    batch: Axis,
    /// The other batch axes, which take a call for each step.
    outer: Vec<Axis>,
}

impl Loops {
    fn new(mut axes: Vec<Axis>) -> Result<Self> {
        axes.sort_by_key(|axis| axis.size);
        let batch = axes.pop().unwrap_or(Axis { size: 1, strides: vec![0; 4] });
        let pieces = batch.size.div_ceil(MAX_BATCH);
        let calls = axes.iter().fold(pieces, |calls, axis| calls.saturating_mul(axis.size));
        if calls > MAX_CALLS {
            return Err(Error::Unsupported("the batch would take too many calls".to_owned()));
        }
        Ok(Self { batch, outer: axes })
    }
}

/// A product as a column-major library sees it.
struct Arrangement<'a> {
    views: Views<'a>,
    loops: Loops,
    /// Whether the library computes the transpose, and so writes a row-major result.
    is_transposed: bool,
}

impl<'a> Arrangement<'a> {
    /// A vendor's bias has an element for each row, so only the transposed product can fuse ours.
    fn new(mut views: Views<'a>, batch: &[usize], is_fusing: bool) -> Result<Self> {
        let strides = views.to_array().map(|view| &view.tensor.strides[..batch.len()]);
        let mut axes = coalesce(batch, &strides);
        views.fold_batch_into_rows(&mut axes);
        let is_transposed = is_fusing || views.out.transposed().leading().is_some();
        if is_transposed {
            views = views.transposed();
        }
        Ok(Self { views, loops: Loops::new(axes)?, is_transposed })
    }

    /// Whether the vendor's call adds `c`. One that it cannot read is added afterwards, which is
    /// cheaper than a copy of it, unless the call `must_add` it.
    fn takes_c(&self, must_add: bool) -> Result<bool> {
        let is_readable = self.views.c.leading().is_some();
        if is_readable || !must_add {
            return Ok(is_readable);
        }
        // A staged `c` is row-major, so it can only be read beside a row-major `out`.
        let obstacle = if self.is_transposed { self.views.c } else { self.views.out };
        Err(obstacle.operand.needs_staging())
    }
}

pub(super) fn plan(
    planner: &mut Planner<'_>,
    blas: &dyn Blas,
    op: &Gemm,
    algorithm: &str,
) -> Result<()> {
    let (algorithm, is_fused) = strip_suffix(algorithm, FUSED);
    let (algorithm, is_biased) = strip_suffix(algorithm, BIASED);
    let (algorithm, is_wide) = strip_suffix(algorithm, WIDE);
    let mut unfused = unfused_epilogue(op);
    let epilogue = if is_fused {
        unfused.fuse()?
    } else if is_biased {
        unfused.fuse_bias()?
    } else {
        Epilogue::default()
    };

    let a = Tensor::from(&op.a);
    let b = Tensor::from(&op.b);
    let product = if is_wide { unfused.target(planner) } else { Tensor::from(&op.out) };
    // The vendor reads `c` in the type that it writes.
    let c = if is_wide { None } else { op.c.as_ref() };
    let addend = c.map_or_else(|| product.clone(), Tensor::from);
    let views = Views {
        a: View::new(&op.a, &a, 0),
        b: View::new(&op.b, &b, 1),
        c: View::new(c.unwrap_or(&op.out), &addend, 2),
        out: View::new(&op.out, &product, 3),
    };
    let arrangement = Arrangement::new(views, op.batch(), is_fused || is_biased)?;
    let out = arrangement.views.out.as_column_major(&arrangement.loops)?;

    // A second pass is too late to add `c` once the product has been rounded or activated.
    let must_add_c = is_fused || unfused.needs_wide_product();
    let takes_c = c.is_some() && arrangement.takes_c(must_add_c)?;
    let Arrangement { mut views, loops, .. } = arrangement;
    if takes_c {
        unfused.addend = None;
    } else {
        views.c = views.out;
    }
    let call = GemmCall {
        m: views.out.rows.length,
        n: views.out.columns.length,
        k: op.k,
        batch: loops.batch.size,
        a: views.a.as_factor(&loops)?,
        b: views.b.as_factor(&loops)?,
        c: views.c.as_column_major(&loops)?,
        out,
        alpha: op.alpha,
        beta: if takes_c { op.beta } else { 0.0 },
        input: op.a.dtype,
        output: product.dtype,
        precision: op.precision,
        epilogue,
    };

    let batches = Batches::new(|call| blas.gemm(call, algorithm), &call, &loops, views)?;
    let [a, b, c, out] = views.to_array().map(|view| Some(view.tensor));
    let bias = if epilogue.bias { op.bias.as_ref().map(Tensor::from) } else { None };
    planner.pipeline.push(Box::new(batches), [a, b, c, out, bias.as_ref()]);
    unfused.finish(planner, &product)
}

/// The calls that cover a batch that is not one short, evenly spaced run.
struct Batches {
    /// The call for a full piece of the batch, and that for a shorter last piece.
    calls: Vec<Box<dyn Call>>,
    pieces: Vec<Piece>,
}

/// One launch of a vendor's call on a part of the batch.
struct Piece {
    /// The index of the call in [`Batches::calls`].
    call: usize,
    /// The offsets in bytes of `a`, `b`, `c` and `out`.
    offsets: [usize; 4],
}

impl Batches {
    fn new(
        prepare: impl Fn(&GemmCall) -> Result<Box<dyn Call>>,
        call: &GemmCall,
        Loops { batch, outer }: &Loops,
        views: Views<'_>,
    ) -> Result<Self> {
        let views = views.to_array();
        let advance = |offsets: [usize; 4], axis: &Axis, steps: usize| {
            std::array::from_fn(|i| offsets[i] + steps * views[i].bytes_along(axis))
        };
        let mut starts = vec![[0; 4]];
        for axis in outer {
            let mut with_axis = Vec::new();
            for start in starts {
                with_axis.extend((0..axis.size).map(|step| advance(start, axis, step)));
            }
            starts = with_axis;
        }
        let mut calls = Vec::new();
        let mut pieces = Vec::new();
        let mut last_size = 0;
        for first in (0..batch.size).step_by(MAX_BATCH) {
            let size = MAX_BATCH.min(batch.size - first);
            if size != last_size {
                calls.push(prepare(&GemmCall { batch: size, ..*call })?);
                last_size = size;
            }
            for &start in &starts {
                pieces.push(Piece { call: calls.len() - 1, offsets: advance(start, batch, first) });
            }
        }
        Ok(Self { calls, pieces })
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
        for piece in &self.pieces {
            // The bias, which comes last, is the same for every piece.
            let mut moved: [Handle; 5] = std::array::from_fn(|index| pointers[index]);
            for (pointer, offset) in moved.iter_mut().zip(piece.offsets) {
                *pointer = pointer.wrapping_byte_add(offset);
            }
            // SAFETY: the GPU is current, and the stream and the pointers are on it and fit the
            // whole batch, within which each piece lies.
            unsafe { self.calls[piece.call].enqueue(stream, &moved, workspace) }?;
        }
        Ok(())
    }
}
