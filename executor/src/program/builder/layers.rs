//! Layers of neural networks that are made of other ops.

use super::{Call, Value, op};

/// Which features a rotary embedding turns together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RotaryPairs {
    /// Feature `i` of the first half with feature `i` of the second, as in Llama.
    Halves,
    /// Each even feature with the next, as in GPT-J.
    Interleaved,
}

impl<'p> Value<'p> {
    /// The product with the transpose of `weights`, which are `[out, in]` as PyTorch has them.
    #[track_caller]
    pub fn linear(self, weights: Value<'_>) -> Call<'p, op::Gemm> {
        self.matmul(weights.transpose())
    }

    /// The rotary embedding of the last axis. `cos` and `sin` end in an axis with an angle for each
    /// pair, and their other axes broadcast to this value's. Features past the pairs are kept.
    #[track_caller]
    #[must_use]
    pub fn rotary(self, cos: Value<'_>, sin: Value<'_>, pairs: RotaryPairs) -> Self {
        let mut shape = self.shape();
        let out = self.builder.temp(self.dtype(), shape.clone());
        let (Some(features), Some(angles)) = (shape.pop(), cos.shape().pop()) else {
            self.builder.mistake("a rotary embedding needs an axis of features and one of angles");
            return out;
        };
        let last = shape.len();
        // The turned features are split into two axes, one of which counts within a pair.
        let (split, in_pair) = match pairs {
            RotaryPairs::Halves => ([2, angles], last),
            RotaryPairs::Interleaved => ([angles, 2], last + 1),
        };
        shape.extend(split);
        let x = self.slice(last, 0..2 * angles).reshape(shape.clone());
        let inputs = [
            ("a", x.slice(in_pair, 0..1)),
            ("b", x.slice(in_pair, 1..2)),
            ("cos", cos.unsqueeze(cos.rank() + in_pair - last - 1)),
            ("sin", sin.unsqueeze((sin.rank() + in_pair - last).saturating_sub(1))),
        ];
        let expr = format!("select(index({in_pair}), a * sin + b * cos, a * cos - b * sin)");
        self.builder.map(&expr, &inputs).emit_into(out.slice(last, 0..2 * angles).reshape(shape));
        if 2 * angles < features {
            out.slice(last, 2 * angles..features).assign(self.slice(last, 2 * angles..features));
        }
        out
    }
}
