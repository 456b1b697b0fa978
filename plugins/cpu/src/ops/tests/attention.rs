use stream_executor_sdk::DType::{self, F16, F32};
use stream_executor_sdk::Descriptor;
use stream_executor_sdk::ops::Op;

use super::Order::{self, Dense, Padded, Reversed};
use super::{Case, MACHINES};
use crate::ops::attention;

const KEYS: usize = 541;
const DEPTH: usize = 37;

fn attending(queries: usize, width: usize, dtype: DType, order: Order) -> Descriptor {
    let layout = |rows, features| order.layout(dtype, &[1, rows, 1, features]);
    Descriptor::new("attention")
        .read("q", layout(queries, DEPTH))
        .read("k", layout(KEYS, DEPTH))
        .read("v", layout(KEYS, width))
        .write("out", layout(queries, width))
        .set("scale", 1.0)
}

fn check(descriptor: Descriptor) {
    let case = Case::new(descriptor, &[]);
    let (Op::Attention(op) | Op::MaskedAttention(op)) = case.op() else { unreachable!() };
    let [q, k, v] = ["q", "k", "v"].map(|name| case.operand(name));
    let mut expected = Vec::new();
    for query in 0..op.queries {
        let lined_up = query + 1 + KEYS - op.queries;
        let seen = lined_up.saturating_sub(op.window.unwrap_or(KEYS))..if op.causal {
            lined_up
        } else {
            KEYS
        };
        let score =
            |key: usize| (0..DEPTH).map(|i| q(query * DEPTH + i) * k(key * DEPTH + i)).sum::<f64>();
        let weights: Vec<_> = seen.map(|key| (key, score(key).exp())).collect();
        let total: f64 = weights.iter().map(|(_, weight)| weight).sum();
        for feature in 0..op.width {
            let mixed: f64 =
                weights.iter().map(|(key, weight)| weight * v(key * op.width + feature)).sum();
            expected.push(mixed / total);
        }
    }
    case.check(&expected, |machine| attention::plan(machine, op.clone()).unwrap());
    for pair in MACHINES.chunks(2) {
        let [alone, shared] =
            [0, 1].map(|it| case.run(&*attention::plan(&pair[it], op.clone()).unwrap()));
        assert!(alone == shared, "the result depends on the threads in {}", case.descriptor);
    }
}

#[test]
fn few_queries_and_many_are_right_over_several_blocks_of_keys() {
    for (dtype, order, width) in [
        (F32, Padded, 21),
        (F32, Padded, 80),
        (F32, Dense, 96),
        (F32, Reversed, 21),
        (F16, Dense, 16),
    ] {
        for queries in [1, 2, 3, 19] {
            check(attending(queries, width, dtype, order));
        }
    }
}

#[test]
fn causal_queries_are_right_over_several_tasks_with_and_without_a_window() {
    let causal = attending(330, 8, F32, Dense).set("causal", true);
    check(causal.clone());
    check(causal.set("window", 70));
}

#[test]
fn a_value_that_is_not_finite_spreads_no_further_than_its_groups_of_queries() {
    for (queries, spoiled) in [(1, 0..0), (330, 84..108)] {
        let windowed = attending(queries, 8, F32, Dense).set("causal", true).set("window", 8);
        let mut case = Case::new(windowed, &[]);
        // Query 92 of 330 is the first to see key 303, and a lone query sees none before key 533.
        case.values[2][8 * if queries == 1 { 520 } else { 303 }] = f64::NAN;
        let Op::MaskedAttention(op) = case.op() else { unreachable!() };
        for machine in MACHINES.iter() {
            let found = case.run(&*attention::plan(machine, op.clone()).unwrap());
            let rows = (0..queries).filter(|query| found[8 * query].is_nan());
            assert_eq!(rows.collect::<Vec<_>>(), spoiled.clone().collect::<Vec<_>>());
        }
    }
}
