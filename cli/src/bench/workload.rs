//! What a case computes.
//!
//! Every workload treats the items along the first axis of its inputs alone, and its output has
//! the same first axis. So a program for a few items gives the answer for any batch that repeats them.

use std::fmt;

use stream_executor::Activation::{Gelu, Relu};
use stream_executor::{DType, Program, ProgramBuilder, Result, Value};
use stream_executor_models::bert::Bert;
use stream_executor_models::resnet::{IMAGE_SIZE, ResNet};

/// The name of every program's one output.
pub const OUTPUT: &str = "y";

#[derive(Clone, Copy)]
pub enum Workload {
    Product(Product),
    Convolution(Convolution),
    Attention(Attention),
    ResNet50 { batch: usize },
    MiniLm { batch: usize, tokens: usize },
}

/// Rows times a constant matrix, as in a linear layer.
#[derive(Clone, Copy)]
pub struct Product {
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// Whether a bias and a GELU follow.
    pub has_epilogue: bool,
}

/// A padded convolution of square images, with a bias and a ReLU.
#[derive(Clone, Copy)]
pub struct Convolution {
    pub batch: usize,
    pub image: usize,
    pub channels: usize,
    pub filters: usize,
    pub window: usize,
    pub stride: usize,
    pub groups: usize,
}

/// Causal attention, in which the last query sees every key.
#[derive(Clone, Copy)]
pub struct Attention {
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    pub head_size: usize,
}

/// What one execution gets done.
#[derive(Clone, Copy)]
pub struct Work {
    pub amount: f64,
    /// The unit of `amount` divided by a time in seconds.
    pub rate_unit: &'static str,
}

impl Work {
    fn multiply_adds(count: usize) -> Self {
        Self { amount: 2.0 * count as f64 / 1e9, rate_unit: "GFLOP/s" }
    }
}

impl Workload {
    /// The length of the first axis.
    pub fn items(self) -> usize {
        match self {
            Self::Product(Product { rows, .. }) => rows,
            Self::Convolution(Convolution { batch, .. })
            | Self::Attention(Attention { batch, .. })
            | Self::ResNet50 { batch }
            | Self::MiniLm { batch, .. } => batch,
        }
    }

    /// The number of items that differ, after which they repeat. The period is prime, so that no
    /// two tiles of a kernel are alike.
    pub fn distinct_items(self) -> usize {
        let period = if matches!(self, Self::Product(_)) { 13 } else { 3 };
        self.items().min(period)
    }

    pub fn is_model(self) -> bool {
        matches!(self, Self::ResNet50 { .. } | Self::MiniLm { .. })
    }

    pub fn work(self) -> Work {
        match self {
            Self::Product(it) => Work::multiply_adds(it.rows * it.columns * it.depth),
            Self::Convolution(it) => {
                let results = it.batch * it.image.div_ceil(it.stride).pow(2) * it.filters;
                Work::multiply_adds(results * it.window.pow(2) * it.channels / it.groups)
            }
            Self::Attention(it) => {
                let visible_pairs = it.queries * it.keys - it.queries * (it.queries - 1) / 2;
                Work::multiply_adds(2 * it.batch * it.heads * visible_pairs * it.head_size)
            }
            Self::ResNet50 { batch } => Work { amount: batch as f64, rate_unit: "images/s" },
            Self::MiniLm { batch, tokens } => {
                Work { amount: (batch * tokens) as f64, rate_unit: "tokens/s" }
            }
        }
    }

    /// Its program for `items` along the first axis.
    pub fn program(self, dtype: DType, items: usize) -> Result<Program> {
        let p = ProgramBuilder::new();
        let output = match self {
            Self::Product(it) => Product { rows: items, ..it }.build(&p, dtype),
            Self::Convolution(it) => Convolution { batch: items, ..it }.build(&p, dtype),
            Self::Attention(it) => Attention { batch: items, ..it }.build(&p, dtype),
            Self::ResNet50 { .. } => {
                ResNet::resnet50().logits(p.input("x", dtype, [items, IMAGE_SIZE, IMAGE_SIZE, 3]))
            }
            Self::MiniLm { tokens, .. } => {
                Bert::MINI_LM.encode(p.input("ids", DType::I32, [items, tokens]), None, dtype)
            }
        };
        p.output(OUTPUT, output);
        p.build()
    }
}

impl Product {
    fn build(self, p: &ProgramBuilder, dtype: DType) -> Value<'_> {
        let x = p.input("x", dtype, [self.rows, self.depth]);
        let mut product = x.matmul(p.constant("w", dtype, [self.columns, self.depth]).transpose());
        if self.has_epilogue {
            product = product.bias(p.constant("bias", dtype, [self.columns])).activation(Gelu);
        }
        product.emit()
    }
}

impl Convolution {
    fn build(self, p: &ProgramBuilder, dtype: DType) -> Value<'_> {
        let Self { batch, image, channels, filters, window, stride, groups } = self;
        p.input("x", dtype, [batch, image, image, channels])
            .conv(p.constant("w", dtype, [filters, window, window, channels / groups]))
            .bias(p.constant("bias", dtype, [filters]))
            .activation(Relu)
            .stride([stride; 2])
            .pad(window / 2)
            .groups(groups)
            .emit()
    }
}

impl Attention {
    fn build(self, p: &ProgramBuilder, dtype: DType) -> Value<'_> {
        let Self { batch, queries, keys, heads, head_size } = self;
        let q = p.input("q", dtype, [batch, queries, heads, head_size]);
        let k = p.input("k", dtype, [batch, keys, heads, head_size]);
        let v = p.input("v", dtype, [batch, keys, heads, head_size]);
        if dtype != DType::F64 {
            return q.attention(k, v).causal().emit();
        }
        // The op takes no `f64`, so the reference spells it out, a head at a time.
        let out = p.temp(dtype, q.shape());
        let mask = format!("select(index(2) <= index(1) + {}, x, -1e30)", keys - queries);
        for head in 0..heads {
            let scores = q.at(2, head).matmul(k.at(2, head).transpose());
            let scores = scores.alpha(1.0 / (head_size as f64).sqrt()).emit();
            scores.map(&mask).softmax().matmul(v.at(2, head)).emit_into(out.at(2, head));
        }
        out
    }
}

/// The shape, as the table shows it.
impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Product(Product { rows, columns, depth, .. }) => {
                write!(f, "m{rows} n{columns} k{depth}")
            }
            Self::Convolution(Convolution { batch, image, channels, filters, .. }) => {
                write!(f, "{batch}x{image}x{image}x{channels} to {filters}")
            }
            Self::Attention(Attention { batch, queries, keys, heads, head_size }) => {
                write!(f, "b{batch} q{queries} k{keys} h{heads} d{head_size}")
            }
            Self::ResNet50 { batch } => write!(f, "{batch}x{IMAGE_SIZE}x{IMAGE_SIZE}x3"),
            Self::MiniLm { batch, tokens } => write!(f, "{batch}x{tokens} tokens"),
        }
    }
}
