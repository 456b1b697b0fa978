//! The builder's calls that are made of several thunks, on the CPU and with `Program::evaluate`.

use stream_executor::DType::{F32, I64};
use stream_executor::program::{PadMode, RotaryPairs};
use stream_executor::{Program, ProgramBuilder, Tensor, Tensors, Value};
use stream_executor_examples::Harness;

use crate::support::cpu;

/// What `compute` makes of the numbers from 0 in `shape`, on which the CPU and the reference agree.
#[track_caller]
fn of_counting(shape: &[usize], compute: impl Fn(Value<'_>) -> Value<'_>) -> Vec<f32> {
    let p = ProgramBuilder::new();
    let x = p.fill(F32, [shape.iter().product()], "index(0)").reshape(shape);
    p.output("y", compute(x).cast(F32));
    let program = Program::from_json(p.build().unwrap().to_json().unwrap()).unwrap();
    let [found, expected] = on_both(&program).map(|y| y.to_vec::<f32>().unwrap());
    assert!(found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-5), "{found:?}");
    found
}

/// The output `y` from the CPU, and from the reference.
fn on_both(program: &Program) -> [Tensor; 2] {
    let mut harness = Harness::new(program, &cpu(), &Tensors::new()).unwrap();
    harness.run().unwrap();
    let outputs = [harness.outputs(), program.evaluate(&Tensors::new())];
    outputs.map(|outputs| outputs.unwrap().get("y").unwrap().clone())
}

fn whole(values: Vec<f32>) -> Vec<i32> {
    values.into_iter().map(|value| value as i32).collect()
}

#[test]
fn concat_flip_and_pad_give_what_numpy_does() {
    let joined = of_counting(&[2, 2], |x| x.builder().concat(1, &[x, x.at(1, 0).unsqueeze(1)]));
    assert_eq!(whole(joined), [0, 1, 0, 2, 3, 2]);
    assert_eq!(whole(of_counting(&[2, 3], |x| x.flip(1).step_by(1, 2))), [2, 0, 5, 3]);
    for (mode, expected) in [
        (PadMode::Constant(7.0), [7, 7, 7, 7, 0, 1, 2, 7]),
        (PadMode::Edge, [0, 0, 0, 0, 0, 1, 2, 2]),
        (PadMode::Reflect, [0, 1, 2, 1, 0, 1, 2, 1]),
        (PadMode::Wrap, [2, 0, 1, 2, 0, 1, 2, 0]),
    ] {
        assert_eq!(whole(of_counting(&[3], |x| x.pad([[4, 1]], mode))), expected, "{mode:?}");
    }
}

#[test]
fn a_linear_layer_has_a_row_of_weights_for_each_output() {
    assert_eq!(whole(of_counting(&[3, 2], |x| x.slice(0, 1..2).linear(x).emit())), [3, 13, 23]);
}

#[test]
fn a_quarter_turn_swaps_each_pair_and_keeps_the_rest() {
    let turned = |pairs| {
        whole(of_counting(&[1, 6], |x| {
            let [cos, sin] = ["0", "1"].map(|number| x.builder().fill(F32, [2], number));
            x.rotary(cos, sin, pairs)
        }))
    };
    assert_eq!(turned(RotaryPairs::Halves), [-2, -3, 0, 1, 4, 5]);
    assert_eq!(turned(RotaryPairs::Interleaved), [-1, 0, -3, 2, 4, 5]);
}

#[test]
fn sorting_keeps_the_order_of_equal_values() {
    assert_eq!(whole(of_counting(&[6], |x| x.map("mod(x, 3)").top_k(3).indices)), [2, 5, 1]);
    assert_eq!(whole(of_counting(&[6], |x| x.map("mod(x, 3)").sort().indices)), [0, 3, 1, 4, 2, 5]);
    assert_eq!(whole(of_counting(&[4], |x| x.cumulative_sum().emit())), [0, 1, 3, 6]);
}

#[test]
fn an_integer_that_a_float_selects_keeps_all_its_bits() {
    let p = ProgramBuilder::new();
    let inputs = [("score", p.fill(F32, [2], "index(0)")), ("id", p.fill(I64, [2], "123456789"))];
    p.output("y", p.map("select(score > 0, id, -1)", &inputs).dtype(I64).emit());
    for y in on_both(&p.build().unwrap()) {
        assert_eq!(y.to_vec::<i64>().unwrap(), [-1, 123_456_789]);
    }
}

#[test]
fn random_numbers_have_their_distribution_and_depend_on_the_seed() {
    const COUNT: usize = 20_000;
    let assert_moments = |values: &[f32], mean: f32, variance: f32| {
        let found = values.iter().sum::<f32>() / COUNT as f32;
        let spread = values.iter().map(|it| (it - found).powi(2)).sum::<f32>() / COUNT as f32;
        assert!((found - mean).abs() < 0.03 * variance.sqrt(), "{found}");
        assert!((spread / variance - 1.0).abs() < 0.04, "{spread}");
    };
    let uniform =
        |seed| of_counting(&[2], |x| x.cast(I64).at(0, seed).random_uniform(F32, [COUNT]));
    let (first, second) = (uniform(0), uniform(1));
    assert_moments(&first, 0.5, 1.0 / 12.0);
    assert!(first.iter().all(|it| (0.0..1.0).contains(it)));
    assert!(first.iter().zip(&second).all(|(a, b)| a != b));
    assert_moments(&of_counting(&[], |x| x.cast(I64).random_normal(F32, [COUNT])), 0.0, 1.0);
}
