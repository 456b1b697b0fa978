use stream_executor_sdk::DType::{self, Bf16, F16, F32, F64};
use stream_executor_sdk::Descriptor;
use stream_executor_sdk::ops::{Conv, Op};

use super::Order::{self, Dense, Padded, Reversed};
use super::{Case, MACHINES, activate};
use crate::ops::winograd::TileSize::{Four, Two};
use crate::ops::{conv, winograd};

/// 3×3 filters over `x`, with a bias and a residual in place.
fn convolution(
    x: [usize; 4],
    filters: usize,
    padding: [usize; 4],
    dtype: DType,
    order: Order,
) -> Descriptor {
    let y = [x[0], x[1] + padding[0] + padding[1] - 2, x[2] + padding[2] + padding[3] - 2, filters];
    Descriptor::new("conv")
        .read("x", order.layout(dtype, &x))
        .read("w", order.layout(dtype, &[filters, 3, 3, x[3]]))
        .read("bias", order.layout(dtype, &[filters]))
        .in_place("residual", "out", order.layout(dtype, &y))
        .set("padding", padding)
}

fn parse(case: &Case) -> Conv {
    let Op::Conv(op) = case.op() else { unreachable!() };
    op
}

/// The results before the activation.
fn reference(case: &Case) -> Vec<f64> {
    let op = parse(case);
    let [x, w, bias, residual] = ["x", "w", "bias", "residual"].map(|name| case.operand(name));
    let down = op.windows[0];
    let across = op.windows[1];
    let channels = op.x.shape[3];
    let filters = op.w.shape[0];
    let element = |at: usize| {
        let line = at / filters / across.output();
        let filter = at % filters;
        let mut sum = bias(filter) + residual(at);
        for tap in 0..9 {
            let row = (line % down.output() + tap / 3).wrapping_sub(down.before);
            let column = (at / filters % across.output() + tap % 3).wrapping_sub(across.before);
            if row < down.input && column < across.input {
                let pixel = (line / down.output() * down.input + row) * across.input + column;
                let term = |c| x(pixel * channels + c) * w((filter * 9 + tap) * channels + c);
                sum += (0..channels).map(term).sum::<f64>();
            }
        }
        sum
    };
    (0..op.y.len()).map(element).collect()
}

/// Checks the direct product and both sizes of tile, for constant filters and for any others.
fn check(descriptor: Descriptor, activation: &str) {
    for constant in [&[][..], &["w"]] {
        let case = Case::new(descriptor.clone().set("activation", activation), constant);
        let expected: Vec<_> =
            reference(&case).into_iter().map(|x| activate(activation, x)).collect();
        let op = parse(&case);
        case.check(&expected, |machine| {
            typed!(real op.x.dtype, conv::plan(machine, &op)).flatten().unwrap()
        });
        for size in [Two, Four] {
            case.check(&expected, |machine| {
                typed!(real op.x.dtype, winograd::plan(machine, &op, size)).unwrap()
            });
        }
    }
}

#[test]
fn tiles_that_overhang_the_image_are_cut_off() {
    for side in 1..=5 {
        check(convolution([2, side, 7 - side, 16], 16, [1; 4], F32, Padded), "relu");
    }
}

#[test]
fn any_padding_is_right() {
    for padding in [[0; 4], [2, 0, 0, 1], [7, 6, 0, 9]] {
        check(convolution([1, 6, 5, 8], 8, padding, F32, Dense), "silu");
    }
}

#[test]
fn channels_and_filters_need_not_fill_vectors() {
    for (channels, filters) in [(1, 1), (3, 5), (19, 88), (35, 147)] {
        check(convolution([1, 5, 6, channels], filters, [1; 4], F32, Padded), "relu");
    }
}

#[test]
fn every_type_and_layout_is_right() {
    for dtype in [F16, Bf16, F32, F64] {
        for order in [Dense, Reversed] {
            check(convolution([2, 7, 5, 18], 24, [1; 4], dtype, order), "silu");
        }
    }
}

#[test]
fn blocks_cover_few_tiles_with_many_filters_and_many_tiles() {
    check(convolution([1, 9, 9, 130], 150, [1; 4], F32, Dense), "relu");
    check(convolution([1, 9, 9, 20], 139, [1; 4], F32, Dense), "relu");
    check(convolution([1, 33, 35, 16], 80, [1; 4], F32, Dense), "relu");
    check(convolution([3, 41, 43, 5], 70, [1; 4], F32, Dense), "relu");
}

#[test]
fn a_pixel_that_is_not_finite_leaves_no_wrong_number_and_spreads_no_further_than_its_tiles() {
    const SIDE: usize = 10;
    let descriptor = convolution([1, SIDE, SIDE, 8], 16, [1; 4], F32, Dense);
    for poison in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
        for pixel in (0..SIDE).flat_map(|i| [i * SIDE + i, i * SIDE + 3]) {
            let mut case = Case::new(descriptor.clone().set("activation", "relu"), &["w"]);
            case.values[0][pixel * 8] = poison;
            let op = parse(&case);
            let sums = reference(&case);
            for (machine, (size, reach)) in
                MACHINES.iter().flat_map(|m| [(m, (Two, 1)), (m, (Four, 3))])
            {
                let results = case.run(&*winograd::plan::<f32>(machine, &op, size));
                for (at, (&found, &sum)) in results.iter().zip(&sums).enumerate() {
                    let distance = (at / 16 / SIDE)
                        .abs_diff(pixel / SIDE)
                        .max((at / 16 % SIDE).abs_diff(pixel % SIDE));
                    let is_right = !sum.is_nan()
                        && (found == sum.max(0.0) || (found - sum.max(0.0)).abs() < 1e-4);
                    assert!(
                        is_right || (found.is_nan() && distance <= reach),
                        "{poison} in {pixel} gives {found} at {at}, {size:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn winograd_is_chosen_and_named_only_where_it_applies_and_saves_work() {
    let square =
        |side, channels| convolution([1, side, side, channels], channels, [1; 4], F32, Dense);
    let dilated = square(40, 64).set("dilation", [2, 2]).set("padding", [2; 4]);
    let colour = convolution([1, 40, 40, 3], 64, [1; 4], F32, Dense);
    for (descriptor, suffix) in
        [(square(40, 64), "+winograd"), (square(2, 64), ""), (colour, ""), (dilated, "")]
    {
        let case = Case::new(descriptor, &["w"]);
        for isa in MACHINES.iter().map(|machine| machine.isa) {
            assert_eq!(
                winograd::algorithms(isa, &case.descriptor)[0].name,
                format!("{}{suffix}", isa.name())
            );
        }
    }
}
