//! Specializes `product.cu` to some products and a tiling.

use stream_executor_sdk::ops::{Conv, ConvPass, Window};
use stream_executor_sdk::{Layout, Operand, Result};

use super::tiling::RESULT_PADDING_BYTES;
use super::{ProductTiling, Products, Unit};
use crate::kernels::source::is_packed;
use crate::kernels::{Planner, Source};
use crate::pipeline::{Pipeline, Tensor};

/// A split sum has few results, so small blocks are needed to spread them over a GPU.
const COMBINING_THREADS: usize = 64;

const GEMM: &str = include_str!("product.cu");
const CONV: &str = concat!(include_str!("conv.cu"), include_str!("product.cu"));
const QUANTIZED: &str = concat!(
    include_str!("../quantized.cu"),
    include_str!("dequantize.cu"),
    include_str!("product.cu")
);

/// The channels that a forward pass pads its image and its filters to, if it does. An odd number
/// of 16-bit channels, such as a photograph's three, could only be read one at a time.
fn padded_channels(op: &Conv) -> Option<usize> {
    let channels = op.group_channels();
    let is_odd = op.x.dtype.is_16_bit_float() && channels % 2 == 1 && channels > 1;
    let padded = channels.next_multiple_of(if channels < 4 { 4 } else { 8 });
    if op.pass == ConvPass::Forward && op.groups == 1 && is_odd { Some(padded) } else { None }
}

/// `tensor` as a dense tensor with the shape of `like`, but for its `channels`.
fn with_channels(tensor: &Tensor, like: &Layout, channels: usize) -> Tensor {
    let mut shape = like.shape.clone();
    shape[like.rank() - 1] = channels;
    tensor.view(Layout::dense(like.dtype, shape))
}

impl Products {
    /// Products with the sizes that [`Planner::conv_products`] gives, for ranking tilings. It adds
    /// no launch.
    pub fn like_conv(op: &Conv) -> Self {
        let widened = |operand: &Operand| match padded_channels(op) {
            Some(padded) => {
                with_channels(&Pipeline::default().scratch(operand.dtype, []), operand, padded)
            }
            None => Tensor::from(operand),
        };
        Self::of_conv(op, widened(&op.x), widened(&op.w))
    }
}

impl Planner<'_> {
    /// The products of a convolution. This may add the launches that pad its channels.
    pub fn conv_products(&mut self, op: &Conv) -> Result<Products> {
        let Some(padded) = padded_channels(op) else {
            return Ok(Products::of_conv(op, Tensor::from(&op.x), Tensor::from(&op.w)));
        };
        let channels = op.group_channels();
        let x = self.unfold(&op.x, Window::UNIT, channels, padded)?;
        let w =
            self.derived(&op.w, |planner| planner.unfold(&op.w, Window::UNIT, channels, padded))?;
        Ok(Products::of_conv(
            op,
            with_channels(&x, &op.x, padded),
            with_channels(&w, &op.w, padded),
        ))
    }

    pub fn tiled_product(
        &mut self,
        unit: &Unit<'_>,
        products: &Products,
        tiling: &ProductTiling,
    ) -> Result<()> {
        let partials = (tiling.splits > 1).then(|| {
            let shape = [tiling.splits, products.batch, products.m, products.n];
            self.pipeline.scratch(products.dtype().accumulator(), shape)
        });

        let body = if products.geometry.is_some() { CONV } else { GEMM };
        let own_body = if products.quantized.is_some() { QUANTIZED } else { body };
        let common = |name, body| {
            common_source(
                unit,
                products,
                tiling,
                Source::new(name, body, products.dtype().accumulator()),
                partials.as_ref(),
            )
        };
        let mut kernel = common("products", own_body);
        kernel.threads = tiling.waves() * unit.gpu.wave;
        kernel.blocks = tiling.blocks(products);
        kernel.share_memory(tiling.shared_bytes(unit, products));
        products.left.define_in(&mut kernel, "left");
        define_right(&mut kernel, products);
        kernel
            .flag("IS_COMBINING", false)
            .summing(products.dtype(), tiling.steps * tiling.block_depth)
            .flag("BLOCKS_COVER_ROWS", products.m.is_multiple_of(tiling.block_rows))
            .define("BLOCK_ROWS", tiling.block_rows)
            .define("BLOCK_COLUMNS", tiling.block_columns)
            .define("BLOCK_DEPTH", tiling.block_depth)
            .define("WAVE_ROWS", tiling.wave_rows)
            .define("WAVE_COLUMNS", tiling.wave_columns)
            .define("STAGES", tiling.stages)
            .define("RESULT_PADDING", RESULT_PADDING_BYTES)
            .flag("LEFT_IS_ACROSS", !products.left.is_row_major())
            .flag("RIGHT_IS_ACROSS", products.is_right_across())
            .define("LEFT_VECTOR", products.left.vector())
            .define("RIGHT_VECTOR", products.right.vector())
            .sizes(&[("K", products.k), ("STEPS", tiling.steps)]);
        if partials.is_none() {
            define_epilogue(&mut kernel, products)?;
            return self.launch(kernel);
        }
        kernel.tensor("out", None);
        self.launch(kernel)?;

        let mut combining = common("combine", body);
        combining.threads = COMBINING_THREADS;
        combining.items(products.batch * products.m * products.n / products.out_vector());
        combining.flag("IS_COMBINING", true);
        define_epilogue(&mut combining, products)?;
        self.launch(combining)
    }
}

/// A kernel with the definitions that the launch of the products and that of their combination
/// share.
fn common_source(
    unit: &Unit<'_>,
    products: &Products,
    tiling: &ProductTiling,
    mut source: Source,
    partials: Option<&Tensor>,
) -> Source {
    unit.define_in(&mut source);
    if let Some(geometry) = &products.geometry {
        geometry.define_in(&mut source);
        source.sizes(&[("M", products.m)]);
    } else {
        source.argument("M", products.m);
    }
    source
        .sizes(&[("BATCH", products.batch), ("N", products.n)])
        .sizes(&[("SPLITS", tiling.splits)])
        .define("OUT_VECTOR", products.out_vector())
        .tensor("partials", partials);
    source
}

fn define_right(source: &mut Source, products: &Products) {
    source.flag("IS_QUANTIZED", products.quantized.is_some());
    let Some(op) = &products.quantized else { return products.right.define_in(source, "right") };
    let bytes = &products.right.tensor;
    // Eight weights take as many bytes as one has bits.
    let is_packed = op.k.is_multiple_of(8) && is_packed(bytes, op.bits);
    source.pointer("right", Some(bytes)).indices("right", &bytes.strides).quantization(op);
    source.flag("RIGHT_IS_PACKED", is_packed).allow_index(op.n.saturating_mul(op.k));
}

fn define_epilogue(source: &mut Source, products: &Products) -> Result<()> {
    let epilogue = &products.epilogue;
    products.out.define_in(source, "out");
    for (name, matrices) in [("addend", &epilogue.addend), ("bias", &epilogue.bias)] {
        match matrices {
            Some(matrices) => matrices.define_in(source, name),
            None => _ = source.tensor(name, None),
        }
    }
    source
        .real("ALPHA", epilogue.alpha)
        .real("BETA", epilogue.beta)
        .activation(epilogue.activation, products.out.tensor.dtype)?
        .epilogue(epilogue.map.as_ref(), products.out_vector())?;
    Ok(())
}
