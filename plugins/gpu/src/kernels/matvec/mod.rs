//! A product of a few rows at the speed of memory, with the ops before it and after it.

mod shares;
mod tail;

use shares::Shares;
use stream_executor_sdk::ops::{Activation, Gemm, Map, Norm, Precision, QuantizedGemm};
use stream_executor_sdk::{DType, Error, Result};
pub(crate) use tail::{Tail, TailOp};

use super::generate::optional;
use super::prelude::f32_arithmetic;
use super::{MAX_BLOCKS, Planner, Source, Unit};
use crate::Gpu;
use crate::pipeline::Tensor;

const FLOATS: &str = concat!(include_str!("floats.cu"), include_str!("product.cu"));
const QUANTIZED: &str = concat!(
    include_str!("../quantized.cu"),
    include_str!("pieces.cu"),
    include_str!("words.cu"),
    include_str!("product.cu")
);
const INTEGERS: &str = concat!(
    include_str!("../quantized.cu"),
    include_str!("pieces.cu"),
    include_str!("integers.cu"),
    include_str!("product.cu")
);

/// With more rows, multiply-adds take longer than reading the weights.
const MAX_ROWS: usize = 8;
/// From this many rows on, a matrix unit multiplies floats faster than this kernel does.
const MIN_MATRIX_UNIT_ROWS: usize = 5;
/// From this many bytes of weights on, a matrix unit saves more time than a bundle's fewer launches do.
const MIN_MATRIX_UNIT_BYTES: usize = 16 << 20;
/// The most bytes of normalized rows. A block keeps them in shared memory.
const MAX_NORMALIZED_BYTES: usize = 32 << 10;
/// The most bytes of shared memory for the normalized rows and the rounded ones together.
const MAX_SHARED_ROW_BYTES: usize = 40 << 10;
/// The inputs that `integers.cu` takes at once.
const ROUNDED_RUN: usize = 8;

/// `out = activation(alpha · a·wᵀ + beta · addend + bias)`, with what comes before and after it.
pub(crate) struct Matvec {
    pub rows: usize,
    n: usize,
    k: usize,
    a: Tensor,
    /// `[n, k]`, or the bytes of the quantized weights.
    w: Tensor,
    quantized: Option<QuantizedGemm>,
    alpha: f64,
    beta: f64,
    addend: Option<Tensor>,
    bias: Option<Tensor>,
    activation: Option<Activation>,
    out: Tensor,
    /// The norm whose result is `a`. That result is not stored.
    pub norm: Option<Norm>,
    pub epilogue: Option<Map>,
    pub tails: Vec<Tail>,
}

impl Matvec {
    /// `None` unless the product has a few rows of real numbers, which share one matrix.
    pub fn of_gemm(op: &Gemm) -> Option<Self> {
        let rank = op.batch().len();
        let shares_weights = op.b.axes().take(rank).all(|(size, stride)| size == 1 || stride == 0);
        let rows = op.out.len() / op.n;
        if rows > MAX_ROWS || op.k == 0 || !shares_weights || f32_arithmetic(op.a.dtype).is_err() {
            return None;
        }
        Some(Self {
            rows,
            n: op.n,
            k: op.k,
            a: Tensor::from(&op.a),
            w: Tensor::from(&op.b).view(op.b.with_axes([rank + 1, rank])),
            quantized: None,
            alpha: op.alpha,
            beta: op.beta,
            addend: optional(&op.c),
            bias: optional(&op.bias),
            activation: op.activation,
            out: Tensor::from(&op.out),
            norm: None,
            epilogue: None,
            tails: Vec::new(),
        })
    }

    /// `None` unless the product has a few rows, and its weights can be read as whole words.
    pub fn of_quantized(op: &QuantizedGemm) -> Option<Self> {
        let product = Self {
            rows: op.m,
            n: op.n,
            k: op.k,
            a: Tensor::from(&op.a),
            w: Tensor::from(&op.b),
            quantized: Some(op.clone()),
            alpha: 1.0,
            beta: 1.0,
            addend: None,
            bias: optional(&op.bias),
            activation: None,
            out: Tensor::from(&op.out),
            norm: None,
            epilogue: None,
            tails: Vec::new(),
        };
        let has_words = op.k > 0 && product.lanes_along() * op.bits >= 32;
        (op.m <= MAX_ROWS && has_words).then_some(product)
    }

    /// The distance between the two columns that its tails combine, if any do.
    fn distance(&self) -> Result<Option<usize>> {
        let Some(distance) = self.tails.iter().find_map(|tail| tail.distance) else {
            return Ok(None);
        };
        let fits = |tail: &Tail| {
            tail.distance.is_none_or(|own| own == distance && tail.reads_first_halves(distance))
        };
        if self.n.is_multiple_of(2 * distance) && self.tails.iter().all(fits) {
            return Ok(Some(distance));
        }
        Err(Error::Unsupported("the columns that a map combines are no regular pairs".to_owned()))
    }

    /// The shared memory that the norm's result takes.
    fn normalized_bytes(&self) -> usize {
        if self.norm.is_some() { self.a.len() * self.a.dtype.size() } else { 0 }
    }

    /// Whether it multiplies integers: its inputs may be rounded, and then fit in shared memory.
    fn rounds_inputs(&self) -> bool {
        let lanes = self.lanes_along();
        let is_allowed = self.quantized.as_ref().is_some_and(|op| op.precision == Precision::Fast);
        // Each input takes two bytes, and each piece two floats.
        let bytes = self.a.len() / lanes * (2 * lanes + 2 * size_of::<f32>());
        is_allowed
            && lanes >= ROUNDED_RUN
            && self.normalized_bytes() + bytes <= MAX_SHARED_ROW_BYTES
    }

    /// Whether a matrix unit would be faster, even with the ops around it in launches of their own.
    pub fn is_better_on_matrix_unit(&self, gpu: &Gpu) -> bool {
        self.quantized.is_none()
            && Unit::new(gpu, self.a.dtype).is_some_and(|unit| unit.is_matrix_unit())
            && self.rows >= MIN_MATRIX_UNIT_ROWS
            && self.w.byte_range().len() >= MIN_MATRIX_UNIT_BYTES
    }

    /// Whether it can run at the speed of memory.
    pub fn is_vectorized(&self, gpu: &Gpu) -> Result<bool> {
        Ok(Shares::new(gpu, self, self.distance()?).is_vectorized(self))
    }
}

impl Planner<'_> {
    pub fn matvec(&mut self, product: &Matvec) -> Result<()> {
        let Matvec { rows, n, k, ref a, ref w, ref out, .. } = *product;
        let distance = product.distance()?;
        let shares = Shares::new(self.gpu(), product, distance);
        if product.normalized_bytes() > MAX_NORMALIZED_BYTES {
            let reason = format!("the normalized rows take over {MAX_NORMALIZED_BYTES} bytes");
            return Err(Error::Unsupported(reason));
        }
        if shares.blocks(product) > MAX_BLOCKS {
            return Err(Error::Unsupported(format!("{n} columns need over {MAX_BLOCKS} blocks")));
        }

        let mut source = match &product.quantized {
            Some(op) if product.rounds_inputs() => {
                let mut source = Source::new("integer_matvec", INTEGERS, DType::F32);
                source.quantization(op).run("a", a, ROUNDED_RUN);
                source
            }
            Some(op) => {
                let mut source = Source::new("quantized_matvec", QUANTIZED, DType::F32);
                source.quantization(op).run("a", a, 32 / op.bits);
                source
            }
            None => {
                let mut source = Source::new("matvec", FLOATS, DType::F32);
                source.run("a", a, shares.lanes);
                source
            }
        };
        source.blocks = shares.blocks(product);
        source.waits_itself = true;
        let is_constant = source.tensors().chain([w]).all(|tensor| tensor.is_constant);
        source
            .include("norm", product.norm.as_ref().map(Source::norm_prologue).transpose()?)
            .tensor("a", a)
            .pointer("w", Some(w))
            .without_prefetch("w")
            .indices("w", &w.strides)
            .tensor("addend", product.addend.as_ref())
            .tensor("bias", product.bias.as_ref())
            .tensor("out", out)
            .sizes(&[("M", rows), ("N", n), ("K", k), ("DISTANCE", distance.unwrap_or(1))])
            .flag("HAS_CONSTANT_WEIGHTS", is_constant)
            .summing(a.dtype, k / shares.team)
            .flag("IS_ACROSS", shares.is_across)
            .define("LANES", shares.lanes)
            .define("COLUMNS", shares.columns)
            .define("HALVES", shares.halves)
            .define("TEAM", shares.team)
            .define("AHEAD", shares.ahead(self.gpu(), product))
            .real("ALPHA", product.alpha)
            .real("BETA", product.beta)
            .activation(product.activation, out.dtype)?
            .epilogue(product.epilogue.as_ref(), 1)?
            .tails(&product.tails)?;
        self.launch(source)
    }
}
