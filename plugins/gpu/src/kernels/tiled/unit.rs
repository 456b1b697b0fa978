//! Which of the units in `matrix.cu` multiplies a type on a GPU, and what it can do.

use stream_executor_sdk::DType;

use crate::kernels::Source;
use crate::{Gpu, MatrixUnit};

/// The most registers that a thread can spend on the copies that it holds.
pub(super) const MAX_COPY_REGISTERS: usize = 32;
/// The rows, and the columns, of a unit's tile.
pub(super) const SIDE: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Family {
    Mma,
    Wgmma,
    Mfma,
    Wmma,
    Fma,
}

/// The unit that multiplies one type on one GPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Unit<'a> {
    family: Family,
    pub(super) gpu: &'a Gpu,
    pub(super) dtype: DType,
}

impl<'a> Unit<'a> {
    /// `None` for a type that `matrix.cu` does not multiply. No unit rounds its factors.
    pub fn new(gpu: &'a Gpu, dtype: DType) -> Option<Self> {
        let family = match dtype {
            DType::F16 | DType::Bf16 => match gpu.matrix_unit {
                Some(MatrixUnit::Mma | MatrixUnit::Wgmma) => Family::Mma,
                Some(MatrixUnit::MfmaCdna1 | MatrixUnit::Mfma) => Family::Mfma,
                Some(MatrixUnit::WmmaGfx11 | MatrixUnit::WmmaGfx12) => Family::Wmma,
                None => Family::Fma,
            },
            DType::F32 => match gpu.matrix_unit {
                Some(MatrixUnit::MfmaCdna1 | MatrixUnit::Mfma) => Family::Mfma,
                Some(MatrixUnit::Mma | MatrixUnit::Wgmma)
                | Some(MatrixUnit::WmmaGfx11 | MatrixUnit::WmmaGfx12)
                | None => Family::Fma,
            },
            DType::F64 => Family::Fma,
            _ => return None,
        };
        Some(Self { family, gpu, dtype })
    }

    /// The same unit with its waves in groups of four, if it has such instructions. Only attention uses
    /// them, since the vendor's products already do.
    pub fn in_warpgroups(self) -> Option<Self> {
        let has_them =
            self.family == Family::Mma && self.gpu.matrix_unit == Some(MatrixUnit::Wgmma);
        has_them.then_some(Self { family: Family::Wgmma, ..self })
    }

    pub(super) fn has_warpgroups(&self) -> bool {
        self.family == Family::Wgmma
    }

    /// The unit's part of an algorithm's name.
    pub fn name(&self) -> String {
        self.template().to_lowercase()
    }

    /// The unit's name in `matrix.cu`.
    fn template(&self) -> &'static str {
        match self.family {
            Family::Mma => "Mma",
            Family::Wgmma => "Wgmma",
            Family::Mfma => "Mfma",
            Family::Wmma => "Wmma",
            Family::Fma => "Fma",
        }
    }

    /// Whether this is a matrix unit, and not ordinary multiply-adds.
    pub fn is_matrix_unit(&self) -> bool {
        self.family != Family::Fma
    }

    /// Defines `Unit` and `PADDING` in a kernel, and gives it the header that has the units.
    pub(super) fn define_in(&self, source: &mut Source) {
        source.is_tiled = true;
        source.alias("Unit", format_args!("{}<{}>", self.template(), self.dtype));
        source.define("PADDING", self.padding_bytes());
    }

    /// The gap after each row of a panel. It is as much as a lane reads at once, which spreads the
    /// lanes over all banks.
    fn padding_bytes(&self) -> usize {
        if self.family == Family::Mfma { 4 * self.dtype.size() } else { 16 }
    }

    /// The bytes of shared memory that a `FactorPanel` takes. `is_across` says that neighbours in
    /// memory belong to different lines.
    pub(super) fn panel_bytes(&self, lines: usize, depth: usize, is_across: bool) -> usize {
        let size = self.dtype.size();
        let reads_across =
            matches!(self.family, Family::Mma | Family::Wgmma | Family::Fma) || size == 4;
        if is_across && reads_across {
            depth * (lines * size + self.padding_bytes())
        } else {
            lines * (depth * size + self.padding_bytes())
        }
    }

    /// The registers in which each of `threads` holds its share of a copy of `elements`.
    pub(super) fn copy_registers(&self, elements: usize, threads: usize) -> usize {
        if self.has_async_copies() { 0 } else { elements * self.dtype.size() / 4 / threads }
    }

    /// Whether the GPU copies to shared memory without passing through registers.
    pub(super) fn has_async_copies(&self) -> bool {
        matches!(self.gpu.matrix_unit, Some(MatrixUnit::Mma | MatrixUnit::Wgmma))
    }

    /// The registers in which each lane of a wave holds its share of `sums` sums.
    pub(super) fn registers_for(&self, sums: usize) -> usize {
        sums * self.dtype.accumulator().size() / 4 / self.gpu.wave
    }

    /// The most registers that a lane can spend on sums, and still have room for its fragments, its
    /// addresses, and the copies that it holds.
    pub(super) fn max_sum_registers(&self) -> usize {
        match self.family {
            Family::Mma | Family::Wgmma => 192,
            Family::Mfma | Family::Wmma | Family::Fma => 96,
        }
    }

    /// Roughly the multiply-adds that a compute unit does in a cycle.
    pub(super) fn rate(&self) -> f64 {
        match self.family {
            Family::Mma => 1200.0,
            Family::Wgmma => 2000.0,
            Family::Mfma if self.dtype == DType::F32 => 128.0,
            Family::Mfma => 768.0,
            Family::Wmma => 512.0,
            Family::Fma if self.dtype == DType::F64 => 32.0,
            Family::Fma => 96.0,
        }
    }

    /// Roughly the elements of fragments that a compute unit loads from shared memory in a cycle.
    pub(super) fn load_rate(&self) -> f64 {
        // Without a matrix unit, several lanes load each element.
        let bytes = if self.family == Family::Fma { 32.0 } else { 128.0 };
        bytes / self.dtype.size() as f64
    }
}
