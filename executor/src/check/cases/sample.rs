//! Cases for `resize` and `grid_sample`.

use super::{Drafts, INFINITY, NAN};
use crate::DType::{self, Bf16, F16, F32, F64};
use crate::check::draft::{Arg, Draft, arg};

fn resize(mode: &str, dtype: DType, shape: &[usize], axis: usize, length: usize) -> Draft {
    let mut resized = shape.to_vec();
    resized[axis] = length;
    let draft = Draft::of("resize").set("mode", mode).set("axis", axis);
    draft.read("x", arg(dtype, shape)).write("out", arg(dtype, &resized))
}

/// Samples images of `shape` at `points`, some of which lie well outside them.
fn grid_sample(mode: &str, dtype: DType, shape: &[usize], points: &[usize]) -> Draft {
    let ending_in = |last: usize| [&shape[..1], points, &[last]].concat();
    Draft::of("grid_sample")
        .set("mode", mode)
        .read("x", arg(dtype, shape))
        .read("grid", arg(F32, &ending_in(points.len())).range(-3.5, 3.5))
        .write("out", arg(dtype, &ending_in(shape[shape.len() - 1])))
}

pub(super) fn add(cases: &mut Drafts) {
    let image = &[2, 7, 5, 16];
    let infinite = resize("nearest", F32, image, 1, 10).vary("x", |x| x.except(&[(80, INFINITY)]));
    cases.add("resize/nearest", infinite.exact());
    cases.add("resize/linear-up", resize("linear", F16, image, 2, 12));
    let corners = resize("linear", F64, &[3, 700], 1, 1399).set("start", 0).set("step", 0.5);
    cases.add("resize/linear-last-axis", corners);
    let cubic = resize("cubic", F32, &[2, 9, 3], 1, 20).set("cubic_a", -0.5);
    cases.add("resize/cubic-exclude-outside", cubic.set("exclude_outside", true));
    let shrunk = resize("cubic", F32, &[2, 40, 6], 1, 9).set("stretch", 40.0 / 9.0);
    let shrunk = shrunk.vary("x", Arg::channels_first).vary("out", |it| it.padded(1).misaligned());
    cases.add("resize/antialias-views", shrunk);
    let outside = resize("linear", Bf16, &[6, 4], 0, 9).set("start", 9).set("step", -1.7);
    cases.add("resize/backward-past-both-ends", outside);

    let image = &[2, 5, 6, 8];
    let wild = grid_sample("linear", F32, image, &[9, 7]);
    let special = [(0, NAN), (3, INFINITY), (4, -1e30)];
    cases.add("grid_sample/linear-zeros", wild.vary("grid", |grid| grid.except(&special)));
    let nearest = grid_sample("nearest", F16, image, &[9, 7]).set("outside", "border");
    cases.add("grid_sample/nearest-border", nearest.set("align_corners", true).exact());
    let cubic = grid_sample("cubic", F32, &[2, 5, 6, 3], &[4, 7]).set("outside", "reflection");
    cases.add("grid_sample/cubic-reflection-views", cubic.vary_all(Arg::channels_first));
    let volume = grid_sample("linear", F64, &[1, 4, 1, 3, 2], &[3, 2, 5]);
    let volume = volume.set("outside", "reflection").set("align_corners", true);
    cases.add("grid_sample/3d-reflection", volume);
    cases.add("grid_sample/1d", grid_sample("cubic", Bf16, &[2, 9, 4], &[30]));
}
