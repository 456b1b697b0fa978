use stream_executor_sdk::DType::{self, Bf16, F16, F32, F64};
use stream_executor_sdk::Descriptor;
use stream_executor_sdk::ops::Op;

use super::Order::{self, Dense, Padded, Reversed};
use super::{Case, activate};
use crate::ops::gemm;

/// Checks a product with every part of the epilogue, for a constant `b` and for any other.
fn check([m, k, n]: [usize; 3], dtype: DType, order: Order, activation: &str) {
    let descriptor = Descriptor::new("gemm")
        .read("a", order.layout(dtype, &[m, k]))
        .read("b", order.layout(dtype, &[k, n]))
        .read("bias", order.layout(dtype, &[n]))
        .in_place("c", "out", order.layout(dtype, &[m, n]))
        .set("alpha", 0.5)
        .set("beta", -2.0)
        .set("activation", activation);
    for constant in [None, Some("b")] {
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
        for n in [3, 8, 16, 24, 48, 64, 83] {
            check([m, 7, n], F32, Padded, "relu");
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
