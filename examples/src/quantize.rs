//! A matrix of weights that is held as floats, or quantized in blocks.

use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use stream_executor::DType::{self, F32, I32, U8};
use stream_executor::{ProgramBuilder, Tensor, Tensors, Value};

/// The weights of a row that share a scale.
const BLOCK: usize = 32;

/// The size of a quantized weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bits {
    /// Two in a byte.
    Four = 4,
    /// One in a byte.
    Eight = 8,
}

impl FromStr for Bits {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "4" => Ok(Self::Four),
            "8" => Ok(Self::Eight),
            _ => Err("expected 4 or 8"),
        }
    }
}

impl Bits {
    /// The number that stands for a weight of 0.
    fn zero_point(self) -> u8 {
        1 << (self as u8 - 1)
    }

    /// Appends the numbers of one block to `packed`, and gives its scale.
    fn quantize(self, block: &[f32; BLOCK], packed: &mut Vec<u8>) -> f32 {
        let middle = f32::from(self.zero_point());
        // The range has one more step below 0 than above, and the most extreme weight gets it.
        let extreme =
            block.iter().fold(0.0_f32, |most, &it| if it.abs() > most.abs() { it } else { most });
        let scale = extreme / -middle;
        let factor = if scale == 0.0 { 0.0 } else { 1.0 / scale };
        let numbers =
            block.map(|weight| (weight * factor + middle + 0.5).min(2.0 * middle - 1.0) as u8);
        match self {
            Self::Four => {
                packed.extend(numbers.as_chunks().0.iter().map(|[low, high]| low | high << 4))
            }
            Self::Eight => packed.extend(numbers),
        }
        scale
    }
}

/// An `[outputs, inputs]` matrix among the constants of a program.
#[derive(Clone, Copy)]
pub(crate) enum Matrix<'p> {
    Floats(Value<'p>),
    Quantized { packed: Value<'p>, scales: Value<'p>, bits: Bits },
}

impl<'p> Matrix<'p> {
    /// Puts into `weights` the constants that [`Self::declare`] asks for.
    pub fn store(
        weights: &mut Tensors,
        name: &str,
        matrix: Tensor,
        bits: Option<Bits>,
    ) -> Result<()> {
        let Some(bits) = bits else {
            weights.insert(name, matrix);
            return Ok(());
        };
        let &[outputs, inputs] = matrix.shape() else { bail!("`{name}` is no matrix") };
        ensure!(
            inputs.is_multiple_of(BLOCK),
            "the rows of `{name}` are no whole blocks of {BLOCK}; leave it unquantized"
        );
        let values = matrix.convert(F32)?.to_vec::<f32>()?;
        let mut packed = Vec::with_capacity(values.len() * bits as usize / 8);
        let blocks = values.as_chunks().0.iter();
        let scales: Vec<_> = blocks.map(|block| bits.quantize(block, &mut packed)).collect();
        let packed = Tensor::from_bytes(U8, [outputs, inputs * bits as usize / 8], packed)?;
        weights.insert(format!("{name}.packed"), packed);
        weights.insert(format!("{name}.scales"), Tensor::new([outputs, inputs / BLOCK], &scales)?);
        Ok(())
    }

    pub fn declare(
        p: &'p ProgramBuilder,
        name: &str,
        [outputs, inputs]: [usize; 2],
        dtype: DType,
        bits: Option<Bits>,
    ) -> Self {
        let Some(bits) = bits else {
            return Self::Floats(p.constant(name, dtype, [outputs, inputs]));
        };
        Self::Quantized {
            packed: p.constant(
                &format!("{name}.packed"),
                U8,
                [outputs, inputs * bits as usize / 8],
            ),
            scales: p.constant(&format!("{name}.scales"), dtype, [outputs, inputs / BLOCK]),
            bits,
        }
    }

    /// The product of each row of `x` with the matrix.
    pub fn apply(self, x: Value<'p>) -> Value<'p> {
        match self {
            Self::Floats(weights) => x.linear(weights).emit(),
            Self::Quantized { packed, scales, bits } => {
                x.quantized_matmul(packed, scales, bits as usize, BLOCK).fast().emit()
            }
        }
    }

    /// [`Self::apply`], with a result in `f32`.
    pub fn apply_in_f32(self, x: Value<'p>) -> Value<'p> {
        match self {
            Self::Floats(weights) => x.linear(weights).widen().emit(),
            Self::Quantized { .. } => self.apply(x).cast(F32),
        }
    }

    /// The rows at `indices`, as floats. Only those are unpacked.
    pub fn rows(self, indices: Value<'p>) -> Value<'p> {
        let (packed, scales, bits) = match self {
            Self::Floats(weights) => return weights.gather(indices),
            Self::Quantized { packed, scales, bits } => (packed, scales, bits),
        };
        let p = indices.builder();
        let [rows, blocks] = [indices.shape()[0], scales.shape()[1]];
        let in_byte = 8 / bits as usize;
        let shape = [rows, blocks, BLOCK / in_byte, in_byte];
        let bytes =
            packed.gather(indices).reshape([rows, blocks, BLOCK / in_byte, 1]).broadcast(shape);
        let number = format!(
            "bit_and(shift_right(byte, index(3) * 4), {}) - {}",
            (1 << bits as usize) - 1,
            bits.zero_point()
        );
        let steps = p.map(&number, &[("byte", bytes)]).dtype(I32).emit();
        let scales = scales.gather(indices).reshape([rows, blocks, 1, 1]);
        (steps.cast(scales.dtype()) * scales).reshape([rows, blocks * BLOCK])
    }
}
