//! Shares a product of a few rows among threads, so that it runs at the speed of memory.

use stream_executor_sdk::ops::{Activation, Gemm, Map, Norm, QuantizedGemm};
use stream_executor_sdk::{DType, Error, Result};

use super::generate::optional;
use super::prelude::f32_arithmetic;
use super::source::{THREADS, is_packed};
use super::{MAX_BLOCKS, Planner, Source, Tail, knob};
use crate::Gpu;
use crate::pipeline::Tensor;

const FLOATS: &str = concat!(include_str!("matvec_floats.cu"), include_str!("matvec.cu"));
const QUANTIZED: &str = concat!(
    include_str!("quantized.cu"),
    include_str!("matvec_quantized.cu"),
    include_str!("matvec.cu")
);

/// With more rows, multiply-adds take longer than reading the weights.
const MAX_ROWS: usize = 8;
/// The most sums that a thread keeps in registers.
const MAX_SUMS: usize = 64;
/// The most bytes of normalized rows. A block keeps them in shared memory.
const MAX_NORMALIZED_BYTES: usize = 32 << 10;
const VECTOR_BYTES: usize = 16;
/// The vectors of weights that each thread has asked for at any time.
const VECTORS_IN_FLIGHT: usize = 8;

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

/// How the threads share the work. The fields have the names of the macros of `matvec.cu`.
struct Shares {
    is_across: bool,
    lanes: usize,
    columns: usize,
    halves: usize,
    team: usize,
}

impl Shares {
    fn blocks(&self, product: &Matvec) -> usize {
        product.n.div_ceil(THREADS / self.team * self.halves * self.columns)
    }
}

/// The most elements of the last axis that divide `period`, and can be read as one aligned vector.
fn vector_along_rows(matrix: &Tensor, period: usize) -> usize {
    let widest = 1 << (period | (VECTOR_BYTES / matrix.dtype.size())).trailing_zeros();
    let mut widths = std::iter::successors(Some(widest), |&width| (width > 2).then_some(width / 2));
    widths.find(|&width| is_packed(matrix, width)).unwrap_or(1)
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

    /// The values of `k` in one vector of weights.
    fn lanes_along(&self) -> usize {
        let Some(QuantizedGemm { bits, block, .. }) = self.quantized else {
            return vector_along_rows(&self.w, self.k);
        };
        let in_byte = 8 / bits;
        if !self.k.is_multiple_of(in_byte) {
            return 1;
        }
        in_byte * vector_along_rows(&self.w, (self.k | block) / in_byte)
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

    fn shares(&self, gpu: &Gpu, distance: Option<usize>) -> Shares {
        let halves = if distance.is_some() { 2 } else { 1 };
        // A team's columns of one half are neighbours, and their sums fit its registers.
        let period = distance.unwrap_or(0) | (MAX_SUMS / self.rows.next_power_of_two() / halves);
        let wanted_blocks = knob("MV_BLOCKS", 150) * gpu.compute_units / 100;
        let transposed = self.w.view(self.w.with_axes([1, 0]));
        let across = vector_along_rows(&transposed, self.n | period);
        let lanes = self.lanes_along();
        if across > lanes && self.quantized.is_none() {
            // Four teams read 64 neighbouring bytes, and two read the least that memory gives.
            let mut shares =
                Shares { is_across: true, lanes: 1, columns: across, halves, team: THREADS / 4 };
            if shares.blocks(self) < wanted_blocks {
                shares.team = THREADS / 2;
            }
            let max_lanes = (self.k / shares.team).clamp(1, VECTORS_IN_FLIGHT / halves / 2);
            shares.lanes = 1 << (self.k | (1 << max_lanes.ilog2())).trailing_zeros();
            return shares;
        }

        // The columns share the work on each input. Quantized weights need twice the sums.
        let slots = if self.quantized.is_some() && self.rows > 2 { 4 } else { knob("MV_WIDE", 8) };
        let pieces = self.k / lanes;
        let mut shares = Shares {
            is_across: false,
            lanes,
            columns: 1 << (period | (slots / halves)).trailing_zeros(),
            halves,
            team: pieces.next_power_of_two().clamp(8, gpu.wave),
        };
        while shares.blocks(self) < wanted_blocks {
            if shares.team < pieces.min(THREADS) {
                shares.team *= 2;
            } else if shares.columns > 1 {
                shares.columns /= 2;
            } else {
                break;
            }
        }
        shares
    }

    /// Whether its weights are read in wide vectors, which a product at memory's speed needs.
    pub fn is_vectorized(&self, gpu: &Gpu) -> Result<bool> {
        let shares = self.shares(gpu, self.distance()?);
        let vector = if shares.is_across { shares.columns } else { shares.lanes };
        Ok(self.quantized.is_some() || 2 * vector * self.w.dtype.size() >= VECTOR_BYTES)
    }
}

impl Planner<'_> {
    pub fn matvec(&mut self, product: &Matvec) -> Result<()> {
        let Matvec { rows, n, k, ref a, ref w, ref out, .. } = *product;
        let distance = product.distance()?;
        let shares = product.shares(self.gpu(), distance);
        let is_too_long = product.norm.is_some() && a.len() * a.dtype.size() > MAX_NORMALIZED_BYTES;
        if is_too_long || shares.blocks(product) > MAX_BLOCKS {
            return Err(Error::Unsupported(
                "the product is too large for one block each".to_owned(),
            ));
        }

        let mut source = match &product.quantized {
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
        let vectors = shares.halves * if shares.is_across { shares.lanes } else { shares.columns };
        let rounds = (k / shares.lanes).div_ceil(shares.team);
        source.blocks = shares.blocks(product);
        // A few blocks cannot make up for waits with their number, and have the registers to spare.
        let is_alone = rows <= 2 && source.blocks <= 2 * self.gpu().compute_units;
        let in_flight = match product.quantized {
            None if is_alone => knob("MV_ALONE", 3) * VECTORS_IN_FLIGHT,
            Some(_) if rows == 1 => 2 * VECTORS_IN_FLIGHT,
            _ => knob("MV_VECTORS", VECTORS_IN_FLIGHT),
        };
        source.waits_itself = true;
        let is_constant = source.tensors().chain([w]).all(|tensor| tensor.is_constant);
        source
            .include("norm", product.norm.as_ref().map(Source::norm_prologue).transpose()?)
            .tensor("a", a)
            .pointer("w", Some(w))
            .indices("w", &w.strides)
            .tensor("addend", product.addend.as_ref())
            .tensor("bias", product.bias.as_ref())
            .tensor("out", out)
            .sizes(&[("M", rows), ("N", n), ("K", k), ("DISTANCE", distance.unwrap_or(1))])
            .flag("HAS_CONSTANT_WEIGHTS", is_constant)
            .flag("IS_ACROSS", shares.is_across)
            .define("LANES", shares.lanes)
            .define("COLUMNS", shares.columns)
            .define("HALVES", shares.halves)
            .define("TEAM", shares.team)
            .define("AHEAD", (in_flight / vectors).clamp(1, rounds))
            .real("ALPHA", product.alpha)
            .real("BETA", product.beta)
            .activation(product.activation, out.dtype)?
            .epilogue(product.epilogue.as_ref(), 1)?
            .tails(&product.tails)?;
        self.launch(source)
    }
}
