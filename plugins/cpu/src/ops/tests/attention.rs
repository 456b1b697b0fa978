use stream_executor_sdk::DType::{F16, F32};
use stream_executor_sdk::Descriptor;
use stream_executor_sdk::ops::Op;

use super::Case;
use super::Order::{Dense, Padded, Reversed};
use crate::ops::attention;

#[test]
fn few_queries_and_many_are_right_over_several_blocks_of_keys() {
    let keys = 141;
    let depth = 37;
    for (dtype, order, width) in
        [(F32, Padded, 21), (F32, Padded, 80), (F32, Reversed, 21), (F16, Dense, 16)]
    {
        for queries in [1, 2, 3, 7] {
            let layout = |rows, features| order.layout(dtype, &[1, rows, 1, features]);
            let descriptor = Descriptor::new("attention")
                .read("q", layout(queries, depth))
                .read("k", layout(keys, depth))
                .read("v", layout(keys, width))
                .write("out", layout(queries, width))
                .set("scale", 1.0);
            let case = Case::new(descriptor, &[]);
            let [q, k, v] = ["q", "k", "v"].map(|name| case.operand(name));
            let element = |at: usize| {
                let weight = |key: usize| {
                    (0..depth)
                        .map(|i| q(at / width * depth + i) * k(key * depth + i))
                        .sum::<f64>()
                        .exp()
                };
                let mixed: f64 =
                    (0..keys).map(|key| weight(key) * v(key * width + at % width)).sum();
                mixed / (0..keys).map(weight).sum::<f64>()
            };
            let Op::Attention(op) = case.op() else { unreachable!() };
            let expected: Vec<_> = (0..queries * width).map(element).collect();
            case.check(&expected, |machine| attention::plan(machine, op.clone()).unwrap());
        }
    }
}
