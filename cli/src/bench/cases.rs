//! The fixed set of cases.

use clap::ValueEnum;
use stream_executor::DType::{self, Bf16, F16, F32};

use super::workload::{Attention, Convolution, Product, Workload};

/// The two sets have the same cases, with other shapes.
#[derive(Clone, Copy, ValueEnum)]
pub enum Size {
    /// Shapes that a CPU runs in seconds
    Small,
    /// Shapes that fill a GPU
    Large,
}

pub struct Case {
    pub name: String,
    pub dtype: DType,
    pub workload: Workload,
}

pub fn all(size: Size) -> Vec<Case> {
    let pick = |small: usize, large: usize| match size {
        Size::Small => small,
        Size::Large => large,
    };
    let mut cases = Vec::new();
    let mut add = |name: &str, dtypes: &[DType], workload: Workload| {
        let case = |&dtype| Case { name: format!("{name}/{dtype}"), dtype, workload };
        cases.extend(dtypes.iter().map(case));
    };

    let side = pick(1024, 4096);
    let square = Product { rows: side, columns: side, depth: side, has_epilogue: false };
    let linear = Product { rows: pick(256, 4096), columns: 3072, depth: 768, has_epilogue: true };
    add("gemm/square", &[F16, Bf16, F32], Workload::Product(square));
    add("gemm/bias-gelu", &[F16], Workload::Product(linear));
    add("gemm/one-row", &[F16], Workload::Product(Product { rows: 1, ..square }));

    // These are layers of ResNet-50, and one of MobileNet.
    let wide = Convolution {
        batch: pick(2, 64),
        image: 56,
        channels: 64,
        filters: 64,
        window: 3,
        stride: 1,
        groups: 1,
    };
    let stem = Convolution { image: 224, channels: 3, window: 7, stride: 2, ..wide };
    let deep = Convolution { image: 14, channels: 256, filters: 256, ..wide };
    let pointwise = Convolution { filters: 256, window: 1, ..wide };
    let depthwise = Convolution { channels: 128, filters: 128, groups: 128, ..wide };
    add("conv/stem", &[F16], Workload::Convolution(stem));
    add("conv/3x3-wide", &[F16, F32], Workload::Convolution(wide));
    add("conv/3x3-deep", &[F16], Workload::Convolution(deep));
    add("conv/1x1", &[F16], Workload::Convolution(pointwise));
    add("conv/depthwise", &[F16], Workload::Convolution(depthwise));

    let tokens = pick(256, 2048);
    let heads = pick(4, 16);
    let prompt = Attention { batch: 1, queries: tokens, keys: tokens, heads, head_size: 64 };
    let wide_heads = Attention { head_size: 128, ..prompt };
    let decode = Attention { batch: 8, queries: 1, ..wide_heads };
    add("attention/causal-64", &[F16, F32], Workload::Attention(prompt));
    add("attention/causal-128", &[F16, Bf16], Workload::Attention(wide_heads));
    add("attention/decode", &[F16], Workload::Attention(decode));

    add("model/resnet50-single", &[F16], Workload::ResNet50 { batch: 1 });
    add("model/resnet50-batch", &[F16], Workload::ResNet50 { batch: pick(4, 64) });
    add("model/minilm", &[F16], Workload::MiniLm { batch: pick(2, 32), tokens: 128 });
    cases
}
