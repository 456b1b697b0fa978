//! Which matrix instructions each of AMD's processors has.

use stream_executor_gpu::MatrixUnit;

use crate::target;

/// A builtin of the wrong family makes the compiler abort the process, so a processor that is not
/// listed here gets none.
pub(crate) fn of(target: &str) -> Option<MatrixUnit> {
    match target::processor(target) {
        "gfx908" => Some(MatrixUnit::MfmaCdna1),
        "gfx90a" | "gfx940" | "gfx941" | "gfx942" | "gfx950" => Some(MatrixUnit::Mfma),
        "gfx1100" | "gfx1101" | "gfx1102" | "gfx1103" => Some(MatrixUnit::WmmaGfx11),
        "gfx1150" | "gfx1151" | "gfx1152" | "gfx1153" => Some(MatrixUnit::WmmaGfx11),
        "gfx1200" | "gfx1201" => Some(MatrixUnit::WmmaGfx12),
        _ => None,
    }
}
