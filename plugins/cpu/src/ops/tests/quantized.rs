use stream_executor_sdk::DType::{self, Bf16, F16, F32, I8, I32, U8};
use stream_executor_sdk::Descriptor;
use stream_executor_sdk::ops::{Op, QuantizedGemm};

use super::Order::{Dense, Padded, Reversed};
use super::{Case, MACHINES};
use crate::ops::{integer_gemm, quantized_gemm};

const WEIGHTS: &[&str] = &["b", "scales", "zero_points"];

fn quantized([m, k, n]: [usize; 3], dtype: DType, bits: usize, block: usize) -> Descriptor {
    Descriptor::new("quantized_gemm")
        .read("a", Padded.layout(dtype, &[m, k]))
        .read("b", Padded.layout(U8, &[n, (k * bits).div_ceil(8)]))
        .read("scales", Reversed.layout(dtype, &[n, k.div_ceil(block)]))
        .read("bias", Dense.layout(dtype, &[n]))
        .write("out", Padded.layout(dtype, &[m, n]))
        .set("bits", bits)
        .set("block", block)
}

fn parse(case: &Case) -> QuantizedGemm {
    let Op::QuantizedGemm(op) = case.op() else { unreachable!() };
    op
}

fn reference(case: &Case) -> Vec<f64> {
    let op = parse(case);
    let QuantizedGemm { m, n, k, bits, block, .. } = op;
    let [a, b, scales, zero_points, bias] =
        ["a", "b", "scales", "zero_points", "bias"].map(|name| case.operand(name));
    let weight = |column: usize, i: usize| {
        let byte = b(column * op.b.shape[1] + i * bits / 8) as u32;
        let number = byte >> (i * bits % 8) & ((1 << bits) - 1);
        let of_block = column * k.div_ceil(block) + i / block;
        let default = op.default_zero_point().into();
        let zero_point = op.zero_points.as_ref().map_or(default, |_| zero_points(of_block));
        (f64::from(number) - zero_point) * scales(of_block)
    };
    let element = |at: usize| {
        (0..k).map(|i| a(at / n * k + i) * weight(at % n, i)).sum::<f64>() + bias(at % n)
    };
    (0..m * n).map(element).collect()
}

/// Checks both precisions, for constant weights and for any others. Each block of `a` is made of
/// whole steps of 1/127 of its largest value, so that rounding it loses nothing.
fn check(descriptor: &Descriptor) {
    for (precision, constants) in
        [("full", WEIGHTS), ("full", &[]), ("fast", WEIGHTS), ("fast", &[])]
    {
        let mut case = Case::new(descriptor.clone().set("precision", precision), constants);
        let op = parse(&case);
        let blocks = case.values[0].chunks_mut(op.k).flat_map(|row| row.chunks_mut(op.block));
        for (index, block) in blocks.enumerate() {
            block[index % block.len()] = if index % 2 == 0 { 1.0 } else { -1.0 };
            for value in block {
                *value = (127.0 * *value).round() / f64::from(128 << (index % 3));
            }
        }
        case.check(&reference(&case), |machine| quantized_gemm::plan(machine, op.clone()));
    }
}

#[test]
fn tiles_of_every_height_are_right_for_both_sizes_of_number() {
    for bits in [4, 8] {
        for m in 1..=7 {
            check(&quantized([m, 77, 70], F32, bits, 32));
        }
    }
}

#[test]
fn blocks_of_any_length_and_zero_points_of_any_type_are_right() {
    for bits in [4, 8] {
        for (dtype, zero_type, block) in
            [(F32, U8, 8), (F32, F32, 40), (F16, F16, 256), (Bf16, U8, 600)]
        {
            for m in [1, 8] {
                let zero_points = Padded.layout(zero_type, &[19, 611_usize.div_ceil(block)]);
                check(
                    &quantized([m, 611, 19], dtype, bits, block).read("zero_points", zero_points),
                );
            }
        }
    }
}

#[test]
fn tasks_cover_many_rows_and_many_columns() {
    check(&quantized([150, 40, 300], F32, 4, 32));
    check(&quantized([1, 300, 2100], F32, 8, 32));
}

#[test]
fn the_largest_numbers_do_not_saturate() {
    for bits in [4, 8] {
        let mut case =
            Case::new(quantized([2, 256, 16], F32, bits, 256).set("precision", "fast"), WEIGHTS);
        case.values[0].fill(-1.0);
        case.values[1].fill(255.0);
        case.check(&reference(&case), |machine| quantized_gemm::plan(machine, parse(&case)));
    }
}

#[test]
fn rounding_keeps_zeros_and_leaves_no_number_for_a_row_that_is_not_finite() {
    let mut case = Case::new(quantized([3, 64, 5], F32, 4, 32).set("precision", "fast"), WEIGHTS);
    case.values[0][..64].fill(0.0);
    case.values[0][64 + 7] = f64::NAN;
    case.values[0][128 + 40] = f64::INFINITY;
    for machine in MACHINES.iter() {
        let found = case.run(&*quantized_gemm::plan(machine, parse(&case)));
        assert_eq!(found[..5], case.values[3]);
        assert!(found[5..].iter().all(|result| !result.is_finite()), "{found:?}");
    }
}

#[test]
fn integer_products_are_exact_for_each_pair_of_types() {
    for (a_type, b_type) in [(U8, U8), (U8, I8), (I8, U8), (I8, I8)] {
        for ([batch, m, k, n], matrices) in
            [([2, 7, 1031, 70], 2), ([3, 27, 6, 300], 1), ([1, 1, 9, 2100], 1)]
        {
            let descriptor = Descriptor::new("integer_gemm")
                .read("a", Padded.layout(a_type, &[batch, m, k]))
                .read("b", Reversed.layout(b_type, &[matrices, k, n]))
                .read("a_zero_point", Dense.layout(a_type, &[batch, m, 1]))
                .read("b_zero_point", Dense.layout(b_type, &[matrices, 1, n]))
                .write("out", Padded.layout(I32, &[batch, m, n]));
            let case = Case::new(descriptor, if a_type == U8 { &["b"] } else { &[] });
            let [a, b, of_a, of_b] =
                ["a", "b", "a_zero_point", "b_zero_point"].map(|name| case.operand(name));
            let element = |at: usize| {
                let row = at / n;
                let column = at % n;
                let matrix = row / m % matrices;
                let right = |i| b((matrix * k + i) * n + column) - of_b(matrix * n + column);
                (0..k).map(|i| (a(row * k + i) - of_a(row)) * right(i)).sum::<f64>()
            };
            let Op::IntegerGemm(op) = case.op() else { unreachable!() };
            let expected: Vec<_> = (0..batch * m * n).map(element).collect();
            case.check(&expected, |machine| integer_gemm::plan(machine, op.clone()).unwrap());
        }
    }
}

#[test]
fn the_widest_columns_that_count_as_narrow_do_not_saturate_and_nor_do_wider_ones() {
    let [m, k, n] = [2, 41, 3];
    let descriptor = Descriptor::new("integer_gemm")
        .read("a", Dense.layout(I8, &[m, k]))
        .read("b", Dense.layout(I8, &[k, n]))
        .write("out", Dense.layout(I32, &[m, n]));
    for greatest in [64.0, 65.0] {
        let mut case = Case::new(descriptor.clone(), &["b"]);
        case.values[0] = [vec![-128.0; k], vec![127.0; k]].concat();
        case.values[1] = [vec![-64.0; n], vec![greatest; (k - 1) * n]].concat();
        let column_sum = (k - 1) as f64 * greatest - 64.0;
        let expected = [vec![-128.0 * column_sum; n], vec![127.0 * column_sum; n]].concat();
        let Op::IntegerGemm(op) = case.op() else { unreachable!() };
        case.check(&expected, |machine| integer_gemm::plan(machine, op.clone()).unwrap());
    }
}
