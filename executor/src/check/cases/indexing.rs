//! Cases for the gathers and the scatters.

use super::{Drafts, INFINITY, PAST_GRID};
use crate::DType::{self, Bf16, Bool, F16, F32, F64, I8, I32, I64, U8, U16, U32, U64};
use crate::check::draft::{Arg, Draft, arg};

fn gather(dtype: DType, table: &[usize], index: DType, indices: &[usize]) -> Draft {
    let out = arg(dtype, &[indices, &table[1..]].concat());
    let indices = arg(index, indices).range(0.0, table[0] as f64);
    let draft = Draft::of("gather").read("table", arg(dtype, table)).read("indices", indices);
    draft.write("out", out).exact()
}

fn scatter(dtype: DType, out: &[usize], index: DType, indices: &[f64]) -> Draft {
    let updates = arg(dtype, &[&[indices.len()], &out[1..]].concat());
    let indices = arg(index, &[indices.len()]).values(indices);
    let draft = Draft::of("scatter").read("updates", updates).read("indices", indices);
    draft.update("out", arg(dtype, out)).exact()
}

/// The shapes of a gather or a scatter.
struct Shapes<'a> {
    table: &'a [usize],
    indices: &'a [usize],
    list: &'a [usize],
}

impl Shapes<'_> {
    /// Indices from -7 to 7, so that some are past either end of each axis.
    fn indices(&self, dtype: DType) -> Arg {
        arg(dtype, self.indices).range(-7.9, 7.9)
    }

    fn gather(&self, op: &str, dtype: DType) -> Draft {
        let draft = Draft::of(op).read("table", arg(dtype, self.table));
        draft.read("indices", self.indices(I64)).write("out", arg(dtype, self.list)).exact()
    }

    fn scatter(&self, op: &str, mode: &str, dtype: DType) -> Draft {
        let draft = Draft::of(op).set("mode", mode).read("updates", arg(dtype, self.list));
        draft.read("indices", self.indices(I32)).update("out", arg(dtype, self.table))
    }
}

pub(super) fn add(cases: &mut Drafts) {
    whole_rows(cases);
    any_axis(cases);
}

fn whole_rows(cases: &mut Drafts) {
    // Indices that turn into rows 1 and 2 if they are cut to 32 bits.
    let wild = [3.0, -1.0, 11.0, 0.0, 4_294_967_297.0, -4_294_967_294.0, 10.0, INFINITY, -INFINITY];
    let widths = [(F16, 64), (Bf16, 3), (F32, 65), (F64, 2), (I32, 4), (I64, 1), (U8, 7)];
    for ((dtype, width), index) in widths.into_iter().zip([I32, I64].into_iter().cycle()) {
        let clamped = gather(dtype, &[11, width], index, &[2, 5]);
        cases.add("gather/clamps", clamped.vary("indices", |indices| indices.values(&wild)));
        cases.add("scatter/drops", scatter(dtype, &[11, width], index, &wild));
    }
    let views = gather(F32, &[9, 3, 4], I32, &[2, 3]).vary("table", |t| t.swapped(1).constant());
    let views = views.vary("indices", Arg::transposed);
    cases.add("gather/views", views.vary("out", |out| out.padded(1)));
    cases.add("gather/misaligned", gather(F16, &[5, 16], I64, &[]).vary_all(Arg::misaligned));
    cases.add("gather/rows-past-grid", gather(F32, &[100], I32, &[PAST_GRID]));

    let views = scatter(F32, &[6, 3, 4], I32, &[4.0, 0.0, 5.0]).vary("indices", Arg::spaced);
    let views = views.vary("updates", Arg::transposed);
    cases.add("scatter/views", views.vary("out", |out| out.swapped(1).spaced().misaligned()));
    // Any update with a repeated index may win, so all updates hold the same row.
    let equal = scatter(F32, &[4, 33], I64, &[2.0, 2.0, 0.0, 2.0]);
    cases.add("scatter/equal-indices", equal.vary("updates", |updates| updates.broadcast(0)));
    cases.add("scatter/no-updates", scatter(F32, &[4, 3], I32, &[]));
    let reversed: Vec<_> = (0..PAST_GRID).rev().map(|row| row as f64).collect();
    cases.add("scatter/rows-past-grid", scatter(F32, &[PAST_GRID], I32, &reversed));
}

fn any_axis(cases: &mut Drafts) {
    let middle = Shapes { table: &[3, 5, 4], indices: &[2, 6], list: &[3, 2, 6, 4] };
    cases.add("gather/middle-axis", middle.gather("gather", U16).set("axis", 1));
    let views = middle.gather("gather", F32).set("axis", 1).set("from_end", true);
    let views = views.vary("table", Arg::channels_first).vary("indices", Arg::transposed);
    cases.add("gather/from-end-views", views.vary("out", |out| out.swapped(1).misaligned()));
    cases.add("scatter/add-middle-axis", middle.scatter("scatter", "add", F32).set("axis", 1));
    // The sums need more bits than `bf16` has.
    let crowded = Shapes { table: &[3, 2], indices: &[5000], list: &[5000, 2] };
    let crowded = crowded.scatter("scatter", "add", Bf16).vary("updates", |it| it.range(0.0, 1.0));
    cases.add("scatter/add-many-to-one", crowded);

    let elements = Shapes { table: &[4, 5, 6], indices: &[3, 9, 6], list: &[3, 9, 6] };
    for dtype in [Bool, U64] {
        let draft = elements.gather("gather_elements", dtype).set("axis", 1);
        cases.add("gather_elements/from-end", draft.set("from_end", true));
    }
    for (mode, dtype) in [("add", I8), ("add", U32), ("multiply", F64), ("max", F16), ("min", I64)]
    {
        let draft = elements.scatter("scatter_elements", mode, dtype).set("axis", 1);
        cases.add(&format!("scatter_elements/{mode}"), draft.set("from_end", true));
    }
    let distinct = Shapes { table: &[2, 5], indices: &[2, 3], list: &[2, 3] };
    let replace = distinct.scatter("scatter_elements", "replace", F16).set("axis", 1).exact();
    let replace = replace.vary("indices", |it| it.values(&[4.0, 0.0, 5.0, -1.0, 2.0, 1.0]));
    cases.add("scatter_elements/replace", replace.vary("out", Arg::transposed));

    let batched = Shapes { table: &[2, 5, 6, 3], indices: &[2, 7, 2], list: &[2, 7, 3] };
    let gather = batched.gather("gather_nd", F32).set("batch_axes", 1).set("from_end", true);
    cases.add("gather_nd/batch", gather.vary("indices", Arg::transposed));
    let points = Shapes { table: &[5, 6], indices: &[2], list: &[] };
    cases.add("gather_nd/one-element", points.gather("gather_nd", I32));
    let scatter = batched.scatter("scatter_nd", "add", F64).set("batch_axes", 1);
    cases.add("scatter_nd/add-batch", scatter.set("from_end", true));
    let slices = Shapes { table: &[4, 3, 5], indices: &[3, 2], list: &[3, 5] };
    let replace = slices.scatter("scatter_nd", "replace", U8);
    let replace = replace.vary("indices", |it| it.values(&[3.0, 1.0, 0.0, 3.0, 1.0, 2.0]));
    cases.add("scatter_nd/replace", replace);
}
