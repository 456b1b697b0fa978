use stream_executor_sdk::DType::{self, Bf16, F16, F32, F64};
use stream_executor_sdk::Descriptor;
use stream_executor_sdk::ops::Op;

use super::Order::{self, Dense, Padded, Reversed};
use super::{Case, activate};
use crate::ops::gemm;

/// Checks a product with every part of the epilogue, for a constant `b` and for any other.
fn check(shape: [usize; 3], dtype: DType, order: Order, activation: &str) {
    check_with(shape, dtype, [order; 3], activation);
}

/// The orders are those of `a`, of `b` and of the other operands.
fn check_with(
    [m, k, n]: [usize; 3],
    dtype: DType,
    [of_a, of_b, order]: [Order; 3],
    activation: &str,
) {
    let descriptor = Descriptor::new("gemm")
        .read("a", of_a.layout(dtype, &[m, k]))
        .read("b", of_b.layout(dtype, &[k, n]))
        .read("bias", order.layout(dtype, &[n]))
        .in_place("c", "out", order.layout(dtype, &[m, n]))
        .set("alpha", 0.5)
        .set("beta", -2.0)
        .set("activation", activation);
    for constant in [&[][..], &["b"]] {
        let case = Case::new(descriptor.clone(), constant);
        let [a, b, c, bias] = ["a", "b", "c", "bias"].map(|name| case.operand(name));
        let element = |at: usize| {
            let sum: f64 = (0..k).map(|i| a(at / n * k + i) * b(i * n + at % n)).sum();
            activate(activation, 0.5 * sum - 2.0 * c(at) + bias(at % n))
        };
        let Op::Gemm(op) = case.op() else { unreachable!() };
        case.check(&(0..m * n).map(element).collect::<Vec<_>>(), |machine| {
            typed!(real dtype, gemm::plan(machine, &op)).flatten().unwrap()
        });
    }
}

#[test]
fn tiles_of_every_height_and_width_are_right() {
    for m in 1..=7 {
        for n in [3, 8, 16, 24, 48, 64, 83, 96, 139] {
            check([m, 71, n], F32, Padded, "relu");
        }
    }
}

#[test]
fn a_small_right_matrix_is_right_under_many_rows() {
    for n in [4, 5, 8, 9, 16, 32] {
        for k in [8, 16, 17] {
            check([20, k, n], F32, Padded, "relu");
            check([20, k, n], F64, Dense, "silu");
        }
    }
}

#[test]
fn sums_carry_over_pieces_of_the_depth_and_blocks_cover_the_result() {
    check([13, 1100, 150], F32, Dense, "silu");
    check([251, 530, 40], F32, Padded, "relu");
    check([31, 300, 72], F64, Dense, "relu");
}

#[test]
fn a_single_row_is_right_across_many_panels() {
    for n in [64, 7 * 64, 2100] {
        check([1, 601, n], F32, Dense, "silu");
    }
    check([1, 300, 300], F64, Padded, "relu");
}

#[test]
fn results_that_need_converting_or_have_gaps_are_right() {
    for (dtype, order) in [(F16, Dense), (Bf16, Padded), (F32, Reversed)] {
        check([20, 520, 90], dtype, order, "relu");
    }
}

#[test]
fn a_single_row_reads_16_bit_panels_where_they_were_packed() {
    for dtype in [F16, Bf16] {
        for n in [8, 24, 40, 7 * 64 + 3] {
            check([1, 601, n], dtype, Dense, "relu");
        }
    }
}

#[test]
fn weights_of_16_bits_are_packed_in_16_bits() {
    let matrix = |rows| Dense.layout(Bf16, &[rows, 64]);
    let descriptor = Descriptor::new("gemm").read("a", matrix(9)).read("b", matrix(64));
    let Op::Gemm(op) = Case::new(descriptor.write("out", matrix(9)), &["b"]).op() else {
        unreachable!()
    };
    for machine in super::MACHINES.iter() {
        assert_eq!(gemm::plan::<f32>(machine, &op).unwrap().packings()[0].bytes, 2 * 64 * 64);
    }
}

#[test]
fn a_column_major_right_matrix_is_right_for_few_rows_and_many() {
    for dtype in [F16, Bf16, F32, F64] {
        for m in [1, 3, 13] {
            check_with([m, 539, 75], dtype, [Padded, Reversed, Dense], "silu");
        }
    }
}

#[test]
fn a_few_columns_are_right_for_either_order_of_the_left_matrix() {
    for of_a in [Padded, Reversed] {
        for n in [1, 2] {
            check_with([131, 45, n], F32, [of_a, Reversed, Padded], "relu");
        }
    }
    check([1, 9001, 1], F32, Dense, "silu");
}

#[test]
fn a_batch_of_tiny_products_is_right() {
    let [batch, m, k, n] = [70, 2, 3, 4];
    let descriptor = Descriptor::new("gemm")
        .read("a", Padded.layout(F32, &[batch, m, k]))
        .read("b", Reversed.layout(F32, &[batch, k, n]))
        .read("bias", Dense.layout(F32, &[n]))
        .write("out", Padded.layout(F32, &[batch, m, n]));
    let case = Case::new(descriptor, &[]);
    let [a, b, bias] = ["a", "b", "bias"].map(|name| case.operand(name));
    let element = |at: usize| {
        let term = |i| a(at / n * k + i) * b((at / n / m * k + i) * n + at % n);
        (0..k).map(term).sum::<f64>() + bias(at % n)
    };
    let Op::Gemm(op) = case.op() else { unreachable!() };
    let expected: Vec<_> = (0..batch * m * n).map(element).collect();
    case.check(&expected, |machine| gemm::plan::<f32>(machine, &op).unwrap());
}
