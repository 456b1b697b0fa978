//! The ops that a thin product's threads do with its results: a gate, a rotation, a cache's write.

use stream_executor_sdk::ops::{Map, Scatter};
use stream_executor_sdk::{DType, Error, Layout, Result};

use crate::kernels::Source;
use crate::pipeline::Tensor;

/// The most results of a map that one element serves.
const MAX_COPIES: usize = 2;
/// The most indices of a scatter, each of which is compared with all later ones.
const MAX_INDICES: usize = 8;

/// An op that reads the result of the product, or that of another tail.
pub(crate) struct Tail {
    pub op: TailOp,
    /// Its view of that result. The offset counts from the result's first element.
    pub view: Layout,
    /// For a map that has a second such view, how much further on that starts.
    pub distance: Option<usize>,
    /// The tails that read this one's result.
    pub followers: Vec<Tail>,
}

pub(crate) enum TailOp {
    /// `given` has the places of the inputs that are views of the result, the first view first.
    Map { op: Map, given: Vec<usize> },
    /// Its updates are the view.
    Scatter(Scatter),
}

fn refusal(reason: &str) -> Error {
    Error::Unsupported(format!("an op cannot follow in the product's launch, since {reason}"))
}

impl Tail {
    /// Whether its first view lies in the first half of every `2 · distance` elements.
    pub(super) fn reads_first_halves(&self, distance: usize) -> bool {
        let within = self.view.axes().filter(|(_, stride)| !stride.is_multiple_of(2 * distance));
        let reach: usize = within.map(|(size, stride)| (size - 1) * stride).sum();
        self.view.offset % (2 * distance) + reach < distance
    }

    fn source(&self) -> Result<Source> {
        let positions = Layout::dense(DType::F32, self.view.shape.clone());
        let mut distinct = self.view.clone();
        let mut copies = positions.clone();
        for (axis, &stride) in self.view.strides.iter().enumerate() {
            let unaffected = if stride == 0 { &mut distinct } else { &mut copies };
            unaffected.shape[axis] = 1;
        }
        if !distinct.is_writable() {
            return Err(refusal("it reads elements several times"));
        }

        let mut source = Source::new("tail", include_str!("tail.cu"), DType::F32);
        source.declare(position_of(&distinct, &positions));
        match &self.op {
            TailOp::Map { op, given } if copies.len() <= MAX_COPIES => source
                .include("map", Source::map_part(op, given, 1)?)
                .tensor("out", &Tensor::from(&op.out))
                .offsets("copy_at", &copies.shape, &copies.strides)
                .define("COPIES", copies.len())
                .tails(&self.followers)?,
            TailOp::Scatter(op) if copies.len() == 1 && op.indices.len() <= MAX_INDICES => source
                .include("map", None)
                .tensor("indices", &Tensor::from(&op.indices))
                .tensor("table", &Tensor::from(&op.out))
                .sizes(&[("INDICES", op.indices.len()), ("ROWS", op.out.shape[0])])
                .sizes(&[("WIDTH", op.updates.len() / op.indices.len())]),
            _ => return Err(refusal("it has too much work for each element")),
        };
        Ok(source)
    }
}

/// The function from an offset to its position in `view`, which names no element twice. `positions`
/// is the dense layout that counts them.
fn position_of(view: &Layout, positions: &Layout) -> String {
    let start = view.offset;
    let mut text = format!(
        "static SE_DEVICE Location<Index> position_of(Index offset) {{ \
         Location<Index> found = {{0, offset >= Index({start})}}; offset -= Index({start}); "
    );
    for axis in view.axes_by_stride().into_iter().filter(|&axis| view.shape[axis] > 1) {
        let size = view.shape[axis];
        let stride = view.strides[axis];
        let period = positions.strides[axis];
        text += &format!(
            "found.is_inside &= offset / Index({stride}) < Index({size}); \
             found.offset += offset / Index({stride}) * Index({period}); offset %= Index({stride}); "
        );
    }
    text + "found.is_inside &= offset == 0; return found; }"
}

impl Source {
    /// Includes the tails. Defines `FOLLOW(offset, value)` and `FOLLOW_PAIR(offset, values)`, which call
    /// those that take one element and those that take two.
    pub(super) fn tails(&mut self, tails: &[Tail]) -> Result<&mut Self> {
        let mut of_singles = String::new();
        let mut of_pairs = String::new();
        for (place, tail) in tails.iter().enumerate() {
            self.include(&format!("tail{place}"), tail.source()?);
            let calls = if tail.distance.is_some() { &mut of_pairs } else { &mut of_singles };
            *calls += &format!("tail{place}.take(offset, values); ");
        }
        self.define("FOLLOW(offset, values)", of_singles);
        Ok(self.define("FOLLOW_PAIR(offset, values)", of_pairs))
    }
}
