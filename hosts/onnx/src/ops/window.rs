//! The attributes that say how the window of a convolution or a pool moves.

use crate::error::Checked;
use crate::import::Node;

pub(super) const ATTRIBUTES: &str =
    "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER| kernel_shape strides dilations pads";

pub(super) struct Geometry {
    pub stride: Vec<usize>,
    pub dilation: Vec<usize>,
    pub padding: Vec<[usize; 2]>,
    /// The distance from the first tap to just past the last.
    pub reach: Vec<usize>,
}

/// Divides `total` between both ends. An odd one goes to the end if `favours_end`.
pub(super) fn split_padding(total: i64, favours_end: bool) -> [i64; 2] {
    let half = total.div_euclid(2);
    if favours_end { [half, total - half] } else { [total - half, half] }
}

impl Geometry {
    /// Reads the geometry of a window of `taps`, with the padding that `pads` gives.
    pub fn explicit(node: &Node<'_, '_>, taps: &[usize]) -> Checked<Self> {
        let rank = taps.len();
        let stride = node.sizes("strides", rank, 1)?.unwrap_or(vec![1; rank]);
        let dilation = node.sizes("dilations", rank, 1)?.unwrap_or(vec![1; rank]);
        let pads = node.sizes("pads", 2 * rank, 0)?.unwrap_or(vec![0; 2 * rank]);
        let reach =
            taps.iter().zip(&dilation).map(|(taps, step)| taps.saturating_sub(1) * step + 1);
        Ok(Self {
            padding: (0..rank).map(|axis| [pads[axis], pads[rank + axis]]).collect(),
            reach: reach.collect(),
            stride,
            dilation,
        })
    }

    /// Reads the geometry of a window of `taps` over an image of `sizes`.
    pub fn new(node: &Node<'_, '_>, sizes: &[usize], taps: &[usize]) -> Checked<Self> {
        let mut geometry = Self::explicit(node, taps)?;
        let mode = node.text("auto_pad", "NOTSET")?;
        for (axis, &size) in sizes.iter().enumerate() {
            if mode.starts_with("SAME") {
                let stride = geometry.stride[axis];
                let covered =
                    size.div_ceil(stride).saturating_sub(1) * stride + geometry.reach[axis];
                let total = covered.saturating_sub(size) as i64;
                geometry.padding[axis] =
                    split_padding(total, mode == "SAME_UPPER").map(|it| it as usize);
            } else if mode == "VALID" {
                geometry.padding[axis] = [0, 0];
            }
        }
        Ok(geometry)
    }
}
