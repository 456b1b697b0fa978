//! The tiled kernels: products, convolutions and attention, on a GPU's matrix unit if it has one.
//!
//! `matrix.cu` and `panel.cu` hide what differs between GPUs. Each kernel can be tiled in several
//! ways. An estimate ranks those, and the host's tuner times the first few.

mod attention;
mod estimate;
mod matrices;
mod product;
mod tiling;
mod unit;
mod view;

pub(crate) use attention::AttentionTiling;
pub(crate) use matrices::Products;
pub(crate) use tiling::ProductTiling;
pub(crate) use unit::Unit;

use crate::{Gpu, MatrixUnit};

/// The most threads of a block. With more, each would have too few registers for its tiles.
const MAX_THREADS: usize = 256;

/// What the tiled kernels need after the prelude.
pub(super) fn header(gpu: &Gpu) -> String {
    let family = match gpu.matrix_unit {
        None => "",
        Some(MatrixUnit::Mma | MatrixUnit::Wgmma) => "#define SE_MMA\n",
        Some(MatrixUnit::MfmaCdna1) => "#define SE_MFMA 1\n",
        Some(MatrixUnit::Mfma) => "#define SE_MFMA 2\n",
        Some(MatrixUnit::WmmaGfx11) => "#define SE_WMMA_GFX11\n",
        Some(MatrixUnit::WmmaGfx12) => "#define SE_WMMA_GFX12\n",
    };
    let grid = format!("#define SE_MAX_BLOCKS {}\n", super::MAX_BLOCKS);
    let has_groups = gpu.matrix_unit == Some(MatrixUnit::Wgmma);
    let warpgroups = if has_groups { include_str!("warpgroup.cu") } else { "" };
    [family, &grid, include_str!("panel.cu"), include_str!("matrix.cu"), warpgroups].concat()
}
