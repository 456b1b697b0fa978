//! Attention as all the ops that have it describe it, and the thunks that compute that.

use stream_executor::{DType, Value};

use crate::error::{Checked, invalid, require};
use crate::import::literal;
use crate::ops::layout::Arrange;

/// `[batch, sequence, heads * features]` as `[batch, sequence, heads, features]`.
pub(crate) fn split_heads(x: Value<'_>, heads: usize) -> Checked<Value<'_>> {
    match x.shape()[..] {
        [batch, length, width] if heads > 0 && width.is_multiple_of(heads) => {
            Ok(x.reshape([batch, length, heads, width / heads]))
        }
        _ => invalid!("it cannot split {:?} into {heads} heads", x.shape()),
    }
}

/// The reverse of [`split_heads`].
pub(crate) fn join_heads(x: Value<'_>) -> Value<'_> {
    match x.shape()[..] {
        [batch, length, heads, features] => x.reshape([batch, length, heads * features]),
        _ => x,
    }
}

pub(crate) struct Attention<'p> {
    q: Value<'p>,
    k: Value<'p>,
    v: Value<'p>,
    /// `[batch, heads, queries, keys]`.
    shape: [usize; 4],
    pub scale: Option<f64>,
    pub softcap: Option<f64>,
    /// Each broadcasts to the scores, and is `bool` or a bias.
    pub masks: Vec<Value<'p>>,
    /// The keys of each sequence. Its last query lines up with the last of those.
    pub lengths: Option<Value<'p>>,
    /// Without `lengths`, the key that the first query lines up with.
    pub first_query: usize,
    /// How many keys a query sees before the one that it lines up with.
    pub before: Option<usize>,
    /// How many it sees after that one. A causal query sees none.
    pub after: Option<usize>,
}

/// The scores at each stage, `[batch, heads, queries, keys]`, and the result.
pub(crate) struct Scores<'p> {
    pub scaled: Value<'p>,
    pub capped: Value<'p>,
    pub masked: Value<'p>,
    pub weights: Value<'p>,
    pub out: Value<'p>,
}

impl<'p> Attention<'p> {
    /// Each of the three is `[batch, sequence, heads, features]`.
    pub fn new(q: Value<'p>, k: Value<'p>, v: Value<'p>) -> Checked<Self> {
        let (&[batch, queries, heads, _], &[_, keys, groups, _], 4) =
            (&q.shape()[..], &k.shape()[..], v.rank())
        else {
            invalid!("its queries, keys and values need 4 axes");
        };
        require!(
            groups > 0 && heads.is_multiple_of(groups),
            "its {heads} heads cannot share {groups}"
        );
        Ok(Self {
            q,
            k,
            v,
            shape: [batch, heads, queries, keys],
            scale: None,
            softcap: None,
            masks: Vec::new(),
            lengths: None,
            first_query: keys.saturating_sub(queries),
            before: None,
            after: None,
        })
    }

    /// The `bool` mask for the lengths and the window, if they hide anything.
    fn visibility(&self) -> Option<Value<'p>> {
        let [batch, _, queries, keys] = self.shape;
        let builder = self.q.builder();
        let mut inputs = Vec::new();
        let mut conditions = Vec::new();
        let mut own_key = format!("index(2) + {}", self.first_query);
        if let Some(lengths) = self.lengths {
            inputs.push(("length", lengths.along(0, 4)));
            conditions.push("(index(3) < length)".to_owned());
            own_key = format!("index(2) + length - {queries}");
        }
        conditions.extend(self.before.map(|count| format!("({own_key} - index(3) <= {count})")));
        conditions.extend(self.after.map(|count| format!("(index(3) - ({own_key}) <= {count})")));
        if conditions.is_empty() {
            return None;
        }
        let mask = builder
            .temp(DType::Bool, [if inputs.is_empty() { 1 } else { batch }, 1, queries, keys]);
        builder.map(&conditions.join(" * "), &inputs).emit_into(mask);
        Some(mask)
    }

    /// Applies `masks` to `scores`.
    fn apply(scores: Value<'p>, masks: &[Value<'p>], dtype: DType) -> Value<'p> {
        masks.iter().fold(scores, |scores, &mask| {
            let text =
                if mask.dtype() == DType::Bool { "select(mask, x, -1e999)" } else { "x + mask" };
            scores.builder().map(text, &[("x", scores), ("mask", mask)]).dtype(dtype).emit()
        })
    }

    /// The result, `[batch, queries, heads, features]`.
    pub fn emit(mut self) -> Checked<Value<'p>> {
        let dtype = self.q.dtype();
        if dtype == DType::F64 {
            return Ok(self.spelled_out()?.out);
        }
        let mut call = self.q.attention(self.k, self.v);
        let [.., queries, keys] = self.shape;
        let ends_with_keys = self.lengths.is_some() || self.first_query + queries == keys;
        if ends_with_keys && self.after.is_none_or(|count| count == 0) {
            if let Some(lengths) = self.lengths {
                call = call.lengths(lengths.in_type(DType::I32));
            }
            if self.after.is_some() {
                call = call.causal();
            }
            if let Some(count) = self.before.filter(|&count| count < keys) {
                call = call.window(count + 1);
            }
        } else {
            self.masks.extend(self.visibility());
        }

        match self.masks[..] {
            [] => {}
            [mask] if [DType::Bool, DType::F32, dtype].contains(&mask.dtype()) => {
                call = call.mask(mask)
            }
            _ => {
                let zero = self.q.builder().fill(DType::F32, [], "0");
                call = call.mask(Self::apply(zero, &self.masks, DType::F32));
            }
        }
        if let Some(scale) = self.scale {
            call = call.scale(scale);
        }
        if let Some(bound) = self.softcap {
            call = call.softcap(bound);
        }
        Ok(call.emit())
    }

    /// Computes it with whole matrices of scores, for a node that gives those too.
    pub fn spelled_out(mut self) -> Checked<Scores<'p>> {
        let [batch, heads, queries, keys] = self.shape;
        let builder = self.q.builder();
        let dtype = self.q.dtype().accumulator();
        let groups = self.k.shape()[2];
        // The heads that share a group's keys get an axis of their own.
        let [q, k, v] = [self.q, self.k, self.v].map(|x| x.move_axis(1, 2).cast(dtype));
        let depth = q.shape()[3];
        let q = q.reshape([batch, groups, heads / groups, queries, depth]);
        let scale = self.scale.unwrap_or(1.0 / (depth as f64).sqrt());
        let scaled = q.matmul(k.unsqueeze(2).transpose()).alpha(scale).emit().reshape(self.shape);
        let capped = self
            .softcap
            .map(literal)
            .map_or(scaled, |it| scaled.map(&format!("{it} * tanh(x / {it})")));
        self.masks.extend(self.visibility());
        let masked = Self::apply(capped, &self.masks, dtype);

        let inputs = [("weight", masked.softmax()), ("peak", masked.max([3]).unsqueeze(3))];
        let weights = builder.map("select(peak == -1e999, 0, weight)", &inputs).emit();
        let grouped = weights.reshape([batch, groups, heads / groups, queries, keys]);
        let width = self.v.shape()[3];
        let out = grouped.matmul(v.unsqueeze(2)).emit().reshape([batch, heads, queries, width]);
        Ok(Scores {
            scaled,
            capped,
            masked,
            weights,
            out: out.move_axis(1, 2).cast(self.q.dtype()),
        })
    }
}
