//! Cases for the convolutions and `pool`.

use serde_json::json;
use stream_executor_sdk::ops::Window;

use super::{Drafts, FLOATS, INFINITY, NAN, PAST_GRID};
use crate::DType::{self, Bf16, F16, F32, F64};
use crate::check::draft::{Arg, Draft, arg};

/// The shapes of an input and its filters, and how the window moves.
#[derive(Clone)]
pub(super) struct Geometry {
    x: Vec<usize>,
    w: Vec<usize>,
    windows: Vec<Window>,
}

/// The number of groups follows from the last axes of `x` and `w`.
pub(super) fn filters(x: &[usize], w: &[usize]) -> Geometry {
    let window = |axis: usize| Window { input: x[axis], size: w[axis], ..Window::UNIT };
    Geometry { x: x.to_vec(), w: w.to_vec(), windows: (1..x.len() - 1).map(window).collect() }
}

fn windows(x: &[usize], window: &[usize]) -> Geometry {
    filters(x, &[&x[x.len() - 1..], window, &[1]].concat())
}

impl Geometry {
    /// Calls `set` for the window of each axis, with `values` repeated as needed.
    fn each<T: Copy>(mut self, values: &[T], set: fn(&mut Window, T)) -> Self {
        for (window, &value) in self.windows.iter_mut().zip(values.iter().cycle()) {
            set(window, value);
        }
        self
    }

    fn stride(self, strides: &[usize]) -> Self {
        self.each(strides, |window, stride| window.stride = stride)
    }

    fn dilation(self, dilations: &[usize]) -> Self {
        self.each(dilations, |window, dilation| window.dilation = dilation)
    }

    pub fn padding(self, pairs: &[(usize, usize)]) -> Self {
        self.each(pairs, |window, (before, after)| {
            window.before = before;
            window.after = after;
        })
    }

    fn list(&self, field: fn(&Window) -> usize) -> Vec<usize> {
        self.windows.iter().map(field).collect()
    }

    fn x(&self, dtype: DType) -> Arg {
        arg(dtype, &self.x)
    }

    fn w(&self, dtype: DType) -> Arg {
        arg(dtype, &self.w)
    }

    fn y(&self, dtype: DType) -> Arg {
        arg(dtype, &Window::shape(self.x[0], &self.windows, self.w[0]))
    }

    /// A thunk with the attributes that convolutions and `pool` share.
    fn draft(&self, op: &str) -> Draft {
        let padding: Vec<_> = self.windows.iter().map(|w| [w.before, w.after]).collect();
        Draft::of(op).set("stride", self.list(|w| w.stride)).set("padding", json!(padding))
    }

    /// A thunk with the attributes that the three passes of a convolution share.
    fn convolution(&self, op: &str) -> Draft {
        let last = self.x.len() - 1;
        let groups = self.x[last].checked_div(self.w[last]).unwrap_or(1);
        self.draft(op).set("dilation", self.list(|w| w.dilation)).set("groups", groups)
    }

    pub fn conv(&self, dtype: DType) -> Draft {
        let draft = self.convolution("conv");
        draft.read("x", self.x(dtype)).read("w", self.w(dtype)).write("out", self.y(dtype))
    }

    fn grad_input(&self, dtype: DType) -> Draft {
        let draft = self.convolution("conv_grad_input");
        draft.read("dy", self.y(dtype)).read("w", self.w(dtype)).write("out", self.x(dtype))
    }

    fn grad_filter(&self, dtype: DType) -> Draft {
        let draft = self.convolution("conv_grad_filter");
        draft.read("x", self.x(dtype)).read("dy", self.y(dtype)).write("out", self.w(dtype))
    }

    fn pool(&self, mode: &str, dtype: DType) -> Draft {
        let draft = self.draft("pool").read("x", self.x(dtype)).write("out", self.y(dtype));
        let mut draft = draft.set("window", self.list(|w| w.size)).set("mode", mode);
        let dilation = self.list(|w| w.dilation);
        // A plugin that predates the field can run the other cases.
        if dilation.iter().any(|&step| step > 1) {
            draft = draft.set("dilation", dilation);
        }
        if mode == "max" { draft.exact() } else { draft }
    }
}

/// Adds a bias, a residual and an activation to a convolution.
fn with_epilogue(conv: Draft, activation: &str) -> Draft {
    conv.per_column("bias").like_out("residual").set("activation", activation)
}

pub(super) fn add(cases: &mut Drafts) {
    every_pass(cases);
    forward(cases);
    pool(cases);
}

fn every_pass(cases: &mut Drafts) {
    // With channels in multiples of 8, vendors choose tensor cores, and may round `f32` to TF32.
    let tiles = filters(&[2, 6, 6, 16], &[32, 3, 3, 16]).padding(&[(1, 1)]);
    let uneven = filters(&[2, 7, 8, 3], &[5, 3, 2, 3]).padding(&[(2, 0), (0, 1)]).stride(&[2, 1]);
    let grouped = filters(&[2, 19, 6], &[4, 3, 3]).dilation(&[2]).padding(&[(2, 2)]);
    let volume = filters(&[1, 4, 5, 6, 2], &[3, 2, 3, 2, 2]).stride(&[1, 2, 3]).padding(&[(1, 1)]);
    // Some pixels are in no window, and some windows hold only padding.
    let gaps = filters(&[1, 9, 8, 2], &[3, 2, 1, 2]).stride(&[4, 3]).padding(&[(3, 0), (0, 0)]);
    // Under a stride, neighbouring pixels meet different taps.
    let strided =
        filters(&[2, 15, 12, 48], &[80, 3, 4, 24]).stride(&[2, 3]).padding(&[(1, 1), (2, 1)]);
    let dilated =
        filters(&[1, 13, 11, 8], &[16, 3, 2, 8]).stride(&[2]).dilation(&[2, 3]).padding(&[(2, 1)]);
    let depthwise = filters(&[2, 9, 9, 8], &[8, 3, 3, 1]).padding(&[(1, 1)]);
    let plain = filters(&[2, 6, 5, 4], &[6, 3, 3, 4]);

    type Pass = fn(&Geometry, DType) -> Draft;
    let passes: [(_, Pass); 3] = [
        ("conv", Geometry::conv),
        ("conv_grad_input", Geometry::grad_input),
        ("conv_grad_filter", Geometry::grad_filter),
    ];
    for (op, pass) in passes {
        let mut add = |name: &str, draft| cases.add(&format!("{op}/{name}"), draft);
        for dtype in [F16, Bf16, F32] {
            add("tiles", pass(&tiles, dtype));
        }
        add("many-tiles-grouped-strided", pass(&strided, F16));
        add("strided-dilated", pass(&dilated, Bf16));
        add("depthwise", pass(&depthwise, F16));
        add("uneven-padding", pass(&uneven, F32));
        add("1d-grouped-dilated", pass(&grouped, F64));
        add("3d-strided", pass(&volume, F32));
        add("gaps-misaligned", pass(&gaps, F32).vary_all(Arg::misaligned));
        add("channels-first", pass(&plain, F32).vary_all(Arg::channels_first));
    }
    let upsampling = filters(&[1, 8, 8, 8], &[8, 4, 4, 8]).stride(&[2]).padding(&[(1, 1)]);
    let upsampling = upsampling.grad_input(F32).vary("w", Arg::constant);
    cases.add("conv_grad_input/constant-fast", upsampling.fast());
    cases.add("conv_grad_input/no-filters", filters(&[1, 5, 2], &[0, 3, 2]).grad_input(F32));
    cases.add("conv_grad_filter/no-images", filters(&[0, 5, 2], &[3, 3, 2]).grad_filter(F32));
    let long = filters(&[2, 4100, 2], &[2, 2, 2]).grad_filter(F16);
    cases.add("conv_grad_filter/long-sum", long.vary_all(|arg| arg.range(0.0, 1.0)));
}

fn forward(cases: &mut Drafts) {
    let wide = filters(&[1, 5, 5, 64], &[64, 3, 3, 64]).padding(&[(1, 1)]);
    for dtype in [F16, Bf16, F32] {
        let fused = with_epilogue(wide.conv(dtype), "relu").vary("w", Arg::constant);
        cases.add("conv/bias-residual-relu", fused.vary("bias", Arg::constant));
    }
    let narrow = filters(&[2, 8, 8, 8], &[8, 3, 3, 8]).padding(&[(1, 1)]);
    let in_place = with_epilogue(narrow.conv(F16), "silu").in_place("residual", "out");
    cases.add("conv/residual-in-place-silu", in_place);
    cases.add("conv/misaligned", with_epilogue(narrow.conv(F16), "relu").vary_all(Arg::misaligned));
    let photograph = filters(&[2, 20, 18, 3], &[24, 7, 7, 3]).stride(&[2]).padding(&[(3, 3)]);
    let photograph = photograph.conv(F16).vary("w", Arg::constant).per_column("bias");
    cases.add("conv/three-channels", photograph);
    // The sum alone is past the largest `f16`.
    let large = filters(&[1, 3, 3, 8], &[8, 2, 2, 8]).conv(F16).vary("x", |x| x.values(&[50.0]));
    let large = large.vary("w", |w| w.values(&[50.0])).per_column("bias");
    cases.add("conv/bias-before-rounding", large.vary("bias", |bias| bias.values(&[-60_000.0])));
    cases.add("conv/fast", narrow.conv(F32).fast());
    let pointwise = filters(&[1, 9, 7, 17], &[33, 1, 1, 17]).conv(F32);
    cases.add(
        "conv/pointwise-padded-gelu",
        with_epilogue(pointwise, "gelu").vary_all(|a| a.padded(3)),
    );
    let depthwise = filters(&[2, 9, 9, 8], &[16, 3, 3, 1]).stride(&[2]).padding(&[(0, 1)]);
    let depthwise = depthwise.conv(F32).vary("w", Arg::constant).per_column("bias");
    cases.add("conv/depthwise-gelu_tanh", depthwise.set("activation", "gelu_tanh"));
    let per_channel = filters(&[2, 9, 7, 16], &[16, 3, 5, 1]).stride(&[2, 1]).padding(&[(1, 2)]);
    let fused = with_epilogue(per_channel.conv(F16), "silu").vary("w", Arg::constant);
    cases.add("conv/depthwise-residual-in-place", fused.in_place("residual", "out"));
    let views = with_epilogue(per_channel.conv(F32), "relu").vary("x", Arg::channels_first);
    cases.add("conv/depthwise-views", views.vary("w", Arg::spaced).vary("bias", Arg::misaligned));
    let wide = filters(&[3, 30, 29, 24], &[24, 7, 7, 1]).padding(&[(3, 3)]).conv(F16);
    cases.add("conv/depthwise-7x7", wide.per_column("bias").vary("w", Arg::constant));
    let long = filters(&[1, 400, 6], &[6, 301, 1]).padding(&[(100, 0)]);
    cases.add("conv/depthwise-long", long.conv(F32));
    let frames = filters(&[3, 12, 2], &[4, 5, 2]).conv(F32).vary("x", |x| x.strides(&[8, 2, 1]));
    cases.add("conv/overlapping-frames", frames.vary("w", |w| w.channels_first().constant()));
    cases.add("conv/batch-past-grid", filters(&[PAST_GRID, 2, 1], &[1, 2, 1]).conv(F32));
    cases.add("conv/no-images", filters(&[0, 5, 2], &[3, 3, 2]).conv(F32));
    cases.add("conv/no-channels", with_epilogue(filters(&[2, 5, 0], &[3, 3, 0]).conv(F32), "relu"));
}

fn pool(cases: &mut Drafts) {
    let image = windows(&[2, 9, 8, 8], &[3, 3]).stride(&[2]).padding(&[(1, 1)]);
    for dtype in FLOATS {
        // The inputs are negative, so a kernel that pads with zeros gives a wrong maximum.
        cases.add("pool/max", image.pool("max", dtype).vary("x", |x| x.range(-2.0, -1.0)));
    }
    let lowest = image.pool("max", F32).vary("x", |x| x.values(&[-INFINITY]));
    cases.add("pool/max-of-minus-infinity", lowest);
    let uneven = windows(&[2, 7, 6, 3], &[3, 2]).stride(&[2, 1]).padding(&[(0, 2), (1, 0)]);
    cases.add("pool/avg-uneven-padding", uneven.pool("avg", F32));
    cases.add("pool/avg-count-padding", uneven.pool("avg", F64).set("count_padding", true));
    let global = windows(&[2, 33, 33, 3], &[33, 33]).pool("avg", Bf16);
    cases.add("pool/avg-global", global.vary("x", |x| x.range(0.0, 1.0)));
    let line = windows(&[3, 65, 5], &[4]).stride(&[5]).pool("avg", F16);
    cases.add("pool/1d-padded-misaligned", line.vary_all(|arg| arg.padded(2).misaligned()));
    let volume = windows(&[1, 4, 5, 6, 3], &[2, 3, 2]).padding(&[(1, 0)]).pool("max", F32);
    cases.add("pool/3d-channels-first", volume.vary_all(Arg::channels_first));
    let dilated = windows(&[2, 9, 8, 4], &[3, 2]).dilation(&[2, 3]).padding(&[(3, 1)]);
    cases.add("pool/avg-dilated", dilated.pool("avg", F32));
    let ties =
        |x: Arg| x.fill(|at, random| if at % 41 == 0 { NAN } else { (3.0 * random).floor() });
    let found = dilated.pool("max", F16).write("indices", dilated.y(DType::I64));
    cases.add("pool/max-dilated-indices", found.vary("x", ties));
    cases.add("pool/batch-past-grid", windows(&[PAST_GRID, 2, 1], &[2]).pool("max", F32));
}
