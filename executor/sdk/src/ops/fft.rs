//! Fourier transforms.

use super::fields::{Checked, Fields, Invalid};
use crate::expr::named;
use crate::{DType, Layout, Operand};

named! {
    /// One of NumPy's `fftn` family.
    FftMode { Fft "fft", Ifft "ifft", Rfft "rfft", Irfft "irfft" }
}

impl FftMode {
    /// Whether it is an inverse transform, which divides by the number of points.
    pub fn is_inverse(self) -> bool {
        match self {
            Self::Fft | Self::Rfft => false,
            Self::Ifft | Self::Irfft => true,
        }
    }
}

/// A transform over the last axes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fft {
    pub x: Operand,
    pub out: Operand,
    pub mode: FftMode,
    /// The length of the signal along each transformed axis.
    pub lengths: Vec<usize>,
}

impl Fft {
    /// The axes that are not transformed.
    pub fn batch(&self) -> &[usize] {
        &self.x.shape[..self.x.rank() - self.lengths.len()]
    }

    pub(super) fn parse(fields: &mut Fields<'_>) -> Checked<Self> {
        let x = fields.operand("x")?;
        let out = fields.operand("out")?;
        let mode = fields.mode()?;
        let rank = fields.whole("rank", 1)?;
        if rank > 3 {
            return Err(Invalid::new("rank", format!("is {rank}, but must be 1, 2 or 3")));
        }
        let (signal, spectrum) = match mode {
            FftMode::Fft | FftMode::Ifft | FftMode::Rfft => (&x, &out),
            FftMode::Irfft => (&out, &x),
        };
        signal.expect_rank(rank..=Layout::MAX_RANK)?;
        let lengths = signal.shape[signal.rank() - rank..].to_vec();
        signal.expect(!lengths.contains(&0), || "have points to transform".to_owned())?;
        let mut shape = signal.shape.clone();
        match mode {
            FftMode::Rfft | FftMode::Irfft => {
                signal.expect_type(&[DType::F32, DType::F64])?;
                shape[signal.rank() - 1] = lengths[rank - 1] / 2 + 1;
            }
            FftMode::Fft | FftMode::Ifft => signal.expect_type(&[DType::C64, DType::C128])?,
        }
        let is_spectrum_type =
            |dtype: &DType| dtype.is_complex() && dtype.real() == signal.dtype.real();
        let spectrum_types: Vec<_> = DType::ALL.iter().copied().filter(is_spectrum_type).collect();
        spectrum.expect_type(&spectrum_types)?;
        spectrum.expect_shape(&shape)?;
        Ok(Self { x, out, mode, lengths })
    }
}
