//! Depthwise convolutions, strided gradients and pools, over one list of windows.

use stream_executor_sdk::DType::{self, F16, F32, F64};
use stream_executor_sdk::Descriptor;
use stream_executor_sdk::ops::{Conv, ConvPass, Op, Window};

use super::Order::{self, Dense, Padded, Reversed};
use super::{Case, activate};
use crate::ops::{transposed_conv, window};

const fn along(
    input: usize,
    size: usize,
    stride: usize,
    dilation: usize,
    padding: [usize; 2],
) -> Window {
    Window { input, size, stride, dilation, before: padding[0], after: padding[1] }
}

const GEOMETRIES: &[&[Window]] = &[
    &[along(9, 3, 1, 1, [1, 1]), along(19, 3, 1, 1, [1, 1])],
    &[along(7, 3, 2, 1, [0, 1]), along(26, 4, 2, 1, [1, 1])],
    &[along(5, 7, 1, 1, [3, 3]), along(5, 7, 2, 1, [3, 3])],
    &[along(4, 3, 2, 1, [1, 1]), along(37, 3, 2, 1, [0, 1])],
    &[along(3, 5, 1, 1, [2, 2]), along(21, 5, 1, 1, [2, 2])],
    &[along(35, 5, 2, 1, [4, 2])],
    &[along(2, 7, 1, 1, [3, 3]), along(17, 7, 1, 1, [3, 6])],
    &[along(9, 3, 1, 1, [1, 1]), along(4, 4, 1, 1, [0, 0])],
    &[along(1100, 5, 2, 3, [9, 4])],
    &[along(41, 2, 3, 1, [1, 0])],
    &[along(4, 2, 2, 1, [0, 0]), along(5, 2, 1, 2, [1, 0]), along(11, 3, 2, 2, [2, 4])],
];

fn with_geometry(descriptor: Descriptor, windows: &[Window]) -> Descriptor {
    let list = |field: fn(&Window) -> usize| windows.iter().map(field).collect::<Vec<_>>();
    let padding: Vec<_> = windows.iter().flat_map(|it| [it.before, it.after]).collect();
    descriptor
        .set("stride", list(|it| it.stride))
        .set("dilation", list(|it| it.dilation))
        .set("padding", padding)
}

fn shape(first: usize, windows: &[Window], size: fn(&Window) -> usize, last: usize) -> Vec<usize> {
    [first].into_iter().chain(windows.iter().map(size)).chain([last]).collect()
}

/// The pixel of the input under each tap of each output pixel, in a batch of two, as
/// `[output, tap, input]`.
fn taps(windows: &[Window]) -> Vec<[usize; 3]> {
    let mut taps = vec![[0, 0, 0], [1, 0, 1]];
    for window in windows {
        let outer = std::mem::take(&mut taps);
        for [output, tap, input] in outer {
            for (at, step) in
                (0..window.output()).flat_map(|at| (0..window.size).map(move |step| (at, step)))
            {
                let under =
                    (at * window.stride + step * window.dilation).wrapping_sub(window.before);
                if under < window.input {
                    taps.push([
                        output * window.output() + at,
                        tap * window.size + step,
                        input * window.input + under,
                    ]);
                }
            }
        }
    }
    taps
}

/// `sizes` are the groups, and the channels and the filters of one.
fn convolution(
    pass: ConvPass,
    windows: &[Window],
    sizes: [usize; 3],
    dtype: DType,
    order: Order,
) -> Descriptor {
    let [groups, channels, filters] = sizes;
    let x = order.layout(dtype, &shape(2, windows, |it| it.input, groups * channels));
    let w = Dense.layout(dtype, &shape(groups * filters, windows, |it| it.size, channels));
    let y = order.layout(dtype, &shape(2, windows, Window::output, groups * filters));
    let descriptor = match pass {
        ConvPass::Forward => Descriptor::new("conv")
            .read("x", x)
            .read("w", w)
            .read("bias", Dense.layout(dtype, &[groups * filters]))
            .in_place("residual", "out", y)
            .set("activation", "silu"),
        ConvPass::GradInput => {
            Descriptor::new("conv_grad_input").read("dy", y).read("w", w).write("out", x)
        }
        ConvPass::GradFilter => {
            Descriptor::new("conv_grad_filter").read("x", x).read("dy", y).write("out", w)
        }
    };
    with_geometry(descriptor, windows).set("groups", groups)
}

fn reference(case: &Case, op: &Conv) -> Vec<f64> {
    let [x, w, dy, bias, residual] =
        ["x", "w", "dy", "bias", "residual"].map(|name| case.operand(name));
    let channels = op.group_channels();
    let filters = op.w.shape[0];
    let mut results = vec![0.0; op.out().len()];
    for [output, tap, input] in taps(&op.windows) {
        for (filter, channel) in
            (0..filters).flat_map(|filter| (0..channels).map(move |it| (filter, it)))
        {
            let in_x = (input * op.groups + filter / op.group_filters()) * channels + channel;
            let in_w = filter * op.w.len() / filters + tap * channels + channel;
            let in_y = output * filters + filter;
            match op.pass {
                ConvPass::Forward => results[in_y] += x(in_x) * w(in_w),
                ConvPass::GradInput => results[in_x] += dy(in_y) * w(in_w),
                ConvPass::GradFilter => results[in_w] += x(in_x) * dy(in_y),
            }
        }
    }
    if op.pass == ConvPass::Forward {
        for (at, result) in results.iter_mut().enumerate() {
            *result = activate("silu", *result + bias(at % filters) + residual(at));
        }
    }
    results
}

#[test]
fn each_pass_of_a_depthwise_convolution_is_right() {
    let variants = [
        (1, F32, Dense),
        (3, F16, Padded),
        (48, F32, Dense),
        (24, F64, Padded),
        (133, F32, Reversed),
    ];
    for pass in [ConvPass::Forward, ConvPass::GradInput, ConvPass::GradFilter] {
        for (index, windows) in GEOMETRIES.iter().enumerate() {
            for (channels, dtype, order) in variants {
                let descriptor = convolution(pass, windows, [channels, 1, 1], dtype, order);
                let case = Case::new(descriptor, if index % 2 == 0 { &["w"] } else { &[] });
                let Op::Conv(op) = case.op() else { unreachable!() };
                case.check(&reference(&case, &op), |machine| {
                    typed!(real dtype, window::depthwise(machine, &op)).unwrap()
                });
            }
        }
    }
}

#[test]
fn a_strided_gradient_is_right_with_one_group_and_several() {
    for windows in &GEOMETRIES[1..] {
        for (sizes, dtype, order) in
            [([1, 3, 9], F32, Dense), ([1, 20, 4], F16, Padded), ([3, 2, 5], F64, Reversed)]
        {
            for constants in [&[][..], &["w"]] {
                let case = Case::new(
                    convolution(ConvPass::GradInput, windows, sizes, dtype, order),
                    constants,
                );
                let Op::Conv(op) = case.op() else { unreachable!() };
                case.check(&reference(&case, &op), |machine| {
                    typed!(real dtype, transposed_conv::plan(machine, &op)).flatten().unwrap()
                });
            }
        }
    }
}

#[test]
fn pools_are_right_along_rows_and_across_channels() {
    for windows in GEOMETRIES {
        for (channels, order) in [(1, Dense), (3, Padded), (17, Reversed)] {
            for mode in ["max", "avg"] {
                let descriptor = Descriptor::new("pool")
                    .read("x", order.layout(F32, &shape(2, windows, |it| it.input, channels)))
                    .write("out", order.layout(F32, &shape(2, windows, Window::output, channels)))
                    .set("window", windows.iter().map(|it| it.size).collect::<Vec<_>>())
                    .set("mode", mode);
                let case = Case::new(with_geometry(descriptor, windows), &[]);
                let (Op::Pool(op) | Op::ExtendedPool(op)) = case.op() else { unreachable!() };
                let mut seen = vec![Vec::new(); op.out.len()];
                for [output, _, input] in taps(windows) {
                    for channel in 0..channels {
                        seen[output * channels + channel]
                            .push(case.values[0][input * channels + channel]);
                    }
                }
                let pooled = |values: &Vec<f64>| match mode {
                    "max" => values.iter().copied().fold(f64::MIN, f64::max),
                    _ => values.iter().sum::<f64>() / values.len() as f64,
                };
                let expected: Vec<_> = seen.iter().map(pooled).collect();
                case.check(&expected, |machine| window::pool::<f32>(machine, op.clone()));
            }
        }
    }
}
